"""Whole sequences on their way out of a node, to Redis or to a peer."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kvcairn.model.signals import Signals
from kvcairn.protocol import messages as wire
from kvcairn.protocol.compression import DamagedBlock
from kvcairn_node.index.allocation.extents import spans
from kvcairn_node.index.eviction.turns import fingerprints_of
from kvcairn_node.index.index import Held, Index
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.shares import SCOPE_BYTES
from kvcairn_node.index.records import EntryRecord
from kvcairn_node.index.residency import states
from kvcairn_node.storage.storage import Storage


class End(NamedTuple):
    """The entry at which a sequence ends, with the generation that tells it from a later one."""

    entry: int
    generation: int


def ends(storage: Storage) -> list[End]:
    """Where each sequence ends: the pinned ones first, and then by the policy, the most valuable first."""
    ranked = []
    for ids in storage.id_ranges():
        with storage.locked() as index:
            for entry in index.live(ids):
                is_pinned, tree = entry in index.pins.until, index.tree
                if (is_pinned or tree.is_end(entry)) and not index.is_probe(entry):
                    ranked.append((is_pinned, index.policy.rank(entry), End(entry, tree.generation[entry])))
    return [end for *_, end in sorted(ranked, reverse=True)]


class Export:
    """One sequence that is held while it is sent out of the node. A search takes it as `SequenceKeys`."""

    def __init__(self, storage: Storage, index: Index, end: End) -> None:
        self._storage = storage
        self._end = end
        self._entries = index.tree.chain(end.entry)
        home = index.space_of(end.entry)
        self.tenant, self.space = home.tenant, home.space
        self.records: list[EntryRecord] = list(map(index.record, self._entries))
        self.origins = index.origins(self._entries)
        self.pinned_seconds = index.pins.seconds_left(end.entry, time.monotonic())
        self.idle_seconds = max(0.0, index.policy.now() - index.policy.last_use(end.entry))
        self.is_superseded = index.copies.is_old_turn(end.entry)
        last = self.records[-1]
        self.length, self.pages = last.length, len(self.records) - last.is_checkpoint
        self.chain = [self.space.digest, *(record.key[SCOPE_BYTES:] for record in self.records[: self.pages])]
        checkpoint = wire.Checkpoint(last.key[SCOPE_BYTES:], last.length, last.size, last.content_hash)
        self.checkpoint = checkpoint if last.is_checkpoint else None
        self.standing = index.policy.standing(fingerprints_of(last.scope, b"".join(self.chain[1:])))
        self.signals = Signals(session=index.sessions.by_end.get(end.entry, b"")[SCOPE_BYTES:])

    def checkpoints(self, lengths: Iterable[int]) -> bytes:
        return self.checkpoint.key if self.checkpoint and self.length in lengths else b""

    def exists(self) -> bool:
        with self._storage.locked() as index:
            return index.tree.is_current(self._end.entry, self._end.generation)

    @contextlib.contextmanager
    def bytes_of(self, position: int) -> Iterator[list[memoryview]]:
        """An entry's bytes, from where it lies: staging it in the arena could evict what has yet to leave."""
        storage, entry, size = self._storage, self._entries[position], self.records[position].size
        with storage.locked() as index:
            _check(index, self._end)
            residency = index.residency
            in_host, disk_runs = residency.state[entry] in states.READABLE, residency.disk_runs[entry]
            on_device, packed_size = residency.on_device[entry], residency.packed_size[entry]
            residency.attach(entry)
        try:
            if in_host:
                yield storage.arena.views(spans(residency.host_runs[entry], size))
                return
            memory = memoryview(bytearray(size))
            try:
                if storage.device and on_device:
                    storage.device.read(spans(residency.device_runs[entry], size), [memory])
                else:
                    assert storage.disk
                    storage.disk.read_entry(disk_runs, packed_size, memory)
            except (OSError, DamagedBlock) as error:
                raise Gone(f"its tier could not deliver it: {error}") from error
            if not on_device and residency.disk_runs[entry] is not disk_runs:
                raise Gone("it left the disk while it was being read")
            yield [memory]
        finally:
            storage.detach([entry])


def _check(index: Index, end: End) -> None:
    if not index.tree.is_current(end.entry, end.generation):
        raise Gone("it was dropped meanwhile")


@contextlib.contextmanager
def holding(storage: Storage, end: End) -> Iterator[None]:
    with storage.locked() as index:
        _check(index, end)
        index.residency.hold(end.entry)
    try:
        yield
    finally:
        with storage.locked() as index:
            index.let_go([Held([end.entry], end.generation)])


@contextlib.contextmanager
def exporting(storage: Storage, end: End) -> Iterator[Export]:
    with holding(storage, end):
        with storage.locked() as index:
            _check(index, end)
            export = Export(storage, index, end)
        yield export
