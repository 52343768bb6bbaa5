"""Work by key: each key waits once, and is with one worker at a time."""

import logging
import threading
import time
from collections.abc import Callable

from kvcairn_operator.kube.api import ApiError
from kvcairn_operator.resources.names import Key

log = logging.getLogger("kvcairn.operator")

_MOST_BACKOFF_SECONDS = 30.0


class Queue:
    """A queue of keys, with the threads that work on them."""

    def __init__(self, work: Callable[[Key], float | None]) -> None:
        """`work` returns the seconds after which it wants that key again, if it does."""
        self.passes = self.failures = 0
        self._work = work
        self._changed = threading.Condition()
        self._due: dict[Key, float] = {}
        self._running: set[Key] = set()
        self._backoff: dict[Key, float] = {}

    def start(self, workers: int) -> None:
        for _ in range(workers):
            threading.Thread(target=self._serve, name="reconcile", daemon=True).start()

    def add(self, key: Key, seconds: float = 0.0) -> None:
        with self._changed:
            due = time.monotonic() + seconds
            self._due[key] = min(due, self._due.get(key, due))
            self._changed.notify_all()

    def lag(self) -> float:
        """How long the most overdue key has waited."""
        with self._changed:
            now = time.monotonic()
            return now - min([now, *self._due.values()])

    def _take(self) -> Key:
        with self._changed:
            while True:
                free = [(due, key) for key, due in self._due.items() if key not in self._running]
                due, key = min(free, default=(None, None))
                if key and due and due <= time.monotonic():
                    del self._due[key]
                    self._running.add(key)
                    return key
                self._changed.wait(due and due - time.monotonic())

    def _serve(self) -> None:
        while True:
            key = self._take()
            try:
                again = self._work(key)
                self._backoff.pop(key, None)
            except Exception as error:
                again = self._backoff[key] = min(_MOST_BACKOFF_SECONDS, 2 * self._backoff.get(key, 0.25))
                if not (
                    isinstance(error, ApiError) and error.code in (404, 409)
                ):  # Someone else was quicker.
                    self.failures += 1
                    log.warning("%s: %s", key, error, exc_info=not isinstance(error, ApiError))
            with self._changed:
                self.passes += 1
                self._running.remove(key)
                if again is not None:
                    self.add(key, again)
                self._changed.notify_all()
