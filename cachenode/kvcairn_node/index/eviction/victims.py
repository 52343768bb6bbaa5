"""The entries that may leave one place, for each owner, in a policy's order."""

import heapq
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from kvcairn_node.index.eviction.policy import Policy
from kvcairn_node.index.tree import NONE, Tree

_ID_BITS, _GRADE_BITS = 32, 11
_STRIDE = 2654435761  # A prime, which scatters the probes.


def _remove(heap: list[int], at: int) -> None:
    while at:
        heap[at] = heap[(at - 1) // 2]
        at = (at - 1) // 2
    heapq.heappop(heap)


class Victims:
    """The candidates for eviction from one place, with a heap by age for each owner and grade.

    The heaps are corrected only when they are read, so a touch costs nothing here. An entry must be offered
    whenever it may have become able to leave.
    """

    def __init__(
        self, tree: Tree, policy: Policy, owner: Sequence[int], may_leave: Callable[[int], bool]
    ) -> None:
        self._policy = policy
        self._owner = owner
        self._may_leave = may_leave
        self._heaps: defaultdict[int, dict[int, list[int]]] = defaultdict(dict)
        self._tree = tree
        self._probes = 0
        self._last = (0, 0, 0)  # The owner, grade and tick of the last victim.

    # These take memory only once they are used, which they never are for a tier that is not there.
    @cached_property
    def _queued_in(self) -> "array[int]":
        """An owner and a grade, or 0."""
        return self._tree.numbers("i")

    @cached_property
    def _queued_tick(self) -> "array[int]":
        return self._tree.numbers("q")

    def offer(self, entry: int) -> None:
        if not self._may_leave(entry):
            return
        owner, grade, tick = self._owner[entry], self._policy.grades[entry], self._policy.ticks[entry]
        place = owner << _GRADE_BITS | grade
        if self._queued_in[entry] == place and tick >= self._queued_tick[entry]:
            return
        self._queued_in[entry], self._queued_tick[entry] = place, tick
        heap = self._heaps[owner].setdefault(grade, [])
        # Or a heap that is never read would grow without end. Two tries keep about half of it current.
        for _ in range(2):
            self._probes += _STRIDE
            if heap and not self._is_queued(heap[at := self._probes % len(heap)], place):
                _remove(heap, at)
        heapq.heappush(heap, tick << _ID_BITS | entry)

    def _is_queued(self, item: int, place: int) -> bool:
        tick, entry = divmod(item, 1 << _ID_BITS)
        return self._queued_in[entry] == place and self._queued_tick[entry] == tick

    def first(self, owner: int) -> int:
        heaps, policy = self._heaps[owner], self._policy
        while heaps:
            grade = self._cheapest_grade(owner)
            heap = heaps[grade]
            tick, entry = divmod(heap[0], 1 << _ID_BITS)
            self._last = owner, grade, tick
            queued = self._is_queued(heap[0], owner << _GRADE_BITS | grade)
            current = self._owner[entry], policy.grades[entry], policy.ticks[entry]
            if queued and current == self._last and self._may_leave(entry):
                return entry
            heapq.heappop(heap)
            if not heap:
                del heaps[grade]
            if queued:
                self._queued_in[entry] = 0
                self.offer(entry)
        return NONE

    def _cheapest_grade(self, owner: int) -> int:
        heaps, (last_owner, grade, tick) = self._heaps[owner], self._last
        # A sequence's pages have consecutive ticks and go together, which spares a comparison for each.
        if last_owner == owner and grade in heaps and 0 <= (heaps[grade][0] >> _ID_BITS) - tick <= 1:
            return grade
        rank_of = self._policy.rank_of
        return min(heaps, key=lambda grade: rank_of(grade, heaps[grade][0] >> _ID_BITS))

    def first_of_all(self, allowed: Callable[[int], bool]) -> int:
        firsts = [entry for entry in map(self.first, list(self._heaps)) if entry != NONE and allowed(entry)]
        return firsts[0] if len(firsts) == 1 else min(firsts, key=self._policy.rank, default=NONE)
