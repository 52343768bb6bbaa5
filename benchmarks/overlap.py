"""A restore and a computation of about equal length: one after the other, and overlapped layer by layer.

python -m benchmarks.overlap [--rounds N]
"""

import argparse
import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch

import kvcairn
from benchmarks.layouts import BLOCK, FORMS, make_layers
from kvcairn_cli.common.processes import start_node

FORM, TOKENS = "packed, NHD", 8192
# The computation has the first to itself, as it would a GPU. The node and the transfers have the rest.
CORES = sorted(os.sched_getaffinity(0))


def _timed(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def measure(cache: kvcairn.Cache, space: kvcairn.Space, source: list[kvcairn.Buffer], rounds: int) -> None:
    count = TOKENS // BLOCK
    layers, ids = make_layers(FORM, count), np.random.default_rng(2).permutation(count)
    buffers, weights, products = cache.register(space, layers), torch.randn(256, 256), 10

    def compute_layer() -> None:
        for _ in range(products):
            torch.mm(weights, weights)

    def compute() -> None:
        for _ in layers:
            compute_layer()

    def restore() -> None:
        with cache.match(space, range(TOKENS)) as hit:
            assert hit.ticket
            buffers.load(hit.ticket, ids).wait()

    def by_layer() -> None:
        with cache.match(space, range(TOKENS)) as hit:
            assert hit.ticket
            buffers.load(hit.ticket, ids, by_layer=True).wait()

    def serial() -> None:
        restore()
        compute()

    def overlapped() -> None:
        with cache.match(space, range(TOKENS)) as hit:
            assert hit.ticket
            for arrival in buffers.load(hit.ticket, ids, by_layer=True).layers.values():
                arrival.result()
                compute_layer()

    with cache.match(space, range(TOKENS)) as hit:  # Threads start where their caller is, so start them all.
        assert hit.ticket
        for transfer in [buffers.load(hit.ticket, ids) for _ in range(4)]:
            transfer.wait()
    os.sched_setaffinity(0, CORES[:1])
    ratios = [_timed(restore) / _timed(compute) for _ in range(6)]
    products = max(1, round(products * statistics.median(ratios[1:])))
    seconds = defaultdict(list)
    for _ in range(rounds):
        for action in (restore, by_layer, compute, serial, overlapped):
            for layer in layers:
                layer.tensor.fill(0)
            seconds[action.__name__].append(_timed(action))
            pairs = zip(layers, source, strict=True)
            if action is not compute and not all(
                _same(own.tensor[ids], stored.tensor) for own, stored in pairs
            ):
                raise SystemExit(f"{action.__name__} gave other bytes")
    longer = list(map(max, seconds["restore"], seconds["compute"]))
    for name, values in seconds.items():
        times = [value / limit for value, limit in zip(values, longer, strict=True)]
        spread = f"{statistics.median(times):.2f} times the longer ({min(times):.2f} to {max(times):.2f})"
        print(f"  {name:11} {1000 * statistics.median(values):5.0f} ms  {spread}")


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    return np.array_equal(a.view(np.uint64), b.view(np.uint64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    space = kvcairn.Space("overlap@bench", kvcairn.Layout(groups=[FORMS[FORM][1]]))
    source = make_layers(FORM, TOKENS // BLOCK)
    os.sched_setaffinity(0, CORES[1:])
    with start_node("--host-memory", "2200Mi") as node:
        with kvcairn.connect(node.address) as cache:
            buffers, started = cache.register(space, source), time.perf_counter()
            write = cache.prepare(space, range(TOKENS))
            if ticket := write.ticket.result():
                buffers.store(ticket, range(TOKENS // BLOCK))
            if write.stored.result() != TOKENS:
                raise SystemExit("the sequence was not stored")
            print(f"{TOKENS} tokens of Llama-3-8B, 1 GiB, stored in {time.perf_counter() - started:.2f} s.")
        for name, shared_memory in (("Shared memory", True), ("TCP", False)):
            print(f"{name}, medians of {rounds} interleaved rounds:")
            os.sched_setaffinity(0, CORES[1:])
            with kvcairn.connect(node.address, shared_memory=shared_memory) as cache:
                measure(cache, space, source, rounds)


if __name__ == "__main__":
    main()
