"""`kvcairn serve` under several clients: a warm cache against none, and streams beside a long prompt.

python -m benchmarks.scheduler [--model M] [--rounds N]
"""

import argparse
import contextlib
import itertools
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

from benchmarks.engine import words
from kvcairn_cli.common.processes import start_engine, start_node
from kvcairn_cli.common.timing import Answer, ask
from kvcairn_cli.demo.command import SMOL

CLIENTS, PROMPT, OUTPUT = 8, 257, 8
LONG, CHUNK, STREAMS = 4000, 256, 3


def complete(url: str, prompt: list[int], count: int) -> Answer:
    return ask(url, "/v1/completions", {"prompt": prompt, "max_tokens": count, "ignore_eos": True})


def many_clients(model: str, node: str, rounds: int) -> None:
    """The cached engines have seen each prompt once. All clients send at the same moment."""
    flags = {
        "no cache": ["--no-cache"],
        "no cache, again": ["--no-cache"],
        "warm": ["--cache", node],
        "warm, with no pool": ["--cache", node, "--pool-memory", "0"],
    }
    first, between = (defaultdict[str, list[float]](list) for _ in range(2))
    differing = 0
    with contextlib.ExitStack() as children, ThreadPoolExecutor(CLIENTS) as clients:
        engines = {name: children.enter_context(start_engine(model, *flags[name])) for name in flags}
        for order in itertools.islice(itertools.cycle(itertools.permutations(flags)), 0, 7 * rounds, 7):
            prompts, replies = [words(PROMPT) for _ in range(CLIENTS)], set()
            for number, name in enumerate(["warm", *order]):
                answers = list(
                    clients.map(complete, [engines[name].url] * CLIENTS, prompts, [OUTPUT] * CLIENTS)
                )
                if number:
                    if {answer.cached_tokens for answer in answers} != {PROMPT if "warm" in name else 0}:
                        raise SystemExit(
                            f"{name}: the cached tokens were {[a.cached_tokens for a in answers]}"
                        )
                    first[name] += [a.token_seconds[0] for a in answers]
                    between[name] += [
                        (a.token_seconds[-1] - a.token_seconds[0]) / (OUTPUT - 1) for a in answers
                    ]
                    replies.add(repr([answer.tokens for answer in answers]))
            differing += len(replies) > 1
    print(f"\n{CLIENTS} clients, {PROMPT} tokens in and {OUTPUT} out: means. {differing} rounds differ.")
    for name in flags:
        figures = [
            (statistics.mean(each[name]), statistics.mean(each["no cache"])) for each in (first, between)
        ]
        shown = [f"{1000 * own:7.0f} ms ({own / plain:.3f})" for own, plain in figures]
        print(f"  {name:20} first token {shown[0]}   each later one {shown[1]}")


def long_prompt(model: str) -> None:
    print(f"\n{STREAMS} streams while {LONG} tokens are prefilled")
    for chunk in (CHUNK, 0):
        with start_engine(model, "--prefill-chunk-size", chunk) as engine, ThreadPoolExecutor() as clients:
            url, prompt = engine.url, words(LONG)
            # The last chunk is the slowest, as it attends to the most.
            complete(url, (other := words(LONG))[: LONG - CHUNK], 1)
            one_chunk = complete(url, other, 1).token_seconds[0]
            streams = [clients.submit(complete, url, words(20), 60) for _ in range(STREAMS)]
            time.sleep(1)  # The streams are under way.
            whole = complete(url, prompt, 1).token_seconds[0]
            gaps = [b - a for stream in streams for a, b in itertools.pairwise(stream.result().token_seconds)]
        print(
            f"  chunks of {chunk:3}: longest pause {1000 * max(gaps):6.0f} ms; its last {CHUNK} alone "
            f"{1000 * one_chunk:.0f} ms; the long prompt's first token {1000 * whole:.0f} ms"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with start_node("--host-memory", "2Gi") as node:
        many_clients(options.model, node.address, options.rounds)
    long_prompt(options.model)


if __name__ == "__main__":
    main()
