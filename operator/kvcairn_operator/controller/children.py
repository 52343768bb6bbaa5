"""Keeping the objects that belong to a CacheCluster, and touching no others."""

from collections.abc import Collection
from datetime import datetime

from kvcairn.protocol.admin_messages import NodeState
from kvcairn_operator.builders import nodes, redis, secrets
from kvcairn_operator.builders.cache import Blocked, DesiredCache
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.kube.api import Api
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import CLUSTER_LABEL


class Children:
    """The objects that belong to one CacheCluster."""

    def __init__(self, api: Api, cache: DesiredCache) -> None:
        self._api = api
        self._cache = cache
        self._key = cache.key

    def _is_ours(self, resource: Object) -> bool:
        metadata = resource["metadata"]
        if owners := [
            owner["uid"] for owner in metadata.get("ownerReferences", []) if owner.get("controller")
        ]:
            return owners == [self._cache.uid]
        # Left by `kubectl delete --cascade=orphan`, restored from a backup, or in another namespace.
        labels = metadata.get("labels", {})
        return (labels.get(CLUSTER_LABEL), labels.get("app.kubernetes.io/managed-by")) == (
            self._key.name,
            "kvcairn",
        )

    def read(self, kind: str, name: str, namespace: str = "") -> Object | None:
        live = self._api.get(kind, namespace or self._key.namespace, name)
        if live and not self._is_ours(live):
            raise Blocked(
                "NameTaken", f"the {kind} {name} exists, and is not this cache's: rename one of them"
            )
        return live

    def keep(self, kind: str, name: str, wanted: Object | None) -> Object | None:
        if wanted:
            return self._api.apply(wanted, self.read(kind, name))
        if (live := self._api.get(kind, self._key.namespace, name)) and self._is_ours(live):
            self._api.delete(live)
        return None

    def _given(self) -> dict[str, Files]:
        """The user's own Secrets. Not ours, or a tenant could have another's credential sent to it."""
        spec = self._cache.spec
        names = {part.secret_name for part in (spec.tls, spec.tiers.redis, spec.tiers.s3) if part}
        credentials = {tenant.credential_secret for tenant in self._cache.tenants} - names
        found = {
            name: self._api.get("Secret", self._key.namespace, name) for name in names | credentials if name
        }
        return {
            name: secrets.files_of(secret)
            for name, secret in found.items()
            if secret and not (name in credentials and CLUSTER_LABEL in secret["metadata"].get("labels", {}))
        }

    def keep_nodes_secret(
        self, live: Object | None, now: datetime, states: list[NodeState], purged: Collection[str]
    ) -> secrets.NodeFiles:
        cache = self._cache
        made = secrets.NodeFiles(cache, secrets.files_of(live), now, self._given(), states, purged)
        # Made empty and then filled under a lock, so two operators cannot both choose the secrets.
        live = live or self._api.create(secrets.nodes_secret(cache, {}))
        self._api.apply(secrets.nodes_secret(cache, made.files), live, only_if_unchanged=True)
        return made

    def keep_surroundings(self, files: Files) -> None:
        cache, name = self._cache, self._key.name
        self.keep("Secret", self._key.viewer_secret, secrets.viewer_secret(cache, files))
        self.keep("Service", name, nodes.service(cache))
        self.keep("PodDisruptionBudget", name, nodes.disruption_budget(cache))
        self.keep("NetworkPolicy", name, nodes.network_policy(cache))
        wanted = redis.objects(cache, files)
        for kind in redis.KINDS:
            self.keep(kind, self._key.redis.name, wanted.get(kind))
