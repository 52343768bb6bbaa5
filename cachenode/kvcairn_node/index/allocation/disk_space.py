"""Room on the disk."""

import heapq

from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, Extents, Runs, extents_for

# A header has room for this many runs. An entry with more gets one last extent, which lists them all.
RUNS_IN_HEADER = 8
MAX_RUNS = EXTENT_BYTES // RUN.size


class DiskSpace:
    """The disk's extents, and the slots of its table of headers."""

    def __init__(self, extents: Extents, slots: int, used_slots: set[int]) -> None:
        self.extents = extents
        self.slots = slots
        self.stale_slots: list[int] = []  # To be erased before anything more is written.
        self.stale_runs: list[Runs] = []  # Theirs.
        self._next_slot = max(used_slots, default=-1) + 1
        self._free_slots = [slot for slot in range(self._next_slot) if slot not in used_slots]

    def take(self, size: int) -> tuple[int, Runs] | None:
        if not self._free_slots and self._next_slot >= self.slots:
            return None
        runs = self.extents.take(extents_for(size), MAX_RUNS - 1)
        if runs and len(runs) > RUNS_IN_HEADER * RUN.size:
            listing = self.extents.take(1)
            if not listing:
                self.extents.give_back(runs)
            runs = listing and runs + listing
        if runs is None:
            return None
        if self._free_slots:
            return heapq.heappop(self._free_slots), runs
        self._next_slot += 1
        return self._next_slot - 1, runs

    def give_back(self, slot: int, runs: Runs) -> None:
        self.extents.give_back(runs)
        self.stale_slots.append(slot)
        self.stale_runs.append(runs)
        heapq.heappush(self._free_slots, slot)
