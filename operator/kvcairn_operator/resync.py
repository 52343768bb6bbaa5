"""The periodic look at everything. It repairs drift, and makes a watch that has gone mute harmless."""

import logging
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from kvcairn_operator.api import Api, ApiError
from kvcairn_operator.children import connection_secrets
from kvcairn_operator.models import Object
from kvcairn_operator.names import CLUSTER_LABEL, HOME_LABEL, Key
from kvcairn_operator.queue import Queue
from kvcairn_operator.reconcile import Reconciler
from kvcairn_operator.settings import Settings

log = logging.getLogger("kvcairn.operator")

_ROUNDS_TO_BE_STUCK = 30


def repeat(job: Callable[[], object], seconds: float) -> None:
    def run() -> None:
        while True:
            try:
                job()
            except Exception as error:
                log.warning("%s failed: %s", job.__name__, error, exc_info=not isinstance(error, ApiError))
            time.sleep(seconds)

    threading.Thread(target=run, name=job.__name__, daemon=True).start()


class Resync:
    def __init__(self, api: Api, settings: Settings, reconciler: Reconciler, queue: Queue) -> None:
        self._api, self._settings, self._reconciler, self._queue = api, settings, reconciler, queue
        self._last_listing = time.monotonic()
        self.listed = threading.Event()

    def why_stuck(self) -> str:
        """Liveness goes by progress: a process that answers may still have stopped working."""
        limit = _ROUNDS_TO_BE_STUCK * self._settings.resync_seconds
        if time.monotonic() - self._last_listing > limit:
            return f"the API server has not answered for {limit:.0f} s"
        return f"work has waited for {limit:.0f} s" if self._queue.lag() > limit else ""

    def _each(self, kind: str) -> list[Object]:
        return self._api.each_in(self._settings.namespaces, kind)

    def list_caches(self) -> None:
        tenants = defaultdict[Key, list[Object]](list)
        for tenant in self._each("CacheTenant"):
            tenants[Key(tenant["metadata"]["namespace"], tenant["spec"]["cache"])].append(tenant)
        keys = {*self._reconciler.ready, *self._reconciler.caches, *tenants}
        for resource in self._each("CacheCluster"):
            keys.add(key := Key(resource["metadata"]["namespace"], resource["metadata"]["name"]))
            self._reconciler.introduce(key, resource, tenants[key])
        # Those of a cache that was deleted while there was no operator.
        for secret in connection_secrets(self._api, self._settings):
            labels = secret["metadata"]["labels"]
            keys.add(Key(labels[HOME_LABEL], labels[CLUSTER_LABEL]))
        for key in keys:
            if self._settings.serves(key.namespace):
                self._queue.add(key)
        self.listed.set()
        self._last_listing = time.monotonic()
