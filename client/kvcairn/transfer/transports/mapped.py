"""The host tier of a node on this host, where it lies. No CPU touches a GPU's bytes once it is registered."""

from typing import Any, Self

from numpy.typing import NDArray

from kvcairn.cluster.shared_arena import SharedArena
from kvcairn.transfer.transports.base import Link, NodeMemory, Transport
from kvcairn_kernels.mover import UNSTAGED, Packed, Pieces, Reach, Spans


class Mapped(Transport):
    """Loads and stores through a node's host tier, mapped into this process."""

    name, title = "shm", "shared memory"
    lends = stores = reads_aside = True

    def __init__(self, link: Link, arena: SharedArena) -> None:
        super().__init__(link, arena.size)
        self._arena = arena

    @classmethod
    def offer(cls, memory: NodeMemory) -> bytes | None:
        return b"" if memory.is_mapped else None

    @classmethod
    def open(cls, link: Link) -> Self | None:
        return cls(link, link.arena) if link.arena else None

    def _on_the_host(self, spans: Spans) -> Packed:
        return Packed(self.link.connection.seconds_left(), self._arena.address, spans)

    def read(self, sums: NDArray[Any], spans: Spans) -> None:
        UNSTAGED.read(sums, self._on_the_host(spans))

    def store(self, pieces: Pieces, spans: Spans, may_lend: bool) -> None:
        # Once the connection has ended, the node soon gives this room to another.
        watched = self.packed(spans)._replace(watched=self.link.connection.socket.fileno())
        self.link.worker.mover.move(pieces, watched, gather=True)

    def packed(self, spans: Spans) -> Packed:
        arena, worker, packed = self._arena, self.link.worker, self._on_the_host(spans)
        if not worker.device:
            return packed
        if arena.registered == arena.size or (spans.sum(axis=1) <= arena.registered).all():
            return packed._replace(reach=Reach.REGISTERED)
        worker.counters.add("bytes_staged", int(spans[:, 1].sum()))
        return packed
