"""kvcairn beside other caches and this machine's limits: interleaved, with every byte compared untimed."""

import argparse
import itertools
import json
import os
import pathlib
import signal
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from benchmarks.peers import burst, disk, isolation, ranks, transfers
from benchmarks.peers.clients import others
from kvcairn.util.sizes import format_size
from kvcairn_cli.bench import nodes
from kvcairn_cli.bench.rounds import Path, figures, table
from kvcairn_cli.bench.work import SHAPES, Work
from kvcairn_cli.bench.worker import MOST_THREADS
from kvcairn_cli.common.options import Failure

SCENARIOS = ("transfers", "ranks", "burst", "disk")
# Shape, tokens and clients. With every peer running, about 1.3 GiB at a time is what 24 GiB allows.
TRANSFERS = [
    ("llama", 1024, 1),
    ("llama", 8192, 1),
    ("llama", 1024, 8),
    ("qwen", 1024, 1),
    ("qwen", 102_400, 1),
    ("qwen", 1024, 8),
]
BURSTS = [("llama", 256, 32)]
DISKS = [("llama", 8192, 1), ("qwen", 81_920, 1)]
RANKED = [("llama", 8192, 1)]


class Case(NamedTuple):
    scenario: str
    title: str
    work: Work
    memory: int
    run: Callable[[Work, int], dict[str, Path]]


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=SCENARIOS, default=SCENARIOS)
    parser.add_argument("--peers", nargs="*", choices=list(others.PEERS), default=list(others.PEERS))
    parser.add_argument("--shape", nargs="+", choices=list(SHAPES))
    parser.add_argument("--tokens", nargs="+", type=_positive, help="a multiple of 256")
    parser.add_argument("--clients", nargs="+", type=_positive, help="processes; in a burst, conversations")
    parser.add_argument("--rounds", type=_positive, help="by default from 5 for large cases to 15 for small")
    parser.add_argument("--disk", type=pathlib.Path, default=others.ROOT, help="a folder on the disk to read")
    parser.add_argument("--json", type=pathlib.Path, metavar="FILE", help="for benchmarks.peers.chart")
    arguments = parser.parse_args()
    if any(tokens % 256 for tokens in arguments.tokens or ()):
        parser.error("--tokens must be a multiple of 256, as LMCache keeps only whole chunks")
    if max(arguments.clients or [1]) > MOST_THREADS:
        parser.error(f"--clients can be at most {MOST_THREADS}")
    for folder in (arguments.disk, *([arguments.json.parent] if arguments.json else [])):
        if not folder.is_dir():
            parser.error(f"{folder} is not a folder")
    return arguments


def _works(defaults: list[tuple[str, int, int]], arguments: argparse.Namespace) -> list[Work]:
    """What is given replaces that part of each default. A shape with defaults of its own keeps only those."""
    chosen = [case for case in defaults if case[0] in (arguments.shape or SHAPES)] or defaults
    varied = (
        itertools.product(
            [shape] if shape in (arguments.shape or SHAPES) else arguments.shape,
            arguments.tokens or [tokens],
            arguments.clients or [clients],
        )
        for shape, tokens, clients in chosen
    )
    return [Work(SHAPES[shape], *sizes) for shape, *sizes in dict.fromkeys(itertools.chain(*varied))]


def _cases(arguments: argparse.Namespace, peers: list[str]) -> Iterator[Case]:
    for work in _works(TRANSFERS, arguments):
        yield Case(
            "transfers", str(work), work, transfers.memory(work, peers), partial(transfers.run, peers=peers)
        )
    # Qwen's two heads do not divide among four ranks.
    for work in dict.fromkeys(Work(SHAPES["llama"], each.tokens) for each in _works(RANKED, arguments)):
        yield Case("ranks", str(work).replace("1 client", "4 ranks"), work, ranks.memory(work), ranks.run)
    for work in _works(BURSTS, arguments):
        yield Case("burst", str(work).replace("client", "conversation"), work, burst.memory(work), burst.run)
    for work in _works(DISKS, arguments):
        yield Case("disk", str(work), work, disk.memory(work), partial(disk.run, parent=arguments.disk))


def _remarks(case: Case, paths: dict[str, Path]) -> Iterator[str]:
    if case.scenario == "burst":
        saved = figures(paths)
        for name in (name for name, path in paths.items() if path.limit):
            first, last = saved["first_done_ms"][name], saved["last_done_ms"][name]
            yield f"{name}: first restore after {first:.0f} ms, last after {last:.0f} ms"
    for ours in ("shm_load", "tcp_load", "tcp_store"):
        kind = ours.partition("_")[2]
        theirs = [name for name in paths if name.startswith(tuple(others.PEERS)) and name.endswith(kind)]
        if theirs:
            ratios = (f"{paths[ours].speed / paths[n].speed:.2f}x {n.rpartition('_')[0]}" for n in theirs)
            yield f"{ours}: {', '.join(ratios)}"


def main() -> None:
    arguments = _arguments()
    isolation.enter()
    nodes.ignore_environment()
    signal.signal(
        signal.SIGTERM, lambda number, _: sys.exit(128 + number)
    )  # So that the servers are stopped.
    wanted = arguments.peers if "transfers" in arguments.only else []
    not_run = {peer: why for peer in wanted if (why := others.why_not(peer))}
    saved: dict[str, Any] = {"cores": len(os.sched_getaffinity(0)), "cases": [], "not_run": not_run}
    for case in _cases(arguments, [peer for peer in wanted if peer not in not_run]):
        if case.scenario not in arguments.only:
            continue
        title, work, started = f"{case.scenario}: {case.title}", case.work, time.monotonic()
        if case.memory > (available := nodes.available_memory()):
            not_run[title] = f"it needs {format_size(case.memory)}, and {format_size(available)} is available"
            continue
        rounds = arguments.rounds or max(5, min(15, (2 << 30) // work.total))
        paths = case.run(work, rounds)
        print(f"{title}; medians of {rounds} rounds, in {time.monotonic() - started:.0f} s\n{table(paths)}")
        print(*(f"  {remark}\n" for remark in _remarks(case, paths)), sep="", flush=True)
        about = {"scenario": case.scenario, "title": title, "shape": work.shape.name, "tokens": work.tokens}
        saved["cases"].append(about | {"clients": work.clients, "rounds": rounds} | figures(paths))
        if arguments.json:  # After each case, so that a failure loses only its own.
            arguments.json.write_text(json.dumps(saved, indent=1) + "\n")
    for what, why in not_run.items():
        print(f"Not run: {what}: {why}")


if __name__ == "__main__":
    try:
        main()
    except Failure as error:
        sys.exit(f"benchmarks.peers: {error}")
