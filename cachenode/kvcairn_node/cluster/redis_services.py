"""What nodes share through Redis besides KV: the directory, and the purge rules."""

import math
from collections.abc import Callable

from kvcairn_node.cluster.directory import Directory
from kvcairn_node.cluster.shared_rules import SharedRules
from kvcairn_node.storage.export import End, ends
from kvcairn_node.storage.purging import Purging
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.redis.link import RedisLink
from kvcairn_node.tiers.redis.tier import RedisTier
from kvcairn_node.tiers.shared import SharedTier, TierFailed


class RedisServices:
    """A node's directory and rules in Redis, and the background work that restores what Redis loses."""

    def __init__(
        self, link: RedisLink, tier: SharedTier, storage: Storage, purging: Purging, incarnation: str
    ) -> None:
        self.link = link
        self.directory = Directory(link, storage, incarnation)
        self.rules = SharedRules(link, tier, storage.purges, purging)
        self.shares = next(part.shares for part in tier.parts if isinstance(part, RedisTier))
        self._storage, self._has_other_tier = storage, len(tier.parts) > 1
        self._terms: list[bytes] = []

    def note_copy(self, end: End) -> None:
        """List a sequence that has gone to the shared tier. Raises TierFailed if none would find it."""
        try:
            self.directory.add_to_tier(end)
        except TierFailed:
            if not self._has_other_tier:
                raise

    def keep_connected(self) -> None:
        self.link.keep_connected()
        self._terms = self._terms or self.link.terms

    def repair(self, stopping: Callable[[], bool]) -> None:
        """List and copy again what Redis may have lost, and audit the tenants' shares."""
        self.directory.keep_listed(stopping)
        if self.link.up and self._terms != (terms := self.link.terms):
            self._terms = terms
            self._offer_objects()
        if self.shares:
            self.shares.audit()

    def _offer_objects(self) -> None:
        """Queue the most valuable objects again, since a new term voids them. Others go when next used."""
        with self._storage.locked() as index:
            index.outbox.doubt_all()
        room = (self.link.max_bytes or math.inf) / 2
        for entry, generation in ends(self._storage):
            with self._storage.locked() as index:
                if index.tree.is_current(entry, generation) and index.space_of(entry).space.objects:
                    if (room := room - index.tree.size[entry]) < 0:
                        return
                    index.outbox.consider(entry, index.conversations.hits(entry))
