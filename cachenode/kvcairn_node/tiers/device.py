"""The device tier: one block of GPU memory, reserved at start, that engines on this host may map."""

import contextlib
import logging
import threading
from collections.abc import Iterable
from typing import Self

from kvcairn.util.sizes import format_size
from kvcairn_kernels import cuda
from kvcairn_node.config import StartError
from kvcairn_node.index.allocation import ranges
from kvcairn_node.tiers.host import Arena

log = logging.getLogger("kvcairn.node")

_BOUNCE_BYTES = 4 << 20
Spans = Iterable[tuple[int, int]]


class Device:
    """The device tier, on the first GPU that CUDA shows. Copies raise OSError if that fails."""

    def __init__(self, size: int, arena: Arena) -> None:
        self.size, self._arena, self._parts = size, arena, contextlib.ExitStack()

    def open(self) -> Self:
        """Reserve the memory, and register the arena with CUDA. Raises StartError."""
        size, arena = self.size, self._arena
        try:
            self._gpu = cuda.gpu(0)
            if size > (free := self._gpu.free_bytes()):
                raise StartError(
                    f"--device-memory {format_size(size)} is more than the {format_size(free)} "
                    "free on the device"
                )
            self._memory = self._gpu.allocate(size)
            self._bounce, self._bouncing = self._gpu.allocate_pinned(_BOUNCE_BYTES), threading.Lock()
            self._bounce_stream = self.stream()
            for piece in cuda.registered_pieces(arena.address, arena.size):
                self._parts.enter_context(contextlib.closing(self._gpu.register(*piece)))
        except cuda.DeviceError as error:
            raise StartError(f"--device-memory: there is no working CUDA device: {error}") from error
        return self

    def stream(self) -> cuda.Stream:
        return cuda.Stream(self._gpu)

    def export(self) -> bytes:
        try:
            return self._gpu.export(self._memory)
        except cuda.DeviceError as error:
            log.warning(
                "engines cannot map the device tier, and will read it through the host tier: %s", error
            )
            return b""

    def queue(self, stream: cuda.Stream, own: Spans, in_arena: Spans, to_device: bool) -> None:
        """Copy between pieces of the device tier and pieces of the arena that are cut differently."""
        pieces, start = list(in_arena), 0
        for place, size in own:
            place, start = place + self._memory.value, start + size
            for offset, length in ranges.cut(pieces, [(start - size, size)]):
                stream.copy(self._arena.address + offset, place, length, to_device)
                place += length

    def read(self, own: Spans, memory: list[memoryview]) -> None:
        """Copy to plain memory, for what leaves the node and must not push anything out of the host tier."""
        (target,) = memory
        with self._bouncing:
            for place, size in own:
                for offset in range(0, size, _BOUNCE_BYTES):
                    length = min(_BOUNCE_BYTES, size - offset)
                    source = self._memory.value + place + offset
                    self._bounce_stream.copy(self._bounce.ctypes.data, source, length, to_device=False)
                    self._bounce_stream.wait()
                    target[:length] = self._bounce.data[:length]
                    target = target[length:]

    def close(self) -> None:
        self._parts.close()
