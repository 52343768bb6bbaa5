"""Making a lease's bytes ready for its reader, a batch at a time."""

import functools
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

from kvcairn.protocol import messages as wire
from kvcairn.util.sizes import MOST_TIER_BYTES
from kvcairn_kernels.mover import Spans, locate
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, Runs, extents_for, spans
from kvcairn_node.index.index import Index
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.residency import states
from kvcairn_node.index.tree import CHECKPOINT
from kvcairn_node.storage.storage import Storage
from kvcairn_node.storage.transfers import ranges

# A batch from the disk is small, so that its reader starts early and has little left when the disk is done.
_DISK_BATCH_BYTES = 8 << 20
# So much is asked of each disk beyond the batch, so that it has work while one read takes longer than most.
_AHEAD_BYTES = 128 << 20
_SEEK_BYTES = 128 << 10  # One more read costs about as much as so many more bytes in a large one.
_DISK_BATCH_ENTRIES = 256  # Each is a read of its own, and the client hears nothing until the last is in.
_AHEAD_ENTRIES = 1024
_MOST_SPANS = 1 << 14


class WantedRanges:
    """What is wanted of each page, or of the checkpoint."""

    def __init__(self, packed: bytes, entry_bytes: int) -> None:
        self.entry_bytes, (self.ranges, self.size) = entry_bytes, ranges.parse(packed, entry_bytes)
        # All but the checksums is as good as all, and brings the entry into the host tier.
        self.is_most = 16 * self.size >= 15 * entry_bytes

    @functools.cached_property
    def widened(self) -> tuple[Spans, Spans, int]:
        """The whole extents that hold the ranges, where the ranges lie in those, and their bytes."""
        extents, within = ranges.widen(self.ranges)
        return extents, within, int(extents[:, 1].sum())

    @functools.cached_property
    def is_scattered(self) -> bool:
        """Whether the whole entry is read sooner than these parts, as a rank's heads in every layer."""
        extents, _, size = self.widened
        seeks = len(extents) - 3  # Beyond one layer's K and V, and the checksums.
        return seeks > 0 and size + seeks * _SEEK_BYTES > self.entry_bytes


class OtherSize(Gone):
    """This entry has not the size that its space gives it."""

    def __init__(self, position: int, size: int, portion: WantedRanges) -> None:
        super().__init__(f"the node has {size} bytes where {portion.entry_bytes} belong")
        self.position = position


@dataclass
class ReadBatch:
    """Consecutive entries that are kept in place until their reader has them."""

    source: str  # "host", "device", "disk", or "staging" for parts that are read into borrowed room.
    portion: WantedRanges
    entries: list[int] = field(default_factory=list)
    ahead: list[int] = field(default_factory=list)  # Those after them that are coming up from the disk.
    staging: list[Runs] = field(default_factory=list)
    delivered: list[threading.Event] = field(default_factory=list)
    failed: set[int] = field(default_factory=set)
    counted: int = 0  # Extents, against its tenant's part of the host tier.
    holder: tuple[str, str] = ("", "")
    users: int = 1  # Its reader, and each disk read that is under way.


def _without_listing(runs: Runs, size: int) -> Runs:
    """An entry's runs on the disk, without the last extent that lists them if they are many."""
    return b"".join(RUN.pack(at // EXTENT_BYTES, extents_for(n)) for at, n in spans(runs, max(1, size)) if n)


class Reading:
    """One read of a lease, for a reader who has shown that it is theirs."""

    def __init__(
        self,
        storage: Storage,
        lease: int,
        end: int,
        portions: list[WantedRanges],
        transports: dict[str, str],
        resident_bytes: int = wire.BATCH_BYTES,
    ) -> None:
        """`portions` are that of a page and that of the checkpoint. `transports` are by tier.

        A batch may have up to `resident_bytes` if all of it is in the host tier already.
        """
        self._resident_bytes = resident_bytes
        self._storage, self.lease, self._end = storage, lease, end
        self._portions, self._transports = portions, transports
        self._disks = len(storage.disk.volumes) if storage.disk else 0

    def attach(self, first: int, wait: bool) -> ReadBatch | None:
        """The next batch, for `describe` and then `detach`. Without `wait`, None if there is no room now."""
        with self._storage.locked() as index:
            deadline = time.monotonic() + wire.NODE_WAIT_SECONDS * wait
            batches = self._storage.with_room(lambda: self._attach(index, first), deadline)
        if wait and not batches:
            raise Gone("the host tier has no room to stage it")
        return batches[0] if batches else None

    def _source(self, index: Index, entry: int, whole: bool) -> str:
        residency = index.residency
        if residency.on_device[entry]:
            return "device" if "device" in self._transports else "host"
        if residency.state[entry] != states.DISK or residency.packed_size[entry]:
            return "host"
        if "disk" in self._transports and self._disks == 1:  # A reader has only one file.
            return "disk"
        return "host" if whole else "staging"

    def _attach(self, index: Index, first: int) -> list[ReadBatch]:
        storage, tree, residency = self._storage, index.tree, index.residency
        chain = index.renew(None, self.lease, time.monotonic())
        kind = tree.kind[chain[first]]
        portion = self._portions[kind == CHECKPOINT]
        if tree.size[chain[first]] != portion.entry_bytes:
            raise OtherSize(first, tree.size[chain[first]], portion)
        # The other ranks then find it in the host tier, if all of the sequence can stay there.
        may_stay = len(chain) * tree.size[chain[0]] <= storage.host_bytes // 2
        whole = portion.is_most or (may_stay and bool(self._disks) and portion.is_scattered)
        batch = ReadBatch(self._source(index, chain[first], whole), portion)
        held = portion.widened[2] if batch.source == "staging" else portion.size
        held = portion.entry_bytes if batch.source == "host" else held
        # No batch takes so much of the host tier that it starves the others.
        room = storage.host_bytes // 4
        shares, batch.holder = index.shares, (index.shares.of(chain[first]).tenant, "read")
        if shares.several:  # Or one tenant's stalled readers could keep all of it in place.
            allowed = shares.in_transfer.room(batch.holder)
            if allowed < extents_for(held) and shares.in_transfer.held[batch.holder]:
                return []
            room = min(room, allowed // extents_for(held) * held)
        count = min(self._batch_entries(index, batch, chain[first : self._end]), room // max(1, held))
        for entry in chain[first : min(self._end, first + max(1, count))]:
            alike = (tree.kind[entry], tree.size[entry]) == (kind, portion.entry_bytes)
            if not (
                alike
                and self._source(index, entry, whole) == batch.source
                and self._bring(index, batch, entry)
            ):
                break
            residency.attach(entry)
            batch.entries.append(entry)
        if not batch.entries:
            return []
        if batch.source == "host" and self._disks:
            following = chain[first + len(batch.entries) : self._end]
            self._read_ahead(
                index, batch, following[:_AHEAD_ENTRIES], room - len(batch.entries) * held, whole
            )
        if shares.several:
            ahead = sum(extents_for(tree.size[entry]) for entry in batch.ahead)
            batch.counted = len(batch.entries) * extents_for(held) + ahead
            shares.in_transfer.add(batch.holder, batch.counted)
        if batch.source in ("staging", "disk"):
            index.streamed.add(chain[-1])
        return [batch]

    def _batch_entries(self, index: Index, batch: ReadBatch, left: Sequence[int]) -> int:
        """How many of the entries that are left make a good batch."""
        portion, each = batch.portion, max(1, batch.portion.size)
        if batch.source == "staging":
            count = min(_DISK_BATCH_BYTES // max(1, portion.widened[2]), _DISK_BATCH_ENTRIES)
        elif batch.source == "host":
            ahead = map(index.residency.state.__getitem__, left[: self._resident_bytes // each])
            resident = len(list(takewhile(states.READABLE.__contains__, ahead)))
            from_disk = _DISK_BATCH_BYTES // max(1, portion.entry_bytes)
            least = from_disk if self._disks else wire.BATCH_BYTES // each
            count = max(resident, least)
        else:
            count = wire.BATCH_BYTES // each
        return min(count, _MOST_SPANS // max(1, len(portion.ranges)))

    def _read_ahead(
        self, index: Index, batch: ReadBatch, following: Sequence[int], room: int, whole: bool
    ) -> None:
        """Start on what follows the batch. The batch keeps that in place, or it might be evicted unread."""
        residency, room = index.residency, min(room, _AHEAD_BYTES * self._disks)
        if states.READABLE.issuperset(map(residency.state.__getitem__, following)):
            return
        for entry in following:
            if (room := room - index.tree.size[entry]) < 0 or residency.on_device[entry]:
                break
            if residency.state[entry] == states.DISK and not (
                self._source(index, entry, whole) == "host" and self._storage.load(entry)
            ):
                break
            residency.attach(entry)
            batch.ahead.append(entry)

    def _bring(self, index: Index, batch: ReadBatch, entry: int) -> bool:
        """Start on whatever the entry needs. False if the host tier has no room for that."""
        residency, storage = index.residency, self._storage
        if batch.source == "host" and residency.state[entry] in states.NOT_IN_HOST:
            return storage.load(entry)
        if batch.source != "staging":
            return True
        extents, _, size = batch.portion.widened
        if (room := index.room.borrow(size, index.shares.of(entry))) is None:
            return False
        assert storage.disk_io
        runs = residency.disk_runs[entry]
        batch.staging.append(room)
        batch.users += 1

        def arrived(was_read: bool | None) -> None:
            # If it has left the disk meanwhile, these may be another's bytes.
            if not was_read or residency.disk_runs[entry] is not runs:
                batch.failed.add(entry)
            if was_read is False and residency.state[entry] == states.DISK:
                residency.remove(entry, "damaged")
            self._let_go(index, batch)

        source = locate(runs, batch.portion.entry_bytes, range(1), extents, MOST_TIER_BYTES)
        batch.delivered.append(storage.disk_io.reads.read(source.tolist(), list(spans(room, size)), arrived))
        return True

    def describe(self, batch: ReadBatch) -> wire.Batch | None:
        """Where the leading entries' bytes lie: of those that are delivered in time, if any."""
        storage, portion = self._storage, batch.portion
        deadline = time.monotonic() + wire.NODE_WAIT_SECONDS
        arrivals = map(storage.arrivals.get, batch.entries) if batch.source == "host" else batch.delivered
        for arrival in filter(None, dict.fromkeys(arrivals)):  # Neighbours share one.
            arrival.wait(deadline - time.monotonic())
        with storage.locked() as index:
            residency = index.residency
            if batch.source == "staging":
                good = [
                    done.is_set() and e not in batch.failed
                    for e, done in zip(batch.entries, batch.delivered, strict=True)
                ]
                places = batch.staging
            else:
                column = {
                    "host": residency.host_runs,
                    "device": residency.device_runs,
                    "disk": residency.disk_runs,
                }[batch.source]
                usable = states.READABLE if batch.source == "host" else states.LIVE
                good = [residency.state[entry] in usable and bool(column[entry]) for entry in batch.entries]
                places = [column[entry] for entry in batch.entries]
            if not (count := len(list(takewhile(bool, good)))):
                return None
            described = wire.Batch(*index.names(batch.entries[:count]), portion.entry_bytes)
        if batch.source == "staging":
            _, within, described.entry_bytes = portion.widened
            described.ranges = within.tobytes()
        elif batch.source == "disk":
            places = [_without_listing(runs, portion.entry_bytes) for runs in places]
        described.extents = b"".join(places[:count])
        return described

    def detach(self, batch: ReadBatch) -> None:
        with self._storage.locked() as index:
            self._let_go(index, batch)

    def _let_go(self, index: Index, batch: ReadBatch) -> None:
        batch.users -= 1
        if not batch.users:
            index.shares.in_transfer.add(batch.holder, -batch.counted)
            for room in batch.staging:
                index.room.give_back(room)
            index.residency.detach_all(batch.entries + batch.ahead)
