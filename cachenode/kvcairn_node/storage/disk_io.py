"""The disk's threads: one that saves and erases, in the index's order, and a few that load."""

import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager

from kvcairn.protocol.channel import due
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, extents_for, spans
from kvcairn_node.index.allocation.ranges import Ranges, total
from kvcairn_node.index.index import Index
from kvcairn_node.index.tree import NONE
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.tiers.disk.files import Disk
from kvcairn_node.tiers.disk.metadata_log import MetadataRecord
from kvcairn_node.tiers.host import Arena

log = logging.getLogger("kvcairn.node")

READERS = 4
# A disk that takes longer than this over one entry, beyond the time for its bytes, counts as hanging.
STALL_SECONDS = 2.0
RETRY_SECONDS = 1.0

# It is told under the lock whether a read worked, or None if that was not tried.
Then = Callable[[Index, bool | None], None]


def _padded(size: int) -> int:
    """The size in whole extents, which direct I/O needs."""
    return extents_for(size) * EXTENT_BYTES


class DiskIO:
    """Moves entries between the host and disk tiers.

    `wake`, `load`, `read` and the questions about its state are called with the index's lock held.
    """

    def __init__(
        self,
        disk: Disk,
        arena: Arena,
        index: Index,
        lock: threading.Lock,
        locked: Callable[[], AbstractContextManager[Index]],
        arrivals: dict[int, threading.Event],
        metrics: NodeMetrics,
    ) -> None:
        assert index.residency.disk
        self._disk, self._arena, self._locked, self._metrics = disk, arena, locked, metrics
        self._tree, self._residency, self._room = index.tree, index.residency, index.residency.disk
        self._work = threading.Condition(lock)
        self._arrivals = arrivals
        self._reads: queue.SimpleQueue[tuple[Ranges, Ranges, Then] | None] = queue.SimpleQueue()
        self._reads_due: dict[int, float] = {}  # When each reader's read in hand should be over.
        self._write_due: float | None = None  # When the write in hand should be over.
        self._erasing = False
        self._failing = False  # The last write failed.
        self._closed = threading.Event()
        jobs = [self._write] + [self._read] * READERS
        self._threads = [
            threading.Thread(target=job, name=f"disk{job.__name__}", daemon=True) for job in jobs
        ]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def unsaved(self) -> int:
        return len(self._residency.save_queue) + (self._write_due is not None)

    def healthy(self) -> bool:
        return self._residency.disk_works and not (self._failing or self._residency.reads_hang)

    def is_erasing(self) -> bool:
        return bool((self._room.stale_slots or self._erasing) and self.healthy())

    def _has_work(self) -> bool:
        return bool(self._room.stale_runs or self._residency.save_queue or self._closed.is_set())

    def wake(self) -> None:
        if self._has_work():
            self._work.notify()

    def load(self, entry: int) -> bool:
        """Start to load it, if the host tier has room."""
        if not self._residency.begin_load(entry):
            return False
        self._arrivals[entry] = threading.Event()

        def arrived(_: Index, loaded: bool | None) -> None:
            if loaded is None:
                self._residency.cancel_load(entry)
            else:
                self._residency.end_load(entry, loaded)
            self._arrivals.pop(entry).set()

        size, residency = _padded(self._tree.size[entry]), self._residency
        self.read(
            list(spans(residency.disk_runs[entry], size)),
            list(spans(residency.host_runs[entry], size)),
            arrived,
        )
        return True

    def read(self, source: Ranges, target: Ranges, then: Then) -> None:
        """Queue a read from the disk to the arena."""
        self._reads.put((source, target, then))

    def check_for_hang(self) -> None:
        now, residency = time.monotonic(), self._residency
        with self._locked() as index:
            write_hangs = self._write_due is not None and now > self._write_due and residency.disk_works
            residency.disk_works &= not write_hangs
            hung_before = residency.reads_hang
            residency.reads_hang = sum(now > end for end in list(self._reads_due.values())) == READERS
            # Those that wait for a reader would keep their room in the host tier.
            with contextlib.suppress(queue.Empty):
                while residency.reads_hang and (job := self._reads.get_nowait()):
                    job[2](index, None)
        if write_hangs:
            log.error("a write to the disk tier hangs; serving from host memory until it returns")
        if residency.reads_hang and not hung_before:
            log.error("reads from the disk tier hang; what is only there is a miss until they return")

    def _read(self) -> None:
        while job := self._reads.get():
            source, target, then = job
            self._reads_due[threading.get_ident()] = due(STALL_SECONDS, total(source))
            try:
                self._disk.read(source, self._arena.views(target))
                self._metrics.disk_bytes.labels("read").inc(total(source))
                loaded = True
            except OSError as error:
                log.error("dropping an entry that cannot be read from %s: %s", self._disk.directory, error)
                self._metrics.errors.labels("disk_read").inc()
                loaded = False
            with self._locked() as index:
                del self._reads_due[threading.get_ident()]
                self._residency.reads_hang = False
                then(index, loaded)

    def _write(self) -> None:
        while True:
            with self._work:
                self._work.wait_for(self._has_work)
            if self._closed.is_set():
                return
            try:
                if self._write_next() and self._failing:
                    log.info("the disk tier in %s takes writes again", self._disk.directory)
                    self._failing = False
            except OSError as error:
                self._metrics.errors.labels("disk_write").inc()
                if not self._failing:
                    log.error(
                        "cannot write to the disk tier in %s: %s. What it holds is still served, "
                        "and new entries stay in host memory",
                        self._disk.directory,
                        error.strerror,
                    )
                self._failing = True
                self._closed.wait(RETRY_SECONDS)
                with self._locked():
                    self._residency.disk_works = True  # Or write-back would never try it again.

    def _write_next(self) -> bool:
        """Erase the stale headers, then save one entry. Returns whether there was one."""
        residency, metadata = self._residency, self._disk.metadata
        with self._locked() as index:
            entry = residency.begin_save()
            stale, self._room.stale_slots = self._room.stale_slots, []
            stale_runs, self._room.stale_runs = b"".join(self._room.stale_runs), []
            if index.purges.retention.shortest == math.inf:
                stale_runs = b""
            self._erasing = bool(stale)
            record, home = (index.record(entry), index.space_of(entry)) if entry != NONE else (None, None)
            live_spaces = (
                {index.tree.key[root] for root in index.spaces} if metadata.needs_compacting() else None
            )
            size = record.size if record else 0
            self._write_due = due(
                STALL_SECONDS, size + EXTENT_BYTES * sum(n for _, n in RUN.iter_unpack(stale_runs))
            )
        erased = done = False
        try:
            self._disk.erase(stale)
            self._disk.scrub(stale_runs)
            erased = True
            if live_spaces is not None:
                metadata.compact(live_spaces, index.purges.all)
            if record:
                if record.is_first and record.scope + record.parent_version not in metadata.spaces:
                    metadata.add(MetadataRecord(space=home))
                self._disk.write(record, self._arena.views(spans(residency.host_runs[entry], _padded(size))))
                self._metrics.disk_bytes.labels("written").inc(size)
            done = True
        finally:
            with self._locked():
                self._write_due, self._erasing = None, False
                residency.disk_works = done
                if not erased:  # Or a restart would bring those entries back.
                    self._room.stale_slots += set(stale)
                    self._room.stale_runs.append(stale_runs)
                if record:
                    residency.end_save(entry, done)
        return record is not None

    def close(self) -> None:
        with self._work:
            self._closed.set()
            self._work.notify()
        for _ in range(READERS):
            self._reads.put(None)
        for thread in self._threads:
            thread.join(STALL_SECONDS)
        # A descriptor must not be reused under a thread that still hangs on it.
        if not any(thread.is_alive() for thread in self._threads):
            self._disk.close()
