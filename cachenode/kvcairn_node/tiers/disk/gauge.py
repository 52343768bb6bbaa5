"""Whether compression would slow loads down, from the measured speeds of the disks and the cores."""

import contextlib
import logging
import math
import os
import time
from collections import deque
from collections.abc import Hashable
from functools import partial
from pathlib import Path

from kvcairn.protocol import compression
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN
from kvcairn_node.index.records import EntryRecord
from kvcairn_node.tiers.disk.files import IN_FLIGHT, Disk
from kvcairn_node.tiers.disk.packing import Scratch

log = logging.getLogger("kvcairn.node")

PROBE_BYTES = 32 << 20
_PIECE_BYTES = 1 << 20
# A disk whose rate is limited allows a burst at first. That counts for about as much as in a long load.
PROBE_SECONDS = 0.25
_REPROBE_SECONDS, _RETRIAL_SECONDS = 3600, 10
_SAMPLE_BYTES = 1 << 20
_MARGIN = 2  # A sample stays in the core's cache. A load's pages do not, and may take twice as long.


def usable_cores() -> float:
    """The cores that this process may run on, or its container's quota if that is less."""
    cores, root = float(len(os.sched_getaffinity(0))), Path("/sys/fs/cgroup")
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):  # No limit reads "max" or -1.
            quota, period = map(int, " ".join((root / name).read_text() for name in names).split())
            cores = min(cores, quota / period) if quota > 0 else cores
    return cores


def decoding_speed(sample: memoryview) -> float:
    """How many bytes like these one core restores in a second, or 0 if they do not compress."""
    if not (packed := compression.compress(sample)):
        return 0.0
    target, times = bytearray(len(sample)), []
    for _ in range(3):
        started = time.perf_counter()
        compression.decompress_into(packed, target)
        times.append(time.perf_counter() - started)
    return len(sample) / min(times)


class Gauge:
    """It is used by the one thread that writes, and measures nothing until entries that compress come."""

    def __init__(self, disk: Disk, scratch: Scratch) -> None:
        self.cores = 1.0  # For compression. As many again are left to move the bytes on, or to wait for them.
        self._disk, self._scratch = disk, scratch
        self._disk_speed = math.inf
        self._decoding_speeds: dict[Hashable, float] = {}
        self._probe_at = self._retrial_at = -math.inf
        self._recent: deque[tuple[int, int]] = deque()  # What was written last, for a probe to read.
        self._recent_bytes = 0

    def pays(self, kind: Hashable, entry: memoryview) -> bool:
        """Whether the cores restore such entries faster than the disks would deliver them as they are."""
        if (now := time.monotonic()) >= self._retrial_at:
            self._decoding_speeds, self._retrial_at = {}, now + _RETRIAL_SECONDS
        if kind not in self._decoding_speeds:
            self._decoding_speeds[kind] = decoding_speed(entry[:_SAMPLE_BYTES])
        speed = self._decoding_speeds[kind]
        if speed and now >= self._probe_at and self._recent_bytes >= PROBE_BYTES:
            self._measure()
        return speed * self.cores >= _MARGIN * self._disk_speed

    def note_written(self, records: list[EntryRecord]) -> None:
        for first, count in RUN.iter_unpack(b"".join(record.runs for record in records)):
            start, end = first * EXTENT_BYTES, (first + count) * EXTENT_BYTES
            if self._extends_last(start):  # A load joins neighbours, and small reads would be slower.
                start, length = self._recent.pop()
                self._recent_bytes -= length
            self._recent += ((at, min(_PIECE_BYTES, end - at)) for at in range(start, end, _PIECE_BYTES))
            self._recent_bytes += end - start
        while self._recent and self._recent_bytes - self._recent[0][1] >= PROBE_BYTES:
            self._recent_bytes -= self._recent.popleft()[1]

    def _extends_last(self, offset: int) -> bool:
        if not self._recent or sum(self._recent[-1]) != offset:
            return False
        return self._disk.volume_at(offset - 1) is self._disk.volume_at(offset)

    def _measure(self) -> None:
        self.cores = min(usable_cores(), IN_FLIGHT * len(self._disk.volumes)) / 2
        self._probe_at, self._disk_speed = time.monotonic() + _REPROBE_SECONDS, math.inf
        with contextlib.suppress(OSError):  # The loads and saves of a failing disk report it.
            self._disk_speed = self._read_for(PROBE_SECONDS)
            log.info(
                "the disk tier reads %.2f GB/s, and compresses what one core restores at %.2f GB/s or more",
                self._disk_speed / 1e9,
                _MARGIN * self._disk_speed / self.cores / 1e9,
            )

    def _read_for(self, seconds: float) -> float:
        """Read the recent entries over and over. Returns the disks' speed, with what loads read meanwhile."""
        disk, memory, jobs = self._disk, self._scratch.take(self._recent_bytes), []
        for offset, length in self._recent:
            jobs.append(partial(disk.read, [(offset, length)], [memory[:length]]))
            memory = memory[length:]
        started, before = time.monotonic(), disk.bytes_read
        while (elapsed := time.monotonic() - started) < seconds:
            disk.crew.run(jobs)
        return (disk.bytes_read - before) / elapsed
