"""What runs the nodes, and what stands around them. None means that an object is not wanted."""

import json

from kvcairn.util.address import DEFAULT_PORT
from kvcairn_operator.builders.cache import DesiredCache
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.builders.pods import disk_volumes, node_template, uses_nixl
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import GROUP, HTTP_PORT, NAMED_CLASS, OPERATOR_LABELS

# Time for engines to find a node that has come back, before the next one stops.
_NODE_LOCAL_SETTLE_SECONDS = 15
_ENGINES_TOLERATIONS = f"{GROUP}/engines-tolerations"


def _selector(cache: DesiredCache) -> Object:
    return {"matchLabels": cache.key.labels("node")}


def claim_templates(cache: DesiredCache) -> list[Object]:
    if not (disk := cache.spec.tiers.disk):
        return []
    spec: Object = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": disk.size}}}
    metadata: Object = {}
    if disk.storage_class_name:
        spec["storageClassName"], metadata["annotations"] = disk.storage_class_name, {NAMED_CLASS: "true"}
    return [{"metadata": {"name": name} | metadata, "spec": spec} for name in disk_volumes(cache)]


def stateful_set(cache: DesiredCache, files: Files, replicas: int) -> Object:
    retention = cache.spec.volume_retention
    scaled = retention if cache.spec.replicas else "Retain"  # At 0, no node has taken their sequences over.
    spec = {
        "replicas": replicas,
        "serviceName": cache.key.name,
        "selector": _selector(cache),
        "podManagementPolicy": "Parallel",
        "updateStrategy": {"type": "OnDelete"},  # The operator knows when the next node may go.
        "persistentVolumeClaimRetentionPolicy": {"whenDeleted": retention, "whenScaled": scaled},
        "volumeClaimTemplates": claim_templates(cache),
        "template": node_template(cache, files),
    }
    return cache.child("StatefulSet", cache.key.name, "node", spec=spec)


def daemon_set(cache: DesiredCache, files: Files, live: Object | None, needed: list[Object]) -> Object:
    """The DaemonSet of a NodeLocal cache.

    A toleration that engines have once `needed` stays, since each change restarts the nodes.
    """
    kept = json.loads(live["metadata"].get("annotations", {}).get(_ENGINES_TOLERATIONS, "[]")) if live else []
    kept += [toleration for toleration in needed if toleration not in kept]
    spec = {
        "selector": _selector(cache),
        "minReadySeconds": _NODE_LOCAL_SETTLE_SECONDS,
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": 1, "maxSurge": 0}},
        "template": node_template(cache, files, kept),
    }
    made = cache.child("DaemonSet", cache.key.name, "node", spec=spec)
    made["metadata"]["annotations"] = {_ENGINES_TOLERATIONS: json.dumps(kept)}
    return made


def service(cache: DesiredCache) -> Object:
    spec = {
        "clusterIP": "None",
        # Only where the nodes listen on both.
        "ipFamilyPolicy": "PreferDualStack" if cache.settings.host == "::" else "SingleStack",
        # A node that is stopping still serves reads, and engines see for themselves which nodes answer.
        "publishNotReadyAddresses": True,
        "selector": cache.key.labels("node"),
        "ports": [{"name": "cache", "port": DEFAULT_PORT}, {"name": "http", "port": HTTP_PORT}],
    }
    return cache.child("Service", cache.key.name, "node", spec=spec)


def disruption_budget(cache: DesiredCache) -> Object | None:
    if cache.node_local:  # `kubectl drain` leaves a DaemonSet's pods alone.
        return None
    spec = {"maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow", "selector": _selector(cache)}
    return cache.child("PodDisruptionBudget", cache.key.name, "node", spec=spec)


def _in_namespaces(names: set[str]) -> Object:
    named = {"key": "kubernetes.io/metadata.name", "operator": "In", "values": sorted(names)}
    return {"namespaceSelector": {"matchExpressions": [named]}}


def network_policy(cache: DesiredCache) -> Object | None:
    if not cache.spec.network_policy.enabled:
        return None
    engines = _in_namespaces(
        {cache.key.namespace, *(n for tenant in cache.tenants for n in tenant.namespaces)}
    )
    operator = _in_namespaces({cache.settings.namespace}) | {"podSelector": {"matchLabels": OPERATOR_LABELS}}
    ingress = [
        {"from": [engines, operator], "ports": [{"port": DEFAULT_PORT}]},
        {"ports": [{"port": HTTP_PORT}]},  # Prometheus may be anywhere.
    ]
    if uses_nixl(cache):  # It picks ports of its own.
        ingress.append({"from": [engines]})
    spec = {"podSelector": _selector(cache), "policyTypes": ["Ingress"], "ingress": ingress}
    return cache.child("NetworkPolicy", cache.key.name, "node", spec=spec)
