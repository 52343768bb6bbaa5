"""Which entry goes first. A policy only ranks; whether an entry may go at all is decided elsewhere."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from kvcairn_node.index.tree import NONE, Tree

_ID_BITS = 32


class Policy(Protocol):
    def touch(self, chain: Sequence[int]) -> None:
        """These entries of one sequence, first page first, were just stored or matched."""

    def supersede(self, checkpoint: int) -> None:
        """Its conversation has moved on. Only this call may lower a rank."""

    def rank(self, entry: int) -> int:
        """The lowest goes first."""


class LeastRecentlyUsed:
    _SUPERSEDED = 1 << 60

    def __init__(self, tree: Tree) -> None:
        self._last_use = tree.numbers("q")
        self._clock = 0

    def touch(self, chain: Sequence[int]) -> None:
        # A sequence loses its end before its start.
        self._clock += len(chain)
        last_use = self._last_use
        for entry, clock in zip(chain, range(self._clock, 0, -1), strict=False):
            last_use[entry] = clock

    def supersede(self, checkpoint: int) -> None:
        if self._last_use[checkpoint] > 0:
            self._last_use[checkpoint] -= self._SUPERSEDED

    def rank(self, entry: int) -> int:
        return self._last_use[entry]


class Victims:
    """The entries that may leave one place, for each owner, in a policy's order.

    The heaps are corrected only when they are read, so a touch costs nothing here. An entry must be offered
    whenever it may have become able to leave.
    """

    def __init__(
        self, tree: Tree, policy: Policy, owner: Sequence[int], may_leave: Callable[[int], bool]
    ) -> None:
        self._rank = policy.rank
        self._owner = owner
        self._may_leave = may_leave
        self._heaps: defaultdict[int, list[int]] = defaultdict(list)
        self._queued_for = tree.numbers("i")  # An owner, or 0.
        self._queued_rank = tree.numbers("q")

    def offer(self, entry: int) -> None:
        if not self._may_leave(entry):
            return
        rank, owner = self._rank(entry), self._owner[entry]
        if self._queued_for[entry] != owner or rank < self._queued_rank[entry]:
            self._queued_for[entry], self._queued_rank[entry] = owner, rank
            heapq.heappush(self._heaps[owner], rank << _ID_BITS | entry)

    def first(self, owner: int) -> int:
        heap = self._heaps[owner]
        while heap:
            rank, entry = divmod(heap[0], 1 << _ID_BITS)
            current = self._queued_for[entry] == owner and self._queued_rank[entry] == rank
            if (
                current
                and self._owner[entry] == owner
                and self._may_leave(entry)
                and self._rank(entry) == rank
            ):
                return entry
            heapq.heappop(heap)
            if current:
                self._queued_for[entry] = 0
                self.offer(entry)
        return NONE

    def first_of_all(self, allowed: Callable[[int], bool]) -> int:
        firsts = [entry for entry in map(self.first, list(self._heaps)) if entry != NONE and allowed(entry)]
        return min(firsts, key=self._rank, default=NONE)
