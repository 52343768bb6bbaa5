"""A tier's space, cut into fixed extents and handed out in runs."""

import struct
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeAlias

EXTENT_BYTES = 4096

# Packed (first extent, count) pairs: bytes are small, and the garbage collector ignores them.
Runs: TypeAlias = bytes
RUN = struct.Struct("<II")

_SIZE_CLASSES = 33


def extents_for(size: int) -> int:
    """The extents that an entry takes.

    Even an empty one takes one, so that bytes bound the number of entries too.
    """
    return -(-size // EXTENT_BYTES) or 1


def padded(size: int) -> int:
    """The size in whole extents, which direct I/O needs."""
    return extents_for(size) * EXTENT_BYTES


def spans(runs: Runs, size: int) -> Iterator[tuple[int, int]]:
    """The (offset, length) in bytes of each piece of an entry."""
    for first, count in RUN.iter_unpack(runs):
        length = min(size, count * EXTENT_BYTES)
        yield first * EXTENT_BYTES, length
        size -= length


class Extents:
    """The allocator of one tier.

    An entry gets one run where one fits, and several otherwise, so no free extent is ever unusable.
    """

    def __init__(self, capacity: int, used: Iterable[tuple[int, int]] = (), start: int = 0) -> None:
        self.capacity = capacity
        self.free = 0
        # Free runs by the bit length of their count, each as {first: count}, and by their end.
        self._by_size: list[dict[int, int]] = [{} for _ in range(_SIZE_CLASSES)]
        self._end_of: dict[int, int] = {}
        self._first_of: dict[int, int] = {}
        at = start
        for first, count in [*sorted(used), (start + capacity, 0)]:
            self._add(at, first)
            at = first + count

    def take(self, count: int, max_runs: int = 1 << 32) -> Runs | None:
        if count > self.free:
            return None
        runs: list[bytes] = []
        while count and len(runs) < max_runs:
            first = self._choose(count)
            end = self._remove(first)
            taken = min(count, end - first)
            self._add(first + taken, end)
            runs.append(RUN.pack(first, taken))
            count -= taken
        if count:
            self.give_back(b"".join(runs))
            return None
        return b"".join(runs)

    def take_each(self, count: int, most: int) -> list[Runs]:
        """Take so many extents for each of as many entries as there is room for, up to `most`."""
        taken: list[Runs] = []
        while len(taken) < most and count <= self.free:
            first = self._choose(count)
            if whole := min(most - len(taken), (self._end_of[first] - first) // count):
                self._add(first + whole * count, self._remove(first))
                taken += [RUN.pack(first + number * count, count) for number in range(whole)]
            elif runs := self.take(count):
                taken.append(runs)
        return taken

    def free_runs(self) -> Runs:
        return b"".join(RUN.pack(first, end - first) for first, end in self._end_of.items())

    def give_back(self, runs: Runs) -> None:
        start = end = 0
        for first, count in RUN.iter_unpack(runs):
            if first != end:
                self._join(start, end)
                start = first
            end = first + count
        self._join(start, end)

    def _join(self, first: int, end: int) -> None:
        if first < end:
            if end in self._end_of:
                end = self._remove(end)
            if first in self._first_of:
                first = self._first_of[first]
                self._remove(first)
            self._add(first, end)

    def _choose(self, count: int) -> int:
        """A small run that is large enough, or else one of the largest."""
        own_class = count.bit_length()
        for size_class in self._by_size[own_class:]:
            if size_class:
                for first, length in islice(reversed(size_class.items()), 8):
                    if length >= count:
                        return first
        return next(next(reversed(runs)) for runs in self._by_size[own_class::-1] if runs)

    def _add(self, first: int, end: int) -> None:
        if first < end:
            self._by_size[(end - first).bit_length()][first] = end - first
            self._end_of[first] = end
            self._first_of[end] = first
            self.free += end - first

    def _remove(self, first: int) -> int:
        end = self._end_of.pop(first)
        del self._first_of[end], self._by_size[(end - first).bit_length()][first]
        self.free -= end - first
        return end
