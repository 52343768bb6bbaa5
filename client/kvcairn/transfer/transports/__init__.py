"""The transports between a client's memory and a node's tiers.

A client names those that it can open. For each tier, the node takes the first in `TRANSPORTS` that it offers.

base.py        what a transport is
ipc.py         CUDA IPC, to the device tier on this host
mapped.py      shared memory, to the host tier on this host
nixl.py        NIXL, to a host tier elsewhere or to a disk here
nixl_agent.py  the calls into NIXL
tcp.py         the connection itself
"""

import contextlib
from collections.abc import Iterator

from kvcairn.cluster.peer import Peer
from kvcairn.protocol.channel import ProtocolError
from kvcairn.protocol.dialer import Connection
from kvcairn.transfer.transports.base import Link, Transport, Worker
from kvcairn.transfer.transports.ipc import Ipc
from kvcairn.transfer.transports.mapped import Mapped
from kvcairn.transfer.transports.nixl import Nixl, NixlFile
from kvcairn.transfer.transports.tcp import Tcp

TRANSPORTS: tuple[type[Transport], ...] = (Ipc, Mapped, NixlFile, Nixl, Tcp)


class Transports(dict[str, Transport]):
    """The transports that are open on one link, by name."""

    def chosen(self, name: str) -> Transport:
        if (name or Tcp.name) not in self:
            raise ProtocolError(f"the node chose the transport {name!r}, which was not offered")
        return self[name or Tcp.name]


@contextlib.contextmanager
def opened(
    peer: Peer, connection: Connection, worker: Worker, to_store: bool = False
) -> Iterator[Transports]:
    arena = peer.shared(connection)
    with arena.in_use() if arena else contextlib.nullcontext(False) as is_there:
        link = Link(peer, connection, worker, arena if is_there else None)
        kinds = [kind for kind in TRANSPORTS if (kind.stores or not to_store) and not link.is_broken(kind)]
        yield Transports((kind.name, transport) for kind in kinds if (transport := kind.open(link)))
