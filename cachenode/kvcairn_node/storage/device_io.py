"""The device tier's threads: one for each direction, each with a stream of its own."""

import logging
import queue
import threading

from kvcairn_kernels.cuda import Stream
from kvcairn_node.index.allocation.extents import spans
from kvcairn_node.index.tree import NONE
from kvcairn_node.storage.movers.context import MoverContext
from kvcairn_node.tiers.device import Device

log = logging.getLogger("kvcairn.node")

_AT_ONCE = 32
_RETRY_SECONDS = 1.0


class DeviceIO:
    """Copies entries between the host and device tiers.

    `wake` and `load` are called with the index's lock held.
    """

    def __init__(self, device: Device, context: MoverContext) -> None:
        assert context.index.swaps
        self.healthy = True
        self._swaps = context.index.swaps
        self._device, self._locked = device, context.locked
        self._arrivals, self._metrics = context.arrivals, context.metrics
        self._tree, self._residency = context.index.tree, context.index.residency
        self._room = context.index.room
        self._work, self._closed = threading.Condition(context.lock), threading.Event()
        self._fetches: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._fetching = 0
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        self._threads = [
            threading.Thread(
                target=job, args=[self._device.stream()], name=f"device{job.__name__}", daemon=True
            )
            for job in (self._swap_in, self._swap_out)
        ]
        for thread in self._threads:
            thread.start()

    def _has_work(self) -> bool:
        """Whether a copy to the device is due.

        Readers go first, and what waits for room must wait for the fetches that make it.
        """
        return self._closed.is_set() or bool(self._residency.swap_queue and not self._fetching)

    def wake(self) -> None:
        if self._has_work():
            self._work.notify()

    def load(self, entry: int) -> bool:
        """Start to copy it to the host tier, if that has room."""
        if not self._room.begin_load(entry):
            return False
        self._arrivals[entry] = threading.Event()
        self._fetching += 1
        self._fetches.put(entry)
        return True

    def _copy(self, stream: Stream, entries: list[int], to_device: bool) -> bool:
        residency = self._residency  # The entries are attached, which keeps their runs as they are.
        try:
            try:
                for entry in entries:
                    size = self._tree.size[entry]
                    places = (
                        spans(residency.device_runs[entry], size),
                        spans(residency.host_runs[entry], size),
                    )
                    self._device.queue(stream, *places, to_device)
            finally:
                stream.wait()
        except OSError as error:
            self._metrics.errors.labels("device").inc()
            if self.healthy:
                log.error("the device fails; what is only there is lost, and the rest is served: %s", error)
            self.healthy = False
            return False
        self.healthy = True
        moved = sum(self._tree.size[entry] for entry in entries)
        self._metrics.device_bytes.labels("written" if to_device else "read").inc(moved)
        return True

    def _swap_in(self, stream: Stream) -> None:
        while not self._closed.is_set():
            with self._work:
                self._work.wait_for(self._has_work)
            with self._locked():
                arrivals = [] if self._closed.is_set() else self._swaps.begin(self.load)
            copied = not arrivals or self._copy(stream, [entry for entry, _ in arrivals], to_device=True)
            with self._locked():
                for entry, backed_up in arrivals:
                    self._swaps.end(entry, copied, backed_up)
            if not copied:
                self._closed.wait(_RETRY_SECONDS)

    def _swap_out(self, stream: Stream) -> None:
        while (entry := self._fetches.get()) != NONE:
            entries = [entry]
            while len(entries) < _AT_ONCE and not self._fetches.empty() and not self._closed.is_set():
                entries.append(self._fetches.get())
            entries = [entry for entry in entries if entry != NONE]
            copied = self._copy(stream, entries, to_device=False)
            with self._locked():
                for entry in entries:
                    self._swaps.end_fetch(entry, copied)
                    self._arrivals.pop(entry).set()
                self._fetching -= len(entries)

    def close(self) -> None:
        with self._work:
            self._closed.set()
            self._work.notify()
        self._fetches.put(NONE)
        for thread in self._threads:
            thread.join(_RETRY_SECONDS)
