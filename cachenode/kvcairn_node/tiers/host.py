"""The host tier: one block of memory, reserved at start, that clients on this host may map."""

import contextlib
import logging
import os
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from kvcairn.util.sizes import format_size
from kvcairn_kernels.mapping import map_to_write, reserve
from kvcairn_kernels.mover import Spans, locate
from kvcairn_node.config import StartError
from kvcairn_node.index.allocation.extents import Runs
from kvcairn_node.tiers.locality import prefer

log = logging.getLogger("kvcairn.node")

HUGE_PAGES = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
CGROUP = Path("/sys/fs/cgroup")
_HUGE_PAGE = 2 << 20  # Clients map the arena at an address that suits no larger ones.
_FLAGS = os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING


def _available_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) << 10
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


def available_huge_bytes() -> int:
    """Of the huge pages that the machine has set aside, what is free and within this container's limit."""
    try:
        free, promised = (int((HUGE_PAGES / f"{n}_hugepages").read_text()) for n in ("free", "resv"))
    except (OSError, ValueError):
        return 0
    available = (free - promised) * _HUGE_PAGE
    for limit in ("hugetlb.2MB.max", "hugetlb/hugetlb.2MB.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int((CGROUP / limit).read_text()))
    return available


def _in_huge_pages(size: int) -> tuple[int, memoryview] | None:
    """A file of such pages, and its mapping. It takes them all now: a page refused later would be SIGBUS."""
    if (whole := -(-size // _HUGE_PAGE) * _HUGE_PAGE) > available_huge_bytes():
        return None
    try:
        with contextlib.ExitStack() as on_failure:
            file = os.memfd_create("kvcairn-arena", _FLAGS | os.MFD_HUGETLB | os.MFD_HUGE_2MB)
            on_failure.callback(os.close, file)
            os.posix_fallocate(file, 0, whole)
            view = map_to_write(file, whole)[:size]
            on_failure.pop_all()
    except OSError as error:
        log.info("the host tier does without reserved huge pages: %s", error.strerror)
        return None
    log.info("the host tier is in reserved huge pages")
    return file, view


@contextlib.contextmanager
def _as_start_error(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"cannot reserve {format_size(size)} of host memory: {error.strerror}") from error


def _in_usual_pages(size: int) -> tuple[int, memoryview]:
    # Past this the kernel would not refuse the memory; it would kill something.
    if size > (available := _available_memory()):
        raise StartError(
            f"--host-memory {format_size(size)} is more than the {format_size(available)} available here"
        )
    with _as_start_error(size):
        file = os.memfd_create("kvcairn-arena", _FLAGS)
        return file, map_to_write(file, size)


def _thread_on(numa_node: int | None) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "reserve", prefer, (numa_node,))


class Arena:
    """The host tier's memory."""

    def __init__(self, file: int, view: memoryview) -> None:
        self.file, self._view, self.size = file, view, len(view)
        self._numa_node: int | None = None
        self.address = np.frombuffer(view, np.uint8).ctypes.data

    @classmethod
    def create(cls, size: int, numa_node: int | None = None, may_be_huge: bool = False) -> Self:
        """Map so many bytes, which `reserving` then backs with memory. Raises StartError."""
        with _thread_on(numa_node) as thread:
            huge = thread.submit(_in_huge_pages, size).result() if may_be_huge else None
        arena = cls(*(huge or _in_usual_pages(size)))
        arena._numa_node = numa_node
        return arena

    @contextlib.contextmanager
    def reserving(self) -> Iterator[None]:
        """Back the arena with memory while the block runs. It can be used afterwards."""
        with _thread_on(self._numa_node) as thread:
            reserved = thread.submit(reserve, self.file, self._view)
            yield
        with _as_start_error(self.size):
            reserved.result()

    def views(self, spans: Iterable[tuple[int, int]]) -> list[memoryview]:
        return [self._view[offset : offset + length] for offset, length in spans]

    def locate(self, places: list[Runs], entry_bytes: int, ranges: Spans) -> Spans:
        return locate(b"".join(places), entry_bytes, range(len(places)), ranges, self.size)

    def addresses(self, spans: Spans) -> Spans:
        return np.add(spans, (self.address, 0), dtype=np.int64)

    def close(self) -> None:
        """The memory itself goes with the last thread that uses it."""
        os.close(self.file)
