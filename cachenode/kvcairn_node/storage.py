"""The index and the tiers, put to work: the one lock, the waiting, and the disk's threads.

The lock guards the index only. It is never held across I/O: bytes in use are pinned instead.
"""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from itertools import takewhile
from typing import NamedTuple, TypeVar

from kvcairn import _protocol as wire
from kvcairn_node.config import Config
from kvcairn_node.index import states
from kvcairn_node.index.extents import Runs, spans
from kvcairn_node.index.index import Gone, Index, Write
from kvcairn_node.index.tree import CHECKPOINT, NONE
from kvcairn_node.metrics import Metrics
from kvcairn_node.tiers.arena import Arena
from kvcairn_node.tiers.disk import Disk

log = logging.getLogger("kvcairn.node")

DISK_READERS = 4
# A disk that takes longer than this over one entry, beyond the time for its bytes, counts as hanging.
DISK_STALL_SECONDS = 2.0
DISK_RETRY_SECONDS = 1.0
_TICK_SECONDS = 0.1

T = TypeVar("T")
Spans = list[tuple[int, int]]


class Readable(NamedTuple):
    entries: int
    keys: bytes
    versions: bytes
    spans: Spans
    size: int


class Storage:
    def __init__(self, config: Config, arena: Arena, disk: Disk | None, metrics: Metrics) -> None:
        self.arena = arena
        self._disk = disk
        self._metrics = metrics
        self._index = Index(config, disk.extents, disk.slots, disk.recovered) if disk else Index(config)
        self._residency = self._index.residency
        # No batch takes so much of the host tier that it starves the others.
        self._batch_bytes = min(wire.BATCH_BYTES, config.host_bytes // 4)
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._disk_work = threading.Condition(self._lock)
        self._loading: dict[int, threading.Event] = {}
        self._loads: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._write_due: float | None = None  # When the write in hand should be over.
        self._failing = False  # The last write failed.
        self._closed = threading.Event()
        jobs = [self._keep_time] + ([self._write_disk] + [self._read_disk] * DISK_READERS if disk else [])
        self._threads = [threading.Thread(target=job, name=job.__name__, daemon=True) for job in jobs]
        for thread in self._threads:
            thread.start()

    @contextlib.contextmanager
    def locked(self) -> Iterator[Index]:
        with self._lock:
            try:
                yield self._index
            finally:
                self._progress.notify_all()
                self._wake_writer()

    def unsaved(self) -> int:
        return len(self._residency.save_queue) + (self._write_due is not None)

    def disk_healthy(self) -> bool:
        return self._residency.disk_works and not self._failing

    def _has_disk_work(self) -> bool:
        disk = self._residency.disk
        return bool(disk and (disk.stale_slots or self._residency.save_queue))

    def _wake_writer(self) -> None:
        if self._has_disk_work():
            self._disk_work.notify()

    def _with_room(self, attempt: Callable[[], list[T]], deadline: float) -> list[T]:
        """Try until something is had, for as long as room may yet come. Waiters hold no room themselves."""
        while not (had := attempt()) and self._residency.in_motion() and time.monotonic() < deadline:
            self._wake_writer()
            self._progress.wait(deadline - time.monotonic())
        return had

    # For readers

    def pin(self, lease: int, first: int, wait: bool) -> list[int]:
        """A batch of the lease's entries from `first` on, for `describe` and then `unpin`.

        Those on disk start to load. Without `wait`, the batch is empty if there is no room now.
        """
        with self.locked():
            deadline = time.monotonic() + wire.NODE_WAIT_SECONDS * wait
            entries = self._with_room(lambda: self._pin(lease, first), deadline)
        if wait and not entries:
            raise Gone("the host tier has no room to stage it")
        return entries

    def _pin(self, lease: int, first: int) -> list[int]:
        tree, chain = self._index.tree, self._index.renew(lease, time.monotonic())
        wanted = chain[first : first + max(1, self._batch_bytes // max(1, tree.size[chain[first]]))]
        if len(wanted) > 1 and tree.kind[wanted[-1]] == CHECKPOINT:
            wanted.pop()
        for position, entry in enumerate(wanted):
            if self._residency.state[entry] == states.DISK:
                if not self._residency.begin_load(entry):
                    return wanted[:position]
                self._loading[entry] = threading.Event()
                self._loads.put(entry)
            self._residency.pin(entry)
        return wanted

    def describe(self, entries: list[int]) -> Readable:
        """Where the leading entries lie in the arena: those that the disk delivers in time, if any."""
        tree, residency = self._index.tree, self._residency
        deadline = time.monotonic() + wire.NODE_WAIT_SECONDS
        for entry in entries:
            if arrival := self._loading.get(entry):
                arrival.wait(deadline - time.monotonic())
        with self._lock:
            entries = list(takewhile(lambda entry: residency.state[entry] in states.READABLE, entries))
            return Readable(
                len(entries),
                b"".join([tree.key[entry] for entry in entries]),
                b"".join([tree.version[entry] for entry in entries]),
                [span for entry in entries for span in spans(residency.host_runs[entry], tree.size[entry])],
                sum(tree.size[entry] for entry in entries),
            )

    def unpin(self, entries: list[int]) -> None:
        with self.locked():
            for entry in entries:
                self._residency.unpin(entry)

    def discard(self, lease: int, position: int) -> bool:
        """Drop a damaged entry. A late reader's word does not count: it may have read reused memory."""
        with self.locked() as index, contextlib.suppress(Gone, IndexError):
            self._residency.remove(index.renew(lease, time.monotonic())[position])
            return True
        return False

    # For writers

    @contextlib.contextmanager
    def reserved(self, write: Write) -> Iterator[list[Runs]]:
        """Room for the write's next pages, or its checkpoint. What the block leaves unused is freed."""
        size = write.size(write.next)
        count = max(1, min(self._batch_bytes // max(1, size), min(write.end, write.pages) - write.next))

        def reserve() -> list[Runs]:
            places: list[Runs] = []
            while len(places) < count and (runs := self._residency.reserve(size)):
                places.append(runs)
            return places

        with self.locked():
            places = self._with_room(reserve, time.monotonic() + wire.NODE_WAIT_SECONDS)
        try:
            yield places
        finally:
            if places:
                with self.locked():
                    for runs in places:
                        self._residency.unreserve(runs, size)

    def publish(self, write: Write, places: list[Runs], seals: list[bytes]) -> None:
        with self.locked() as index:
            for seal in seals:
                index.publish(write, places[0], seal)
                del places[0]

    def finish(self, write: Write) -> wire.Stored:
        """If the write is due on disk, wait for it, so that a finished store survives a kill."""
        with self.locked() as index:
            stored = index.finish(write)
            self._wake_writer()

            def settled() -> bool:
                moving = self._residency.state[write.tip] in (states.QUEUED, states.SAVING)
                same = index.tree.generation[write.tip] == write.generation
                return not (moving and same and self._residency.disk_works)

            self._progress.wait_for(settled, wire.NODE_WAIT_SECONDS)
        return stored

    # Background threads

    def _keep_time(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            with self.locked() as index:
                now = time.monotonic()
                self._metrics.errors.labels("lease_expired").inc(index.expire(now))
                hanging = self._write_due is not None and now > self._write_due and self._residency.disk_works
                if hanging:
                    self._residency.disk_works = False
            if hanging:
                log.error("a write to the disk tier hangs; serving from host memory until it returns")

    def _read_disk(self) -> None:
        assert self._disk
        while (entry := self._loads.get()) != NONE:
            # The load's pin keeps these three as they are.
            size = self._index.tree.size[entry]
            source, target = self._residency.disk_runs[entry], self._residency.host_runs[entry]
            try:
                self._disk.read(spans(source, size), self.arena.views(spans(target, size)))
                self._metrics.disk_bytes.labels("read").inc(size)
                loaded = True
            except OSError as error:
                log.error("dropping an entry that cannot be read from %s: %s", self._disk.directory, error)
                self._metrics.errors.labels("disk_read").inc()
                loaded = False
            with self.locked():
                self._residency.end_load(entry, loaded)
                self._loading.pop(entry).set()

    def _write_disk(self) -> None:
        assert self._disk
        while True:
            with self._lock:
                self._disk_work.wait_for(lambda: self._has_disk_work() or self._closed.is_set())
            if self._closed.is_set():
                return
            try:
                if self._write_next(self._disk) and self._failing:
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
                self._closed.wait(DISK_RETRY_SECONDS)
                with self._lock:
                    self._residency.disk_works = True  # Or write-back would never try it again.

    def _write_next(self, disk: Disk) -> bool:
        """Erase the stale headers, then save one entry. Returns whether there was one."""
        residency = self._residency
        assert residency.disk
        with self.locked() as index:
            entry = residency.begin_save()
            stale, residency.disk.stale_slots = residency.disk.stale_slots, []
            record = index.record(entry) if entry != NONE else None
            seconds = DISK_STALL_SECONDS + (record.size if record else 0) / wire.SLOWEST_BYTES_PER_SECOND
            self._write_due = time.monotonic() + seconds
        done = False
        try:
            disk.erase(stale)
            if record:
                disk.write(record, self.arena.views(spans(residency.host_runs[entry], record.size)))
                self._metrics.disk_bytes.labels("written").inc(record.size)
            done = True
        finally:
            with self.locked():
                self._write_due = None
                if record:
                    residency.disk_works = done
                    residency.end_save(entry, done)
        return record is not None

    def close(self, seconds: float) -> None:
        """Give the disk `seconds` to take what is queued for it."""
        with self._lock:
            self._progress.wait_for(lambda: not (self.unsaved() and self.disk_healthy()), seconds)
            self._closed.set()
            self._disk_work.notify()
        for _ in range(DISK_READERS):
            self._loads.put(NONE)
        for thread in self._threads:
            thread.join(DISK_STALL_SECONDS)
        # A descriptor must not be reused under a thread that still hangs on it.
        if self._disk and not any(thread.is_alive() for thread in self._threads):
            self._disk.close()
