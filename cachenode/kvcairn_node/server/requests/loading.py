"""Giving a client the bytes of its lease."""

import contextlib
import logging
import time
from collections import deque
from typing import NamedTuple

from kvcairn.interfaces.node import Compressed, send_compressed
from kvcairn.model.hashing import DIGEST_BYTES
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import RING, STRIPES
from kvcairn_kernels import tls
from kvcairn_kernels.mover import locate, spans_in
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.shares import SCOPE_BYTES
from kvcairn_node.server.caller import Caller
from kvcairn_node.storage.transfers.reading import OtherSize, ReadBatch, Reading, WantedRanges
from kvcairn_node.tiers.shared import Entry, TierFailed

log = logging.getLogger("kvcairn.node")

# Below these, a copy is cheaper than a round trip for the batch and a system call for each span.
_UNCOPIED_BATCH_BYTES, _UNCOPIED_SPAN_BYTES = 2 << 20, 64 << 10


class _SendOptions(NamedTuple):
    """How bytes may go over a client's connection or its stripe."""

    may_hold: bool = False  # The kernel may send them from the arena, without a copy.
    compress: bool = False


def _in_shared_tier(client: Caller, lease: int) -> list[Entry] | None:
    shared = client.node.shared
    with client.node.storage.locked():
        return (
            shared.leases.renew(client.lease_owner, lease, time.monotonic())
            if shared and lease in shared.leases
            else None
        )


def lend(client: Caller, request: wire.Borrow) -> None:
    node = client.node
    loans = node.loans.take(client.lease_owner, request.leases, node.transports(request.transports))
    try:
        size = sum(loan.size for loan in loans if loan)
        client.reply(wire.Lent([loan.batches if loan else [] for loan in loans]), size)
        read = client.channel.receive(wire.Return).read_bytes if any(loans) else {}
        for transport in read.keys() & node.offer.transports.keys():
            client.metrics.loaded_bytes.labels(transport).inc(read[transport])
    finally:
        node.loans.give_back(loans)


def read(client: Caller, request: wire.Read) -> None:
    portions = list(map(WantedRanges, request.ranges, request.entry_bytes))
    if entries := _in_shared_tier(client, request.lease):
        _read_shared_tier(client, request.lease, entries[: request.end], request.first, portions)
        return
    node = client.node
    with node.storage.locked() as index:
        end = min(request.end, len(index.renew(client.lease_owner, request.lease, time.monotonic())))
    transports = node.transports(request.transports)
    # A reader that stalls past its time would get whatever that memory holds next, maybe another tenant's.
    may_hold = not node.tenants.required and not isinstance(client.channel.socket, tls.SOCKETS)
    reading = Reading(node.storage, request.lease, end, portions, transports, client.batch_bytes)
    compress = node.config.compression and Compressed.name in request.transports
    _read_local(client, reading, request.first, end, transports, _SendOptions(may_hold, compress))


def _transport(batch: ReadBatch, transports: dict[str, str]) -> str:
    if batch.source in ("device", "disk"):
        return transports[batch.source]
    return transports.get("host", "") if batch.portion.size else ""


def _read_local(
    client: Caller,
    reading: Reading,
    position: int,
    end: int,
    transports: dict[str, str],
    options: _SendOptions,
) -> None:
    """Send from the node's tiers, one batch ahead, so that neither client nor disk waits for a round trip."""
    attached, sent = deque[ReadBatch](), 0
    try:
        while position < end or attached:
            ahead = position < end and len(attached) < 2
            if ahead and (batch := reading.attach(position, wait=not attached)):
                attached.append(batch)
                position += len(batch.entries)
                if sent == len(attached) - 1 and _transport(batch, transports):
                    _send_batch(client, reading, batch, _transport(batch, transports), options)
                    sent += 1
                continue
            if sent or _send_batch(
                client, reading, attached[0], _transport(attached[0], transports), options
            ):
                client.channel.receive(wire.Done)
            reading.detach(attached.popleft())
            sent = max(0, sent - 1)
    except Gone as gone:
        if isinstance(gone, OtherSize):
            _drop(client, reading.lease, gone.position)
        # The client may still be reading in the arena. It closes the connection once it hears of this.
        client.reply(wire.Refused(str(gone)), wire.BATCH_BYTES)
        while True:
            client.channel.receive(wire.Done)
    finally:
        for batch in attached:
            reading.detach(batch)


def _send_batch(
    client: Caller, reading: Reading, batch: ReadBatch, transport: str, options: _SendOptions
) -> bool:
    """Send a batch's bytes, or where they lie.

    Returns whether the client will say when it is done with the bytes.
    """
    described = reading.describe(batch)
    count = len(described.keys) // DIGEST_BYTES if described else 0
    if described:
        size = count * batch.portion.size
        described.transport = transport or (Compressed.name if options.compress else client.stripe_for(size))
        counted_as = transport or (RING if described.transport == RING else "tcp")
        client.metrics.loaded_bytes.labels(counted_as).inc(size)
        if transport:
            described.held = True
            client.reply(described, size)
        else:
            _send_bytes(client, described, count, batch.portion, options.may_hold)
    if not described or count < len(batch.entries):
        raise Gone("the disk or the device could not deliver it")
    return described.held


def _send_bytes(client: Caller, batch: wire.Batch, count: int, portion: WantedRanges, may_hold: bool) -> None:
    arena, size = client.node.storage.arena, count * portion.size
    wanted = spans_in(batch.ranges) if batch.ranges else portion.ranges
    sums, spans = (
        locate(batch.extents, batch.entry_bytes, range(count), some, arena.size)
        for some in (wanted[-1:], wanted[:-1])
    )
    batch.extents = batch.ranges = b""
    is_large = size >= max(_UNCOPIED_BATCH_BYTES, _UNCOPIED_SPAN_BYTES * len(spans))
    batch.held = may_hold and is_large and batch.transport in ("", STRIPES)
    client.reply(batch, size)
    channel, is_apart = client.channel, batch.held or batch.transport
    channel.send_bulk([arena.addresses(each) for each in ([sums] if is_apart else [sums, spans])])
    if batch.transport == Compressed.name:
        send_compressed(channel, arena.addresses(spans))
    elif channel.stripe and batch.transport:
        file = arena.file if batch.held else -1
        channel.stripe.copy(arena.addresses(spans), True, channel.seconds_left(), file, arena.address)
    elif batch.held:
        channel.send_file(arena.file, spans)


def _read_shared_tier(
    client: Caller, lease: int, entries: list[Entry], first: int, portions: list[WantedRanges]
) -> None:
    """Pass bytes on from the shared tier. The engine's next store brings the conversation back to a node."""
    assert client.node.shared
    if any(map(client.node.shared.tier.is_purged, entries[first:])):
        raise Gone("it has been purged")
    for position, entry in enumerate(entries[first:], first):
        if entry.header.size != (portion := portions[entry.header.is_checkpoint]).entry_bytes:
            _drop(client, lease, position)
            raise OtherSize(position, entry.header.size, portion)
    wanted = [portion.ranges.tolist() for portion in portions]
    for batch, pieces in client.node.shared.tier.read(entries[first:], wanted):
        size, header = sum(map(len, pieces)), batch[0].header
        client.metrics.loaded_bytes.labels("tcp").inc(size)
        keys, versions = b"".join(e.key[SCOPE_BYTES:] for e in batch), b"".join(e.version for e in batch)
        client.reply(wire.Batch(keys, header.parent_version + versions, header.size), size)
        for piece in pieces:
            client.channel.write(memoryview(piece))
        del pieces, piece  # Or every reader would keep them while it waits for the next.


def discard(client: Caller, request: wire.Discard) -> None:
    _drop(client, request.lease, request.entry)
    client.reply(wire.Done())


def _drop(client: Caller, lease: int, position: int) -> None:
    """Remove an entry that a reader found damaged.

    A late reader's word does not count: it may have read memory that was reused.
    """
    with contextlib.suppress(Gone, IndexError, TierFailed):
        if client.node.shared and (entries := _in_shared_tier(client, lease)):
            client.node.shared.tier.remove([entries[position]])
        else:
            with client.node.storage.locked() as index:
                entry = index.renew(client.lease_owner, lease, time.monotonic())[position]
                index.residency.remove(entry, "damaged")
        if not client.is_probe:
            client.metrics.errors.labels("checksum").inc()
            log.error("dropped an entry that failed its checksum, with all that followed it")
