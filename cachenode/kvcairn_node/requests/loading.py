"""Giving a client the bytes of its lease."""

import contextlib
import logging
import time
from collections import deque
from itertools import chain

import numpy as np

from kvcairn import _protocol as wire
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.shares import SCOPE_BYTES
from kvcairn_node.redis.link import RedisFailed
from kvcairn_node.redis.tier import Entry
from kvcairn_node.requests.caller import Caller

log = logging.getLogger("kvcairn.node")


def _in_redis(client: Caller, lease: int) -> list[Entry] | None:
    redis = client.node.redis
    with client.node.storage.locked():
        return (
            redis.leases.renew(client.lease_owner, lease, time.monotonic())
            if redis and lease in redis.leases
            else None
        )


def read(client: Caller, request: wire.Read) -> None:
    if entries := _in_redis(client, request.lease):
        _read_redis(client, entries[request.first :])
        return
    with client.node.storage.locked() as index:
        end = len(index.renew(client.lease_owner, request.lease, time.monotonic()))
    _read_local(client, request, end, request.shared and bool(client.node.arena_socket))


def _read_local(client: Caller, request: wire.Read, end: int, shared: bool) -> None:
    """Keep one batch ahead of the client, so that neither it nor the disk waits for a round trip."""
    storage, position, attached = client.node.storage, request.first, deque[list[int]]()
    try:
        while position < end or attached:
            ahead = position < end and len(attached) < 2
            if ahead and (entries := storage.attach(request.lease, position, wait=not attached)):
                attached.append(entries)
                position += len(entries)
                if shared:
                    _send_batch(client, entries, shared)
                continue
            if shared:
                client.channel.receive(wire.Done)
            else:
                _send_batch(client, attached[0], shared)
            storage.detach(attached.popleft())
    except Gone as gone:
        # The client may still be reading in the arena. It closes the connection once it hears of this.
        client.reply(wire.Refused(str(gone)), wire.BATCH_BYTES)
        while True:
            client.channel.receive(wire.Done)
    finally:
        for entries in attached:
            storage.detach(entries)


def _send_batch(client: Caller, entries: list[int], shared: bool) -> None:
    storage = client.node.storage
    batch = storage.describe(entries)
    if batch.entries:
        client.metrics.loaded_bytes.labels("shm" if shared else "tcp").inc(batch.size)
        packed_spans = np.fromiter(chain.from_iterable(batch.spans), np.int64).tobytes() if shared else b""
        client.reply(wire.Batch(batch.keys, batch.versions, packed_spans), batch.size)
        if not shared:
            client.channel.send_bulk(storage.arena.slices(batch.spans))
    if batch.entries < len(entries):
        raise Gone("the disk could not deliver it")


def _read_redis(client: Caller, entries: list[Entry]) -> None:
    """It only passes through. The engine's next store brings the conversation back to a node."""
    assert client.node.redis
    if any(map(client.node.redis.tier.is_purged, entries)):
        raise Gone("it has been purged")
    for batch, chunks in client.node.redis.tier.batches(entries):
        size = sum(map(len, chunks))
        client.metrics.loaded_bytes.labels("tcp").inc(size)
        keys, versions = b"".join(e.key[SCOPE_BYTES:] for e in batch), b"".join(e.version for e in batch)
        client.reply(wire.Batch(keys, versions), size)
        for chunk in chunks:
            client.channel.write(memoryview(chunk))


def discard(client: Caller, request: wire.Discard) -> None:
    """A late reader's word does not count: it may have read memory that was reused."""
    with contextlib.suppress(Gone, IndexError, RedisFailed):
        if client.node.redis and (entries := _in_redis(client, request.lease)):
            client.node.redis.tier.remove([entries[request.entry]])
        else:
            with client.node.storage.locked() as index:
                entry = index.renew(client.lease_owner, request.lease, time.monotonic())[request.entry]
                index.residency.remove(entry, "damaged")
        if not client.is_probe:
            client.metrics.errors.labels("checksum").inc()
            log.error("dropped an entry that failed its checksum, with all that followed it")
    client.reply(wire.Done())
