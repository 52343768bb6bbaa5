"""The transports between a client's memory and a node's tiers.

A client names those that it can open. For each tier, the node takes the first in `TRANSPORTS` that it offers.

base.py        what a transport is
ipc.py         CUDA IPC, to the device tier on this host
mapped.py      shared memory, to the host tier on this host
nixl.py        NIXL, to a host tier elsewhere or to a disk here
nixl_agent.py  the calls into NIXL
compressed.py  compressed blocks, over a slow link
striped.py     several connections, or a ring on this host
tcp.py         the connection itself
"""

import contextlib
from collections.abc import Iterator

from kvcairn.cluster.peer import Peer
from kvcairn.protocol.channel import ProtocolError
from kvcairn.protocol.dialer import Connection
from kvcairn.transfer.transports.base import Link, Transport, Worker
from kvcairn.transfer.transports.compressed import Compressed
from kvcairn.transfer.transports.ipc import Ipc
from kvcairn.transfer.transports.mapped import Mapped
from kvcairn.transfer.transports.nixl import Nixl, NixlFile
from kvcairn.transfer.transports.striped import Ring, Striped, widen, width_for
from kvcairn.transfer.transports.tcp import Tcp

TRANSPORTS: tuple[type[Transport], ...] = (Ipc, Mapped, NixlFile, Nixl, Ring, Compressed, Striped, Tcp)


class Transports(dict[str, Transport]):
    """The transports that are open on one link, by name."""

    def chosen(self, name: str) -> Transport:
        if (name or Tcp.name) not in self:
            raise ProtocolError(f"the node chose the transport {name!r}, which was not offered")
        (transport := self[name or Tcp.name]).begin()
        return transport


def _open_all(link: Link, to_store: bool) -> Transports:
    kinds = [kind for kind in TRANSPORTS if (kind.stores or not to_store) and not link.is_broken(kind)]
    return Transports((kind.name, transport) for kind in kinds if (transport := kind.open(link)))


@contextlib.contextmanager
def connected(
    peer: Peer, worker: Worker, size: int, seconds: float | None = None, to_store: bool = False
) -> Iterator[tuple[Connection, Transports]]:
    """A connection for a transfer of about `size` bytes, with its transports."""
    is_large = peer.widener.is_worth(size)
    with peer.connection(seconds, width=is_large * width_for(bool(worker.device))) as connection:
        arena = peer.shared(connection)
        with arena.in_use() if arena else contextlib.nullcontext(False) as is_there:
            link = Link(peer, connection, worker, arena if is_there else None)
            usable = _open_all(link, to_store)
            has_better = any(kind.tier == "host" and not isinstance(kind, Tcp) for kind in usable.values())
            if is_large and not (has_better or connection.stripe):
                widen(link)
                usable = _open_all(link, to_store)
            yield connection, usable
