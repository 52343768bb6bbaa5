"""What a transport is, and what it has to work with."""

import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, Self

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
    """A transport broke. The next transfer with this node does without it, and may succeed."""


class Worker:
    """The staging memory and helpers of one transfer thread. Only one that `lasts` is worth a NIXL agent."""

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
class NodeMemory:
    """What a node has for transports to reach, when it lets clients into its memory."""

    address: int  # Of the host tier.
    size: int
    is_mapped: bool  # Clients on its host are given the host tier,
    has_file: bool  # and with it the disk tier's file.
    device_handle: bytes  # For CUDA IPC, if it has a device tier.
    device_bytes: int
    nixl: bool
    kept: list[object] = field(default_factory=list)  # What must live as long as the node.


@dataclass
class Link:
    """A worker, with one connection to one node."""

    peer: Peer
    connection: Connection
    worker: Worker
    arena: SharedArena | None  # It is in use for as long as this is.

    def offered(self, transport: "type[Transport]") -> bytes | None:
        """What `transport.offer` returned on the node."""
        return self.connection.welcome.offer.transports.get(transport.name)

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

    name: ClassVar[str]  # In the protocol.
    title: ClassVar[str]  # In the log.
    tier: ClassVar[Literal["device", "host", "disk"]] = "host"  # Whose bytes it reaches.
    lends: ClassVar[bool] = False  # It reaches whole sequences where they lie.
    stores: ClassVar[bool] = False
    reads_aside: ClassVar[bool] = False  # Another thread may `read` during a `load`.

    def __init__(self, link: Link, tier_bytes: int) -> None:
        self.link, self._tier_bytes = link, tier_bytes

    @classmethod
    def offer(cls, memory: NodeMemory) -> bytes | None:
        """On a node, at its start: what clients need for this transport, or None to do without it."""
        return None

    @classmethod
    def open(cls, link: Link) -> Self | None:
        """On a client, for each transfer: the transport, or None where it is not possible."""
        raise NotImplementedError

    @property
    def counted_as(self) -> str:
        """Its name in the client's counters."""
        return self.name

    def begin(self) -> None:
        """It is called for each message in which the node chooses this transport."""

    def packed(self, spans: Spans) -> Packed:
        """Where a mover finds these spans of the tier. The default `read` and `load` need only this."""
        raise NotImplementedError

    def locate(self, extents: bytes, entry_bytes: int, entries: range, ranges: Spans) -> Spans:
        """From an extent table to the spans of the tier in which these ranges of the entries lie."""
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
        """Write the pieces to the spans, if it `stores`.

        With `may_lend`, they do not change until the node answers.
        """
        raise NotImplementedError
