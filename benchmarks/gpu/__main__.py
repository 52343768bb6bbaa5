"""kvcairn on a GPU, with each figure beside its limit or its peer from the same run.

It exits with 1 if a job fails, and with 0 whether or not the targets are met.
"""

import argparse
import dataclasses
import importlib.metadata
import json
import os
import signal
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import graph, step, transfers
from benchmarks.gpu.jobs import JobFailed, isolated
from benchmarks.gpu.rows import Findings, Job, Row
from benchmarks.gpu.vllm import serving, traffic
from benchmarks.gpu.vllm.workloads import NO_CACHE, OFFLOADING

PEERS = {"offloading": OFFLOADING, "none": NO_CACHE}
REHEARSAL = "A REHEARSAL on the CPU, with tiny sizes. It exercises the code and measures nothing."
LIMIT_SECONDS = {"transfer": 120, "step": 240, "graph": 120, "vllm": 1200, "serve": 1200}


def _jobs(options: argparse.Namespace) -> dict[str, Job]:
    common = options.rounds, options.rehearse
    logs, peer = options.logs.absolute(), PEERS.get(options.peer)
    engines = serving.Settings(*common, logs, options.engine_options, options.row, peer, options.traces)
    return {
        **{f"transfer/{name}": partial(transfers.measure, name, *common) for name in transfers.CASES},
        "step": partial(step.measure, *common),
        "graph": partial(graph.measure, *common),
        **{f"vllm/{name}": partial(serving.measure, name, engines) for name in serving.CASES},
        **{f"serve/{name}": partial(job, engines) for name, job in traffic.JOBS.items()},
    }


def _hardware() -> Findings:
    if not torch.cuda.is_available():
        raise RuntimeError("torch finds no GPU here; --rehearse runs without one")
    card, vllm = (
        torch.cuda.get_device_properties(0),
        next(iter(importlib.metadata.distributions(name="vllm")), None),
    )
    yield (
        f"{card.name} with {card.total_memory / 2**30:.0f} GiB, {len(os.sched_getaffinity(0))} cores,"
        f" torch {torch.__version__}, vLLM {vllm.version if vllm else 'missing'}"
    )


def _parse() -> argparse.Namespace:
    names = [
        *(f"transfer/{name}" for name in transfers.CASES),
        "step",
        "graph",
        *(f"vllm/{name}" for name in serving.CASES),
        *(f"serve/{name}" for name in traffic.JOBS),
    ]
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "jobs", nargs="*", metavar="JOB", help=f"By default all. How its name starts: {', '.join(names)}."
    )
    parser.add_argument("--rounds", type=int, help="By default each row has its own number.")
    parser.add_argument(
        "--row", action="append", default=[], metavar="WORDS", help="Of vLLM's, only those with these."
    )
    parser.add_argument("--peer", choices=PEERS, help="Start vLLM beside only this one.")
    parser.add_argument("--traces", type=Path, nargs="+", default=[], metavar="FILE", help="Agents' traces.")
    parser.add_argument("--json", type=Path, metavar="FILE", help="Every round's figures, kept up to date.")
    parser.add_argument("--logs", type=Path, default=Path("build/bench-gpu"), metavar="DIR", help="vLLM's.")
    parser.add_argument("--limit", type=float, metavar="SECONDS", help="A job is ended after so long.")
    parser.add_argument(
        "--engine-options", type=json.loads, default={}, metavar="JSON", help="For every vllm.LLM."
    )
    parser.add_argument("--rehearse", action="store_true", help=REHEARSAL)
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    chosen = {start: [name for name in names if name.startswith(start)] for start in options.jobs or [""]}
    if unknown := [start for start, found in chosen.items() if not found]:
        parser.error(f"no job's name starts with {unknown[0]}")
    options.jobs = list(dict.fromkeys(name for found in chosen.values() for name in found))
    return options


def main() -> int:
    options, started = _parse(), time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # So that the running job is ended too.
    try:
        (where,) = [REHEARSAL] if options.rehearse else isolated(_hardware, 120)
    except JobFailed as error:
        sys.exit(str(error).strip().splitlines()[-1])
    print(where, flush=True)
    jobs, rows, judged = _jobs(options), list[Row](), not options.rehearse
    report: dict[str, Any] = {
        "rehearsal": options.rehearse,
        "where": where,
        "rows": [],
        "remarks": [],
        "failed": {},
    }

    def save() -> None:
        if options.json:
            options.json.write_text(json.dumps(report, indent=1))

    save()
    for name in options.jobs:
        try:
            for finding in isolated(jobs[name], options.limit or LIMIT_SECONDS[name.partition("/")[0]]):
                if isinstance(finding, Row):
                    rows.append(finding)
                    verdict = {"job": name, "ratio": finding.ratio, "met": finding.met if judged else None}
                    report["rows"].append(dataclasses.asdict(finding) | verdict)
                    print(f"  {finding.line(judged)}\n      {finding.details()}".rstrip(), flush=True)
                else:
                    report["remarks"].append(finding)
                    print(f"[{time.monotonic() - started:3.0f} s] {finding}", flush=True)
                save()
        except JobFailed as error:
            report["failed"][name] = str(error)
            print(f"FAILED {name}: {error}", flush=True)
            save()
    targets = [row for row in rows if row.met is not None]
    if judged:
        print(f"\n{sum(bool(row.met) for row in targets)} of {len(targets)} targets are met.")
        for row in targets:
            print(f"  {row.line(judged)}\n" * (not row.met), end="")
    else:
        print(f"\n{REHEARSAL}")
    print(f"It took {time.monotonic() - started:.0f} s. Failed: {', '.join(report['failed']) or 'none'}.")
    return 1 if report["failed"] else 0


if __name__ == "__main__":
    sys.exit(main())
