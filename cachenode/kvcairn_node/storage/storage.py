"""The index and the tiers, put to work: the one lock, and the waiting.

The lock guards the index only. It is never held across I/O: whoever uses an entry's bytes attaches to it.
"""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

from kvcairn.protocol import messages as wire
from kvcairn_node.config import Config
from kvcairn_node.index.index import DiskContents, Index
from kvcairn_node.index.residency import states
from kvcairn_node.index.tree import NONE
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.storage.device_io import DeviceIO
from kvcairn_node.storage.disk_io import DiskIO
from kvcairn_node.storage.movers.context import MoverContext
from kvcairn_node.tiers.device import Device
from kvcairn_node.tiers.disk.files import Disk
from kvcairn_node.tiers.disk.metadata_log import MetadataRecord, PinRecord
from kvcairn_node.tiers.host import Arena

log = logging.getLogger("kvcairn.node")

# A walk over all entries holds the lock for this many at a time.
_IDS_AT_ONCE = 2048
MAX_BACKLOG = 32

T = TypeVar("T")


class Storage:
    """A node's index with its tiers, and the lock that guards the index."""

    def __init__(
        self, config: Config, arena: Arena, disk: Disk | None, device: Device | None, metrics: NodeMetrics
    ) -> None:
        self.arena = arena
        self.disk = disk
        self.device = device
        self.host_bytes = config.host_bytes
        self.arrivals: dict[int, threading.Event] = {}  # For each entry on its way into the host tier.
        self.grants_leases = True  # Until the node is about to exit. Guarded by the index's lock.
        self._metrics = metrics
        contents = None
        if disk:
            contents = DiskContents(
                disk.extents, disk.slots, disk.recovered, disk.metadata.spaces, len(disk.volumes)
            )
        self._index = Index(config, contents, time.time())
        self._residency, self._room = self._index.residency, self._index.room
        self.purges, self.shares = self._index.purges, self._index.shares
        self._lock = threading.Lock()
        self._progress = threading.Condition(self._lock)
        self._redis_work = threading.Condition(self._lock)
        context = MoverContext(self._index, self._lock, self.locked, self.arrivals, metrics)
        self.disk_io = DiskIO(disk, arena, context) if disk else None
        self.device_io = DeviceIO(device, context) if device else None

    def start(self) -> None:
        """Start the threads that move entries between tiers."""
        if self.device_io:
            self.device_io.start()
        if self.disk and self.disk_io:
            self._restore_pins(list(self.disk.metadata.pins.values()))
            self.disk_io.start()

    @contextlib.contextmanager
    def locked(self, urgent: bool = False) -> Iterator[Index]:
        """The index, with its backlog done. What is `urgent` passes that, and so must evict nothing."""
        self._catch_up(MAX_BACKLOG if urgent else 0)
        with self._lock:
            self._index.now = time.time()
            try:
                yield self._index
            finally:
                self._progress.notify_all()
                self._wake_workers()

    def _catch_up(self, leave: int = 0) -> None:
        backlog = self._index.backlog
        for done in range(len(backlog) - leave):
            if done > 1:  # Past one lookup and its hit, others get their turn.
                time.sleep(0)
            with self._lock:
                self._index.now = time.time()
                try:
                    if backlog:
                        backlog.popleft()()
                except Exception:  # It is another client's, so this one must not fail for it.
                    log.exception("a lookup was not counted")
                self._wake_workers()

    def _wake_workers(self) -> None:
        if self.disk_io:
            self.disk_io.wake()
        if self.device_io:
            self.device_io.wake()
        if self._index.outbox.busy():
            self._redis_work.notify()

    def wait_until(self, condition: Callable[[Index], object], seconds: float) -> bool:
        with self._lock:
            return bool(self._progress.wait_for(lambda: condition(self._index), seconds))

    def wait_for_outbox(self, seconds: float) -> bool:
        with self._lock:
            return self._redis_work.wait_for(self._index.outbox.busy, seconds)

    def id_ranges(self) -> Iterator[range]:
        start = 0
        while start < len(self._residency.state):
            yield range(start, start := start + _IDS_AT_ONCE)
            time.sleep(0)  # Python's locks are not fair.

    def with_room(self, attempt: Callable[[], list[T]], deadline: float) -> list[T]:
        """Try until something is had, for as long as room may yet come. Waiters hold no room themselves."""
        while not (had := attempt()) and self._room.in_motion() and time.monotonic() < deadline:
            self.pause(deadline - time.monotonic())
        return had

    def pause(self, seconds: float) -> None:
        """With the lock held, let it go until something changes."""
        self._wake_workers()
        self._progress.wait(seconds)

    def keep_time(self) -> None:
        with self.locked() as index:
            expired = index.let_go(index.leases.expire(time.monotonic()))
            self._metrics.errors.labels("lease_expired").inc(expired)
            index.pins.expire(time.monotonic())
            index.residency.failed_saves.clear()  # Or what a quota guarantees could fill the host for good.
        if self.disk_io:
            self.disk_io.check_for_hang()

    # For readers

    def load(self, entry: int) -> bool:
        """With the lock held, start to bring it into the host tier, if that has room."""
        source = self.device_io if self._residency.on_device[entry] else self.disk_io
        return bool(source and source.load(entry))

    def release(self, owner: str | None, lease: int) -> None:
        """End a lease. What was read moves up a tier, now that this no longer delays its reader."""
        with self.locked() as index:
            ended = index.leases.end(owner, lease)
            for chain in [
                held.chain for held in ended if index.tree.is_current(held.chain[-1], held.generation)
            ]:
                index.copy_up(chain)
                if chain[-1] in index.streamed:
                    index.streamed.remove(chain[-1])
                    self._load_if_popular(chain)
            index.let_go(ended)

    def _load_if_popular(self, chain: Sequence[int]) -> None:
        index = self._index
        fits = sum(index.tree.size[entry] for entry in chain) <= self.host_bytes // 2
        if fits and index.conversations.hits(chain[-1]) >= index.config.hit_threshold:
            for entry in chain:
                if self._residency.state[entry] == states.DISK and not self.load(entry):
                    break

    def detach(self, entries: Sequence[int]) -> None:
        with self.locked():
            self._residency.detach_all(entries)

    # For writers

    def wait_until_saved(self, entry: int, generation: int) -> None:
        """Wait for an entry that is due on disk, so that a finished store survives a kill."""

        def settled(index: Index) -> bool:
            moving = index.residency.state[entry] in (states.QUEUED, states.SAVING)
            return not (moving and index.tree.is_current(entry, generation) and index.residency.disk_works)

        self.wait_until(settled, wire.NODE_WAIT_SECONDS)

    def close(self, seconds: float) -> None:
        """Give the disk `seconds` to take what is queued for it."""
        self._catch_up()
        if self.device_io:
            self.device_io.close()
        if disk_io := self.disk_io:
            self.wait_until(
                lambda _: not (disk_io.is_erasing() or (disk_io.unsaved() and disk_io.healthy())), seconds
            )
            disk_io.close()

    # What must outlive a restart

    def save_pin(self, entry: int, generation: int) -> None:
        with self.locked() as index:
            if not self.disk or not index.tree.is_current(entry, generation):
                return
            left = index.pins.seconds_left(entry, time.monotonic())
            key, version = index.tree.key[entry], index.tree.version[entry]
            pin = PinRecord(key, version, left and time.time() + left, left)
        try:
            self.disk.metadata.add(MetadataRecord(pin=pin))
        except OSError as error:
            log.error("a pin will not outlive a restart: cannot write to %s: %s", self.disk.name, error)
        self.wait_until_saved(entry, generation)

    def _restore_pins(self, pins: list[PinRecord]) -> None:
        """Pin again what was pinned before a restart, whatever the quotas are now: they may be a mistake."""
        with self.locked() as index:
            for pin in pins:
                left = min(pin.until - time.time(), pin.seconds)
                if left > 0 and (entry := index.tree.find(pin.key, pin.version)) != NONE:
                    index.pins.pin(entry, time.monotonic() + left)
