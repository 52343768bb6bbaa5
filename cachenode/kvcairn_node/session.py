"""One client's connection, from the handshake on."""

import logging
import socket
import time
from collections import deque
from itertools import chain
from typing import Any

import numpy as np

from kvcairn import _digests
from kvcairn import _protocol as wire
from kvcairn._channel import Channel, ProtocolError
from kvcairn_node.index.extents import spans
from kvcairn_node.index.index import Gone, Write
from kvcairn_node.metrics import Metrics
from kvcairn_node.storage import Storage

log = logging.getLogger("kvcairn.node")

# How long a client may take over its side of an exchange, beyond the time for the bytes.
CLIENT_SECONDS = 10.0
# Under this name a client's traffic is left out of the metrics.
PROBE_ENGINE = "kvcairn-probe"
_UNCOUNTED = Metrics()


class Session:
    def __init__(
        self, sock: socket.socket, storage: Storage, metrics: Metrics, welcome: wire.Welcome
    ) -> None:
        self._channel = Channel(sock, wire.Request)
        self._storage = storage
        self._metrics = metrics
        self._welcome = welcome

    def run(self) -> None:
        handlers: dict[type[wire.Message], Any] = {
            wire.Match: self._match,
            wire.Acquire: self._acquire,
            wire.Read: self._read,
            wire.Discard: self._discard,
            wire.Release: self._release,
            wire.Prepare: self._store,
        }
        try:
            self._greet()
            while True:
                self._channel.allow(wire.IDLE_SECONDS)
                request = self._channel.receive(*handlers)
                started = time.monotonic()
                try:
                    handlers[type(request)](request)
                except Gone as gone:
                    self._reply(wire.Refused(str(gone)))
                name = type(request).__name__.lower()
                self._metrics.request_seconds.labels(name).observe(time.monotonic() - started)
        except ProtocolError as error:
            self._metrics.errors.labels("protocol").inc()
            log.warning("refused a client: %s", error)
            self._reply(wire.Refused(str(error)))

    def _reply(self, message: wire.Message, bulk_bytes: int = 0) -> None:
        self._channel.allow(CLIENT_SECONDS, bulk_bytes)
        self._channel.send(message)

    def _greet(self) -> None:
        self._channel.allow(CLIENT_SECONDS)
        if self._channel.read(len(wire.MAGIC)) != wire.MAGIC:
            raise ProtocolError("this port speaks kvcairn's own protocol; metrics and probes are on --http")
        hello = self._channel.receive(wire.Hello)
        if self._welcome.version not in hello.versions:
            raise ProtocolError(
                f"the client speaks protocol {hello.versions[:8]}, and this node {list(wire.VERSIONS)}"
            )
        if hello.engine == PROBE_ENGINE:
            self._metrics = _UNCOUNTED
        self._reply(self._welcome)

    def _match(self, request: wire.Match) -> None:
        keys = _digests.split(request.chain)
        with self._storage.locked() as index:
            found = index.match(keys, request.recurrent)
        self._reply(found)

    def _acquire(self, request: wire.Acquire) -> None:
        keys = _digests.split(request.checkpoints + (request.page or b""))
        with self._storage.locked() as index:
            leased = index.acquire(keys, time.monotonic())
        self._metrics.lookups.labels(
            wire.hit_reason(leased.length, request.asked_tokens, request.paged_tokens)
        ).inc()
        self._metrics.asked_tokens.inc(request.asked_tokens)
        self._metrics.hit_tokens.inc(leased.length)
        self._reply(leased)

    def _release(self, request: wire.Release) -> None:
        with self._storage.locked() as index:
            index.release(request.lease)

    def _read(self, request: wire.Read) -> None:
        """Keep one batch ahead of the client, so that neither it nor the disk waits for a round trip."""
        position, pinned = request.first, deque[list[int]]()
        try:
            with self._storage.locked() as index:
                end = len(index.renew(request.lease, time.monotonic()))
            while position < end or pinned:
                ahead = position < end and len(pinned) < 2
                if ahead and (entries := self._storage.pin(request.lease, position, wait=not pinned)):
                    pinned.append(entries)
                    position += len(entries)
                    if request.shared:
                        self._send_batch(entries, shared=True)
                    continue
                if request.shared:
                    self._channel.receive(wire.Done)
                else:
                    self._send_batch(pinned[0], shared=False)
                self._storage.unpin(pinned.popleft())
        except Gone as gone:
            # The client may still be reading what is pinned. It closes the connection once it hears of this.
            self._reply(wire.Refused(str(gone)), wire.BATCH_BYTES)
            while True:
                self._channel.receive(wire.Done)
        finally:
            for entries in pinned:
                self._storage.unpin(entries)

    def _send_batch(self, entries: list[int], shared: bool) -> None:
        batch = self._storage.describe(entries)
        if batch.entries:
            self._metrics.loaded_bytes.labels("shm" if shared else "tcp").inc(batch.size)
            packed_spans = (
                np.fromiter(chain.from_iterable(batch.spans), np.int64).tobytes() if shared else b""
            )
            self._reply(wire.Batch(batch.keys, batch.versions, packed_spans), batch.size)
            if not shared:
                self._channel.send_bulk(self._storage.arena.slices(batch.spans))
        if batch.entries < len(entries):
            raise Gone("the disk could not deliver it")

    def _discard(self, request: wire.Discard) -> None:
        if self._storage.discard(request.lease, request.entry) and self._metrics is not _UNCOUNTED:
            self._metrics.errors.labels("checksum").inc()
            log.error("dropped an entry that failed its checksum, with all that followed it")
        self._reply(wire.Done())

    def _store(self, request: wire.Prepare) -> None:
        _check(request)
        with self._storage.locked() as index:
            write = index.prepare(request)
        try:
            while write.next < write.end:
                self._receive_batch(write)
        except Gone:
            pass  # `finish` tells the client.
        except BaseException:
            write.cut = "abandoned"
            raise
        finally:
            stored = self._storage.finish(write)
            self._metrics.stores.labels(stored.cut or "stored").inc()
        self._reply(stored)

    def _receive_batch(self, write: Write) -> None:
        size = write.size(write.next)
        with self._storage.reserved(write) as places:
            if not places:
                write.end, write.cut = write.next, "no_room"
                return
            self._reply(wire.Send(write.next, len(places)), size * len(places))
            self._channel.receive_bulk(
                self._storage.arena.slices([s for runs in places for s in spans(runs, size)])
            )
            seals = self._channel.receive(wire.Publish).seals
            if len(seals) != len(places) * _digests.DIGEST_BYTES:
                raise ProtocolError(f"{len(places)} entries need as many seals")
            self._metrics.received_bytes.inc(size * len(places))
            self._storage.publish(write, places, _digests.split(seals))


def _check(request: wire.Prepare) -> None:
    keys, rest = divmod(len(request.chain), _digests.DIGEST_BYTES)
    paged_tokens = (keys - 1) * request.page_tokens
    if rest or paged_tokens >= 1 << 32:
        raise ProtocolError("a malformed chain of keys")
    checkpoint = request.checkpoint
    if checkpoint and not (
        checkpoint.size and max(paged_tokens, 1) <= checkpoint.length < paged_tokens + request.page_tokens
    ):
        raise ProtocolError("a checkpoint must end within a page of its last whole page")
