"""How a node's time and memory grow with what is added to it: each thing at one size, and at ten times that.

python -m benchmarks.cluster.growth [NAME ...] [--shrink N]
"""

import argparse
import contextlib
import logging
import os
import re
import resource
import socket
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import kvcairn
from benchmarks.rig import Redis, wait_for
from kvcairn.cluster.purging import purge_cluster
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn.util.address import Address, parse_address
from kvcairn_cli.common.processes import Child, start_node

SPACE = kvcairn.Space("bench@1", kvcairn.Layout(1, 1, 8, "float16"))  # A page takes one extent.
Figures = dict[str, float]


class Bench:
    def __init__(self, stack: contextlib.ExitStack) -> None:
        self.stack, self.folder = stack, Path(stack.enter_context(tempfile.TemporaryDirectory()))
        self.figures: Figures = {}

    def start(self, *flags: object, timeout: float = 60) -> tuple[Child, kvcairn.Cache]:
        self.node = self.stack.enter_context(start_node("--host-memory", "1Gi", *flags))
        cache = self.stack.enter_context(
            kvcairn.connect(self.node.address, timeout=timeout, shared_memory=False)
        )
        return self.node, cache

    def disk(self) -> tuple[object, ...]:
        return "--disk", self.folder / "disk", "--disk-size", "1Gi"

    def status(self, field: str) -> int:
        found = re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{self.node.process.pid}/status").read_text())
        assert found
        return int(found[1])

    def cpu_seconds(self) -> float:
        ticks = Path(f"/proc/{self.node.process.pid}/stat").read_text().split()[13:15]
        return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")

    @contextlib.contextmanager
    def timed(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.figures[f"{name}, s"] = time.perf_counter() - start

    def note_memory(self) -> None:
        """The host tier is shared memory, and so not in it."""
        self.figures["the node's own memory, MiB"] = self.status("RssAnon") / 1024

    def note_lookups(self, cache: kvcairn.Cache) -> None:
        store(cache, tokens := prompt(1 << 30, 1024))
        times = []
        for _ in range(500):
            start = time.perf_counter()
            assert hit_length(cache, tokens) == len(tokens)
            times.append(time.perf_counter() - start)
        self.figures["median lookup, ms"] = 1000 * float(np.median(times))


def prompt(seed: int, length: int) -> list[int]:
    tokens: list[int] = np.random.default_rng(seed).integers(0, 150_000, length).tolist()
    return tokens


def store(cache: kvcairn.Cache, tokens: list[int]) -> None:
    assert cache.store(SPACE, tokens, np.zeros((1, 2, 1, len(tokens), 8), "float16")).result() == len(tokens)


def hit_length(cache: kvcairn.Cache, tokens: list[int]) -> int:
    with cache.match(SPACE, tokens) as hit:
        return hit.length


def rules(bench: Bench, count: int) -> None:
    redis = bench.stack.enter_context(Redis(bench.folder / "redis"))
    node, cache = bench.start(*bench.disk(), "--redis", redis.url)
    (peer,) = cache._cluster.peers(60)
    with bench.timed("adding them"):
        for first in range(0, count, 1000):
            some = range(first, min(count, first + 1000))
            batch = tuple(admin_messages.Rule(0, origin=f"chatcmpl-{n:032x}", order=n + 2) for n in some)
            assert not peer.ask(admin_messages.Purge(batch), admin_messages.Purged).warning
    bench.note_lookups(cache)
    with bench.timed("one more"):
        assert not peer.ask(
            admin_messages.Purge((admin_messages.Rule(0, origin="x", order=count + 2),)),
            admin_messages.Purged,
        ).warning
    bench.note_memory()
    node.kill()
    with bench.timed("a restart"):
        _, cache = bench.start(*bench.disk(), "--redis", redis.url)
    with bench.timed("a purge that ends the old ones"):
        assert not purge_cluster(cache._cluster, origin="y").warnings


def deletes(bench: Bench, count: int) -> None:
    _, cache = bench.start(*bench.disk())
    objects = cache.objects("bench")
    with bench.timed("making them"):
        for first in range(0, count, 100):
            assert objects.delete([str(n) for n in range(first, first + 100)])
    bench.note_lookups(cache)
    bench.note_memory()


def pins(bench: Bench, count: int) -> None:
    """Questions on one document of 32k tokens."""
    (node, cache), document = bench.start(*bench.disk()), prompt(0, 32768)
    for number in range(count):
        store(cache, document + [number] * 64)
    with bench.timed("pinning"):
        assert all(cache.pin(SPACE, document + [number] * 64, 3600) for number in range(count))
    bench.note_memory()
    node.kill()
    with bench.timed("a restart"):
        _, cache = bench.start(*bench.disk())
    assert cache.unpin(SPACE, document + [0] * 64)


def abandoned(bench: Bench, count: int) -> None:
    """Writes whose ranks never send, beside a warm cache."""
    _, cache = bench.start()
    for seed in range(40):
        store(cache, prompt(seed, 1024))
    with bench.timed("opening and cancelling"):
        writes = [cache.prepare(SPACE, prompt(100 + n, 32700)) for n in range(count)]
        assert all(write.ticket.result() for write in writes)
        bench.note_memory()
        for write in writes:
            write.cancel()
        assert not any(write.stored.result() for write in writes)
    assert all(hit_length(cache, prompt(seed, 1024)) for seed in range(40))


def tenants(bench: Bench, count: int) -> None:
    text = "".join(f'[tenants.t{n}]\ncredentials = ["{n:020}"]\nquota = "100Gi"\n' for n in range(count))
    (file := bench.folder / "tenants.toml").write_text(text)
    with bench.timed("a start"):
        node, _ = bench.start("--tenants", file)
    bench.note_lookups(
        bench.stack.enter_context(kvcairn.connect(node.address, credential=f"{count - 1:020}"))
    )
    bench.note_memory()


def redis_prompt(bench: Bench, tokens: int) -> None:
    """A prompt that only Redis has, with a client's default timeout."""
    redis, long = bench.stack.enter_context(Redis(bench.folder / "redis")), prompt(0, tokens)
    node, cache = bench.start("--redis", redis.url)
    store(cache, long)
    peer = cache._cluster.peers()[0]
    wait_for(
        lambda: (
            (state := peer.ask(admin_messages.Inspect(), admin_messages.NodeState).redis) and not state.queued
        )
    )
    node.kill()
    _, cache = bench.start("--redis", redis.url, timeout=1)
    with bench.timed("its lookup"):
        assert hit_length(cache, long) == tokens
    bench.note_memory()


def _dial(number: int, address: Address, seconds: float) -> socket.socket:
    """From an address of its own, as on another host. Near the end of one's ports, the kernel is slow."""
    return socket.create_connection(address, seconds, (f"127.1.{number // 250}.{number % 250 + 1}", 0))


def clients(bench: Bench, count: int) -> None:
    """Each pings as often as the node asks, while one more looks up. Then all look up at once."""
    node, cache = bench.start()
    address = parse_address(node.address)
    with bench.timed("connecting"):
        crowd = [Connection.open(address, "", Dialer(connect=partial(_dial, n)), 60) for n in range(count)]
    for each in crowd:
        bench.stack.enter_context(each.socket)
    pause = max(0.5, crowd[-1].ask(wire.Ping(), wire.Pong).ping_seconds)
    store(cache, tokens := prompt(0, 1024))
    start, cpu, threads, times = time.monotonic(), bench.cpu_seconds(), 0, []
    for number, each in enumerate(crowd):
        time.sleep(max(0.0, start + pause * number / count - time.monotonic()))
        each.allow(60)
        each.ask(wire.Ping(), wire.Pong)
        if number % 50 == 0:
            before = time.perf_counter()
            assert hit_length(cache, tokens) == len(tokens)
            times.append(time.perf_counter() - before)
            threads = max(threads, bench.status("Threads"))
    busy = (bench.cpu_seconds() - cpu) / (time.monotonic() - start)
    bench.figures |= {"median lookup, ms": 1000 * float(np.median(times)), "cores": busy, "threads": threads}
    with bench.timed("a lookup by all at once"):
        for each in crowd:
            each.allow(60)
            each.send(wire.Match(bytes(16 * 128), False, is_use=True))
        for each in crowd:
            each.receive(wire.Found)
    bench.figures["threads after that"] = bench.status("Threads")
    bench.note_memory()


def write_back(bench: Bench, count: int) -> None:
    """Sequences of one page, through a host tier that holds a tenth of them."""
    _, cache = bench.start(
        *bench.disk(), "--write-policy", "write-back", "--host-memory", max(16, count // 10) * 4096
    )
    with bench.timed("storing"):
        for seed in range(count):
            store(cache, prompt(seed, 64))
    bench.note_memory()


CASES: dict[str, tuple[Callable[[Bench, int], None], int]] = {
    "rules": (rules, 10_000),
    "deletes": (deletes, 10_000),
    "pins": (pins, 400),
    "abandoned-writes": (abandoned, 20),
    "tenants": (tenants, 100),
    "redis-prompt": (redis_prompt, 102_400),
    "clients": (clients, 2000),
    "write-back": (write_back, 2000),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(CASES))
    parser.add_argument("--shrink", type=int, default=1)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    for name in arguments.names or CASES:
        case, size = CASES[name]
        size = max(1, size // arguments.shrink)
        if case is clients and 10 * size > files - 600:
            size = (files - 600) // 10
            print(f"This host allows a process only {files} open files.")
        results = []
        for count in (size, 10 * size):
            with contextlib.ExitStack() as stack:
                case(bench := Bench(stack), count)
            results.append(bench.figures)
        print(f"{name:40}{size:>10,}{10 * size:>10,}")
        for figure, small in results[0].items():
            large = results[1][figure]
            print(f"  {figure:38}{small:10.3f}{large:10.3f}{large / max(small, 1e-9):8.1f} times", flush=True)


if __name__ == "__main__":
    main()
