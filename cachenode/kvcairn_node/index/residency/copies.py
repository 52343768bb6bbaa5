"""Sequences that come from another node or go to one, and the rule that a copy evicts no only copy."""

from collections import Counter
from itertools import islice
from typing import NamedTuple

from kvcairn_node.index.allocation.extents import extents_for
from kvcairn_node.index.eviction.policy import Policy
from kvcairn_node.index.quotas.shares import Share, Shares
from kvcairn_node.index.residency.pins import Pins
from kvcairn_node.index.residency.residency import Residency
from kvcairn_node.index.tree import CHECKPOINT, NONE, PAGE, ROOT, Tree

# One conversation leaves a few checkpoints on a page, and one branch that its template has dropped.
_OWN_CHECKPOINTS, _OWN_BRANCHES = 8, 1


def is_shared(tree: Tree, page: int) -> bool:
    """Whether several conversations branch off at this page."""
    kinds = [tree.kind[child] for child in islice(tree.children(page), _OWN_CHECKPOINTS + _OWN_BRANCHES + 1)]
    return kinds.count(PAGE) > _OWN_BRANCHES or kinds.count(CHECKPOINT) > _OWN_CHECKPOINTS


class _Copy(NamedTuple):
    """A sequence that another node has too."""

    extents: int  # That are on both nodes.
    demoted: list[int]


class Copies:
    """The sequences that another node has too, each by the entry at which it ends."""

    def __init__(self, tree: Tree, policy: Policy, residency: Residency, shares: Shares, pins: Pins) -> None:
        self.ends: dict[int, _Copy] = {}
        self.new: set[int] = set()  # Those for which nobody has looked for another holder.
        self.extents: Counter[str] = Counter()  # By tenant.
        self._tree, self._policy, self._residency = tree, policy, residency
        self._shares, self._pins = shares, pins

    def add(self, end: int, extents: int, arrived: list[int] | None = None) -> None:
        """Mark a sequence as a copy. The entries that `arrived` for it are the first to be evicted."""
        if end not in self.ends:
            self.ends[end] = _Copy(extents, arrived or [])
            self.new.add(end)
            self.extents[self._shares.of(end).tenant] += extents
            self.demote(end)

    def demote(self, end: int) -> None:
        """Give a copy's entries the lowest rank, also after a hit.

        Pages that others have built on stay anyway.
        """
        for entry in self.ends[end].demoted if end in self.ends else ():
            self._policy.supersede(entry)
            self._residency.reconsider(entry)

    def is_old_turn(self, end: int) -> bool:
        """Whether its conversation has moved on.

        A demoted copy has the same rank, but may be all that is left of its conversation.
        """
        return self._policy.is_superseded(end) and not (end in self.ends and end in self.ends[end].demoted)

    def forget(self, end: int) -> list[int]:
        """Take a copy's mark off, and return the entries that were demoted."""
        if not (copy := self.ends.pop(end, None)):
            return []
        self.new.discard(end)
        self.extents[self._shares.of(end).tenant] -= copy.extents
        return copy.demoted

    def keep(self, end: int) -> None:
        """Treat a copy as the only one from now on."""
        self._policy.reinstate(self.forget(end))

    def drop(self, end: int) -> bool:
        """Remove a copy, since another node has it. Returns False while it is being read."""
        if end in self.ends and not self._tree.is_end(end):  # Its conversation has gone on here.
            self.keep(end)
        elif end in self.ends:
            if self._residency.held[end] > (end in self._pins.until):
                return False
            self._residency.remove(self._own_start(end), "moved")
        return True

    def _own_start(self, end: int) -> int:
        """The first of the entries that only this sequence needs."""
        tree = self._tree
        while tree.kind[parent := tree.parent[end]] != ROOT:
            if parent in self._residency.held or tree.has_siblings(end):
                break
            end = parent
        return end

    def conversation(self, end: int) -> tuple[list[int], int]:
        """The ends that belong on one node with this one, and the extents that they free together."""
        tree = self._tree
        while tree.kind[parent := tree.parent[end]] != ROOT and not (
            tree.has_siblings(end) and is_shared(tree, parent)
        ):
            end = parent
        entries = tree.subtree(end)
        if any(entry in self._pins.until or entry in self.ends for entry in entries):
            return [], 0
        return list(filter(tree.is_end, entries)), sum(extents_for(tree.size[entry]) for entry in entries)

    def has_room(self, share: Share, extents: int, entries: int) -> bool:
        """Whether a sequence fits without an eviction.

        One entry and one extent are left, or the next readiness probe would evict a sequence.
        """
        return self._residency.spare(entries + 1) > extents and not _is_past_quota(share, extents)

    def drop_given(self, extents: int, entries: int) -> None:
        """Drop the sequences that have gone to a peer, if room is short.

        What has gone to a peer lingers for lookups, but not in the room that an only copy needs.
        """
        for end in list(self.ends) if self._residency.spare(entries + 1) <= extents else ():
            if end in self.ends and not self.ends[end].demoted:
                self.drop(end)

    def displace(self, share: Share, extents: int, entries: int, last_use: float) -> int:
        """Make room by giving up whole sequences that were used before then. Returns how many are lost.

        What is within its guarantee also takes the place of another tenant's excess that was used since.
        """
        lost, residency = 0, self._residency
        is_guaranteed = not share.excess if share.whole_quota else share.used + extents <= share.guaranteed
        while not self.has_room(share, extents, entries):
            victim = residency.budgets.first_to_go(
                lambda other: is_guaranteed and other is not share and other.excess > 0
            )
            if victim == NONE:
                victim = residency.budgets.first_to_go(
                    lambda other: other is share or (other.excess > 0 and not _is_past_quota(share, extents))
                )
                if victim == NONE or not (self._is_spare(victim) or self._policy.last_use(victim) < last_use):
                    break
            lost += not self._is_spare(victim)
            residency.evictions["disk" if residency.disk else "host"] += 1
            residency.remove(self._own_start(victim), "evicted")
        return lost

    def _is_spare(self, end: int) -> bool:
        return self._policy.is_superseded(end) or end in self.ends


def _is_past_quota(share: Share, extents: int) -> bool:
    """Whether so many more extents would pass the tenant's quota.

    What moves between nodes adds nothing to a quota for the whole cache.
    """
    return share.quota is not None and not share.whole_quota and share.used + extents > share.quota
