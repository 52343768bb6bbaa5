"""Keeping the objects that belong to a CacheCluster, and touching no others."""

from collections.abc import Collection
from datetime import datetime

from kvcairn_operator.api import Api, ApiError
from kvcairn_operator.builders import nodes, redis, secrets
from kvcairn_operator.builders.cache import Blocked, Cache
from kvcairn_operator.certificates import Files
from kvcairn_operator.diagnosis import Cause
from kvcairn_operator.models import Object
from kvcairn_operator.names import CLUSTER_LABEL, HOME_LABEL, Key
from kvcairn_operator.settings import Settings


def connection_secrets(api: Api, settings: Settings, key: Key | None = None) -> list[Object]:
    """Those that exist, in any namespace, of one cache or of all."""
    labels = (
        f"{HOME_LABEL}={key.namespace},{CLUSTER_LABEL}={key.name}" if key else f"{HOME_LABEL},{CLUSTER_LABEL}"
    )
    return api.each_in(settings.namespaces, "Secret", labels)


class Children:
    def __init__(self, api: Api, cache: Cache) -> None:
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

    def _given(self, name: str | None) -> Files | None:
        secret = self._api.get("Secret", self._key.namespace, name) if name else None
        return secrets.files_of(secret) if secret else None

    def keep_nodes_secret(self, node_count: int, now: datetime, purged: Collection[str]) -> Files:
        cache, spec = self._cache, self._cache.spec
        live = self.read("Secret", self._key.nodes_secret)
        given = (
            self._given(spec.tls.secret_name),
            self._given(spec.tiers.redis.secret_name if spec.tiers.redis else None),
        )
        files = secrets.node_files(cache, secrets.files_of(live), *given, node_count, now, purged)
        # Made empty and then filled under a lock, so two operators cannot both choose the secrets.
        live = live or self._api.create(secrets.nodes_secret(cache, {}))
        self._api.apply(secrets.nodes_secret(cache, files), live, only_if_unchanged=True)
        return files

    def keep_connection_secrets(self, files: Files) -> list[Cause]:
        """A namespace that cannot have its Secret is no reason to hold up the cache."""
        settings, warnings = self._cache.settings, list[Cause]()

        def place(secret: Object) -> tuple[str, str]:
            return secret["metadata"]["namespace"], secret["metadata"]["name"]

        existing = {place(secret): secret for secret in connection_secrets(self._api, settings, self._key)}
        for wanted in secrets.connection_secrets(self._cache, files):
            namespace, name = place(wanted)
            try:
                if not settings.serves(namespace):
                    raise Blocked("", "it is not among the chart's watchNamespaces")
                self._api.apply(
                    wanted, existing.pop((namespace, name), None) or self.read("Secret", name, namespace)
                )
            except (ApiError, Blocked) as error:
                if namespace == self._key.namespace or (
                    isinstance(error, ApiError) and error.code not in (403, 404)
                ):
                    raise
                warnings.append(("NamespaceNotServed", f"engines in {namespace} cannot be let in: {error}"))
        for unwanted in existing.values():
            self._api.delete(unwanted)
        return warnings

    def keep_surroundings(self, files: Files) -> None:
        cache, name = self._cache, self._key.name
        self.keep("Service", name, nodes.service(cache))
        self.keep("PodDisruptionBudget", name, nodes.disruption_budget(cache))
        self.keep("NetworkPolicy", name, nodes.network_policy(cache))
        wanted = redis.objects(cache, files)
        for kind in redis.KINDS:
            self.keep(kind, self._key.redis.name, wanted.get(kind))
