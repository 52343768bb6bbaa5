"""A node's index: lookups during bulk transfers, its cost at a million pages, and a restart.

python -m benchmarks.index [busy] [large] [restart]
"""

import contextlib
import itertools
import multiprocessing
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.sharedctypes import Synchronized
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import kvcairn
from benchmarks.rig import free_port, wait_for
from kvcairn_cli.bench.cache import BenchTarget, restore, store
from kvcairn_cli.bench.work import SHAPES, Payload, Work
from kvcairn_cli.common.processes import Child, start_node
from kvcairn_node.index.allocation.extents import EXTENT_BYTES

PAGE_TOKENS, PAGES, PROMPT_TOKENS = 64, 500, 100_000  # `PAGES` are one conversation's.
# A page takes one extent, so that a million fit.
SPACE = kvcairn.Space("bench@1", kvcairn.Layout(1, 1, 4, "float16"), PAGE_TOKENS)
BULK = Work(SHAPES["llama"], 2048)
_PROCESSES = multiprocessing.get_context("spawn")
Tokens = NDArray[np.uint32]


def _tokens(seed: int, length: int = PAGES * PAGE_TOKENS) -> Tokens:
    return np.random.default_rng(seed).integers(0, 150_000, length, np.uint32)


def _kv(tokens: Tokens) -> NDArray[np.float16]:
    return np.tile(tokens, 4).view(np.float16).reshape(1, 2, 1, len(tokens), 4)


def _store(cache: kvcairn.Cache, tokens: Tokens) -> Tokens:
    store(cache, SPACE, tokens, _kv(tokens), {})
    return tokens


def _match_ms(cache: kvcairn.Cache, tokens: Tokens) -> float:
    started = time.perf_counter()
    with cache.match(SPACE, tokens) as hit:
        taken = 1000 * (time.perf_counter() - started)
    assert hit.length == len(tokens), hit
    return taken


def _summary(times: list[float]) -> str:
    median, tail, longest = np.percentile(times, [50, 99, 100])
    return f"median {median:.2f} ms, 99th percentile {tail:.2f}, longest {longest:.1f}, of {len(times):,}"


def _fill(address: str, seeds: range) -> None:
    with BenchTarget(address, "").connect(shared_memory=False) as cache:
        for seed in seeds:
            _store(cache, _tokens(seed))


def _transfer(address: str, is_load: bool, moved: "Synchronized[int]") -> None:
    payload, space, tokens = Payload(0, BULK.size), BULK.shape.space("bulk@1"), BULK.new_tokens()
    with BenchTarget(address, "").connect(shared_memory=False) as cache:
        store(cache, space, tokens, *BULK.split(payload.source))
        while True:
            if is_load:
                restore(cache, space, tokens, BULK.split(payload.target)[0])
            else:
                store(cache, space, BULK.new_tokens(), *BULK.split(payload.source))
            with moved.get_lock():
                moved.value += BULK.size


@contextlib.contextmanager
def _beside(job: Callable[..., None], *arguments: object) -> Iterator[Callable[[], bool]]:
    """Gives a way to ask whether it is still going."""
    process = _PROCESSES.Process(target=job, args=arguments)
    process.start()
    try:
        yield process.is_alive
        assert not process.exitcode, f"{job.__name__} failed"
    finally:
        process.kill()
        process.join()


def busy() -> None:
    print(f"A match of {PROMPT_TOKENS:,} tokens, hashing and lease included, every 10 ms:")
    with start_node("--host-memory", "3Gi") as node, kvcairn.connect(node.address, timeout=10) as cache:
        for name, jobs in {"idle": [], "loads": [True], "stores": [False], "both": [True, False]}.items():
            moved, times = _PROCESSES.Value("q", 0), []
            with contextlib.ExitStack() as stack:
                for is_load in jobs:
                    stack.enter_context(_beside(_transfer, node.address, is_load, moved))
                wait_for(lambda: moved.value >= 8 * len(jobs) * BULK.size)  # noqa: B023
                prompt = _store(cache, _tokens(0, PROMPT_TOKENS))  # Only now, or those could evict it.
                before, started = moved.value, time.monotonic()
                for _ in range(1000):
                    times.append(_match_ms(cache, prompt))
                    time.sleep(0.01)
                speed = (moved.value - before) / (time.monotonic() - started) / 1e9
            print(f"  {name:6} at {speed:.1f} GB/s: {_summary(times)}", flush=True)


def _heap_bytes(node: Child) -> int:
    """All but the arena and the program's files."""
    found = re.search(r"RssAnon:\s+(\d+)", Path(f"/proc/{node.process.pid}/status").read_text())
    assert found
    return int(found[1]) << 10


def _pauses(cache: kvcairn.Cache, address: str, seeds: range) -> str:
    """A pause of the node shows in the time of a lookup that has next to nothing to do."""
    probe, times = _store(cache, _tokens(0, PAGE_TOKENS)), []
    with _beside(_fill, address, seeds) as is_going:
        while is_going():
            times.append(_match_ms(cache, probe))
            time.sleep(0.002)
    return _summary(times)


def large() -> None:
    with contextlib.ExitStack() as stack:
        small, big = (
            stack.enter_context(start_node("--host-memory", (pages + 2000) * EXTENT_BYTES))
            for pages in (100_000, 1_000_000)
        )
        caches = [stack.enter_context(kvcairn.connect(node.address, timeout=10)) for node in (small, big)]
        empty, count = _heap_bytes(big), 1_000_000 // PAGES
        _fill(small.address, range(1, 1 + count // 10))
        print(
            "Small lookups while 1,000,000 pages come:", _pauses(caches[1], big.address, range(1, 1 + count))
        )
        print(f"  {(_heap_bytes(big) - empty) / 1e6:.0f} bytes a page", flush=True)

        prompts = [_store(cache, _tokens(count + 1, PROMPT_TOKENS)) for cache in caches]
        rounds = [list(map(_match_ms, caches, prompts)) for _ in range(500)]
        fewer, more = np.median(rounds, axis=0)
        print(f"  A long match: {more:.2f} ms, {more / fewer:.2f} times its {fewer:.2f} ms at 100,000 pages")
        later = range(2 * count, 2 * count + count // 2)
        print("While 500,000 more evict as many:", _pauses(caches[1], big.address, later))
        print(f"  {(_heap_bytes(big) - empty) / 1e6:.0f} bytes a page, with what it remembers of the evicted")


def restart() -> None:
    address, seeds = f"127.0.0.1:{free_port()}", range(200_000 // PAGES)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        flags = ("--host-memory", "1Gi", "--disk", folder, "--disk-size", "3Gi")
        with start_node(*flags, listen=address) as node:
            _fill(node.address, seeds)
        for _ in range(3):
            started = time.monotonic()
            with (
                start_node(*flags, listen=address) as node,
                kvcairn.connect(node.address, timeout=10) as cache,
            ):
                seconds: list[float] = []
                for tokens in map(_tokens, itertools.chain(seeds[-1:], seeds)):
                    with cache.match(SPACE, tokens) as hit:
                        assert hit.length == len(tokens), hit
                        if not seconds:
                            assert hit.load()[0].tobytes() == _kv(tokens).tobytes()
                    seconds.append(time.monotonic() - started)
            print(
                f"Killed with 200,000 pages on disk: a hit is loaded {seconds[0]:.2f} s after the next start"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (busy, large, restart)}
    if set(sys.argv[1:]) - parts.keys():
        sys.exit(__doc__)
    for name in sys.argv[1:] or parts:
        parts[name]()
