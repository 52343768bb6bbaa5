"""Load a leased sequence, and verify every byte of it on the way in."""

import contextlib
from typing import Any, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

import kvcairn_kernels as kernels
from kvcairn import _arrays, _digests, _pages, _state
from kvcairn import _protocol as wire
from kvcairn._channel import ProtocolError
from kvcairn._counters import Counters
from kvcairn._peer import Connection, Peer
from kvcairn._space import Space


class LoadFailed(Exception):
    """The hit could not be loaded whole, so recompute it. The first `length` tokens' pages were good."""

    def __init__(self, message: str, length: int = 0) -> None:
        super().__init__(message)
        self.length = length


class Ticket(msgspec.Struct, frozen=True):
    """A hit's lease, with which any process can load it while the hit is open. It pickles, too."""

    node: str
    incarnation: str
    lease: int
    length: int
    _space: bytes
    _key: bytes
    _checkpoint_bytes: int

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a kvcairn ticket: {error}") from error


class Load:
    """One attempt. Checksums tie the bytes to their seals, and versions tie the seals to the ticket's key."""

    def __init__(self, peer: Peer, space: Space, ticket: Ticket, counters: Counters) -> None:
        if ticket._space != space.digest:
            raise ValueError("this ticket was issued for another space")
        self._peer = peer
        self._space = space
        self._ticket = ticket
        self._counters = counters
        self._pages = ticket.length // space.page_tokens
        self._key = self._version = space.digest
        self.seals: list[bytes] = []  # Of the entries that have been verified.

    def run(self, out: Any, as_torch: bool) -> tuple[Any, dict[str, Any]]:
        ticket = self._ticket
        kv = _pages.allocate(self._space.layout, ticket.length, as_torch) if out is None else out
        arrays = _pages.PagedArrays(self._space, kv, ticket.length, writable=True)
        stateless_bytes = _pages.checkpoint_bytes(self._space, ticket.length, 0)
        state = _arrays.empty_bytes(max(0, ticket._checkpoint_bytes - stateless_bytes))
        try:
            with self._peer.connection() as connection:
                if connection.welcome.incarnation != ticket.incarnation:
                    raise ProtocolError("the node has restarted since the match")
                self._read(connection, arrays, state)
                if self._key != ticket._key:
                    self.seals.clear()
                    raise ProtocolError("the node sent another sequence")
        except OSError as error:
            self._counters.add("loads_failed")
            good = min(len(self.seals), self._pages) * self._space.page_tokens
            raise LoadFailed(
                f"loading {ticket.length} tokens from {ticket.node} failed after {good}: {error}", good
            ) from error
        self._counters.add("loads")
        return kv, _state.unpack(state, as_torch)

    def _read(self, connection: Connection, arrays: _pages.PagedArrays, state: NDArray[np.uint8]) -> None:
        arena = self._peer.arena(connection)
        checkpoint_bytes = self._ticket._checkpoint_bytes
        connection.send(wire.Read(self._ticket.lease, 0, shared=arena is not None))
        size = _pages.page_bytes(self._space)
        while (first := len(self.seals)) < self._pages:
            self._read_batch(connection, arena, arrays.page(first), self._pages - first, size)
        if checkpoint_bytes:
            table = np.vstack([arrays.tail(), kernels.slice_of(state)])
            self._read_batch(connection, arena, table, 1, checkpoint_bytes)

    def _read_batch(
        self,
        connection: Connection,
        arena: memoryview | None,
        first: kernels.Slices,
        most: int,
        entry_bytes: int,
    ) -> None:
        connection.allow(self._peer.timeout, max(entry_bytes, min(most * entry_bytes, wire.BATCH_BYTES)))
        batch = connection.receive(wire.Batch)
        keys, versions = _digests.split(batch.keys), _digests.split(batch.versions)
        if not 0 < len(keys) == len(versions) <= most:
            raise ProtocolError(f"the node sent {len(keys)} entries where {most} were left")
        slices, stored = _pages.entries(first, len(keys))
        computed = np.empty_like(stored)
        if arena is None:
            connection.receive_bulk(slices, computed)
        else:
            try:
                kernels.scatter(slices, computed, arena, batch.spans)
            except ValueError as error:
                raise ProtocolError(str(error)) from error
            connection.allow(self._peer.timeout)
            connection.send(wire.Done())
        self._counters.add(
            "bytes_loaded_tcp" if arena is None else "bytes_loaded_shm", len(keys) * entry_bytes
        )
        intact = (stored[:, :-1] == computed[:, :-1]).all(axis=1).tolist()
        for key, version, seal, same in zip(keys, versions, _pages.seals(computed), intact, strict=True):
            if not same or _digests.version(self._version, key, seal) != version:
                self._discard()
                raise ProtocolError("the stored bytes do not match their checksum")
            self._key, self._version = key, version
            self.seals.append(seal)

    def _discard(self) -> None:
        with contextlib.suppress(OSError), self._peer.connection() as connection:
            connection.send(wire.Discard(self._ticket.lease, len(self.seals)))
            connection.receive(wire.Done)
