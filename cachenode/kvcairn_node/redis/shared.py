"""A node's use of Redis, and the background work that keeps it true."""

import contextlib
import time

from kvcairn_node.index.leases import Gone, Leases
from kvcairn_node.index.tree import NONE
from kvcairn_node.metrics import Metrics
from kvcairn_node.redis.directory import Directory, listing
from kvcairn_node.redis.link import Link, RedisFailed
from kvcairn_node.redis.tier import Entry, Tier
from kvcairn_node.storage.export import End, parcel_of
from kvcairn_node.storage.storage import Storage


class SharedRedis:
    def __init__(
        self, link: Link, storage: Storage, incarnation: str, lease_seconds: float, metrics: Metrics
    ) -> None:
        self.link = link
        self.directory = Directory(link, storage, incarnation)
        self.tier = Tier(link, storage.purges, metrics)
        # They hold nothing in Redis, only what a match found there. The index's lock guards them.
        self.leases = Leases[list[Entry]](lease_seconds, storage.shares.leases)
        self._storage = storage

    def keep_connected(self) -> None:
        self.link.mend()
        with self._storage.locked() as index:
            index.outbox.works = self.link.up
            self.leases.expire(time.monotonic())

    def copy_next(self, wait_seconds: float) -> None:
        """Write one sequence behind, if one is waiting or comes."""
        if not self._storage.wait_for_outbox(wait_seconds):
            return
        with self._storage.locked() as index:
            if (entry := index.outbox.take()) == NONE:
                return
            end = End(entry, index.tree.generation[entry])
        try:
            with contextlib.suppress(Gone, RedisFailed):
                self.copy(end)
        finally:
            with self._storage.locked() as index:
                index.outbox.works = self.link.up
                index.outbox.done(again=not self.link.up)

    def copy(self, end: End) -> None:
        with parcel_of(self._storage, end) as parcel:
            self.tier.write(parcel)
            with self._storage.locked() as index:
                commands = listing(index, end, "")
        self.link.run(commands)
        self.link.error = ""  # If it was full, it no longer is.
