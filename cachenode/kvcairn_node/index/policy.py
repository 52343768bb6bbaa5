"""Which entry goes first. A policy only ranks; whether an entry may go at all is decided elsewhere."""

import heapq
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
        for clock, entry in enumerate(reversed(chain), self._clock + 1):
            self._last_use[entry] = clock
        self._clock += len(chain)

    def supersede(self, checkpoint: int) -> None:
        if self._last_use[checkpoint] > 0:
            self._last_use[checkpoint] -= self._SUPERSEDED

    def rank(self, entry: int) -> int:
        return self._last_use[entry]


class Victims:
    """The entries that may leave one place, in a policy's order.

    The heap is corrected only when it is read, so a touch costs nothing here. Its owner must `offer` an entry
    whenever that may have become able to leave.
    """

    def __init__(self, tree: Tree, policy: Policy, may_leave: Callable[[int], bool]) -> None:
        self._rank = policy.rank
        self._may_leave = may_leave
        self._heap: list[int] = []
        self._queued = tree.numbers("b")
        self._queued_rank = tree.numbers("q")

    def offer(self, entry: int) -> None:
        if not self._may_leave(entry):
            return
        rank = self._rank(entry)
        if not self._queued[entry] or rank < self._queued_rank[entry]:
            self._queued[entry], self._queued_rank[entry] = True, rank
            heapq.heappush(self._heap, rank << _ID_BITS | entry)

    def first(self) -> int:
        while self._heap:
            rank, entry = divmod(self._heap[0], 1 << _ID_BITS)
            current = self._queued[entry] and self._queued_rank[entry] == rank
            if current and self._may_leave(entry) and self._rank(entry) == rank:
                return entry
            heapq.heappop(self._heap)
            if current:
                self._queued[entry] = False
                self.offer(entry)
        return NONE
