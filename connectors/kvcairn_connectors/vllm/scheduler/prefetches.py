"""Fetching ahead for the requests in vLLM's queue. It asks about a request only at the queue's head."""

from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from itertools import islice

# Fetching for a long queue would push out what was fetched for its head.
_AHEAD = 16


class Prefetches:
    """The requests that vLLM has not asked about yet, in the order of their arrival."""

    def __init__(self, counts: Counter[str]) -> None:
        self._counts = counts
        self._queued: dict[str, Future[int] | None] = {}

    def add(self, name: str) -> None:
        self._queued[name] = None

    def end_step(self, start: Callable[[str], Future[int] | None]) -> None:
        """Whatever a step has left in the queue has to wait. `start` returns None to be called again."""
        for name, started in list(islice(self._queued.items(), _AHEAD)):
            if not started and (started := start(name)):
                self._queued[name] = started
                self._counts["prefetches"] += 1

    def forget(self, name: str) -> None:
        """A fetch that has not begun would now only compete with the load."""
        if started := self._queued.pop(name, None):
            started.cancel()
