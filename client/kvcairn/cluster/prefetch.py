"""Fetching ahead: a sequence goes to the host tier that is nearest to an engine, while its request waits."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.lookup import Lookup
from kvcairn.cluster.peer import Peer
from kvcairn.cluster.placement import for_a_new_conversation, writable_peers
from kvcairn.cluster.search import nearest
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire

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
    """Runs fetches in the background, a few at a time."""

    def __init__(self) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, "kvcairn-prefetch")
        self._room = threading.Semaphore(MAX_WAITING)

    def submit(self, fetch: Callable[[], int]) -> Future[int] | None:
        """Returns None if too many are waiting, or after `close`."""

        def run() -> int:
            try:
                return fetch()
            except OSError:
                return 0
            finally:
                self._room.release()

        if not self._room.acquire(blocking=False):
            return None
        try:
            future = self._threads.submit(run)
        except RuntimeError:
            return None
        future.add_done_callback(lambda done: self._room.release() if done.cancelled() else None)
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False)
