"""The caches and tenants that exist. Every replica keeps its own, for its webhook."""

import threading
import time

from pydantic import ValidationError

from kvcairn_operator.builders.cache import DesiredCache, Tenant
from kvcairn_operator.kube.api import Api
from kvcairn_operator.resources.models import ClusterSpec, Object
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings

_Place = tuple[str, str, str]  # Kind, namespace and name.


def _place(resource: Object) -> _Place:
    return resource["kind"], resource["metadata"]["namespace"], resource["metadata"]["name"]


def cache_key(resource: Object) -> Key:
    """The cache of a CacheCluster or a CacheTenant."""
    kind, namespace, name = _place(resource)
    return Key(namespace, resource["spec"]["cache"] if kind == "CacheTenant" else name)


class Catalog:
    """This replica's copy of all CacheClusters and CacheTenants."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self.listed = threading.Event()
        self.last_listing = time.monotonic()
        self._api, self._settings = api, settings
        self._lock = threading.Lock()
        self._resources: dict[_Place, Object | None] = {}  # None if it has been deleted.
        self._news: dict[_Place, Object | None] = {}  # From the watches, since a listing began.

    def note(self, resource: Object, exists: bool) -> None:
        with self._lock:
            place = _place(resource)
            self._resources[place] = self._news[place] = resource if exists else None

    def list_caches(self) -> None:
        """List them all again, which makes a watch that has gone mute harmless."""
        with self._lock:
            self._news = {}
        found: dict[_Place, Object | None] = {
            _place(resource): resource
            for kind in ("CacheCluster", "CacheTenant")
            for resource in self._api.each_in(self._settings.namespaces, kind)
        }
        with self._lock:
            self._resources = found | self._news
        self.last_listing = time.monotonic()
        self.listed.set()

    def _all(self) -> list[Object]:
        with self._lock:
            return list(filter(None, self._resources.values()))

    def cache_keys(self) -> set[Key]:
        """Every cache's key, also of those that only a tenant names."""
        return set(map(cache_key, self._all()))

    def get(self, key: Key) -> DesiredCache | None:
        if not (resource := self._resources.get(("CacheCluster", *key))):
            return None
        tenants = [each for each in self._all() if each["kind"] == "CacheTenant" and cache_key(each) == key]
        try:
            spec = ClusterSpec.model_validate(resource["spec"])
            return DesiredCache(
                key, resource["metadata"]["uid"], spec, self._settings, list(map(Tenant.of, tenants))
            )
        except ValidationError:  # The leader says so in its status.
            return None
