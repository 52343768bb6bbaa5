"""A lookup's time and its number of requests as a cluster grows, and the longest calls during faults.

python -m benchmarks.cluster
"""

import contextlib
import logging
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

import kvcairn
from benchmarks.rig import Redis, Wire, free_port, freeze, thaw, wait_for
from benchmarks.rig.load import TIMEOUT_SECONDS, Load
from kvcairn_cli.common.processes import Child, start_node

TOKENS, NEW, CONVERSATIONS, LOOKUPS = 100_000, 500, 12, 300
# Small pages, as a lookup does not touch their bytes.
SPACE = kvcairn.Space("bench@1", kvcairn.Layout(1, 1, 4, "float16", recurrent=True))
FAULT_SECONDS = 5


def lookups(nodes: int, with_redis: bool, folder: Path) -> None:
    random = np.random.default_rng(0)
    prompts = [random.integers(0, 150_000, TOKENS, np.uint32) for _ in range(CONVERSATIONS)]
    with contextlib.ExitStack() as parts:
        redis = ["--redis", parts.enter_context(Redis(folder)).url] if with_redis else []
        started = [parts.enter_context(start_node("--host-memory", "96Mi", *redis)) for _ in range(nodes)]
        address = ",".join(node.address for node in started)
        with kvcairn.connect(address, timeout=10) as writer:
            for prompt in prompts:
                kv = np.zeros((1, 2, 1, TOKENS - NEW, 4), np.float16)
                writer.store(SPACE, prompt[:-NEW], kv, {"state": np.zeros(8)}).result()
        time.sleep(3)  # For the copies to Redis, which would share the two cores.
        cache = parts.enter_context(kvcairn.connect(address))
        cache.match(SPACE, prompts[0]).close()
        before, seconds, exact = cache.stats()["lookup_requests"], [], 0
        for number in range(LOOKUPS):
            start = time.perf_counter()
            hit = cache.match(SPACE, prompts[number % CONVERSATIONS])
            seconds.append(1000 * (time.perf_counter() - start))
            exact += hit.length == TOKENS - NEW
            hit.close()
        requests = (cache.stats()["lookup_requests"] - before) / LOOKUPS
    print(
        f"  {nodes:2} nodes, {'directory' if with_redis else 'no Redis ':9}"
        f"  median {statistics.median(seconds):5.2f} ms"
        f"  90th percentile {statistics.quantiles(seconds, n=10)[-1]:5.2f} ms  {requests:4.1f} requests"
        f"  {exact / LOOKUPS:4.0%} found",
        flush=True,
    )


def faults(folder: Path) -> None:
    with contextlib.ExitStack() as parts:
        redis = parts.enter_context(Redis(folder))
        to_redis = parts.enter_context(Wire(f"127.0.0.1:{redis.port}"))
        addresses = [f"127.0.0.1:{free_port()}" for _ in range(3)]

        def start(address: str) -> Child:
            node = start_node(
                "--host-memory", "64Mi", "--redis", f"redis://{to_redis.address}", listen=address
            )
            parts.enter_context(node).wait_until_listening()
            return node

        nodes = list(map(start, addresses))
        to_node = parts.enter_context(Wire(addresses[2]))
        load = parts.enter_context(Load(",".join([*addresses[:2], to_node.address])))
        wait_for(lambda: all(load.each("hits")))
        cases: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
            "no fault": (lambda: None, lambda: None),
            "node killed": (nodes[0].kill, lambda: start(addresses[0])),
            "node frozen": (lambda: freeze(nodes[1].process), lambda: thaw(nodes[1].process)),
            "node cut off": (to_node.cut, to_node.restore),
            "Redis killed": (redis.kill, redis.start),
            "Redis frozen": (lambda: freeze(redis.process), lambda: thaw(redis.process)),
            "Redis cut off": (to_redis.cut, to_redis.restore),
        }
        for name, (harm, heal) in cases.items():
            load.take_longest()
            with _hit_rate(load, FAULT_SECONDS) as during:
                harm()
            heal()
            time.sleep(2)
            with _hit_rate(load, 2) as after:
                pass
            longest = "  ".join(
                f"{k.removeprefix('longest_')} {v:.3f} s" for k, v in load.take_longest().items()
            )
            print(
                f"  {name:14} longest {longest}  hits {during[0]:4.0%} during, {after[0]:4.0%} after",
                flush=True,
            )


@contextlib.contextmanager
def _hit_rate(load: Load, seconds: float) -> Iterator[list[float]]:
    hits, turns, rate = sum(load.each("hits")), sum(load.each("turns")), list[float]()
    yield rate
    time.sleep(seconds)
    rate.append((sum(load.each("hits")) - hits) / max(1, sum(load.each("turns")) - turns))


def main() -> None:
    logging.getLogger("kvcairn").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder:
        print(f"A match on {TOKENS} tokens, {NEW} of them new, hashing included; {LOOKUPS} lookups.")
        for nodes, with_redis in [(1, False), (3, False), (3, True), (24, True), (24, False)]:
            lookups(nodes, with_redis, Path(folder))
        print(f"\nThree nodes and three client processes, with a timeout of {TIMEOUT_SECONDS} s.")
        faults(Path(folder))


if __name__ == "__main__":
    main()
