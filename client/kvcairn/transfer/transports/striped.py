"""A stripe: several connections side by side, or on one host a ring that the node copies through."""

from typing import Self

from kvcairn.protocol.channel import RING, STRIPES
from kvcairn.transfer.transports.base import Link, TransportFailed
from kvcairn.transfer.transports.tcp import Tcp
from kvcairn_kernels.cuda import DeviceError
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.mover import Mover, Pieces, Spans

# A CPU's ring should stay in its cache. A GPU's holds the launches that are under way, twice over.
_CPU_RING_BYTES, _GPU_RING_BYTES = 4 << 20, 3 * GpuMover.SLOT_BYTES


def width_for(on_a_gpu: bool) -> int:
    """A stripe is known by the size of the ring that it would share."""
    return _GPU_RING_BYTES if on_a_gpu else _CPU_RING_BYTES


def widen(link: Link) -> None:
    """Give the link's connection a stripe, where that can be had."""
    connection, device = link.connection, link.worker.device
    link.peer.widener.widen(connection, width := width_for(bool(device)))
    if stripe := connection.stripe:
        connection.width = width
        try:
            if device and stripe.is_shared:
                stripe.register(device)
        except DeviceError:  # Then the CPU copies between the ring and pinned memory.
            link.worker.counters.add("registrations_refused")


class Striped(Tcp):
    """Loads and stores over several connections. The checksums stay on the first."""

    name, title = STRIPES, "a stripe"

    @classmethod
    def open(cls, link: Link) -> Self | None:
        return cls(link, 0) if link.connection.stripe_name == cls.name else None

    @property
    def counted_as(self) -> str:
        return Tcp.name

    def begin(self) -> None:
        assert self.link.connection.stripe
        self.link.connection.stripe.align()

    def _move(self, pieces: Pieces, mover: Mover, sending: bool) -> None:
        connection, widener = self.link.connection, self.link.peer.widener
        assert connection.stripe
        try:
            connection.stripe.move(pieces, mover, sending, connection.seconds_left())
        except DeviceError:
            raise
        except OSError as error:
            widener.note_failure(error)
            self.link.worker.counters.add("stripes_failed")
            raise TransportFailed(str(error)) from error
        widener.note_success()

    def load(self, pieces: Pieces, spans: Spans) -> None:
        self._move(pieces, self.link.worker.mover, sending=False)

    def store(self, pieces: Pieces, spans: Spans, may_lend: bool) -> None:
        self._move(pieces, self.link.worker.mover, sending=True)


class Ring(Striped):
    """Loads and stores through a ring that only this client and a node on its host have mapped."""

    name, title = RING, "a shared ring"

    @property
    def counted_as(self) -> str:
        return self.name
