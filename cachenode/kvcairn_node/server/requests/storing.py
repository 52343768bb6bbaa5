"""Taking a sequence in. No entry is visible until all its bytes are.

A coordinator that is the only rank gets room a batch at a time. Several ranks get all of it when the first
of them comes, so that they may send in any order. The coordinator's connection holds the write open.
"""

import contextlib
import secrets
import time

import msgspec

from kvcairn.model import hashing
from kvcairn.model.page_format import SUM_BYTES
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError
from kvcairn_kernels import has_input
from kvcairn_node.index.write import IndexWrite
from kvcairn_node.server.caller import Caller
from kvcairn_node.server.requests import objects, parts
from kvcairn_node.storage.export import End
from kvcairn_node.storage.transfers.pending import PendingWrite

_LOOK_SECONDS = 0.1


def store(client: Caller, request: wire.Prepare) -> None:
    _check(request)
    if not client.identity.is_admin:
        request = msgspec.structs.replace(request, hits=0, idle_seconds=None, pinned_seconds=0.0, arrival="")
    node, write = client.node, None
    if request.space.objects and (origin := request.origins[-1][1]).born and origin.order:
        objects.take_order(client, origin.order)  # That of the delete which will remove the older copies.
    with node.storage.locked() as index:
        # A node that drains must stay ready, since engines still read from it.
        if client.is_probe or not node.handover.draining:
            write = IndexWrite(index, client.tenant(request), request, time.monotonic())
            node.handover.writes_under_way += 1
    stored = _receive(client, write) if write else wire.Stored(0, "draining")
    if write and not client.is_probe:
        node.recorder.stored(client.tenant(request), request)
    if write and stored.length:
        end = End(write.tip, write.generation)
        if node.redis:
            node.redis.directory.add(end, fork=write.first_new)
        if request.pinned_seconds:
            node.storage.save_pin(*end)
        node.storage.wait_until_saved(*end)
    client.metrics.stores.labels(stored.cut or "stored").inc()
    client.reply(stored)
    if write:
        with node.storage.locked():
            write.sample()


def _receive(client: Caller, write: IndexWrite) -> wire.Stored:
    try:
        is_open = client.node.admission.open_write(write.share.tenant)
        with contextlib.nullcontext() if client.is_probe else is_open:
            while write.next < write.end:
                _receive_batch(client, write)
    except BaseException:
        write.stop("abandoned")
        client.metrics.stores.labels("abandoned").inc()
        raise
    finally:
        with client.node.storage.locked():
            client.node.handover.writes_under_way -= 1
            stored = write.finish()
    return stored


def _receive_batch(client: Caller, write: IndexWrite) -> None:
    writing, request = client.node.writing, write.request
    with writing.promised(write, whole=not request.part) as pending:
        if pending and request.part:
            _receive_own(client, pending, request.part)
        elif pending:
            _await_ranks(client, pending)
        if not pending or pending.had_no_room:
            write.stop("no_room")
            return
        if pending.failed or not pending.is_complete:
            write.stop("abandoned")
            return
        writing.publish(pending, _content_hashes(client, request, pending))
    if write.next < write.end and not request.part:
        write.stop("no_room")


def _receive_own(client: Caller, pending: PendingWrite, part: wire.Part) -> None:
    write, deadline = pending.write, time.monotonic() + pending.write.patience
    client.node.writing.take(pending, False, deadline)
    pending.had_no_room = not pending.places
    if pending.places:
        pending.settle()
        # Only bytes earn more time, or room that comes a page at a time would draw a store out for ever.
        earned = sum(kind.size * len(kind.places) for kind in pending.kinds) / wire.SLOWEST_BYTES_PER_SECOND
        write.patience = min(wire.NODE_WAIT_SECONDS, deadline + earned - time.monotonic())
        parts.receive(client, [(pending, part)], write.request.transports)


def _content_hashes(client: Caller, request: wire.Prepare, pending: PendingWrite) -> list[bytes]:
    if not request.verbatim:
        return [
            content_hash
            for kind in pending.kinds
            if kind.places
            for content_hash in kind.content_hash(client.node.storage.arena)
        ]
    stated = request.content_hashes + (request.checkpoint.content_hash if request.checkpoint else b"")
    return hashing.split(stated[pending.first * hashing.DIGEST_BYTES : pending.end * hashing.DIGEST_BYTES])


def _has_gone(coordinator: Caller) -> bool:
    """Whether the coordinator has hung up. It sends nothing while it waits, so any input means that."""
    return has_input(coordinator.channel.socket.fileno())


def _await_ranks(coordinator: Caller, pending: PendingWrite) -> None:
    node, number = coordinator.node, secrets.randbits(62) + 1
    seconds = node.config.lease_seconds + pending.size / wire.SLOWEST_BYTES_PER_SECOND
    deadline, node.writing.open[number] = time.monotonic() + seconds, pending
    try:
        coordinator.reply(wire.Opened(number, pending.first, pending.end, seconds))
        with pending.changed:
            while not (pending.is_complete or pending.failed):
                if not pending.changed.wait(_LOOK_SECONDS) or time.monotonic() > deadline:
                    pending.failed |= time.monotonic() > deadline or _has_gone(coordinator)
    finally:
        del node.writing.open[number]
        with pending.changed:
            pending.failed |= not pending.is_complete
            pending.changed.wait_for(lambda: not pending.senders)


def _check(request: wire.Prepare) -> None:
    keys, rest = divmod(len(request.chain), hashing.DIGEST_BYTES)
    page_tokens, checkpoint = request.space.page_tokens, request.checkpoint
    paged_tokens = (keys - 1) * page_tokens
    if rest or paged_tokens >= 1 << 32 or not request.chain.startswith(request.space.digest):
        raise ProtocolError("a malformed chain of keys")
    if checkpoint and not (
        checkpoint.size and max(paged_tokens, 1) <= checkpoint.length < paged_tokens + page_tokens
    ):
        raise ProtocolError("a checkpoint must end within a page of its last whole page")
    sizes = request.page_bytes, checkpoint.size if checkpoint else wire.MAX_ENTRY_BYTES
    if any(slices * SUM_BYTES > size for slices, size in zip(request.slices, sizes, strict=True)):
        raise ProtocolError("an entry must have room for its checksums")
    if request.verbatim and (
        any(request.slices) or len(request.content_hashes) != (keys - 1) * hashing.DIGEST_BYTES
    ):
        raise ProtocolError("verbatim entries need a content hash each, and have no slices")
    if request.space.objects and (keys != 2 or checkpoint or request.page_bytes < 4):
        raise ProtocolError("an object is one page")
