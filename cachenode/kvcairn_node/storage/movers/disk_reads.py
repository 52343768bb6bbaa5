"""The threads that read the disks, several for each. Neighbouring entries are read together."""

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvcairn.protocol.channel import due
from kvcairn.protocol.compression import DamagedBlock
from kvcairn_node.index.allocation.disk_space import TURN_BYTES
from kvcairn_node.index.allocation.extents import padded, spans
from kvcairn_node.index.allocation.ranges import Ranges, joined, total
from kvcairn_node.storage.movers.context import MoverContext
from kvcairn_node.tiers.disk import packing
from kvcairn_node.tiers.disk.files import IN_FLIGHT, STALL_SECONDS, Disk
from kvcairn_node.tiers.disk.volume import Volume
from kvcairn_node.tiers.host import Arena

log = logging.getLogger("kvcairn.node")

_MOST_PIECES = 8  # One thread reads them one after the other.

# It is told under the lock whether a read worked, or None if that was not tried.
Then = Callable[[bool | None], None]


class _EntryRead(NamedTuple):
    source: Ranges
    target: Ranges
    packed_size: int
    then: Then


class _JointRead:
    """Reads of one disk, all compressed or none, that one thread does and reports together."""

    def __init__(self, is_packed: bool) -> None:
        self.is_packed, self.reads = is_packed, list[_EntryRead]()
        self.target_bytes = self.pieces = 0
        self.done = threading.Event()
        self._end = -1

    def add(self, read: _EntryRead) -> None:
        self.reads.append(read)
        self.target_bytes += total(read.target)
        for offset, length in read.source:
            self.pieces += offset != self._end
            self._end = offset + length

    def end(self, outcomes: list[bool] | list[None]) -> None:
        for read, outcome in zip(self.reads, outcomes, strict=True):
            read.then(outcome)
        self.done.set()


class _VolumeReads:
    """One disk's reads."""

    def __init__(self) -> None:
        self.waiting: queue.SimpleQueue[_JointRead | None] = queue.SimpleQueue()
        self.due: dict[int, float] = {}  # When each reader's read in hand should be over.

    def hangs(self) -> bool:
        now = time.monotonic()
        return sum(now > end for end in list(self.due.values())) == IN_FLIGHT


class DiskReads:
    """Brings bytes from the disks to the arena. `load`, `read` and `send` are called with the lock held."""

    def __init__(self, disk: Disk, arena: Arena, context: MoverContext) -> None:
        self._disk, self._arena, self._context = disk, arena, context
        self._tree, self._residency = context.index.tree, context.index.residency
        self._room = context.index.room
        self._bytes_read = context.metrics.disk_bytes.labels("read")
        self._by_volume = {volume: _VolumeReads() for volume in disk.volumes}
        self._open: tuple[Volume, _JointRead] | None = None  # It grows until the lock is let go.
        # Readers that hang keep their room, which must be a small part of the host tier.
        self._most_bytes = min(TURN_BYTES, arena.size // (8 * IN_FLIGHT * len(disk.volumes)))
        self.threads = [
            threading.Thread(target=self._serve, args=[reads], name="disk_read", daemon=True)
            for reads in self._by_volume.values()
            for _ in range(IN_FLIGHT)
        ]

    def load(self, entry: int) -> bool:
        """Start to load it, if the host tier has room."""
        residency = self._residency
        if not self._room.begin_load(entry):
            return False
        size, packed_size = self._tree.size[entry], residency.packed_size[entry]
        source = list(spans(residency.disk_runs[entry], padded(packed_size or size)))
        target = list(spans(residency.host_runs[entry], size if packed_size else padded(size)))
        self._context.arrivals[entry] = self.read(source, target, partial(self._arrived, entry), packed_size)
        return True

    def _arrived(self, entry: int, loaded: bool | None) -> None:
        if loaded is None:
            self._residency.cancel_load(entry)
        else:
            self._residency.end_load(entry, loaded)
        del self._context.arrivals[entry]

    def read(self, source: Ranges, target: Ranges, then: Then, packed_size: int = 0) -> threading.Event:
        """Queue a read from one disk to the arena. The event is set after `then` has been called."""
        volume = self._disk.volume_at(source[0][0] if source else 0)
        if not self._open or self._open[0] is not volume or self._open[1].is_packed != bool(packed_size):
            self.send()
            self._open = volume, _JointRead(bool(packed_size))
        joint = self._open[1]
        joint.add(_EntryRead(source, target, packed_size, then))
        if joint.target_bytes >= self._most_bytes or joint.pieces >= _MOST_PIECES:
            self.send()
        return joint.done

    def send(self) -> None:
        """Let the readers have all that has been queued."""
        if self._open:
            (volume, joint), self._open = self._open, None
            self._by_volume[volume].waiting.put(joint)

    def check_for_hang(self) -> None:
        residency = self._residency
        with self._context.locked():
            hung_before = residency.reads_hang
            hanging = {volume: reads for volume, reads in self._by_volume.items() if reads.hangs()}
            residency.reads_hang = bool(hanging)
            for reads in hanging.values():  # Those that wait for a reader would keep their room.
                with contextlib.suppress(queue.Empty):
                    while joint := reads.waiting.get_nowait():
                        joint.end([None] * len(joint.reads))
        for volume in hanging if not hung_before else ():
            log.error(
                "reads from %s hang; what is only on disk is a miss until they return", volume.directory
            )

    def _serve(self, reads: _VolumeReads) -> None:
        scratch, residency = packing.Scratch(), self._residency
        while joint := reads.waiting.get():
            reads.due[threading.get_ident()] = due(STALL_SECONDS, joint.target_bytes)
            outcomes = self._fetch(joint, scratch)
            with self._context.locked():
                del reads.due[threading.get_ident()]
                residency.reads_hang = residency.reads_hang and any(
                    map(_VolumeReads.hangs, self._by_volume.values())
                )
                joint.end(outcomes)

    def _fetch(self, joint: _JointRead, scratch: packing.Scratch) -> list[bool]:
        source = [piece for read in joint.reads for piece in read.source]
        if joint.is_packed:
            memory = [scratch.take(total(source))]
        else:
            memory = self._arena.views(joined(piece for read in joint.reads for piece in read.target))
        try:
            self._disk.read(source, memory)
        except OSError as error:
            directory = self._disk.volume_at(source[0][0]).directory
            log.error("dropping entries that cannot be read from %s: %s", directory, error)
            self._context.metrics.errors.labels("disk_read").inc()
            return [False] * len(joint.reads)
        self._bytes_read.inc(total(source))
        if not joint.is_packed:
            return [True] * len(joint.reads)
        outcomes, packed = [], memory[0]
        for read in joint.reads:
            outcomes.append(self._unpack(packed[: read.packed_size], read.target))
            packed = packed[padded(read.packed_size) :]
        return outcomes

    def _unpack(self, packed: memoryview, target: Ranges) -> bool:
        try:
            packing.unpack(packed, self._arena.views(target))
        except DamagedBlock as error:
            log.error("dropping a damaged entry from the disk, with all that follows it: %s", error)
            self._context.metrics.errors.labels("checksum").inc()
            return False
        return True

    def stop(self) -> None:
        for reads in self._by_volume.values():
            for _ in range(IN_FLIGHT):
                reads.waiting.put(None)
