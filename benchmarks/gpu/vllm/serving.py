"""Real vLLM with kvcairn, beside vLLM with no cache and with its own offloading."""

import json
import re
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import torch

from benchmarks.gpu.rows import Findings
from benchmarks.gpu.vllm import models, workloads
from benchmarks.gpu.vllm.engine import COMPILATION, Engine, EngineFailed
from benchmarks.gpu.vllm.workloads import FINE_UNIT, KVCAIRN, NO_CACHE, OFFLOADING, OVER_TCP, Workload
from benchmarks.rig import wait_for
from kvcairn_cli.common.processes import start_node

GIB = 1 << 30
WORKING_GIB = 6  # An engine's activations, graphs and CUDA context.


class Case(NamedTuple):
    model: models.Model
    tiny: models.Model
    workloads: Callable[[bool], list[Workload]]
    ours: tuple[str, ...]
    peers: tuple[str, ...]
    cache_gib: int  # Host memory, the same for each cache.


class Settings(NamedTuple):
    rounds: int | None
    rehearsal: bool
    logs: Path
    overrides: dict[str, Any]
    rows: list[str]  # Words, of which a row's name must have one.
    peer: str | None
    traces: list[Path]


_PEERS = (OFFLOADING, NO_CACHE)
CASES = {
    "llama": Case(models.LLAMA_3_1_8B, models.TINY_LLAMA, workloads.turns, (KVCAIRN,), _PEERS, 32),
    "hybrid": Case(models.QWEN_3_5_9B, models.TINY_QWEN, workloads.turns, (KVCAIRN,), _PEERS, 32),
    "tcp": Case(models.LLAMA_3_1_8B, models.TINY_LLAMA, workloads.long_turn, (OVER_TCP,), (NO_CACHE,), 32),
    "repeats": Case(
        models.QWEN_3_5_08B, models.TINY_QWEN, workloads.repeats, (KVCAIRN, FINE_UNIT), (NO_CACHE,), 4
    ),
}


def share_the_card(case: Case, free_gib: float) -> tuple[list[tuple[str, ...]], int]:
    """The peers that run together beside ours, and each engine's KV memory in GiB."""
    least, most = case.model.kv_gib
    apart: list[tuple[str, ...]] = [(peer,) for peer in case.peers]
    for shifts in ([case.peers], apart):
        kv_gib = int(free_gib / (len(case.ours) + len(shifts[0])) - case.model.weights_gib - WORKING_GIB)
        if kv_gib >= least:
            return shifts, min(kv_gib, most)
    raise RuntimeError(
        f"{free_gib:.0f} GiB of the GPU are free, which is too little for engines side by side"
    )


def _common_options(folder: Path, kv_gib: int, rehearsal: bool) -> dict[str, Any]:
    options = {
        "model": str(folder),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "enable_prefix_caching": True,
        "disable_log_stats": False,
        "max_num_seqs": 32,
        "gdn_prefill_backend": "triton",
    }
    if rehearsal:
        small = {"max_model_len": 1024, "kv_cache_memory_bytes": 128 << 20, "block_size": 512}
        return options | small | {"dtype": "float32", "enforce_eager": True}
    return options | {
        "max_model_len": 32768,
        "kv_cache_memory_bytes": kv_gib * GIB,
        "gpu_memory_utilization": 0.05,  # It then sizes nothing, but so much must be free at the start.
        "compilation_config": COMPILATION,
    }


def connector(address: str, shared_memory: bool) -> dict[str, Any]:
    return {
        "kv_connector": "KvcairnConnector",
        "kv_connector_module_path": "kvcairn_connectors.vllm",
        "kv_role": "kv_both",
        "kv_connector_extra_config": {
            "address": address,
            "revision": "dummy",
            "shared_memory": shared_memory,
        },
    }


def _start(way: str, case: Case, options: dict[str, Any], rehearsal: bool, stack: ExitStack) -> Engine:
    if way == OFFLOADING:
        options = options | {"kv_offloading_size": case.cache_gib}
    if way == FINE_UNIT:
        options = options | {"prefix_match_unit": 16}
    if way in case.ours:
        node = stack.enter_context(
            start_node("--host-memory", "256Mi" if rehearsal else case.cache_gib * GIB)
        )
        options = options | {"kv_transfer_config": connector(node.address, way != OVER_TCP)}
    log = Path(options["model"], re.sub(r"\W+", "-", way) + ".log")
    return stack.enter_context(closing(Engine(options, log, rehearsal)))


def _warm_up(engines: dict[str, Engine], chosen: list[Workload]) -> list[str]:
    """Kernels get compiled for these shapes, and a node's memory gets registered. Returns what failed."""

    def one(way: str) -> str:
        try:
            engines[way].wait_until_up()
            for workload in chosen:
                workload.run(engines[way], 0)
        except EngineFailed as error:
            return f"{way}: {error}"
        return ""

    with ThreadPoolExecutor(len(engines)) as threads:
        return list(filter(None, threads.map(one, engines)))


def _up(engines: dict[str, Engine]) -> dict[str, Engine]:
    return {way: engine for way, engine in engines.items() if engine.is_up}


def measure(name: str, settings: Settings) -> Findings:
    case, title, rehearsal = CASES[name], f"vLLM {name}", settings.rehearsal
    case = case._replace(peers=tuple(peer for peer in case.peers if settings.peer in (None, peer)))
    chosen = [
        workload
        for workload in case.workloads(rehearsal)
        if any(words in row for words in settings.rows or [""] for row in workload.goals)
    ]
    if not (chosen and case.peers):
        yield f"{title} has no such row, or no such peer"
        return
    shifts, kv_gib = ([(NO_CACHE,)], 0) if rehearsal else share_the_card(case, _free_gib())
    (folder := settings.logs / name).mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps((case.tiny if rehearsal else case.model).config))
    options = _common_options(folder, kv_gib, rehearsal) | settings.overrides
    engines, failures, seed = dict[str, Engine](), list[str](), 1
    with ExitStack() as stack:
        for peers in shifts:
            started = time.monotonic()
            if engines:  # The last peer's memory takes a moment to come free.
                wait_for(lambda: _free_gib() > case.model.weights_gib + kv_gib + 2)
            # The peers first, as they need not wait for a node.
            ways = [way for way in (*peers, *case.ours) if way not in engines]
            new = {way: _start(way, case, options, rehearsal, stack) for way in ways}
            failures += _warm_up(new, chosen)
            engines |= new
            yield (
                f"{title}: {list(_up(engines))} are warm after {time.monotonic() - started:.0f} s,"
                f" each with {options['kv_cache_memory_bytes'] / GIB:g} GiB for KV"
            )
            for workload in chosen:
                if (up := _up(engines)).keys() & case.ours and up.keys() & peers:
                    seeds = range(seed, seed := seed + (settings.rounds or workload.rounds))
                    try:
                        yield from workloads.compare(title, workload, up, seeds)
                    except EngineFailed as error:
                        failures.append(f"{', '.join(workload.goals)}: {error}")
            for way, engine in _up(engines).items():
                yield f"{title}: {way} counted {engine.counters()}"
            for peer in peers:
                engines[peer].close()
            if not _up(engines):
                break
    if failures:
        raise EngineFailed("\n".join(failures))


def _free_gib() -> float:
    return torch.cuda.mem_get_info()[0] / GIB
