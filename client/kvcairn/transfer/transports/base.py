"""What a transport is, and what it has to work with."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from numpy.typing import NDArray

from kvcairn.cluster.peer import Peer
from kvcairn.cluster.shared_arena import SharedArena
from kvcairn.protocol.channel import ProtocolError
from kvcairn.protocol.dialer import Connection
from kvcairn.transfer.transports.nixl_agent import NixlAgent, abandon
from kvcairn.util.counters import Counters
from kvcairn_kernels.cuda import Gpu
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.mover import Mover, Packed, Pieces, Spans, locate

log = logging.getLogger("kvcairn")


class TransportFailed(OSError):
    """It is not used with this node again, so another attempt may succeed."""


class Worker:
    """What one thread at a time moves bytes with. Only one that `lasts` is worth a NIXL agent."""

    def __init__(self, counters: Counters, device: Gpu | None = None, lasts: bool = False) -> None:
        self.counters, self.device, self.lasts = counters, device, lasts
        self.helper = (
            ThreadPoolExecutor(1, "kvcairn-verify") if device else None
        )  # While the GPU moves bytes.
        self._renew()

    def _renew(self) -> None:
        # A read through NIXL is a round trip, so it takes more at once than a socket does.
        self.mover = GpuMover(self.device) if self.device else Mover(4 if self.lasts else 1)
        self._agent: NixlAgent | None = None

    @property
    def agent(self) -> NixlAgent:
        self._agent = self._agent or NixlAgent()
        return self._agent

    def give_up_staging(self) -> None:
        if self._agent:
            abandon(self.mover, self._agent)
            self._renew()


@dataclass
class Link:
    """A worker, with one connection to one node."""

    peer: Peer
    connection: Connection
    worker: Worker
    arena: SharedArena | None  # It is in use for as long as this is.

    def is_broken(self, transport: "type[Transport]") -> bool:
        return (self.connection.welcome.incarnation, transport.name) in self.peer.broken_transports

    def give_up(self, transport: "type[Transport]", error: Exception) -> None:
        if not self.is_broken(transport):
            self.peer.broken_transports.add((self.connection.welcome.incarnation, transport.name))
            instead = "shared memory" if self.arena else "TCP"
            log.warning(
                "%s does not work with %s, so %s is used: %s",
                transport.title,
                self.peer.address,
                instead,
                error,
            )


class Transport:
    """One way between a client's memory and a node's tier. It lasts as long as its link."""

    name: ClassVar[str]  # In the protocol and in the counters.
    title: ClassVar[str]  # In the log.
    lends: ClassVar[bool] = False  # It reaches whole sequences where they lie.
    stores: ClassVar[bool] = False
    reads_aside: ClassVar[bool] = False  # Another thread may `read` during a `load`.

    def __init__(self, link: Link, tier_bytes: int) -> None:
        self.link, self._tier_bytes = link, tier_bytes

    @classmethod
    def open(cls, link: Link) -> Self | None:
        """None where it is not possible."""
        raise NotImplementedError

    def packed(self, spans: Spans) -> Packed:
        raise NotImplementedError

    def locate(self, extents: bytes, entry_bytes: int, entries: range, ranges: Spans) -> Spans:
        try:
            return locate(extents, entry_bytes, entries, ranges, self._tier_bytes)
        except ValueError as error:
            raise ProtocolError(str(error)) from error

    def read(self, sums: NDArray[Any], spans: Spans) -> None:
        """Fetch stored checksums into host memory."""
        self.link.worker.mover.read(sums, self.packed(spans))

    def load(self, pieces: Pieces, spans: Spans) -> None:
        """Fill the pieces from the spans, with their checksums. The tier's bytes are free after this."""
        self.link.worker.mover.move(pieces, self.packed(spans), gather=False)

    def store(self, pieces: Pieces, spans: Spans, may_lend: bool) -> None:
        """The reverse, if it `stores`. With `may_lend`, the pieces do not change until the node answers."""
        raise NotImplementedError
