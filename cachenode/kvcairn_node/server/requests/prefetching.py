"""Fetching ahead: from the disk into the host tier, or from any tier to a peer."""

import contextlib
import time
from collections.abc import Iterator

from kvcairn.interfaces.node import Peer
from kvcairn.model.identity import SpaceInfo
from kvcairn.model.signals import NO_SIGNALS, Standing
from kvcairn.protocol import messages as wire
from kvcairn_node.cluster.sending import Sender
from kvcairn_node.index.allocation.extents import extents_for
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.shares import SCOPE_BYTES
from kvcairn_node.index.records import EntryRecord
from kvcairn_node.index.residency import states
from kvcairn_node.index.tree import NONE
from kvcairn_node.server.caller import Caller
from kvcairn_node.server.services import Services
from kvcairn_node.storage.export import End, exporting, holding
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.shared import Entry, SharedTier

# A load from the disk that comes meanwhile waits behind no more than one such step.
_STEP_BYTES, _STEP_ENTRIES = 64 << 20, 256


class _FromSharedTier:
    """A sequence in the shared tier, for a `Sender`."""

    idle_seconds, pinned_seconds, is_superseded = 0.0, 0.0, False
    standing: Standing | None = None
    signals = NO_SIGNALS

    def __init__(
        self, tier: SharedTier, entries: list[Entry], space: SpaceInfo, origins: wire.Origins
    ) -> None:
        self._tier, self._entries, self.space, self.origins = tier, entries, space, origins
        self.records = [
            EntryRecord(
                0,
                b"",
                h.is_checkpoint,
                False,
                key,
                h.content_hash,
                version,
                h.parent_version,
                h.length,
                h.size,
                0,
                h.origin,
            )
            for key, version, h in entries
        ]
        key, _, last = entries[-1]
        self.tenant, self.pages = last.tenant, len(entries) - last.is_checkpoint
        self.chain = [space.digest, *(entry.key[SCOPE_BYTES:] for entry in entries[: self.pages])]
        checkpoint = wire.Checkpoint(key[SCOPE_BYTES:], last.length, last.size, last.content_hash)
        self.checkpoint = checkpoint if last.is_checkpoint else None
        self._next, self._reading = -1, iter(list[memoryview]())

    def _read_from(self, position: int) -> Iterator[memoryview]:
        sizes = (self._entries[at].header.size for at in (0, -1))
        for batch, pieces in self._tier.read(self._entries[position:], [[(0, n), (n, 0)] for n in sizes]):
            data, size = memoryview(b"".join(pieces)), batch[0].header.size
            yield from (data[at * size : (at + 1) * size] for at in range(len(batch)))

    @contextlib.contextmanager
    def bytes_of(self, position: int) -> Iterator[list[memoryview]]:
        if position != self._next:
            self._reading = self._read_from(position)
        self._next = position + 1
        yield [next(self._reading)]

    def close(self) -> None:
        """End the read, which holds its buffers and refers to this."""
        self._reading = iter(())


def prefetch(client: Caller, request: wire.Prefetch) -> None:
    node, (key,) = client.node, client.keys(request, request.key)
    itself, *others = node.cluster.peers()
    target = next((peer for peer in others if peer.status and peer.incarnation == request.to), itself)
    if request.redis_chain:
        client.reply(_from_shared_tier(client, request, key, target))
        return
    with node.storage.locked() as index:
        if (entry := index.tree.newest(key)) == NONE or not index.tree.length[entry]:
            raise Gone("it is no longer here")
        end = End(entry, index.tree.generation[entry])
        index.policy.touch(index.tree.chain(entry))  # Or it would be the first to leave again.
    client.reply(_load(node.storage, end) if target is itself else _move(node, end, target))


def _from_shared_tier(client: Caller, request: wire.Prefetch, key: bytes, target: Peer) -> wire.Stored:
    node, chain = client.node, client.keys(request, request.redis_chain or b"")
    if not (node.shared and (tier := node.shared_tier)):
        raise Gone("it has no shared tier now")
    entries = tier.best(chain, [key] * (key != chain[-1]), request.space.recurrent)
    if not entries or entries[0].header.parent_version != request.space.digest or request.space.objects:
        raise Gone("it is no longer there")
    if not all(entry.header.content_hash for entry in entries):
        raise Gone("it was stored in format 1, and can only be loaded")
    if len({entry.header.size for entry in entries if not entry.header.is_checkpoint}) > 1:
        raise Gone("its pages differ in size")
    origins = node.shared.lease(client.tenant(request), entries, peek=True).origins
    with contextlib.closing(_FromSharedTier(tier, entries, request.space, origins)) as sequence:
        return Sender(node.neighbours, node.cluster).send(sequence, target, "")


def _move(node: Services, end: End, target: Peer) -> wire.Stored:
    """Send it to a peer. If it ends here, the balancer then finds it a copy, and drops it."""
    with exporting(node.storage, end) as export:
        stored = Sender(node.neighbours, node.cluster).send(export, target, "")
        with node.storage.locked() as index:
            if not stored.cut and index.tree.is_current(*end) and index.tree.is_end(end.entry):
                extents = sum(extents_for(record.size) for record in export.records)
                index.copies.add(end.entry, min(extents, index.copies.conversation(end.entry)[1]))
    return stored


def _load(storage: Storage, end: End) -> wire.Stored:
    """Read it from the disk, as far as half of the host tier goes."""
    length, room = 0, storage.host_bytes // 2
    with holding(storage, end):
        with storage.locked() as index:
            tree, state, chain = index.tree, index.residency.state, index.tree.chain(end.entry)
            count = max(1, min(_STEP_ENTRIES, _STEP_BYTES // max(1, tree.size[chain[0]])))
            is_recurrent = index.space_of(end.entry).space.recurrent
        for position in range(0, len(chain), count):
            with storage.locked():
                if not tree.is_current(*end):
                    raise Gone("it was dropped meanwhile")
                step = chain[position : position + count]
                for entry in step:
                    if (room := room - tree.size[entry]) < 0 or (
                        state[entry] == states.DISK and not storage.load(entry)
                    ):
                        break
                arrivals = list(filter(None, map(storage.arrivals.get, step)))
            deadline = time.monotonic() + wire.NODE_WAIT_SECONDS
            for arrival in arrivals:
                arrival.wait(deadline - time.monotonic())
            with storage.locked():
                for entry in step:
                    if not tree.is_current(*end) or state[entry] in (states.DISK, states.LOADING):
                        return wire.Stored(0 if is_recurrent else length, "no_room")
                    length = tree.length[entry]
    return wire.Stored(length)
