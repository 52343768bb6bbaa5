"""One rank. It moves bytes between its blocks and tickets, and never sees a token."""

import functools
import time
from collections import Counter
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

import kvcairn
from kvcairn_connectors.gates import Gate, as_gate, log
from kvcairn_connectors.vllm.internals.config import facts_of, modules_of, tensor_rank
from kvcairn_connectors.vllm.internals.contract import is_tested
from kvcairn_connectors.vllm.internals.drafts import roll_back
from kvcairn_connectors.vllm.internals.layout.layers import Arrangement, Layer, arrange, declare
from kvcairn_connectors.vllm.internals.layout.round_trip import round_trip
from kvcairn_connectors.vllm.internals.pool import block_tokens
from kvcairn_connectors.vllm.messages import IDLE_SECONDS, Greeting, Results, StepJobs, WorkerJob
from kvcairn_connectors.vllm.settings import ConnectorSettings


class WorkerSide:
    """The connector in one of vLLM's workers."""

    def __init__(
        self, config: Any, cache_config: Any, settings: ConnectorSettings, counts: Counter[str]
    ) -> None:
        self._config, self._cache_config, self._counts = config, cache_config, counts
        self._is_trusted = is_tested(settings.checked_version)
        self._connect = functools.partial(
            kvcairn.connect, settings.address, engine="", timeout=settings.timeout
        )
        self._cache = self._connect(shared_memory=settings.shared_memory)
        self.greeting = Greeting({}, Gate("cache_spec", "vLLM has registered no KV cache"))
        self._declared: dict[str, tuple[Layer, kvcairn.Buffer]] = {}
        self._buffers: kvcairn.Buffers | None = None
        self._splits: list[tuple[int, int] | None] = []
        # Each gives the seconds that it took, or None if it failed.
        self._loads: dict[str, Future[float | None]] = {}
        self._saves: dict[int, Future[float | None]] = {}
        self._results, self._bytes = Results(), Counter[str]()

    def declare(self, tensors: dict[str, Any]) -> None:
        try:
            self._declared = declare(self._config, self._cache_config, tensors)
            layers = {name: layer for name, (layer, _) in self._declared.items()}
            # The space is not known yet, but a trial shows now whether these buffers can be used.
            own = arrange(layers)
            # It must not start to register a node's memory with CUDA, as vLLM has yet to capture its graphs.
            with self._connect(shared_memory=False) as trial:
                self._register(trial, kvcairn.Space("trial", own.layout, own.page_tokens), own)
                if not self._is_trusted:
                    assert self._buffers
                    round_trip(self._buffers, own, self._declared, modules_of(self._config))
            self.greeting = Greeting(layers, None)
        except ValueError as error:
            self.greeting = Greeting({}, Gate("buffers", str(error)))
        except Exception as error:  # noqa: BLE001
            self.greeting = Greeting({}, as_gate(error))

    def _register(self, cache: kvcairn.Cache, space: kvcairn.Space, arrangement: Arrangement) -> None:
        self._buffers = None  # Frees its staging for the next.
        own = {
            at: self._declared[name][1] for at, name in enumerate(arrangement.names) if name in self._declared
        }
        rank, ranks = tensor_rank(), facts_of(self._config).tensor_ranks
        self._buffers, self._splits, first = cache.register(space, own, rank=rank, ranks=ranks), [], 0
        for group, table in zip(space.layout.groups, arrangement.tables, strict=True):
            # One of the scheduler's blocks may be several of the kernels'.
            tokens = block_tokens(self._cache_config, table)
            buffer = next((own[at] for at in range(first, first + group.layers) if at in own), None)
            split = buffer and (
                1 if group.kind == "state" else tokens // (buffer.block * group.tokens_per_slot)
            )
            self._splits.append((table, split) if split else None)
            first += group.layers

    def start(self, jobs: StepJobs) -> None:
        if jobs.registration:
            try:
                self._register(self._cache, *jobs.registration)
            except Exception:  # noqa: BLE001
                log.exception("kvcairn cannot use this rank's buffers, so its loads and saves fail")
        for request, job in jobs.loads.items():
            self._loads[request] = self._transfer(job, is_load=True)
        for number, job in jobs.saves.items():
            self._saves[number] = self._transfer(job, is_load=False)
        if jobs.idle:
            wait(self._loads.values(), IDLE_SECONDS)

    def _transfer(self, job: WorkerJob, is_load: bool) -> Future[float | None]:
        started, outcome = time.monotonic(), Future[float | None]()

        def finish(last_layer: Future[None]) -> None:
            if error := last_layer.exception():
                log.warning("kvcairn: %s", error)
            outcome.set_result(None if error else time.monotonic() - started)

        try:
            if job.ticket and self._buffers:
                self._roll_back(job)
                ids: list[Any] = [
                    [] if split is None else _split(job.blocks[split[0]], split[1]) for split in self._splits
                ]
                transfer = (self._buffers.load if is_load else self._buffers.store)(job.ticket, ids)
                [*transfer.layers.values()][-1].add_done_callback(finish)
                return outcome
        except Exception:  # noqa: BLE001 - vLLM ends at any error from a connector.
            log.exception("kvcairn cannot move these blocks")
        outcome.set_result(None)
        return outcome

    def _roll_back(self, job: WorkerJob) -> None:
        if not job.rollback:
            return
        modules = modules_of(self._config)
        for name, (layer, _) in self._declared.items():
            if layer.table in job.rollback.blocks:
                (running,) = job.blocks[layer.table]
                roll_back(modules[name], running, job.rollback.blocks[layer.table], job.rollback.token)

    def finished_loads(self) -> tuple[set[str], set[str]]:
        """The requests whose loads have ended, and those of them that failed."""
        ended = self._take_done(self._loads, "load_seconds")
        self._results.load_seconds |= {request: time for request, time in ended.items() if time is not None}
        return set(ended), {request for request, seconds in ended.items() if seconds is None}

    def take_results(self) -> Results | None:
        self._results.saves.update(list(self._take_done(self._saves, "save_seconds")))
        results, self._results = self._results, Results()
        return results if results.saves or results.load_seconds else None

    def _take_done(self, transfers: dict[Any, Future[float | None]], counter: str) -> dict[Any, float | None]:
        done = {
            name: transfers.pop(name).result() for name, future in list(transfers.items()) if future.done()
        }
        if done:
            self._counts[counter] += sum(filter(None, done.values()))  # type: ignore[assignment]
            stats = self._cache.stats()
            loaded = sum(count for name, count in stats.items() if name.startswith("bytes_loaded"))
            totals = Counter(
                load_bytes=loaded, save_bytes=stats["bytes_sent"], staged_bytes=stats["bytes_staged"]
            )
            before, self._bytes = self._bytes, totals
            self._counts.update(self._bytes - before)
        return done

    def close(self) -> None:
        self._cache.close()


def _split(blocks: list[int], parts: int) -> Any:
    ids = np.array(blocks, np.int64)[:, None]
    return np.where(ids < 0, -1, ids * parts + np.arange(parts)).ravel()
