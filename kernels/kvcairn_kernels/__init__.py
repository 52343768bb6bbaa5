"""Move and checksum bytes. Private to kvcairn.

A table of slices is an int64 array with one (address, rows, row bytes, stride) for each slice. The addresses
are raw: whoever builds a table keeps its memory alive. The table is gone through once for each row of `sums`,
that is for each page, and each time a slice starts where its rows last ended. Slices are handled in order,
and each one's CRC-32C goes to its place in `sums`, so a slice may point at the sums of those before it.
Spans are int64 pairs of (offset, length) in a packed buffer.
"""

import ctypes
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcairn_kernels._cpu import (
    chain_keys,
    checksum,
    crc32c,
    gather,
    instruction_sets,
    receive,
    scatter,
    send,
    use,
)

__all__ = [
    "NO_SUMS",
    "Slices",
    "Sums",
    "chain_keys",
    "checksum",
    "crc32c",
    "from_page",
    "gather",
    "instruction_sets",
    "receive",
    "scatter",
    "send",
    "slice_of",
    "span_of",
    "use",
    "views_of",
]

Slices: TypeAlias = NDArray[np.int64]
Sums: TypeAlias = NDArray[np.uint32]

NO_SUMS: Sums = np.empty(0, np.uint32)

_WRITABLE = 0x200  # PyBUF_WRITE
_view = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_ssize_t, ctypes.c_int)(
    ("PyMemoryView_FromMemory", ctypes.pythonapi)
)


def slice_of(array: NDArray[Any]) -> Slices:
    """A table whose one slice is this contiguous array."""
    return np.array([[array.ctypes.data, 1, array.nbytes, array.nbytes]], np.int64)


def span_of(array: NDArray[Any]) -> NDArray[np.int64]:
    return np.array([0, array.nbytes], np.int64)


def from_page(slices: Slices, page: int) -> Slices:
    """The same table, starting that many pages on."""
    table = slices.copy()
    table[:, 0] += page * table[:, 1] * table[:, 3]
    return table


def views_of(slices: Slices) -> Iterator[memoryview]:
    """The memory of contiguous slices."""
    for address, rows, row_bytes, _ in slices.tolist():
        yield _view(address, rows * row_bytes, _WRITABLE)
