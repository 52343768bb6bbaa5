"""Moving pieces that are in a GPU's memory. gpu.c does the work, with what is set up here."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcairn_kernels import _native, cuda
from kvcairn_kernels._native import GPU_CONTROL_BYTES, GPU_ORDER_AT, GPU_REGISTERS_AT, GPU_SLOTS
from kvcairn_kernels.mover import Mover, Packed, Pieces, Reach, piece_of

_CALLS = "cuMemcpyAsync cuGraphLaunch cuEventRecord cuStreamWaitEvent cuEventSynchronize cuStreamSynchronize"


class GpuMover(Mover):
    """Moves pieces that are on a GPU, for one thread.

    It takes all its memory at once, since later the engine may have left none.
    """

    SLOT_BYTES = 16 << 20
    # On an H100 the copy engine reaches 37 GB/s in pieces of 256 KiB, and 49 in pieces of 1 MiB.
    LEAST_COPY_BYTES = 512 << 10
    # Blocks of the kernel, each of which fills a multiprocessor. A few keep up with the bus. Within the
    # device more are done sooner, and so delay the engine's own kernels less. The engine always keeps half.
    BUS_BLOCKS, DEVICE_BLOCKS = 8, 64
    _LANDING_BYTES = 4 << 20  # The checksums of 128,000 tokens of Llama-3-8B.

    def __init__(self, device: cuda.Gpu) -> None:
        super().__init__()
        self.device = device
        size = self.SLOT_BYTES + GPU_CONTROL_BYTES
        self.pinned, self._memory = (
            device.allocate_pinned(GPU_SLOTS * size),
            device.allocate(GPU_SLOTS * size),
        )
        self.on_device = self._memory.value, GPU_SLOTS * size
        self._landing = device.allocate_pinned(self._LANDING_BYTES)
        self._handles: list[cuda.Handle] = [cuda.Stream(device), cuda.Stream(device)]
        fields = [*map(cuda.entry_point, _CALLS.split()), *(stream.value for stream in self._handles)]
        fields += [self.SLOT_BYTES, self.LEAST_COPY_BYTES]
        half = max(1, device.attribute("MULTIPROCESSOR_COUNT") // 2)
        few_and_many = min(self.BUS_BLOCKS, half), min(self.DEVICE_BLOCKS, half)
        for number in range(GPU_SLOTS):
            both = self._memory.value, self.pinned.ctypes.data
            starts = [start + number * self.SLOT_BYTES for start in both]
            controls = [start + GPU_SLOTS * self.SLOT_BYTES + number * GPU_CONTROL_BYTES for start in both]
            order, registers = controls[0] + GPU_ORDER_AT, controls[1] + GPU_REGISTERS_AT
            own: list[cuda.Handle] = [cuda.Event(device), cuda.Event(device)]
            own += [device.graph(blocks, order, registers) for blocks in few_and_many]
            fields += [*starts, *controls, *(handle.value for handle in own)]
            self._handles += own
        self._struct = np.array(fields, np.uint64)

    def ring(self, least_bytes: int) -> tuple[NDArray[np.uint8], Reach]:
        slots = self.pinned[: GPU_SLOTS * self.SLOT_BYTES]
        return (slots, Reach.REGISTERED) if slots.size >= least_bytes else super().ring(least_bytes)

    def move(self, pieces: Pieces, packed: Packed, gather: bool) -> None:
        with self.device.current():
            status = _native.move(pieces, packed, gather, self.staging, self._struct)
        if status:
            raise cuda.DeviceError(cuda.name_of(status))

    def read(self, target: NDArray[Any], packed: Packed) -> None:
        if packed.reach != Reach.ON_DEVICE:
            super().read(target, packed)
            return
        if target.nbytes > self._landing.size:
            self._landing = self.device.allocate_pinned(2 * target.nbytes)
        # The kernel collects them, as a copy for each span would take longer than the pages do.
        self.move([piece_of(self._landing.ctypes.data, target.nbytes)], packed, gather=False)
        target.reshape(-1).view(np.uint8)[:] = self._landing[: target.nbytes]
