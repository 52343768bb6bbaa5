"""The bounded queue through which stores leave, in order, on one background thread."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future

from kvcairn.transfer.arrays import ArrayStore
from kvcairn.util.counters import Counters
from kvcairn.util.fork import fails_after_fork

log = logging.getLogger("kvcairn")

MAX_STORES = 256


class StoreQueue:
    """The stores of plain arrays that wait to be sent, bounded in number and in bytes."""

    def __init__(self, send: Callable[[ArrayStore], int], max_bytes: int, counters: Counters) -> None:
        self._send = send
        self._max_bytes = max_bytes
        self._counters = counters
        self._changed = threading.Condition()
        self._waiting: deque[tuple[ArrayStore, Future[int]]] = deque()
        self._stores = self._bytes = 0  # Admitted and not yet finished.
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="kvcairn-store", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def submit(self, store: ArrayStore) -> Future[int]:
        future: Future[int] = fails_after_fork(Future())
        future.set_running_or_notify_cancel()  # Borrowed arrays are free only when it is really done.
        with self._changed:
            # An empty queue takes a store of any size, or a large one could never pass.
            full = self._stores >= MAX_STORES or (
                self._stores and self._bytes + store.copied_bytes > self._max_bytes
            )
            if full or self._closed:
                self._counters.add("stores_dropped_closed" if self._closed else "stores_dropped_queue_full")
                future.set_result(0)
                return future
            self._count(1, store.copied_bytes)
        try:
            store.copy()
        except BaseException:
            self._count(-1, -store.copied_bytes)
            raise
        with self._changed:
            self._waiting.append((store, future))
            self._changed.notify_all()
        return future

    def _count(self, stores: int, size: int) -> None:
        with self._changed:
            self._stores += stores
            self._bytes += size
            self._changed.notify_all()

    def _run(self) -> None:
        while self._send_next():
            pass

    def _send_next(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or (self._closed and not self._stores))
            if not self._waiting:
                return False
            store, future = self._waiting.popleft()
        try:
            length = self._send(store)
        except Exception:
            # Whatever went wrong, the engine must get its answer and later stores their thread.
            log.exception("a store failed")
            self._counters.add("stores_dropped_error")
            length = 0
        self._count(-1, -store.copied_bytes)
        future.set_result(length)
        return True

    def close(self, seconds: float) -> None:
        """Take no more stores, and wait for those that are queued."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        self._thread.join(seconds)
