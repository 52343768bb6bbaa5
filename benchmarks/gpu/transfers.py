"""Loads and stores through `Buffers`, beside a pinned copy in the same direction or beside raw streams."""

import contextlib
import statistics
from collections import Counter, defaultdict
from typing import NamedTuple

from benchmarks.gpu.blocks import DEEPSEEK_V3_FP8, LLAMA_3_8B, QWEN_3_5_9B, shrunk
from benchmarks.gpu.limits import PinnedCopy, RawStreams
from benchmarks.gpu.rank import Seconds, Tier, byte_counts, is_from_the_device, start_rank
from benchmarks.gpu.rows import Findings, Row
from kvcairn import Group

ROUNDS = 7
# After these the node is full, and each store evicts, as in a node that has run for a while.
WARM_UPS = 3


class Case(NamedTuple):
    groups: tuple[Group, ...]
    tokens: int
    load_target: float | None
    store_target: float | None = None
    tier: Tier = "host"
    ranks: int = 1
    least_gb_s: float = 0  # A part of the targets.


CASES = {
    "llama-1k": Case(LLAMA_3_8B, 1024, 0.7),
    "llama-8k": Case(LLAMA_3_8B, 8192, 0.9, 0.8),
    "llama-32k": Case(LLAMA_3_8B, 32768, 0.9, 0.8),
    "tp8-32k": Case(LLAMA_3_8B, 32768, 0.7, ranks=8),
    "hybrid-8k": Case(QWEN_3_5_9B, 8192, 0.7),
    "hybrid-32k": Case(QWEN_3_5_9B, 32768, 0.7),
    "mla-8k": Case(DEEPSEEK_V3_FP8, 8192, 0.7),
    "mla-32k": Case(DEEPSEEK_V3_FP8, 32768, 0.7),
    "device-8k": Case(LLAMA_3_8B, 8192, 5, tier="device"),
    "device-32k": Case(LLAMA_3_8B, 32768, 5, tier="device"),
    "tcp-8k": Case(LLAMA_3_8B, 8192, 0.8, 0.8, "tcp", least_gb_s=20),
    "tcp-32k": Case(LLAMA_3_8B, 32768, 0.8, 0.8, "tcp", least_gb_s=20),
    "tls-8k": Case(LLAMA_3_8B, 8192, 0.8, 0.8, "tls", least_gb_s=12.5),
    "tls-32k": Case(LLAMA_3_8B, 32768, 0.8, 0.8, "tls", least_gb_s=12.5),
    "ring-8k": Case(LLAMA_3_8B, 8192, 0.7, 0.7, "ring"),
    "ring-32k": Case(LLAMA_3_8B, 32768, 0.7, 0.7, "ring"),
}


def measure(name: str, rounds: int | None, rehearsal: bool) -> Findings:
    case, device = CASES[name], "cpu" if rehearsal else "cuda"
    if rehearsal:
        case = case._replace(groups=shrunk(case.groups), tokens=case.tokens // 16)
    # The device tier keeps what is read most, so it is given one sequence and no more.
    actions = ("load", "load by layer") if case.tier == "device" else ("store", "load", "load by layer")
    seconds, limits = defaultdict[str, list[Seconds]](list), defaultdict[str, list[float]](list)
    counted = defaultdict[str, Counter[str]](Counter)
    with (
        start_rank(case.groups, case.tokens, case.tier, device, case.ranks) as rank,
        contextlib.ExitStack() as stack,
    ):
        peer = (
            RawStreams(stack, case.tier == "tls", device)
            if case.tier in ("tcp", "tls")
            else PinnedCopy(device)
        )
        size = rank.blocks.size
        yield f"{name}: {size / 2**20:.0f} MiB; registration with CUDA: {rank.registration}"
        if case.tier == "device":
            rank.store()
            rank.load() if rehearsal else rank.load_until_on_the_device()
        for number in range(-WARM_UPS, rounds or ROUNDS):
            for action in actions:
                rank.blocks.renew() if action == "store" else rank.blocks.poison()
                limit, before = peer.speed(to_the_host=action == "store"), rank.cache.stats()
                taken = rank.store() if action == "store" else rank.load(by_layer=action != "load")
                if action != "store":
                    rank.blocks.compare()
                if number >= 0:
                    seconds[action].append(taken)
                    limits[action].append(limit)
                    counted[action] += rank.cache.stats() - before
        for action in actions:
            alone = statistics.median(each.transfer for each in seconds[action])
            whole = statistics.median(each.whole for each in seconds[action])
            void = f"under {case.least_gb_s} GB/s" if size / whole / 1e9 < case.least_gb_s else ""
            if case.tier == "device" and not is_from_the_device(counted[action]):
                void = "the device tier did not serve it"
            yield Row(
                f"{name} {action}",
                "GB/s",
                [size / each.whole / 1e9 for each in seconds[action]],
                peer.name,
                limits[action],
                at_least={"load": case.load_target, "store": case.store_target}.get(action),
                notes={"ms": whole * 1e3, "transfer_ms": alone * 1e3, "transfer_gb_s": size / alone / 1e9}
                | byte_counts(counted[action]),
                void=void,
            )
