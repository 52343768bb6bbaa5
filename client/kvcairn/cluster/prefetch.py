"""Fetching ahead: a sequence goes to the host tier that is nearest to an engine, while its request waits."""

import contextlib
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, wait
from typing import NamedTuple

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.lookup import Lookup
from kvcairn.cluster.peer import Peer
from kvcairn.cluster.placement import for_a_new_conversation, writable_peers
from kvcairn.cluster.search import nearest
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire

log = logging.getLogger("kvcairn")

MAX_WAITING = 256
_THREADS = 2  # They share the disks and the links with the loads, which are more urgent.
_ANSWER_SECONDS = 120.0


class Fetch(NamedTuple):
    """What is to be asked of the `source` so that the `target` has so many tokens in memory."""

    length: int
    tier: str  # Where they are now.
    source: Peer
    target: Peer
    request: wire.Prefetch

    def run(self) -> int:
        """The tokens that the target has in memory afterwards. Raises OSError."""
        if self.source is self.target and self.tier in ("host", "device"):
            return self.length
        return self.source.ask(self.request, wire.Stored, _ANSWER_SECONDS).length


def plan(cluster: Cluster, keys: Keys, deadline: float, zone: str, tenant: str = "") -> Fetch | None:
    """Find the longest hit, and where an engine in that zone should have it. That counts as no use."""
    lookup = Lookup(cluster, keys, deadline, tenant, peek=True).run()
    if not (source := lookup.peer):
        return None
    nearby = nearest(writable_peers(cluster.peers()), zone)
    target = source if source in nearby or not nearby else for_a_new_conversation(nearby, zone)
    if lookup.redis_chain and (status := target.status) and status.redis:  # It can read that itself.
        source = target
    request = wire.Prefetch(
        keys.space, lookup.last_key, target.incarnation, lookup.redis_chain, tenant=tenant
    )
    return Fetch(lookup.leased.length, lookup.leased.tier, source, target, request)


class Prefetcher:
    """Runs fetches in the background, a few at a time.

    Its threads are daemons, unlike a pool's, since an exit would wait minutes for a node that hangs.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._unfinished: set[Future[int]] = set()
        self._waiting: dict[Future[int], Callable[[], int]] = {}
        self._threads = 0
        self._closed = False

    def submit(self, fetch: Callable[[], int]) -> Future[int] | None:
        """Returns None if too many are waiting, or after `close`."""
        future: Future[int] = Future()
        future.add_done_callback(self._forget)
        with self._lock:
            if self._closed or len(self._unfinished) >= MAX_WAITING:
                return None
            if self._threads < _THREADS:
                try:
                    threading.Thread(target=self._work, name="kvcairn-prefetch", daemon=True).start()
                except RuntimeError:  # The interpreter is exiting, or has no more threads.
                    return None
                self._threads += 1
            self._unfinished.add(future)
            self._waiting[future] = fetch
        return future

    def _forget(self, future: Future[int]) -> None:
        with self._lock:
            self._unfinished.discard(future)
            if self._waiting.pop(future, None):  # It was cancelled, and `wait` is to see that.
                future.set_running_or_notify_cancel()

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._waiting:
                    self._threads -= 1
                    return
                fetch = self._waiting.pop(future := next(iter(self._waiting)))
                if not future.set_running_or_notify_cancel():
                    continue
            length = 0
            try:
                with contextlib.suppress(OSError):
                    length = fetch()
            except Exception:
                log.exception("a fetch ahead failed")
            _finish(future, length)

    def close(self, seconds: float = 0.0) -> None:
        """Every fetch that is not over after these seconds gives 0."""
        with self._lock:
            unfinished = list(self._unfinished)
        wait(unfinished, seconds)
        with self._lock:
            self._closed, unfinished = True, list(self._unfinished)
            self._waiting.clear()
        for future in unfinished:
            _finish(future, 0)


def _finish(future: Future[int], length: int) -> None:
    with contextlib.suppress(InvalidStateError):  # It was cancelled, or `close` came first.
        future.set_result(length)
