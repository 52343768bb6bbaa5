"""Compressed entries, to and from memory that direct I/O takes."""

import contextlib
import mmap

from kvcairn.protocol import compression
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, padded

# Each reader has room for one compressed entry beside the host tier, so larger ones stay as they are.
MOST_PACKED_BYTES = 32 << 20
_GROWTH_BYTES = 4 << 20


class Scratch:
    """One thread's aligned memory, which grows to the most that it has been asked for."""

    def __init__(self) -> None:
        self._memory = memoryview(b"")

    def take(self, size: int) -> memoryview:
        if size > len(self._memory):
            memory = mmap.mmap(-1, size + -size % _GROWTH_BYTES, mmap.MAP_PRIVATE)
            with contextlib.suppress(OSError):  # A read into huge pages is one request to the disk.
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._memory = memoryview(memory)
        return self._memory[:size]


def pack(entry: list[memoryview], room: memoryview) -> int:
    """Compress an entry into `room`, which has its extents. Returns its size, or 0 unless it frees one."""
    size = compression.compress_into(entry[0] if len(entry) == 1 else b"".join(entry), room[:-EXTENT_BYTES])
    # The rest of its last extent is written too, and must not preserve what has expired.
    room[size : padded(size)] = bytes(padded(size) - size)
    return size


def unpack(packed: memoryview, entry: list[memoryview]) -> None:
    """Fill the entry's pieces of memory. Raises DamagedBlock."""
    if len(entry) == 1:
        compression.decompress_into(packed, entry[0])
        return
    compression.decompress_into(packed, whole := memoryview(bytearray(sum(map(len, entry)))))
    for piece in entry:
        piece[:], whole = whole[: len(piece)], whole[len(piece) :]
