"""The host tier: one block of memory, reserved at start, that clients on this host may map."""

import contextlib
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


def _available_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) << 10
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


@contextlib.contextmanager
def _as_start_error(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"cannot reserve {format_size(size)} of host memory: {error.strerror}") from error


class Arena:
    """The host tier's memory."""

    def __init__(self, file: int, view: memoryview) -> None:
        self.file, self._view, self.size = file, view, len(view)
        self.address = np.frombuffer(view, np.uint8).ctypes.data

    @classmethod
    def create(cls, size: int) -> Self:
        """Map so many bytes, which `reserving` then backs with memory. Raises StartError."""
        # Past this the kernel would not refuse the memory; it would kill something.
        if size > (available := _available_memory()):
            raise StartError(
                f"--host-memory {format_size(size)} is more than the {format_size(available)} available here"
            )
        with _as_start_error(size):
            file = os.memfd_create("kvcairn-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            return cls(file, map_to_write(file, size))

    @contextlib.contextmanager
    def reserving(self) -> Iterator[None]:
        """Back the arena with memory while the block runs. It can be used afterwards."""
        with ThreadPoolExecutor(1, "reserve") as thread:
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
