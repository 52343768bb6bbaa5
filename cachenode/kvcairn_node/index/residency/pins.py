"""A pin keeps a sequence findable for its tenant. Each call costs only the entries that it changes."""

import math

from kvcairn.protocol.messages import MAX_PIN_SECONDS
from kvcairn_node.index.allocation.extents import extents_for
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.shares import Shares
from kvcairn_node.index.residency.residency import Residency
from kvcairn_node.index.tree import NONE, Tree


class Pins:
    """The pinned sequences, and when each pin ends."""

    def __init__(self, tree: Tree, residency: Residency, shares: Shares) -> None:
        self.until: dict[int, float] = {}  # On the monotonic clock.
        self._tree = tree
        self._residency = residency
        self._shares = shares
        self._reasons: dict[int, int] = {}  # For an entry's being pinned: its own pin, and each pinned child.
        self._first_end = math.inf

    def check_room(self, entry: int) -> None:
        if entry in self.until:
            return
        shares, share = self._shares, self._shares.of(entry)
        if shares.pins.room(share.tenant) <= 0:
            raise Gone(f"the tenant has its limit of {shares.pins.limit(share.tenant)} pins on this node")
        pinned = share.pinned
        if share.quota is None:
            pinned = sum(each.pinned for each in shares.by_tenant.values() if each.quota is None)
        while entry not in self._reasons and self._tree.parent[entry] != NONE:
            pinned, entry = pinned + extents_for(self._tree.size[entry]), self._tree.parent[entry]
        # A tenant that had pinned all its room could store nothing more.
        if pinned > shares.room_of(share) // 2:
            raise Gone("pins may take half of a tenant's room, and this one would pass that")

    def pin(self, entry: int, until: float) -> None:
        if entry not in self.until:
            self._count(entry, 1)
            self._residency.hold(entry)
            self._residency.save(entry)
        self.until[entry], self._first_end = until, min(until, self._first_end)

    def unpin(self, entry: int) -> None:
        if entry in self.until:
            self.forget(entry)
            self._residency.unhold(entry)

    def forget(self, entry: int) -> None:
        """End the pin of an entry that is about to leave the tree."""
        del self.until[entry]
        self._count(entry, -1)

    def seconds_left(self, entry: int, now: float) -> float:
        return min(max(0.0, self.until.get(entry, now) - now), MAX_PIN_SECONDS)

    def expire(self, now: float) -> None:
        if now >= self._first_end:
            for entry in [entry for entry, until in self.until.items() if until <= now]:
                self.unpin(entry)
            self._first_end = min(self.until.values(), default=math.inf)

    def _count(self, entry: int, change: int) -> None:
        share, tree = self._shares.of(entry), self._tree
        self._shares.pins.add(share.tenant, change)
        while tree.parent[entry] != NONE:
            before = self._reasons.pop(entry, 0)
            if before + change:
                self._reasons[entry] = before + change
                if before:
                    return
            share.pinned += change * extents_for(tree.size[entry])
            entry = tree.parent[entry]
