"""The periodic look at everything. It repairs drift."""

import logging
import threading
import time
from collections.abc import Callable

from kvcairn_operator.controller.connections import caches_with_secrets
from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.kube.catalog import Catalog
from kvcairn_operator.kube.queue import Queue
from kvcairn_operator.resources.settings import Settings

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
    """Queues every cache again, and watches the operator's own progress."""

    def __init__(
        self, api: Api, settings: Settings, catalog: Catalog, reconciler: Reconciler, queue: Queue
    ) -> None:
        self._api, self._settings, self._catalog = api, settings, catalog
        self._reconciler, self._queue = reconciler, queue

    def why_stuck(self) -> str:
        """Why the liveness probe should fail, if it should.

        Liveness goes by progress: a process that answers may still have stopped working.
        """
        limit = _ROUNDS_TO_BE_STUCK * self._settings.resync_seconds
        if time.monotonic() - self._catalog.last_listing > limit:
            return f"the API server has not answered for {limit:.0f} s"
        return f"work has waited for {limit:.0f} s" if self._queue.lag() > limit else ""

    def queue_caches(self) -> None:
        keys = {*self._reconciler.ready, *self._reconciler.caches, *self._catalog.cache_keys()}
        keys.update(caches_with_secrets(self._api, self._settings))
        for key in keys:
            if self._settings.serves(key.namespace):
                self._queue.add(key)
