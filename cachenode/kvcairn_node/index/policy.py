"""Which entry goes first. A policy only ranks; whether an entry may go at all is decided elsewhere."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

from kvcairn_node.index.tree import NONE, Tree

_ID_BITS = 32


class Policy(Protocol):
    """Times are in seconds, on the index's clock."""

    def touch(self, chain: Sequence[int], now: float) -> None:
        """These entries of one sequence, first page first, were just stored or matched."""

    def backdate(self, chain: Sequence[int], last_use: float) -> None:
        """These came from another node, where they were last used then. It may lower their ranks."""

    def supersede(self, checkpoint: int) -> None:
        """Its conversation has moved on. It may lower its rank."""

    def last_use(self, entry: int) -> float: ...

    def rank(self, entry: int) -> int:
        """The lowest goes first."""


class LeastRecentlyUsed:
    _SUPERSEDED = 1 << 60
    _TICKS_A_SECOND = 10**8

    def __init__(self, tree: Tree) -> None:
        self._ticks = tree.numbers("q")
        self._clock = 0

    def touch(self, chain: Sequence[int], now: float) -> None:
        self._clock = max(self._clock + len(chain), int(now * self._TICKS_A_SECOND))
        self._stamp(chain, self._clock)

    def backdate(self, chain: Sequence[int], last_use: float) -> None:
        self._stamp(chain, max(len(chain), int(last_use * self._TICKS_A_SECOND)))

    def _stamp(self, chain: Sequence[int], first: int) -> None:
        ticks = self._ticks
        # A sequence loses its end before its start.
        for entry, tick in zip(chain, range(first, 0, -1), strict=False):
            ticks[entry] = tick

    def supersede(self, checkpoint: int) -> None:
        if self._ticks[checkpoint] > 0:
            self._ticks[checkpoint] -= self._SUPERSEDED

    def last_use(self, entry: int) -> float:
        return max(0, self._ticks[entry]) / self._TICKS_A_SECOND

    def rank(self, entry: int) -> int:
        return self._ticks[entry]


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
