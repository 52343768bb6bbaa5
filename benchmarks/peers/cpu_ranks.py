"""Ranks with CPU buffers on the node's host: one, with tenants and without, and eight at once.

python -m benchmarks.peers.cpu_ranks [--only one|eight] [--rounds N] [--shrink N]
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import secrets
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np

import kvcairn
from kvcairn_cli.common.processes import start_node

LAYERS, HEADS, HEAD, BLOCK, RANKS = 32, 8, 128, 16, 8  # Llama-3-8B.
TOKEN_BYTES = LAYERS * HEADS * 2 * HEAD * 2
SPACE = kvcairn.Space("ranks@bench", kvcairn.Layout(LAYERS, HEADS, HEAD, "float16"))
TIMEOUT = 60
# A release is not answered, so the node's clock is read this much later.
RELEASE_SECONDS = 0.02


class Rank:
    """Blocks that hold a known sequence in random order, among as many more as `spare` says."""

    def __init__(self, cache: kvcairn.Cache, tokens: int, spare: int, rank: int = 0, ranks: int = 1) -> None:
        count, shape = tokens // BLOCK, (BLOCK, HEADS // ranks, 2 * HEAD)
        self.random = np.random.default_rng(rank)
        self._words = self.random.integers(0, 1 << 64, (count, np.prod(shape) // 4), np.uint64)
        self._layers = [np.ones((count + spare, self._words.shape[1]), np.uint64) for _ in range(LAYERS)]
        tensors = [layer.view(np.float16).reshape(-1, *shape).swapaxes(1, 2) for layer in self._layers]
        declared = [kvcairn.Buffer(tensor, "packed", BLOCK) for tensor in tensors]
        self.buffers = cache.register(SPACE, declared, rank=rank, ranks=ranks)

    def scattered(self) -> np.ndarray:
        return self.random.permutation(len(self._layers[0]))[: len(self._words)]

    def _expected(self, layer: int, sequence: int) -> np.ndarray:
        words: np.ndarray = self._words + np.uint64(sequence * LAYERS + layer)
        return words

    def fill(self, blocks: np.ndarray, sequence: int) -> None:
        for number, layer in enumerate(self._layers):
            layer[blocks] = self._expected(number, sequence)

    def poison(self) -> None:
        for layer in self._layers:
            layer.fill(1)

    def holds(self, blocks: np.ndarray, sequence: int) -> bool:
        return all(
            np.array_equal(layer[blocks], self._expected(number, sequence))
            for number, layer in enumerate(self._layers)
        )


@contextlib.contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    started = time.perf_counter()
    yield
    seconds.append(time.perf_counter() - started)


def _spread(values: list[float], form: str) -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def _with_tenants(stack: contextlib.ExitStack, host_bytes: int) -> kvcairn.Cache:
    tenants, credential = (
        Path(stack.enter_context(tempfile.TemporaryDirectory()), "file"),
        secrets.token_hex(24),
    )
    tenants.write_text(f'[tenants.bench]\ncredentials = ["{credential}"]\n')
    node = stack.enter_context(start_node("--host-memory", host_bytes, "--tenants", tenants))
    return stack.enter_context(kvcairn.connect(node.address, timeout=TIMEOUT, credential=credential))


def round_trip(cache: kvcairn.Cache, rank: Rank, tokens: int, sequence: int) -> dict[str, float]:
    """The seconds that a new sequence takes to store and to load."""
    ids, seconds = rank.random.integers(0, 100_000, tokens).tolist(), list[float]()
    rank.fill(blocks := rank.scattered(), sequence)
    with _timed(seconds):
        write = cache.prepare(SPACE, ids)
        if ticket := write.ticket.result():
            rank.buffers.store(ticket, blocks).wait()
        stored = write.stored.result()
    rank.poison()
    blocks = rank.scattered()
    with _timed(seconds), cache.match(SPACE, ids) as hit:
        if hit.ticket:
            rank.buffers.load(hit.ticket, blocks).wait()
    if stored != tokens or not rank.holds(blocks, sequence):
        raise SystemExit(f"{stored} of {tokens} tokens were stored, and other bytes were loaded")
    return {"load": seconds[1], "store": seconds[0]}


def one_rank(tokens: int, rounds: int) -> None:
    size, seconds = tokens * TOKEN_BYTES, defaultdict[str, list[float]](list)
    warm_ups = 3  # Until all of the node's memory has been used once, as in a node that has run for a while.
    with contextlib.ExitStack() as stack:
        node = stack.enter_context(start_node("--host-memory", int(2.2 * size)))
        caches = {
            "": stack.enter_context(kvcairn.connect(node.address, timeout=TIMEOUT)),
            " with tenants": _with_tenants(stack, int(2.2 * size)),
        }
        ranks = {way: Rank(cache, tokens, spare=tokens // BLOCK) for way, cache in caches.items()}
        source, copy = (
            ranks[""].random.integers(0, 1 << 64, size // 8, np.uint64),
            np.ones(size // 8, np.uint64),
        )
        for sequence in range(warm_ups + rounds):
            with _timed(seconds["memcpy"]):
                np.copyto(copy, source)
            for way, cache in caches.items():
                for action, taken in round_trip(cache, ranks[way], tokens, sequence).items():
                    seconds[action + way].append(taken)
    counted = {name: each[warm_ups:] for name, each in seconds.items()}
    print(f"One rank, {tokens} tokens; medians of {rounds} interleaved rounds:")
    print(f"  {'memcpy':18} {size / statistics.median(counted['memcpy']) / 1e9:5.1f} GB/s on one thread")
    for name, own in list(counted.items())[1:]:
        limit, target = (name.split()[0], 80) if " " in name else ("memcpy", 60)
        shares = [theirs / each for theirs, each in zip(counted[limit], own, strict=True)]
        speed = size / statistics.median(own) / 1e9
        print(
            f"  {name:18} {speed:5.1f} GB/s, {_spread(shares, '.0%')} of {limit}; target {target}%",
            flush=True,
        )


def _serve(pipe: Connection, address: str, tokens: int, number: int) -> None:
    with kvcairn.connect(address, timeout=TIMEOUT) as cache, contextlib.suppress(EOFError):
        rank = Rank(cache, tokens, 0, number, RANKS)
        rank.fill(blocks := rank.scattered(), 0)
        while True:
            order, ticket = pipe.recv()
            if order == "store":
                rank.buffers.store(ticket, blocks).wait()
            elif order == "poison":
                rank.poison()
                blocks = rank.scattered()
            elif order == "load":
                rank.buffers.load(ticket, blocks).wait()
            pipe.send(order != "compare" or rank.holds(blocks, 0))


def _cpu_clock(pid: int) -> int:
    """It counts all of a process's threads, in nanoseconds; /proc has only ticks."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise SystemExit("the node's CPU clock cannot be read")
    return clock.value


def eight_ranks(tokens: int, rounds: int) -> None:
    size, ids, context = tokens * TOKEN_BYTES, list(range(tokens)), multiprocessing.get_context("spawn")
    pipes: list[Connection] = []

    def all_ranks(order: str, ticket: kvcairn.Ticket | None = None) -> None:
        for pipe in pipes:
            pipe.send((order, ticket))
        if wrong := [number for number, pipe in enumerate(pipes) if not pipe.recv()]:
            raise SystemExit(f"the ranks {wrong} loaded other bytes")

    with contextlib.ExitStack() as stack:
        node = stack.enter_context(start_node("--host-memory", int(2.2 * size)))
        cache = stack.enter_context(kvcairn.connect(node.address, timeout=TIMEOUT))
        for number in range(RANKS):
            near, far = context.Pipe()
            process = context.Process(target=_serve, args=(far, node.address, tokens, number))
            process.start()
            stack.callback(process.kill)
            far.close()
            pipes.append(near)
        all_ranks("compare")  # They are up before the write's time starts to run.
        write = cache.prepare(SPACE, ids)
        all_ranks("store", write.ticket.result())
        if write.stored.result() != tokens:
            raise SystemExit("the sequence was not stored")

        clock, seconds, busy, idle = _cpu_clock(node.process.pid), list[float](), [], []
        for _ in range(1 + rounds):
            all_ranks("poison")
            before = time.clock_gettime(clock)
            with _timed(seconds), cache.match(SPACE, ids) as hit:
                all_ranks("load", hit.ticket)
            time.sleep(RELEASE_SECONDS)
            after = time.clock_gettime(clock)
            time.sleep(seconds[-1] + RELEASE_SECONDS)
            idle.append((time.clock_gettime(clock) - after) * 1e3 / (size / 2**30))
            busy.append((after - before) * 1e3 / (size / 2**30))
            all_ranks("compare")
    print(f"{RANKS} ranks load {tokens} tokens at once; medians of {rounds} rounds:")
    print(f"  together {_spread([size / each / 1e9 for each in seconds[1:]], '.1f')} GB/s")
    print(f"  the node's CPU time {_spread(busy[1:], '.2f')} ms a GiB; target under 1")
    print(f"  idle for as long    {_spread(idle[1:], '.2f')} ms a GiB, which the line above includes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("one", "eight"))
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--shrink", type=int, default=1, choices=(1, 2, 4, 8, 16, 32), help="Divides the tokens."
    )
    options = parser.parse_args()
    print(f"Llama-3-8B's shape in scattered blocks of {BLOCK}, with every byte compared.")
    if options.only != "eight":
        one_rank(8192 // options.shrink, options.rounds)
    if options.only != "one":
        eight_ranks(32768 // options.shrink, options.rounds)


if __name__ == "__main__":
    main()
