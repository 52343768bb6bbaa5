"""Send slices to the room that a node has reserved, and commit them with their checksums.

The checksums always go over the connection. So an engine that writes to the arena late, or astray, can spoil
an entry's bytes, but not their checksums.
"""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from kvcairn.cluster.peer import Peer
from kvcairn.memory.selection import Selection
from kvcairn.model import hashing, page_format
from kvcairn.model.keys import Keys
from kvcairn.model.space import Space
from kvcairn.model.ticket import Ticket
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError, frame
from kvcairn.transfer import transports
from kvcairn.transfer.transports.base import Transport, Worker
from kvcairn_kernels.mover import Pieces, Spans, Sums, range_bytes, spans_in

# A node may wait for room, and then for its disk.
REPLY_SECONDS = 2 * wire.NODE_WAIT_SECONDS

# `source(entries, move)` hands `move` those entries' bytes and returns their checksums. It may call `move`
# more than once only if the peer shares no arena.
Source: TypeAlias = Callable[[range, Callable[[Pieces], None]], list[Sums]]


class RankPart(NamedTuple):
    """A rank's slices of one write."""

    ticket: Ticket
    selections: list[Selection]


class _Room(NamedTuple):
    """Some entries of one size, and the ranges that are to be written in each."""

    extents: bytes
    entry_bytes: int
    entries: range
    ranges: Spans


def prepare_for(
    space: Space,
    keys: Keys,
    found: wire.Found,
    origins: wire.Origins,
    checkpoint: wire.Checkpoint | None,
    **more: Any,
) -> wire.Prepare:
    return wire.Prepare(
        space=keys.space,
        chain=b"".join(keys.chain),
        page_bytes=page_format.page_bytes(space),
        origins=origins,
        checkpoint=checkpoint,
        earlier=keys.checkpoints(found.lengths),
        opening=keys.opening,
        slices=(page_format.page_slices(space.layout), page_format.checkpoint_slices(space.layout)),
        prompt_tokens=keys.prompt_tokens,
        generated=keys.generated,
        signals=keys.signals,
        sent=time.monotonic(),
        **more,
    )


@functools.lru_cache(64)
def _everything(entry_bytes: int, slices: int) -> wire.Slices:
    ranges = np.array([0, max(0, entry_bytes - slices * page_format.SUM_BYTES)], np.int64)
    return wire.Slices(np.arange(slices, dtype=np.uint32).tobytes(), ranges.tobytes())


def store_alone(
    peer: Peer, request: wire.Prepare, source: Source, worker: Worker, may_lend: bool = True
) -> wire.Stored:
    """Store as the coordinator and only rank. The node gives room a batch at a time, so any length can pass.

    With `may_lend`, the memory that `source` moves must stay as it is until this returns.
    """
    pages, checkpoint = len(request.chain) // hashing.DIGEST_BYTES - 1, request.checkpoint
    sizes = request.page_bytes, checkpoint.size if checkpoint else 0
    request.part = part = _everything(sizes[0], request.slices[0]), _everything(sizes[1], request.slices[1])
    with transports.connected(peer, worker, pages * sizes[0] + sizes[1], REPLY_SECONDS, True) as (
        connection,
        usable,
    ):
        request.transports, asked = list(usable), time.monotonic()
        connection.send(request)
        while isinstance(reply := connection.receive(wire.Placed, wire.Stored), wire.Placed):
            place = reply.places[0] if len(reply.places) == 1 else wire.Place()
            if not place.first < place.end <= pages + bool(checkpoint):
                raise ProtocolError("the node asked for pages that were not offered")
            counts = min(place.end, pages) - place.first, int(place.end > pages)
            rooms = [
                _Room(extents, size, range(count), spans_in(slices.ranges))
                for extents, size, count, slices in zip(place.extents, sizes, counts, part, strict=True)
            ]
            sending = _Sending(usable.chosen(reply.transport), rooms, asked + reply.seconds, may_lend)
            sums = source(range(place.first, place.end), sending.move)
            sending.count(sums)
            asked = time.monotonic()
            sending.commit(sums)
    assert isinstance(reply, wire.Stored)
    return reply


def store_parts(
    peer: Peer, parts: Sequence[RankPart], worker: Worker, on_moved: Callable[[list[str]], None]
) -> None:
    """Send one rank's parts. Once its memory is free, `on_moved` is told why each was refused, or ""."""
    size = sum(each.size for part in parts for each in part.selections)
    with transports.connected(peer, worker, size, REPLY_SECONDS, True) as (connection, usable):
        asked, described = time.monotonic(), [(part.ticket.lease, _described(part)) for part in parts]
        placed = connection.ask(wire.Parts(described, list(usable)), wire.Placed)
        if len(placed.places) != len(parts):
            raise ProtocolError("the node placed other parts than were offered")
        taken = [
            (each, place.extents[each.is_checkpoint])
            for part, place in zip(parts, placed.places, strict=True)
            for each in (() if place.refused else part.selections)
        ]
        rooms = [_Room(extents, s.entry_bytes, range(s.end - s.first), s.ranges) for s, extents in taken]
        sending = _Sending(usable.chosen(placed.transport), rooms, asked + placed.seconds, may_lend=False)
        sending.move([each.piece for each, _ in taken])
        sending.count(sums := [each.piece.sums for each, _ in taken])
        sending.commit(sums)
        on_moved([place.refused for place in placed.places])
        connection.receive(wire.Done)


def _described(part: RankPart) -> wire.Part:
    both = [wire.Slices(), wire.Slices()]
    for each in part.selections:
        both[each.is_checkpoint] = wire.Slices(each.numbers.tobytes(), each.ranges.tobytes())
    return both[0], both[1]


class _Sending:
    """Sends bytes to some rooms, which may be written `until` the node could give them to another."""

    def __init__(self, transport: Transport, rooms: list[_Room], until: float, may_lend: bool) -> None:
        self._transport, self._until, self._may_lend = transport, until, may_lend
        self._rooms, self._connection = rooms, transport.link.connection
        self._size = sum(len(room.entries) * range_bytes(room.ranges) for room in rooms)

    def move(self, pieces: Pieces) -> None:
        if pieces:
            self._connection.allow(REPLY_SECONDS, self._size, self._until)
            spans = np.concatenate([self._transport.locate(*room) for room in self._rooms if room.entries])
            self._transport.store(pieces, spans, self._may_lend)

    def count(self, sums: list[Sums]) -> None:
        size = self._size + sum(each.nbytes for each in sums)
        for name in ("bytes_sent", f"bytes_stored_{self._transport.counted_as}"):
            self._transport.link.worker.counters.add(name, size)

    def commit(self, sums: list[Sums]) -> None:
        self._connection.allow(REPLY_SECONDS, sum(each.nbytes for each in sums))
        self._connection.write(
            memoryview(b"".join([frame(wire.Commit()), *(each.data for each in sums if each.size)]))
        )
