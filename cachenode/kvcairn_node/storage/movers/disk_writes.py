"""The thread that saves and erases, in the index's order and a batch at a time."""

import logging
import math
import threading
import time
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial

from kvcairn.protocol import compression
from kvcairn.protocol.channel import due
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, padded, spans
from kvcairn_node.index.index import Index
from kvcairn_node.storage.movers.context import MoverContext
from kvcairn_node.tiers.disk import gauge, packing
from kvcairn_node.tiers.disk.files import STALL_SECONDS, Disk
from kvcairn_node.tiers.disk.metadata_log import MetadataRecord
from kvcairn_node.tiers.host import Arena

log = logging.getLogger("kvcairn.node")

RETRY_SECONDS = 1.0
_BATCH_BYTES, _BATCH_ENTRIES = 32 << 20, 256  # The bytes are for each disk.
_BATCH_PART = 8  # Of the host or disk tier, in which a batch cannot make way for anything.


@dataclass
class _NextSave:
    """An entry at the head of the queue. Nothing holds it, so its bytes count only if it is there later."""

    entry: int
    generation: int
    kind: Hashable  # Those of one kind compress alike.
    size: int
    source: list[memoryview]  # In whole extents.
    packed_size: int = 0

    def pack(self, room: memoryview) -> None:
        spare = sum(map(len, self.source)) - self.size
        last = self.source[-1]
        self.packed_size = packing.pack([*self.source[:-1], last[: len(last) - spare]], room)
        if self.packed_size:
            self.source = [room[: padded(self.packed_size)]]


def _pack_all(saves: list[tuple[_NextSave, memoryview]]) -> None:
    for save, room in saves:
        save.pack(room)


class DiskWrites:
    """Copies entries from the arena to the disks. `wake` and the questions are called with the lock held."""

    def __init__(self, disk: Disk, arena: Arena, context: MoverContext) -> None:
        index = context.index
        assert index.residency.disk and index.saves
        self.failing = False  # The last write failed.
        self.thread = threading.Thread(target=self._serve, name="disk_write", daemon=True)
        self._disk, self._arena, self._locked, self._metrics = disk, arena, context.locked, context.metrics
        self._residency, self._room, self._saves = index.residency, index.residency.disk, index.saves
        self._work, self._closed = threading.Condition(context.lock), threading.Event()
        self._due: float | None = None  # When the work in hand should be over.
        self._saving, self._erasing = 0, False
        smaller_tier = min(arena.size, disk.extents * EXTENT_BYTES)
        self._batch_bytes = min(_BATCH_BYTES * len(disk.volumes), smaller_tier // _BATCH_PART)
        self._scratch = packing.Scratch()
        # With NIXL, engines read the file themselves, which they cannot do with a compressed entry.
        may_compress = index.config.compression and not index.config.nixl
        self._gauge = gauge.Gauge(disk, self._scratch) if may_compress else None

    def unsaved(self) -> int:
        return len(self._residency.save_queue) + self._saving

    def is_erasing(self) -> bool:
        return bool(self._room.stale_slots or self._erasing)

    def _has_work(self) -> bool:
        return bool(self._room.stale_runs or self._residency.save_queue or self._closed.is_set())

    def wake(self) -> None:
        if self._has_work():
            self._work.notify()

    def check_for_hang(self) -> None:
        with self._locked():
            hangs = self._due is not None and time.monotonic() > self._due and self._residency.disk_works
            self._residency.disk_works &= not hangs
        if hangs:
            log.error("a write to the disk tier hangs; serving from host memory until it returns")

    def _serve(self) -> None:
        while True:
            with self._work:
                self._work.wait_for(self._has_work)
            if self._closed.is_set():
                return
            try:
                if self._write(self._prepare()) and self.failing:
                    log.info("the disk tier in %s takes writes again", self._disk.name)
                    self.failing = False
            except OSError as error:
                self._metrics.errors.labels("disk_write").inc()
                if not self.failing:
                    log.error(
                        "cannot write to the disk tier in %s: %s. What it holds is still served, "
                        "and new entries stay in host memory",
                        self._disk.name,
                        error.strerror,
                    )
                self.failing = True
                self._closed.wait(RETRY_SECONDS)
                with self._locked():
                    self._residency.disk_works = True  # Or write-back would never try it again.

    def _prepare(self) -> list[_NextSave]:
        """The next batch, compressed where that pays. Only then is it known what room it needs."""
        with self._locked() as index:
            saves = [
                self._look_at(index, e) for e in self._saves.next_batch(self._batch_bytes, _BATCH_ENTRIES)
            ]
            self._due = due(STALL_SECONDS, self._batch_bytes + 2 * gauge.PROBE_BYTES)
        if not self._gauge:
            return saves
        # One extent cannot shrink, and the first call imports the codec.
        fitting = [save for save in saves if EXTENT_BYTES < save.size <= packing.MOST_PACKED_BYTES]
        if not (fitting and compression.is_available()):
            return saves
        chosen = [save for save in fitting if self._gauge.pays(save.kind, save.source[0][: save.size])]
        memory, placed = self._scratch.take(sum(padded(save.size) for save in chosen)), []
        for save in chosen:
            placed.append((save, memory[: padded(save.size)]))
            memory = memory[padded(save.size) :]
        threads = min(len(placed), math.ceil(self._gauge.cores))
        self._disk.crew.run([partial(_pack_all, placed[first::threads]) for first in range(threads)])
        return saves

    def _look_at(self, index: Index, entry: int) -> _NextSave:
        tree = index.tree
        kind, size = (tree.key[tree.root[entry]], tree.kind[entry]), tree.size[entry]
        source = self._arena.views(spans(self._residency.host_runs[entry], padded(size)))
        return _NextSave(entry, tree.generation[entry], kind, size, source)

    def _write(self, prepared: list[_NextSave]) -> bool:
        """Erase the stale headers, then save the batch. Returns whether it had any entry."""
        residency, metadata = self._residency, self._disk.metadata
        with self._locked() as index:
            saves = {s.entry: s for s in prepared if index.tree.is_current(s.entry, s.generation)}
            entries = self._saves.begin({entry: save.packed_size for entry, save in saves.items()})
            records = list(map(index.record, entries))
            homes = {
                record.scope + record.parent_version: index.space_of(entry)
                for entry, record in zip(entries, records, strict=True)
                if record.is_first
            }
            stale, self._room.stale_slots = self._room.stale_slots, []
            stale_runs, self._room.stale_runs = b"".join(self._room.stale_runs), []
            if index.purges.retention.shortest == math.inf:
                stale_runs = b""
            live_spaces = (
                {index.tree.key[root] for root in index.spaces} if metadata.needs_compacting() else None
            )
            size = sum(record.packed_size or record.size for record in records)
            stale_bytes = EXTENT_BYTES * sum(count for _, count in RUN.iter_unpack(stale_runs))
            self._due, self._saving, self._erasing = (
                due(STALL_SECONDS, size + stale_bytes),
                len(entries),
                bool(stale),
            )
        erased = done = False
        try:
            self._disk.erase(stale)
            self._disk.scrub(stale_runs)
            erased = True
            if live_spaces is not None:
                metadata.compact(live_spaces, index.purges.all)
            if new := [MetadataRecord(home) for root, home in homes.items() if root not in metadata.spaces]:
                metadata.add(*new)
            self._disk.write(records, [saves[entry].source for entry in entries])
            self._metrics.disk_bytes.labels("written").inc(size)
            if self._gauge:
                self._gauge.note_written(records)
            done = True
        finally:
            with self._locked():
                self._due, self._saving, self._erasing = None, 0, False
                residency.disk_works = done
                if not erased:  # Or a restart would bring those entries back.
                    self._room.stale_slots += set(stale)
                    self._room.stale_runs.append(stale_runs)
                for entry in entries if done else reversed(entries):  # None is on disk without its parent.
                    self._saves.end(entry, done)
        return bool(entries)

    def stop(self) -> None:
        with self._work:
            self._closed.set()
            self._work.notify()
