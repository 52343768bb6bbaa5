"""Shared memory in huge pages, which spare each process most page faults on what it first reads."""

import ctypes
import mmap
import os

import numpy as np

from kvcairn_kernels._native import map_over

_HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE, _MADV_COLLAPSE = 23, 25  # Linux 5.14 and 6.1


def _map_aligned(fd: int, size: int, protection: int) -> memoryview:
    """Map a file at an aligned address, which huge pages need and Python's mmap cannot be given."""
    room = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE, protection)
    start = -np.frombuffer(room, np.uint8).ctypes.data % _HUGE_PAGE
    map_over(memoryview(room)[start : start + size], fd)
    return memoryview(room)[start : start + size]


def map_shared(fd: int) -> memoryview:
    """All of it, for the C code to read and write. The view is read-only, and so is charged to no limit."""
    return _map_aligned(fd, os.fstat(fd).st_size, mmap.PROT_READ)


def map_to_write(fd: int, size: int) -> memoryview:
    """Map an empty memfd, to be given to `reserve` before it is used."""
    os.ftruncate(fd, size)
    return _map_aligned(fd, size, mmap.PROT_READ | mmap.PROT_WRITE)


def reserve(fd: int, memory: memoryview) -> None:
    """Fill it, with huge pages where the kernel can give them. Other threads run meanwhile."""
    address, size = np.frombuffer(memory, np.uint8).ctypes.data, len(memory)
    madvise = ctypes.CDLL(None).madvise  # mmap's own holds the GIL.
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for offset in range(0, size - _HUGE_PAGE + 1, _HUGE_PAGE):
        os.posix_fallocate(fd, offset, 1)  # Only a range that has a page can be collapsed.
        if madvise(address + offset, _HUGE_PAGE, _MADV_COLLAPSE):
            break
    os.posix_fallocate(fd, 0, size)
    madvise(address, size, _MADV_POPULATE_WRITE)
