"""One rank and a node of its own, with timed stores and loads between them."""

import contextlib
import math
import time
from collections import Counter
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np
import torch

import kvcairn
from benchmarks.gpu.blocks import Blocks
from benchmarks.peers import own_node
from kvcairn_cli.bench.cache import BenchTarget
from kvcairn_cli.common.processes import start_node

Tier = Literal["host", "device", "tcp", "tls", "ring"]  # The last two have tenants.

REGISTER_SECONDS = 10
PROMOTE_SECONDS = 20


class Seconds(NamedTuple):
    whole: float  # With the coordinator's requests to the node.
    transfer: float


class Rank:
    """The last of `ranks`. The others are there only because a store needs every rank's part."""

    def __init__(self, cache: kvcairn.Cache, space: kvcairn.Space, tokens: int, shards: list[Blocks]) -> None:
        self.cache, self.blocks, self._space, self._length = cache, shards[-1], space, tokens
        *self._others, (self._buffers, _) = [
            (cache.register(space, shard.layers, rank=number, ranks=len(shards)), shard)
            for number, shard in enumerate(shards)
        ]
        self._random, self._tokens = np.random.default_rng(0), np.zeros(0, np.int64)
        self.registration = "not waited for"

    def wait_until_registered(self, node_bytes: int) -> None:
        """Until the node's memory is registered with CUDA, transfers take a slower, staged way."""
        started = time.monotonic()
        while True:
            stats, waited = self.cache.stats(), time.monotonic() - started
            share = stats["bytes_registered"] / node_bytes
            if share >= 1 or stats["registrations_refused"] or waited > REGISTER_SECONDS:
                break
            time.sleep(0.005)
        outcome = "done" if share >= 1 else "REFUSED" if stats["registrations_refused"] else "NOT DONE"
        self.registration = f"{outcome} after {waited:.2f} s, {share:.0%} of {node_bytes / 2**30:.1f} GiB"

    def store(self) -> Seconds:
        """The source blocks, as a sequence that the node has never seen."""
        self._tokens = self._random.integers(0, 100_000, self._length)
        started = time.perf_counter()
        write = self.cache.prepare(self._space, self._tokens)
        if not (ticket := write.ticket.result()):
            raise RuntimeError(f"the node took no write: {dict(self.cache.stats())}")
        prepared = time.perf_counter()
        for buffers, shard in self._others:
            buffers.store(ticket, shard.source).wait()
        resumed = time.perf_counter()
        self._buffers.store(ticket, self.blocks.source).wait()
        sent = time.perf_counter()
        if write.stored.result() != self._length:
            raise RuntimeError(f"the sequence was not stored: {dict(self.cache.stats())}")
        return Seconds(prepared - started + time.perf_counter() - resumed, sent - resumed)

    def load(self, by_layer: bool = False) -> Seconds:
        """The latest sequence, into the target blocks."""
        started = time.perf_counter()
        with self.cache.match(self._space, self._tokens) as hit:
            if not hit.ticket or hit.length != self._length:
                raise RuntimeError(f"{hit.length} of {self._length} tokens were found: {hit.reason}")
            matched = time.perf_counter()
            self._buffers.load(hit.ticket, self.blocks.target, by_layer=by_layer).wait()
            loaded = time.perf_counter()
        return Seconds(time.perf_counter() - started, loaded - matched)

    def load_until_on_the_device(self) -> None:
        """The node copies a sequence there in the background."""
        deadline = time.monotonic() + PROMOTE_SECONDS
        while time.monotonic() < deadline:
            before = self.cache.stats()
            self.load()
            if is_from_the_device(self.cache.stats() - before):
                return
            time.sleep(0.05)


def is_from_the_device(counted: Counter[str]) -> bool:
    return {name for name in counted if name.startswith("bytes_loaded_")} == {"bytes_loaded_ipc"}


def byte_counts(counted: Counter[str]) -> dict[str, int]:
    """Which transports served, and how much took a copy on the CPU."""
    loaded = {name: count for name, count in counted.items() if name.startswith("bytes_loaded_")}
    return loaded | {name: counted[name] for name in ("bytes_staged", "stripes_failed")}


@contextlib.contextmanager
def start_rank(
    groups: tuple[kvcairn.Group, ...], tokens: int, tier: Tier, device: str, ranks: int = 1
) -> Iterator[Rank]:
    shards = [Blocks(groups, tokens, ranks, device) for _ in range(ranks)]
    # A write may take half of a node.
    node_bytes = math.ceil(2.2 * sum(shard.size for shard in shards) / 2**26) * 2**26
    on_a_gpu = device == "cuda"
    flags = ("--device-memory", node_bytes) if tier == "device" and on_a_gpu else ()
    space = kvcairn.Space("gpu@bench", kvcairn.Layout(groups=groups))
    with contextlib.ExitStack() as stack:
        if tier in ("tls", "ring"):
            target = own_node.secured(stack, node_bytes)[0]
        else:
            target = BenchTarget(
                stack.enter_context(start_node("--host-memory", node_bytes, *flags)).address, ""
            )
        cache = stack.enter_context(target.connect(shared_memory=tier not in ("tcp", "tls"), timeout=30))
        rank = Rank(cache, space, tokens, shards)
        if on_a_gpu and tier in ("host", "device"):
            free, _ = torch.cuda.mem_get_info()
            rank.wait_until_registered(node_bytes)
            rank.registration += f"; the GPU has {(free - torch.cuda.mem_get_info()[0]) >> 20} MiB less free"
        yield rank
