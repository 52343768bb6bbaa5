"""What is moved, where to, and the CPU's way to move it.

A move takes slices between the caller's memory and their packed form, in which they lie one after another,
and computes each one's CRC-32C on the way. Addresses are raw: whoever builds a table keeps its memory alive.
"""

import ctypes
import enum
import math
import mmap
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcairn_kernels import _native
from kvcairn_kernels._native import range_bytes as range_bytes
from kvcairn_kernels._native import send_file as send_file

_FIELDS = (
    "address first_row rows row_bytes row_stride block_rows block_stride table "
    "item_bytes item_stride interleave"
)
PAGED_SLICE = np.dtype([(name, np.int64) for name in _FIELDS.split()])  # As address.h defines it.
ONE_BLOCK = np.zeros(1, np.int32)

Slices: TypeAlias = NDArray[np.void]
Sums: TypeAlias = NDArray[np.uint32]
Spans: TypeAlias = NDArray[np.int64]  # Rows of (offset, length).

_EXTENT_BYTES = 4096
_WRITABLE = 0x200  # PyBUF_WRITE
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


class Piece(NamedTuple):
    """The same slices of several pages. Moving them fills in `sums`, which is [pages, slices]."""

    slices: Slices
    blocks: NDArray[np.int32]  # These ids are trusted.
    first_page: int
    sums: Sums

    def pages(self, start: int, count: int) -> "Piece":
        return Piece(self.slices, self.blocks, self.first_page + start, self.sums[start : start + count])


# Spans here are of host memory, by address. They are moved as they are, with no checksums.
Pieces: TypeAlias = list[Piece | Spans]


class Reach(enum.IntEnum):
    """Where the packed side is, for a GPU."""

    OUT_OF_REACH = 0
    REGISTERED = 1
    ON_DEVICE = 2


class Packed(NamedTuple):
    """The far side of a move: `spans` from `address`, or a `stripe`, or a `call`, or else a socket."""

    seconds: float  # Then the move ends with TimeoutError.
    address: int = 0
    spans: Spans | None = None
    reach: Reach = Reach.OUT_OF_REACH
    watched: int = -1  # The move ends if this socket's connection does.
    fd: int = -1
    tls: int = 0
    lend: bool = False  # What is sent is not copied, and must stay as it is until the peer has it.
    call: Callable[[int, int], None] | None = None  # Sends or fills the bytes at (address, size).
    stripe: int = 0  # The address of the struct of stripe.h.


def array_slices(table: Any) -> Slices:
    """A slice table for rows of (address, rows, row bytes, stride) in plain arrays.

    Their block ids are `ONE_BLOCK`.
    """
    given = np.asarray(table, np.int64).reshape(-1, 4)
    slices = np.empty((len(given), len(PAGED_SLICE.names or ())), np.int64)
    slices[:] = 0, 0, 0, 0, 0, 1 << 31, 0, 0, 0, 0, 1
    slices[:, [0, 2, 3, 4, 8]] = given[:, [0, 1, 2, 3, 2]]
    return slices.view(PAGED_SLICE)[:, 0]


def piece_of(address: int, size: int) -> Piece:
    """A piece with one slice, which is these contiguous bytes."""
    slices = np.array([(address, 0, 1, size, size, 1 << 31, 0, 0, size, 0, 1)], PAGED_SLICE)
    return Piece(slices, ONE_BLOCK, 0, np.zeros((1, 1), np.uint32))


def span_of(array: NDArray[Any]) -> Spans:
    """A contiguous array's memory."""
    return np.array([[array.ctypes.data, array.nbytes]], np.int64)


def view_of(address: int, size: int) -> memoryview:
    view: memoryview = _view(address, size, _WRITABLE)
    return view


def locate(extents: bytes, entry_bytes: int, entries: range, ranges: Spans, limit: int) -> Spans:
    """Where the ranges of each of these entries lie, in a tier of `limit` bytes. Neighbours are joined.

    `extents` is an extent table: uint32 pairs of (first extent, count), of which each entry in turn takes as
    many as hold its bytes, and at least one. Raises ValueError if the arguments do not fit one another.
    """
    stride = max(_EXTENT_BYTES, entry_bytes + -entry_bytes % _EXTENT_BYTES)
    found = np.empty((len(entries) * len(ranges) + len(extents) // 8, 2), np.int64)
    return found[: _native.locate(extents, stride, entries.start, len(entries), ranges, limit, found)]


def within(spans: Spans, ends: NDArray[np.int64], start: int, size: int) -> Spans:
    """So many bytes from `start` of the joined spans. `ends` are the running sums of their lengths."""
    first, last = np.searchsorted(ends, [start + 1, start + size])
    some, skipped = spans[first : last + 1].copy(), start - (ends[first] - spans[first, 1])
    some[0] += skipped, -skipped
    some[-1, 1] -= ends[last] - (start + size)
    return some


def spans_in(packed: bytes) -> Spans:
    return np.frombuffer(packed, np.int64, len(packed) // 16 * 2).reshape(-1, 2)


class Mover:
    """Moves pieces that are in host memory, for one thread."""

    STAGING_BYTES = 1 << 20  # It stays in the CPU's cache.

    def __init__(self, stagings: int = 1) -> None:
        self.staging: NDArray[np.uint8] = np.empty(stagings * self.STAGING_BYTES, np.uint8)
        self._ring = np.empty(0, np.uint8)

    def ring(self, least_bytes: int) -> tuple[NDArray[np.uint8], Reach]:
        """Memory through which a stripe's lanes pass this mover's bytes."""
        if self._ring.size < least_bytes:  # Mapped, so that it starts on a cache line.
            self._ring = np.frombuffer(mmap.mmap(-1, least_bytes, mmap.MAP_PRIVATE), np.uint8)
        return self._ring[:least_bytes], Reach.OUT_OF_REACH

    def move(self, pieces: Pieces, packed: Packed, gather: bool) -> None:
        """Move pieces to the packed side with `gather`, and otherwise from it.

        Raises OSError if that fails.
        """
        _native.move(pieces, packed, gather, self.staging, b"")

    def read(self, target: NDArray[Any], packed: Packed) -> None:
        """Fill a small contiguous array in host memory."""
        own = span_of(target) if packed.spans is not None else piece_of(target.ctypes.data, target.nbytes)
        _native.move([own], packed, False, self.staging, b"")


# For any thread. It moves plain spans anywhere, and slices to and from memory.
UNSTAGED = Mover(stagings=0)


def memory(array: NDArray[Any]) -> Packed:
    """A contiguous array as the packed side."""
    return Packed(math.inf, 0, span_of(array))
