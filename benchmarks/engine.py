"""Time to first token and time per output token of `kvcairn serve`, with a cache node and without.

python -m benchmarks.engine [--model M] [--rounds N]

Each round is a new conversation. Its first turn is a miss that leaves 2,000 tokens in the cache, and its
second adds 50. A second engine with no cache shows the noise. The three take turns in every order.
"""

import argparse
import contextlib
import itertools
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator

import kvcairn
from kvcairn_cli.common.processes import start_engine, start_node
from kvcairn_cli.common.timing import ask
from kvcairn_cli.demo.command import SMOL
from kvcairn_engine.engine import Engine, Options
from kvcairn_engine.model.model import Model
from kvcairn_engine.scheduling.generation import Request

HISTORY, NEW, OUTPUT = 2000, 50, 64
CACHE, PLAIN, PLAIN_AGAIN = "cache", "no cache", "no cache, again"
TURNS = ("miss", "continuation")

Seconds = dict[str, dict[str, list[float]]]  # By turn and engine, one for each round.

_words = random.Random(0)


def words(count: int) -> list[int]:
    return _words.choices(range(100, 250), k=count)


def orders() -> Iterator[tuple[str, ...]]:
    return itertools.cycle(itertools.permutations((CACHE, PLAIN, PLAIN_AGAIN)))


def expect_cached(turn: str, cached_tokens: int) -> None:
    if cached_tokens != (0 if turn == "miss" else HISTORY):
        raise SystemExit(f"the {turn} had {cached_tokens} cached tokens")


def first_token(model: str, node: str, rounds: int) -> Seconds:
    """Three engine processes, timed by an HTTP client."""
    seconds: Seconds = {turn: defaultdict(list) for turn in TURNS}
    flags = {CACHE: ["--cache", node], PLAIN: ["--no-cache"], PLAIN_AGAIN: ["--no-cache"]}
    with contextlib.ExitStack() as children:
        engines = {name: children.enter_context(start_engine(model, *flags[name])) for name in flags}
        for engine in engines.values():
            ask(engine.url, "/v1/completions", {"prompt": words(HISTORY), "max_tokens": 1})  # Warm-up.
        for order in itertools.islice(orders(), rounds):
            prompt = words(HISTORY - 3)
            for turn in TURNS:
                body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True}
                answers = {name: ask(engines[name].url, "/v1/completions", body) for name in order}
                expect_cached(turn, answers[CACHE].cached_tokens)
                if answers[CACHE].tokens != answers[PLAIN].tokens:
                    print(f"A {turn} gave other tokens than with no cache.")
                for name, answer in answers.items():
                    seconds[turn][name].append(answer.token_seconds[0])
                prompt = prompt + answers[CACHE].tokens + words(NEW - 1)
    return seconds


def output_tokens(model: str, node: str, rounds: int) -> Seconds:
    """Three engines in this process take turns at each token, as a machine's speed drifts within a reply.

    The engine with the cache is charged for all its background work: its clock runs until each capture is
    stored, though in service decoding would go on meanwhile.
    """
    seconds: Seconds = {turn: defaultdict(list) for turn in TURNS}
    loaded, order = Model.load(model), orders()
    with kvcairn.connect(node) as cache:
        whole = Options(chunk_tokens=0)  # So that each step gives a token.
        engines = {
            name: Engine(loaded, cache if name == CACHE else None, whole)
            for name in (CACHE, PLAIN, PLAIN_AGAIN)
        }
        for _ in range(rounds):
            prompt = words(HISTORY + 1 - OUTPUT)
            for turn in TURNS:
                request = Request(prompt, OUTPUT, ignore_eos=True)
                running = {name: engine.start(request, lambda _: None) for name, engine in engines.items()}
                expect_cached(turn, running[CACHE].cached_tokens)
                spent = dict.fromkeys(engines, 0.0)
                for token in range(OUTPUT):
                    for name in next(order):
                        started = time.perf_counter()
                        engines[name].scheduler.step([running[name]])
                        if token == 0:  # The pass over the prompt is no output token, but its capture counts.
                            started = time.perf_counter()
                        if capture := running[name].last_capture:
                            capture.result()
                        spent[name] += time.perf_counter() - started
                for name in engines:
                    seconds[turn][name].append(spent[name] / (OUTPUT - 1))
                prompt = running[CACHE].tokens + words(NEW - 1)
    return seconds


def report(title: str, seconds: dict[str, list[float]], as_speed_up: bool = False) -> None:
    print(f"\n{title}")
    for name in (PLAIN, PLAIN_AGAIN, CACHE):
        ratios = [ours / theirs for ours, theirs in zip(seconds[name], seconds[PLAIN], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        against = f"{middle - 1:+.1%} (quartiles {low - 1:+.1%} to {high - 1:+.1%})"
        if as_speed_up:
            against = f"{1 / middle:.2f} times as fast (quartiles {1 / high:.2f} to {1 / low:.2f})"
        median = 1000 * statistics.median(seconds[name])
        print(f"  {name:16} {median:8.1f} ms  {'' if name == PLAIN else against}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    print(f"{options.model}: medians of {options.rounds} rounds, and of each round's ratio to no cache.")
    with start_node("--host-memory", "1Gi") as node:
        seconds = first_token(options.model, node.address, options.rounds)
        report(f"First token, {HISTORY} tokens cached and {NEW} new", seconds["continuation"], True)
        report("First token on a miss", seconds["miss"])
        seconds = output_tokens(options.model, node.address, options.rounds)
        report("Each output token of the continuation", seconds["continuation"])
        report("Each output token of the miss, whose whole prompt is stored meanwhile", seconds["miss"])


if __name__ == "__main__":
    main()
