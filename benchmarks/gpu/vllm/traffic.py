"""Traffic over HTTP: vLLM's own benchmark through one replica, and agents' traces through two."""

import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.gpu.rows import Findings, Row
from benchmarks.gpu.vllm import servers
from benchmarks.gpu.vllm.engine import EngineFailed, last_words, vllm_process
from benchmarks.gpu.vllm.serving import Settings
from benchmarks.gpu.vllm.workloads import KVCAIRN
from kvcairn_cli.common.json_files import for_each_value

# Two replicas of an 8B model on one card stand in for a fleet, so the traces are made smaller and quicker.
SHRINK, SPEED, LONGEST_PAUSE_SECONDS, TURNS = 4, 10, 5.0, 8
ARRIVAL_SECONDS = 1.0  # Between the starts of two conversations.

Figures = dict[tuple[str, str], float]  # By name and unit.


class Turn(NamedTuple):
    pause: float
    prompt: list[int]
    reply_tokens: int


class Answer(NamedTuple):
    first_token_seconds: float
    seconds: float


def _compare(
    runs: dict[str, Callable[[list[str]], Figures]], count: int, folder: Path, settings: Settings
) -> Findings:
    """Each cache gets the runs one after another, so a later one finds it full."""
    ours: dict[str, Figures] = {}
    for way in servers.ways(settings):
        with servers.replicas(way, count, folder, settings.rehearsal) as urls:
            _warm_up(urls, settings.rehearsal)
            for title, run in runs.items():
                before, figures = servers.counters(urls), run(urls)
                counted = {name: int(total - before[name]) for name, total in servers.counters(urls).items()}
                rounded = [round(each, 2) for each in figures.values()]
                yield f"{title}: {way} counted {counted}, and gave {rounded}"
                if way == KVCAIRN:
                    ours[title] = figures
                elif title in ours:
                    for (name, unit), theirs in figures.items():
                        yield Row(f"{title}, {name}", unit, [ours[title][name, unit]], way, [theirs])


def _warm_up(urls: list[str], rehearsal: bool) -> None:
    """Kernels get compiled, and a node's memory gets registered."""
    for seed in range(4):
        prompt = random.Random(seed).choices(range(1024), k=100 if rehearsal else 4000)
        for url in urls:
            _ask(url, Turn(0, prompt, 16), f"warm-up {seed}")


def _ask(url: str, turn: Turn, session: str) -> Answer:
    body = {
        "model": servers.NAME,
        "prompt": turn.prompt,
        "max_tokens": turn.reply_tokens,
        "session_id": session,
    }
    body |= {"temperature": 0, "ignore_eos": True, "stream": True}
    started = time.perf_counter()
    with servers.post(f"{url}/v1/completions", body) as stream:
        events = [(time.perf_counter() - started, line) for line in stream if line.startswith(b"data: {")]
    if not events or b'"finish_reason":"length"' not in events[-1][1]:
        raise EngineFailed(f"a reply ended early: {events[-1:]}")
    return Answer(events[0][0], events[-1][0])


def prefixes(settings: Settings) -> Findings:
    servers.write_model(folder := settings.logs / "prefixes", settings.rehearsal)
    prompts, count, prefix, suffix, reply = (
        (8, 2, 300, 20, 4) if settings.rehearsal else (240, 24, 8000, 256, 128)
    )

    def run(urls: list[str]) -> Figures:
        flags = ["--dataset-name=prefix_repetition", f"--num-prompts={prompts}", "--max-concurrency=8"]
        sizes = {"num-prefixes": count, "prefix-len": prefix, "suffix-len": suffix, "output-len": reply}
        flags += [f"--prefix-repetition-{name}={size}" for name, size in sizes.items()]
        flags += [f"--base-url={urls[0]}", f"--model={folder}", f"--served-model-name={servers.NAME}"]
        flags += [
            "--ignore-eos",
            "--temperature=0",
            "--save-result",
            f"--result-filename={folder}/result.json",
        ]
        command, log = (servers.CLI, "bench", "serve", *flags), folder / "bench.log"
        with vllm_process(*command, log=log, rehearsal=settings.rehearsal) as process:
            if process.wait():
                raise EngineFailed(last_words(log))
        result = json.loads((folder / "result.json").read_text())
        if result["completed"] != prompts:
            raise EngineFailed(f"only {result['completed']} of {prompts} requests were answered")
        return {
            ("mean first token", "ms"): result["mean_ttft_ms"],
            ("median first token", "ms"): result["median_ttft_ms"],
            ("99th percentile of first tokens", "ms"): result["p99_ttft_ms"],
            ("mean later token", "ms"): result["mean_tpot_ms"],
            ("output", "tokens/s"): result["output_throughput"],
        }

    yield from _compare({"prefix_repetition": run}, 1, folder, settings)


def _turns(trace: dict[str, Any], number: int, words: int, shrink: int) -> list[Turn]:
    """A conversation's first turns. Equal ids in a trace give equal tokens."""

    def block(name: int) -> list[int]:
        return random.Random(f"{number} {name}").choices(
            range(words), k=max(1, trace["block_size"] // shrink)
        )

    requests = [request for request in trace["requests"] if request["type"] != "subagent"][:TURNS]
    return [
        Turn(
            min(request["think_time"] / SPEED, LONGEST_PAUSE_SECONDS),
            [token for name in request["hash_ids"] for token in block(name)],
            max(1, request["out"] // shrink),
        )
        for request in requests
    ]


def _converse(urls: list[str], is_sticky: bool, number: int, turns: list[Turn]) -> list[Answer]:
    answers, draw = [], random.Random(number)
    for turn in turns:
        time.sleep(turn.pause)
        answers.append(
            _ask(urls[number % len(urls)] if is_sticky else draw.choice(urls), turn, f"agent {number}")
        )
    return answers


def _replay(conversations: dict[int, list[Turn]], is_sticky: bool, urls: list[str]) -> Figures:
    started, talks = time.perf_counter(), []
    with ThreadPoolExecutor(len(conversations)) as threads:
        for number, turns in conversations.items():
            talks.append(threads.submit(_converse, urls, is_sticky, number, turns))
            time.sleep(ARRIVAL_SECONDS)
    answers = [talk.result() for talk in talks]
    firsts = [1e3 * answer.first_token_seconds for each in answers for answer in each[1:]]
    return {
        ("mean first token of later turns", "ms"): statistics.mean(firsts),
        ("median first token of later turns", "ms"): statistics.median(firsts),
        ("95th percentile of those", "ms"): float(np.percentile(firsts, 95)),
        ("mean request", "s"): statistics.mean(answer.seconds for each in answers for answer in each),
        ("all conversations", "s"): time.perf_counter() - started,
    }


def agents(settings: Settings) -> Findings:
    if not settings.traces:
        yield "agents: not run, since --traces names no files"
        return
    words = servers.write_model(folder := settings.logs / "agents", settings.rehearsal)
    traces: list[dict[str, Any]] = []
    for path in settings.traces:
        for_each_value(path, traces.append)
    shrink, runs = 64 if settings.rehearsal else SHRINK, dict[str, Callable[[list[str]], Figures]]()
    for title, is_sticky in ("agents, each on one replica", True), ("agents, each turn on either", False):
        numbered = enumerate(traces, len(runs) * len(traces))  # So that the runs share no tokens.
        conversations = {number: _turns(trace, number, words, shrink) for number, trace in numbered}
        runs[title] = partial(_replay, conversations, is_sticky)
    turns = [turn for conversation in conversations.values() for turn in conversation]
    yield f"agents: {len(turns)} requests with {sum(len(turn.prompt) for turn in turns):,} tokens"
    yield from _compare(runs, 2, folder, settings)


JOBS = {"prefixes": prefixes, "agents": agents}
