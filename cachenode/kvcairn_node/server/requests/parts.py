"""Taking in a sender's parts of pending writes: it is told their room, moves its bytes, and commits them."""

import functools
import time

import numpy as np

from kvcairn.protocol import messages as wire
from kvcairn_kernels.mover import Sums, span_of
from kvcairn_node.index.leases import Gone
from kvcairn_node.server import caller
from kvcairn_node.server.caller import Caller
from kvcairn_node.storage.transfers.pending import Claim, PendingWrite

# What a GPU had queued goes on for a moment after its process has died, and must not land in another's room.
_LINGER_SECONDS = 1.0
_MOST_SPANS = 1 << 14


def from_rank(client: Caller, request: wire.Parts) -> None:
    writes = [client.node.writing.open.get(number) for number, _ in request.parts]
    own = [write if write and client.lease_owner in (None, write.tenant) else None for write in writes]
    receive(
        client,
        [(write, part) for write, (_, part) in zip(own, request.parts, strict=True)],
        request.transports,
    )
    client.reply(wire.Done())


def receive(
    client: Caller, parts: list[tuple[PendingWrite | None, wire.Part]], transports: list[str]
) -> None:
    transport = client.node.transports(transports, to_store=True).get("host", "")
    mapped = bool(transport)
    begun: list[tuple[PendingWrite, list[Claim]]] = []
    places, sums, may_write = [], [], False
    deadline = time.monotonic() + wire.NODE_WAIT_SECONDS
    take_room = functools.partial(client.node.writing.take, whole=True, deadline=deadline)
    try:
        for write, part in parts:
            try:
                if not write:
                    raise Gone("the write has ended, expired or been cancelled")
                begun.append((write, write.begin(part, take_room)))
                pages, checkpoint = (b"".join(kind.places if mapped else ()) for kind in write.kinds)
                places.append(wire.Place(write.first, write.end, (pages, checkpoint)))
            except Gone as why:
                places.append(wire.Place(refused=str(why)))
        size = sum(claim.size * len(claim.kind.places) for _, claims in begun for claim in claims)
        seconds, may_write = caller.CLIENT_SECONDS + size / wire.SLOWEST_BYTES_PER_SECOND, mapped
        transport = transport or client.stripe_for(size)
        client.reply(wire.Placed(places, transport, seconds), size)
        for claim in () if mapped else (claim for _, claims in begun for claim in claims):
            _receive_bytes(client, claim, [write for write, _ in begun], bool(transport))
        client.channel.receive(wire.Commit)
        may_write = False
        sums = _receive_sums(client, [claim for _, claims in begun for claim in claims])
        client.metrics.received_bytes.inc(size + sum(each.nbytes for each in sums))
    except BaseException:
        for write, _ in begun:
            write.fail()
        if may_write and begun:
            time.sleep(_LINGER_SECONDS)
        raise
    finally:
        arrived = iter(sums)
        for write, claims in begun:
            write.end_part(list(zip(claims, arrived, strict=False)))


def _receive_bytes(client: Caller, claim: Claim, writes: list[PendingWrite], is_striped: bool) -> None:
    arena, kind, channel = client.node.storage.arena, claim.kind, client.channel
    step = max(1, min(client.batch_bytes // max(1, claim.size), _MOST_SPANS // max(1, len(claim.ranges))))
    for first in range(0, len(kind.places) if claim.size else 0, step):
        if all(write.failed for write in writes):
            raise ConnectionAbortedError("the write has been given up")
        some = kind.places[first : first + step]
        spans = arena.addresses(arena.locate(some, kind.size, claim.ranges))
        channel.allow(caller.CLIENT_SECONDS, claim.size * len(some))
        if is_striped and channel.stripe:
            channel.stripe.copy(spans, False, channel.seconds_left())
        else:
            channel.receive_bulk([spans])


def _receive_sums(client: Caller, claims: list[Claim]) -> list[Sums]:
    sums = [np.empty((len(claim.kind.places), len(claim.numbers)), np.uint32) for claim in claims]
    client.channel.allow(caller.CLIENT_SECONDS, sum(each.nbytes for each in sums))
    client.channel.receive_bulk([span_of(each) for each in sums if each.size])
    return sums
