"""One rank's paged memory, and the transfers to and from it."""

import functools
import itertools
import logging
import operator
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import numpy as np

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.peer import Peer
from kvcairn.memory.forms import memory_of
from kvcairn.memory.selection import Selection
from kvcairn.memory.shard import Shard
from kvcairn.model import page_format
from kvcairn.model.ticket import LoadFailed, Ticket
from kvcairn.transfer.load import Load, run
from kvcairn.transfer.pool import Job, WorkerPool
from kvcairn.transfer.store import RankPart, store_parts
from kvcairn.transfer.transports.base import Worker
from kvcairn.util.counters import Counters
from kvcairn.util.fork import fails_after_fork
from kvcairn.util.tensors import is_torch
from kvcairn_kernels import cuda
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.mover import Mover, memory

log = logging.getLogger("kvcairn")

_THREADS = 2  # For each direction, so that stores never hold up a load.

OnLoaded = Callable[[Ticket, int, Iterable[int]], None]  # From which token on, and which layers.


class Transfer:
    """Layers on their way. Once a layer's future is done, either way, its blocks are the engine's again.

    layers: a future for each, by its number. Those of a load raise LoadFailed; those of a store never raise.
    """

    def __init__(self, passes: dict[tuple[int, ...], Future[None]]) -> None:
        self._futures = list(passes.values())
        self.layers = {layer: future for layers, future in passes.items() for layer in layers}

    def done(self) -> bool:
        return all(future.done() for future in self._futures)

    def wait(self) -> None:
        """Wait for all layers. Raises LoadFailed if a load did."""
        for future in reversed(self._futures):
            future.result()


def peer_for(cluster: Cluster, ticket: Ticket) -> Peer:
    for peer in cluster.peers(cluster.timeout):
        if peer.incarnation == ticket.incarnation or str(peer.address) == ticket.node:
            return peer
    raise LoadFailed(f"the ticket is for node {ticket.node}, which this client does not know")


def _device_of(shard: Shard) -> cuda.Gpu | None:
    memories = [memory_of(buffer.tensor) for buffer in shard.buffers.values()]
    places = {cuda.device_of(memory.address) if memory.on_gpu else None for memory in memories}
    if len(places) > 1:
        raise ValueError("a rank's buffers must be on one device; register each device's layers apart")
    return None if (number := places.pop()) is None else cuda.gpu(number)


class _JobRunner:
    """Runs a rank's jobs for the pools.

    It is apart from `Buffers`, so that dropping those frees their memory at once.
    """

    def __init__(self, shard: Shard, cluster: Cluster, counters: Counters, on_loaded: OnLoaded) -> None:
        self._shard, self._cluster, self._counters, self._on_loaded = shard, cluster, counters, on_loaded

    def _passes(self, job: Job, to_store: bool) -> list[list[Selection]]:
        return [self._shard.select(job.tables, layers, job.ticket.length, to_store) for layers in job.passes]

    def load(self, jobs: list[Job], worker: Worker) -> list[Job]:
        loads = [
            Load(job.ticket, self._passes(job, False), functools.partial(self._loaded, job)) for job in jobs
        ]
        run(peer_for(self._cluster, jobs[0].ticket), loads, worker)
        return [job for job, load in zip(jobs, loads, strict=True) if load.goes_on]

    def _loaded(self, job: Job, loaded: Load) -> None:
        if loaded.error:
            self.fail_load(job, loaded.error)
            return
        if not loaded.goes_on:
            self._counters.add("loads")
            first_token = job.tables.first_page * self._shard.space.page_tokens
            self._on_loaded(job.ticket, first_token, itertools.chain(*job.passes))
        list(job.passes.values())[loaded.next_pass - 1].set_result(None)

    def fail_load(self, job: Job, why: object) -> None:
        if not job.is_over:
            self._counters.add("loads_failed")
            job.end(LoadFailed(f"loading {job.ticket.length} tokens from {job.ticket.node} failed: {why}"))

    def store(self, jobs: list[Job], worker: Worker) -> list[Job]:
        sending, parts = [], []
        for job in jobs:
            if selections := [each for each in self._passes(job, True)[0] if len(each.numbers)]:
                sending.append(job)
                parts.append(RankPart(job.ticket, selections))
            else:  # Other ranks hold the same bytes, and it is their turn.
                job.end()

        def moved(refusals: list[str]) -> None:
            for job, why in zip(sending, refusals, strict=True):
                self.fail_store(job, why) if why else job.end()

        if parts:
            store_parts(peer_for(self._cluster, jobs[0].ticket), parts, worker, moved)
        return []

    def fail_store(self, job: Job, why: object) -> None:
        if self._counters.add("parts_dropped") == 1:
            log.warning("a rank's part of a store to %s was dropped: %s", job.ticket.node, why)
        job.end()


class Buffers:
    """One rank's paged memory, from `Cache.register`. Calls return at once, and threads may share it."""

    def __init__(self, shard: Shard, cluster: Cluster, counters: Counters, on_loaded: OnLoaded) -> None:
        self._shard, self._cluster, self._jobs = (
            shard,
            cluster,
            _JobRunner(shard, cluster, counters, on_loaded),
        )
        self._page_bytes = page_format.page_bytes(shard.space)
        try:
            self._device = device = _device_of(shard)
            workers = [[Worker(counters, device, lasts=True) for _ in range(_THREADS)] for _ in range(2)]
        except cuda.DeviceError as error:
            raise ValueError(f"these buffers are on a GPU that cannot be used: {error}") from error
        if device:
            cluster.watch_arenas(lambda arena: arena.register(device, counters))
        self._loaders = WorkerPool("load", workers[0], self._jobs.load, self._jobs.fail_load)
        self._storers = WorkerPool("part", workers[1], self._jobs.store, self._jobs.fail_store)

    def load(
        self,
        ticket: Ticket,
        blocks: Any,
        layers: Iterable[int] | None = None,
        *,
        by_layer: bool = False,
        stream: int | None = None,
    ) -> Transfer:
        """Load this rank's share of a hit into `blocks`. With `by_layer`, layers complete one by one."""
        job = self._job(ticket, blocks, layers, by_layer, for_store=False)
        return self._start(self._loaders, job, stream, self._jobs.fail_load)

    def store(
        self, ticket: Ticket, blocks: Any, layers: Iterable[int] | None = None, *, stream: int | None = None
    ) -> Transfer:
        """Send this rank's share of a write from `blocks`, which must not change meanwhile."""
        job = self._job(ticket, blocks, layers, False, for_store=True)
        return self._start(self._storers, job, stream, self._jobs.fail_store)

    def copy(self, length: int, source: Any, target: Any, layers: Iterable[int] | None = None) -> None:
        """Copy blocks to blocks through the stored form, with no node, to check a declaration. It blocks.

        The engine must be done with both. Raises LoadFailed if the checksums of the two ways differ.
        """
        self._cluster.check_process()
        shard, space = self._shard, self._shard.space
        checkpoint = page_format.checkpoint_bytes(space, length, 0) * page_format.has_checkpoint(
            space, length, 0
        )
        chosen = tuple(shard.buffers if layers is None else layers)
        gathered, scattered = (
            shard.select(shard.tables(blocks, length, checkpoint, None), chosen, length, False)
            for blocks in (source, target)
        )
        packed, mover = (
            np.empty(sum(each.size for each in gathered), np.uint8),
            GpuMover(self._device) if self._device else Mover(),
        )
        mover.move([each.piece for each in gathered], memory(packed), gather=True)
        mover.move([each.piece for each in scattered], memory(packed), gather=False)
        if any((a.piece.sums != b.piece.sums).any() for a, b in zip(gathered, scattered, strict=True)):
            raise LoadFailed("the bytes do not match their checksum")

    def _job(
        self, ticket: Ticket, blocks: Any, layers: Iterable[int] | None, by_layer: bool, for_store: bool
    ) -> Job:
        if not isinstance(ticket, Ticket):
            raise TypeError(f"ticket must be a kvcairn.Ticket, not {type(ticket).__name__}")
        self._cluster.check_process()
        shard = self._shard
        ticket.check(shard.space, for_store, any_variant=True)
        chosen = tuple(dict.fromkeys(shard.buffers if layers is None else map(operator.index, layers)))
        if others := [layer for layer in chosen if layer not in shard.buffers]:
            raise ValueError(f"this rank has not registered the layers {others}")
        tables = shard.tables(blocks, ticket.length, ticket.checkpoint_bytes, ticket.first)
        passes = {each: Future[None]() for each in ([(layer,) for layer in chosen] if by_layer else [chosen])}
        for future in passes.values():
            fails_after_fork(future).set_running_or_notify_cancel()
        pages = ticket.length // shard.space.page_tokens - tables.first_page
        return Job(ticket, tables, passes, pages * self._page_bytes + ticket.checkpoint_bytes)

    def _start(
        self, pool: WorkerPool, job: Job, stream: int | None, fail: Callable[[Job, object], None]
    ) -> Transfer:
        try:
            if device := self._device:
                of_torch = is_torch(next(iter(self._shard.buffers.values())).tensor)
                job.ready = cuda.Event(device, device.engine_stream(of_torch) if stream is None else stream)
        except cuda.DeviceError as error:
            fail(job, error)
        else:
            pool.add(job)
        return Transfer(job.passes)

    def close(self) -> None:
        for pool in (self._loaders, self._storers):
            pool.close()
