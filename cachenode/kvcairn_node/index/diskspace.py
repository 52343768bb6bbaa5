"""Room on the disk."""

import heapq

from kvcairn_node.index.extents import Extents, Runs, extents_for

# A header on disk has room for this many.
MAX_DISK_RUNS = 8


class DiskSpace:
    """The disk's extents, and the slots of its table of headers."""

    def __init__(self, extents: Extents, slots: int, used_slots: set[int]) -> None:
        self.extents = extents
        self.slots = slots
        self.stale_slots: list[int] = []  # To be erased before anything more is written.
        self._next_slot = max(used_slots, default=-1) + 1
        self._free_slots = [slot for slot in range(self._next_slot) if slot not in used_slots]

    def take(self, size: int) -> tuple[int, Runs] | None:
        if not self._free_slots and self._next_slot >= self.slots:
            return None
        runs = self.extents.take(extents_for(size), MAX_DISK_RUNS)
        if runs is None:
            return None
        if self._free_slots:
            return heapq.heappop(self._free_slots), runs
        self._next_slot += 1
        return self._next_slot - 1, runs

    def give_back(self, slot: int, runs: Runs) -> None:
        self.extents.give_back(runs)
        self.stale_slots.append(slot)
        heapq.heappush(self._free_slots, slot)
