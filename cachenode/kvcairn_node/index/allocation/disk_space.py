"""Room on the disks. Their extents are numbered one disk after the other, and so are their slots."""

import heapq
from collections.abc import Sequence

from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, Extents, Runs, extents_for

# A header has room for this many runs. An entry with more gets one last extent, which lists them all.
RUNS_IN_HEADER = 8
MAX_RUNS = EXTENT_BYTES // RUN.size
# The disks take turns, each for about one large read, so that one load keeps all of them busy.
TURN_BYTES = 4 << 20


class DiskExtents:
    """The allocators of all the disks, as one."""

    def __init__(self, disks: list[Extents]) -> None:
        self.disks = disks
        self.capacity = sum(disk.capacity for disk in disks)

    @property
    def free(self) -> int:
        return sum(disk.free for disk in self.disks)

    def free_runs(self) -> Runs:
        return b"".join(disk.free_runs() for disk in self.disks)


class DiskSpace:
    """The disks' extents, and the slots of their tables of headers. An entry lies whole on one disk."""

    def __init__(self, disks: int, extents: int, slots: int, used: Sequence[tuple[int, Runs]]) -> None:
        """`extents` and `slots` are those of all the disks together. `used` are slots with their runs."""
        self.slots = slots
        self.extents_each, self._slots_each = extents // disks, slots // disks
        self.stale_slots: list[int] = []  # To be erased before anything more is written.
        self.stale_runs: list[Runs] = []  # Theirs.
        self._turn = self._bytes_in_turn = 0
        self._next_slot: list[int] = []
        self._free_slots: list[list[int]] = []
        allocators = []
        for disk in range(disks):
            first_slot = disk * self._slots_each
            taken = {slot: runs for slot, runs in used if first_slot <= slot < first_slot + self._slots_each}
            in_use = RUN.iter_unpack(b"".join(taken.values()))
            allocators.append(Extents(self.extents_each, in_use, start=disk * self.extents_each))
            self._next_slot.append(max(taken, default=first_slot - 1) + 1)
            self._free_slots.append([s for s in range(first_slot, self._next_slot[disk]) if s not in taken])
        self.extents = DiskExtents(allocators)

    def take(self, size: int) -> tuple[int, Runs] | None:
        """A slot and extents on the disk whose turn it is, or else on the next that has room."""
        for _ in self._next_slot:
            place = self._take_from(self._turn, size)
            self._bytes_in_turn += size
            if not place or self._bytes_in_turn >= TURN_BYTES:
                self._turn, self._bytes_in_turn = (self._turn + 1) % len(self._next_slot), 0
            if place:
                return place
        return None

    def _take_from(self, disk: int, size: int) -> tuple[int, Runs] | None:
        extents, free_slots = self.extents.disks[disk], self._free_slots[disk]
        if not free_slots and self._next_slot[disk] >= (disk + 1) * self._slots_each:
            return None
        runs = extents.take(extents_for(size), MAX_RUNS - 1)
        if runs and len(runs) > RUNS_IN_HEADER * RUN.size:
            listing = extents.take(1)
            if not listing:
                extents.give_back(runs)
            runs = listing and runs + listing
        if runs is None:
            return None
        if free_slots:
            return heapq.heappop(free_slots), runs
        self._next_slot[disk] += 1
        return self._next_slot[disk] - 1, runs

    def give_back(self, slot: int, runs: Runs) -> None:
        disk = slot // self._slots_each
        self.extents.disks[disk].give_back(runs)
        self.stale_slots.append(slot)
        self.stale_runs.append(runs)
        heapq.heappush(self._free_slots[disk], slot)
