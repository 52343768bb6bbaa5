"""The disks' threads as a whole: their start and end, and their health."""

import time

from kvcairn_node.storage.movers.context import MoverContext
from kvcairn_node.storage.movers.disk_reads import DiskReads
from kvcairn_node.storage.movers.disk_writes import DiskWrites
from kvcairn_node.tiers.disk.files import STALL_SECONDS, Disk
from kvcairn_node.tiers.host import Arena


class DiskIO:
    """Moves entries between the host and disk tiers.

    `wake`, `load` and the questions about its state are called with the index's lock held.
    """

    def __init__(self, disk: Disk, arena: Arena, context: MoverContext) -> None:
        self.reads, self._writes = DiskReads(disk, arena, context), DiskWrites(disk, arena, context)
        self._disk, self._residency = disk, context.index.residency
        self._threads = [self._writes.thread, *self.reads.threads]

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def unsaved(self) -> int:
        return self._writes.unsaved()

    def healthy(self) -> bool:
        return self._residency.disk_works and not (self._writes.failing or self._residency.reads_hang)

    def is_erasing(self) -> bool:
        return self._writes.is_erasing() and self.healthy()

    def wake(self) -> None:
        self.reads.send()
        self._writes.wake()

    def load(self, entry: int) -> bool:
        return self.reads.load(entry)

    def check_for_hang(self) -> None:
        self._writes.check_for_hang()
        self.reads.check_for_hang()

    def close(self) -> None:
        self._writes.stop()
        self.reads.stop()
        deadline = time.monotonic() + STALL_SECONDS
        for thread in self._threads:
            thread.join(max(0.0, deadline - time.monotonic()))
        # A descriptor must not be reused under a thread that still hangs on it.
        if not any(thread.is_alive() for thread in self._threads):
            self._disk.close()
