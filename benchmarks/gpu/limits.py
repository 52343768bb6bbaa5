"""What transfers are held against: a pinned copy, or as many raw streams as they have themselves."""

import contextlib
import os
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.rig import certificates
from kvcairn.cluster.widening import usual_lanes
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.limits import MIB, RawSender, Receiver


def synchronize(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()


class PinnedCopy:
    """The bus's limit. It is one large copy whatever the row's size, so a small row gets no easier peer."""

    name = "a pinned copy"

    def __init__(self, device: str) -> None:
        self._device, size = device, 1 << (30 if device == "cuda" else 22)
        self._far = torch.empty(size, dtype=torch.uint8, device=device).random_(0, 256)
        self._near = torch.empty(size, dtype=torch.uint8, pin_memory=device == "cuda").copy_(self._far)

    def speed(self, to_the_host: bool) -> float:
        target, source = (self._near, self._far) if to_the_host else (self._far, self._near)
        synchronize(self._device)
        started = time.perf_counter()
        target.copy_(source, non_blocking=True)
        synchronize(self._device)
        return len(source) / (time.perf_counter() - started) / 1e9


class RawStreams:
    """Streams over loopback between host memories, each with a process at either end, and no checksums.

    It gives the better of two ways to send: with and without `sendfile`, or under TLS with batched records.
    """

    def __init__(self, stack: contextlib.ExitStack, tls: bool, device: str) -> None:
        count = int(os.environ.get("KVCAIRN_STREAMS") or usual_lanes(not tls, is_on_this_host=True))
        self.name, size = f"{count} raw {'TLS ' * tls}streams", (128 if device == "cuda" else 4) * MIB
        folder = certificates.issue(Path(stack.enter_context(tempfile.TemporaryDirectory()))) if tls else None
        senders, receivers = (stack.enter_context(ClientPool(count, size)) for _ in range(2))
        self._team = receivers.add(Receiver, senders.add(RawSender, folder).call("port"), folder)
        ways = [{"batched": way} if tls else {"sendfile": way, "waitall": 1} for way in (0, 1)]
        self._settings = [way | {"streams": 1, "buffer": 0} for way in ways]

    def speed(self, to_the_host: bool) -> float:
        seconds = []
        for setting in self._settings:
            self._team.call("configure", setting)
            starts, ends = zip(*self._team.timed("load"), strict=True)
            seconds.append(max(ends) - min(starts))
        return float(self._team.pool.count * self._team.pool.size / min(seconds) / 1e9)
