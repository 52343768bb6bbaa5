"""The device tier of a node on this host, through CUDA IPC: one kernel, from device to device."""

from typing import Self

from kvcairn.transfer.transports.base import Link, NodeMemory, Transport
from kvcairn_kernels.cuda import DeviceError
from kvcairn_kernels.mover import Packed, Reach, Spans


class Ipc(Transport):
    """Loads from a node's device tier through CUDA IPC."""

    name, title, tier, lends = "ipc", "CUDA IPC", "device", True

    def __init__(self, link: Link, address: int, size: int) -> None:
        super().__init__(link, size)
        self._address = address

    @classmethod
    def offer(cls, memory: NodeMemory) -> bytes | None:
        is_possible = memory.is_mapped and memory.device_handle
        return memory.device_bytes.to_bytes(8) + memory.device_handle if is_possible else None

    @classmethod
    def open(cls, link: Link) -> Self | None:
        offer = link.offered(cls)
        if not (link.arena and link.worker.device and offer):
            return None
        try:
            return cls(link, link.arena.device_tier(link.worker.device, offer[8:]), int.from_bytes(offer[:8]))
        except DeviceError as error:
            link.give_up(cls, error)
            return None

    def packed(self, spans: Spans) -> Packed:
        return Packed(self.link.connection.seconds_left(), self._address, spans, Reach.ON_DEVICE)
