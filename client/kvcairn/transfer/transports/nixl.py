"""Through NIXL, into the mover's staging: the host tier of a node elsewhere, or a local node's disk."""

import logging
import time
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvcairn.protocol import messages as wire
from kvcairn.transfer.transports.base import Link, NodeMemory, Transport, TransportFailed
from kvcairn.transfer.transports.nixl_agent import NixlAgent, NixlError, NixlTarget
from kvcairn.util.sizes import MOST_TIER_BYTES
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.mover import Packed, Pieces, Reach, Spans, within

log = logging.getLogger("kvcairn")


class Nixl(Transport):
    """Loads from the host tier of a node on another host, through NIXL."""

    name, title = "nixl", "NIXL"

    @classmethod
    def offer(cls, memory: NodeMemory) -> bytes | None:
        if not memory.nixl:
            return None
        try:
            memory.kept.append(agent := NixlAgent(serving=True))
            return memory.address.to_bytes(8) + agent.expose(memory.address, memory.size)
        except NixlError as error:
            log.warning("--nixl does not work here, so engines load over TCP: %s", error)
            return None

    @classmethod
    def open(cls, link: Link) -> Self | None:
        possible = link.worker.lasts and link.offered(cls) and not link.arena
        return cls(link, MOST_TIER_BYTES) if possible else None

    def _fetch(self, target: NixlTarget, spans: Spans, until: float) -> None:
        offer = self.link.offered(Nixl) or b""
        self.link.worker.agent.read_memory(target, offer[8:], int.from_bytes(offer[:8]), spans, until)

    def _staging_of(self, mover: GpuMover) -> NixlTarget:
        return NixlTarget(0, (mover.pinned.ctypes.data, mover.pinned.size))

    def _host_staging(self) -> NixlTarget:
        staging = self.link.worker.mover.staging
        return NixlTarget(0, (staging.ctypes.data, staging.size))

    def read(self, sums: NDArray[Any], spans: Spans) -> None:
        self.link.worker.mover.read(sums, self._into(self._host_staging(), spans))

    def load(self, pieces: Pieces, spans: Spans) -> None:
        mover = self.link.worker.mover
        staging = self._staging_of(mover) if isinstance(mover, GpuMover) else self._host_staging()
        mover.move(pieces, self._into(staging, spans), gather=False)

    def _into(self, staging: NixlTarget, spans: Spans) -> Packed:
        """A source that fetches these spans into the staging memory.

        The mover asks for the spans' bytes in order, a slot at a time.
        """
        link, ends, done = self.link, np.cumsum(spans[:, 1]), 0

        def fill(address: int, size: int) -> None:
            nonlocal done
            some, done = within(spans, ends, done, size), done + size
            until = time.monotonic() + link.peer.timeout + size / wire.SLOWEST_BYTES_PER_SECOND
            try:
                self._fetch(staging._replace(address=address), some, until)
            except NixlError as error:
                link.give_up(type(self), error)
                link.worker.give_up_staging()
                raise TransportFailed(str(error)) from error

        reach = Reach.OUT_OF_REACH if staging.gpu is None else Reach.ON_DEVICE
        return Packed(link.connection.seconds_left(), reach=reach, call=fill)


class NixlFile(Nixl):
    """Loads from the disk tier of a node on this host, through NIXL."""

    name, title, tier = "file", "reading its disk through NIXL", "disk"

    @classmethod
    def offer(cls, memory: NodeMemory) -> bytes | None:
        return b"" if memory.is_mapped and memory.has_file else None

    @classmethod
    def open(cls, link: Link) -> Self | None:
        return cls(link, MOST_TIER_BYTES) if link.worker.lasts and link.arena and link.arena.file else None

    def _fetch(self, target: NixlTarget, spans: Spans, until: float) -> None:
        assert self.link.arena and self.link.arena.file
        self.link.worker.agent.read_file(target, self.link.arena.file.fileno(), spans, until)

    def _staging_of(self, mover: GpuMover) -> NixlTarget:
        return NixlTarget(0, mover.on_device, mover.device.number)
