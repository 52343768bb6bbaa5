"""A CacheCluster with its tenants, as the builders take it."""

import hashlib
import json
from dataclasses import dataclass, field, replace

from kvcairn_operator.resources.models import ClusterSpec, Object, TenantSpec
from kvcairn_operator.resources.names import (
    CREDENTIAL_REVISION,
    DEFAULT_TENANT,
    GROUP,
    HOME_LABEL,
    VERSION,
    Key,
)
from kvcairn_operator.resources.settings import Settings

API_VERSIONS = {
    "CacheCluster": f"{GROUP}/{VERSION}",
    "CacheTenant": f"{GROUP}/{VERSION}",
    "ConfigMap": "v1",
    "DaemonSet": "apps/v1",
    "Deployment": "apps/v1",
    "Event": "v1",
    "MutatingWebhookConfiguration": "admissionregistration.k8s.io/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PersistentVolumeClaim": "v1",
    "Pod": "v1",
    "PodDisruptionBudget": "policy/v1",
    "Secret": "v1",
    "Service": "v1",
    "StatefulSet": "apps/v1",
}


class Blocked(Exception):
    """The spec cannot be followed until a person changes something.

    The reason and the message go into the Ready condition.
    """

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


@dataclass(frozen=True)
class Tenant:
    """One tenant of a cache."""

    name: str
    uid: str  # Empty for the default tenant of a cache that has no CacheTenant for it.
    quota: str | None
    namespaces: list[str]  # Besides the cache's own.
    credential_revision: str = ""
    is_new: bool = False  # No cache has let it in yet.
    credential_secret: str = ""
    retention: str | None = None
    created: str = ""

    @classmethod
    def of(cls, resource: Object) -> "Tenant":
        spec, metadata = TenantSpec.model_validate(resource["spec"]), resource["metadata"]
        revision = metadata.get("annotations", {}).get(CREDENTIAL_REVISION, "")
        return cls(
            spec.name or metadata["name"],
            metadata["uid"],
            spec.quota,
            spec.engine_namespaces,
            revision,
            "connectionSecret" not in resource.get("status", {}),
            spec.credential_secret_name or "",
            spec.retention,
            metadata.get("creationTimestamp", ""),
        )


@dataclass(frozen=True)
class DesiredCache:
    """A CacheCluster with its tenants and the operator's settings."""

    key: Key
    uid: str
    spec: ClusterSpec
    settings: Settings
    declared_tenants: list[Tenant] = field(default_factory=list)
    withheld: frozenset[str] = frozenset()  # Tenants who wait until no node shares all of its memory.

    @property
    def node_local(self) -> bool:
        return self.spec.mode == "NodeLocal"

    @property
    def runs_redis(self) -> bool:
        return bool(self.spec.tiers.redis and self.spec.tiers.redis.size)

    @property
    def named_tenants(self) -> dict[str, Tenant]:
        """The tenants by name.

        Of CacheTenants with one name, the one that is in counts, or else the oldest.
        """
        ranked = sorted(self.declared_tenants, key=lambda t: (t.is_new, t.created, t.uid), reverse=True)
        return {tenant.name: tenant for tenant in ranked}

    @property
    def tenants(self) -> list[Tenant]:
        """Those that are let in, the default one first."""
        others = self.named_tenants
        own = others.pop(DEFAULT_TENANT, Tenant(DEFAULT_TENANT, "", None, []))
        default = replace(own, uid="", namespaces=[*self.spec.engine_namespaces, *own.namespaces])
        return [default, *(others[name] for name in sorted(others.keys() - self.withheld))]

    def child(self, kind: str, name: str, component: str, namespace: str = "", **content: object) -> Object:
        metadata: Object = {
            "name": name,
            "namespace": namespace or self.key.namespace,
            "labels": self.key.labels(component) | {"app.kubernetes.io/managed-by": "kvcairn"},
        }
        if metadata["namespace"] == self.key.namespace:
            owner = {
                "apiVersion": API_VERSIONS["CacheCluster"],
                "kind": "CacheCluster",
                "name": self.key.name,
            }
            metadata["ownerReferences"] = [owner | {"uid": self.uid, "controller": True}]
        if component == "connection":
            metadata["labels"][HOME_LABEL] = self.key.namespace
        return {"apiVersion": API_VERSIONS[kind], "kind": kind, "metadata": metadata, **content}


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
