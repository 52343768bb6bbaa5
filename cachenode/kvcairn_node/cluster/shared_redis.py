"""A node's use of Redis, and the background work that keeps it true."""

import contextlib
import math
import time
from collections.abc import Callable

from kvcairn_node.cluster.directory import Directory, listing
from kvcairn_node.config import Config
from kvcairn_node.index.leases import Gone, Leases
from kvcairn_node.index.tree import NONE
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.storage.export import End, ends, exporting
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.redis.entries import Entry
from kvcairn_node.tiers.redis.link import RedisFailed, RedisLink
from kvcairn_node.tiers.redis.shares import RedisShares
from kvcairn_node.tiers.redis.tier import RedisTier


class SharedRedis:
    def __init__(
        self, link: RedisLink, storage: Storage, incarnation: str, config: Config, metrics: NodeMetrics
    ) -> None:
        self.link = link
        self.directory = Directory(link, storage, incarnation)
        self.shares = (
            RedisShares(link, storage, incarnation) if config.tenants and config.redis_tier else None
        )
        self.tier = RedisTier(link, storage.purges, metrics, self.shares)
        # They hold nothing in Redis, only what a match found there. The index's lock guards them.
        self.leases = Leases[list[Entry]](config.lease_seconds, storage.shares.leases)
        self._storage = storage
        self._terms: list[bytes] = []

    def keep_connected(self) -> None:
        self.link.keep_connected()
        self.tier.forget_walks()
        self._terms = self._terms or self.link.terms
        with self._storage.locked() as index:
            index.outbox.works = self.link.up
            self.leases.expire(time.monotonic())

    def keep_true(self, stopping: Callable[[], bool]) -> None:
        """Make up for what Redis has lost."""
        self.directory.keep_listed(stopping)
        if self.link.up and self._terms != (terms := self.link.terms):
            self._terms = terms
            self._offer_objects()
        if self.shares:
            self.shares.keep_true()

    def _offer_objects(self) -> None:
        """A new term has voided them. The most valuable are written again now, and others when next used."""
        with self._storage.locked() as index:
            index.outbox.doubt_all()
        room = (self.link.max_bytes or math.inf) / 2
        for entry, generation in ends(self._storage):
            with self._storage.locked() as index:
                if index.tree.is_current(entry, generation) and index.space_of(entry).space.objects:
                    if (room := room - index.tree.size[entry]) < 0:
                        return
                    index.outbox.consider(entry, index.conversations.hits(entry))

    def lease(self, tenant: str, entries: list[Entry]) -> int:
        """0 if there are too many."""
        if self.shares:
            self.shares.note_lease(entries)
        with self._storage.locked():
            return self.leases.grant(tenant, entries, time.monotonic())

    def copy_next(self, wait_seconds: float) -> None:
        """Write one sequence behind, if one is waiting or comes."""
        if not self._storage.wait_for_outbox(wait_seconds):
            return
        with self._storage.locked() as index:
            if (entry := index.outbox.take()) == NONE:
                return
            end = End(entry, index.tree.generation[entry])
        terms = self.link.terms
        try:
            with contextlib.suppress(Gone, RedisFailed):
                self.copy(end)
        finally:
            with self._storage.locked() as index:
                index.outbox.works = self.link.up
                index.outbox.done(again=not self.link.up or self.link.terms != terms)

    def copy(self, end: End) -> None:
        with exporting(self._storage, end) as export:
            is_whole = self.tier.write(export)
            with self._storage.locked() as index:
                commands = listing(index, end, "")
        self.link.run(commands)
        if not is_whole:
            raise Gone("it is larger than its tenant's share of Redis")
