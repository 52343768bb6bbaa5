"""Time to first token and time per output token of `kvcairn serve`, with a cache node and without.

python -m benchmarks.engine [--model M] [--rounds N]

Each round is a new conversation. Its first turn is a miss that leaves 2,000 tokens in the cache, and its
second adds 50. Two engines with no cache show the noise. The three take turns in every order.
"""

import argparse
import contextlib
import itertools
import random
import statistics
from collections import defaultdict

from kvcairn_cli.demo.command import SMOL
from kvcairn_cli.processes import start_engine, start_node
from kvcairn_cli.timing import Answer, ask

HISTORY, NEW, OUTPUT = 2000, 50, 64
CACHE, PLAIN, TWIN = "cache", "no cache", "no cache, again"


def per_token(answer: Answer) -> float:
    """The mean, so that a pause for a capture counts."""
    return (answer.token_seconds[-1] - answer.token_seconds[0]) / (len(answer.tokens) - 1)


def report(title: str, seconds: dict[str, list[float]], as_speed_up: bool = False) -> None:
    print(f"\n{title}")
    for name, values in seconds.items():
        ratios = [ours / theirs for ours, theirs in zip(values, seconds[PLAIN], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        against = f"{middle - 1:+.1%} (quartiles {low - 1:+.1%} to {high - 1:+.1%})"
        if as_speed_up:
            against = f"{1 / middle:.1f} times as fast (quartiles {1 / high:.1f} to {1 / low:.1f})"
        print(f"  {name:16} {1000 * statistics.median(values):8.1f} ms  {'' if name == PLAIN else against}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--rounds", type=int, default=12)
    options = parser.parse_args()
    first: dict[str, dict[str, list[float]]] = {turn: defaultdict(list) for turn in ("miss", "continuation")}
    later: dict[str, dict[str, list[float]]] = {turn: defaultdict(list) for turn in first}
    words, same = random.Random(0), 0
    with contextlib.ExitStack() as children:
        node = children.enter_context(start_node("--host-memory", "1Gi"))
        flags = {CACHE: ["--cache", node.address], PLAIN: ["--no-cache"], TWIN: ["--no-cache"]}
        engines = {name: children.enter_context(start_engine(options.model, *flags[name])) for name in flags}

        def turn(prompt: list[int], order: tuple[str, ...]) -> dict[str, Answer]:
            body = {"prompt": prompt, "max_tokens": OUTPUT, "ignore_eos": True}
            return {name: ask(engines[name].url, "/v1/completions", body) for name in order}

        turn(words.choices(range(100, 250), k=HISTORY), tuple(engines))  # Warm-up.
        for order in itertools.islice(itertools.cycle(itertools.permutations(engines)), options.rounds):
            prompt = words.choices(range(100, 250), k=HISTORY + 1 - OUTPUT)
            miss = turn(prompt, order)
            continuation = turn(
                prompt + miss[CACHE].tokens + words.choices(range(100, 250), k=NEW - 1), order
            )
            if (miss[CACHE].cached_tokens, continuation[CACHE].cached_tokens) != (0, HISTORY):
                raise SystemExit(f"{continuation[CACHE].cached_tokens} tokens were cached, not {HISTORY}")
            same += continuation[CACHE].tokens == continuation[PLAIN].tokens
            for kind, answers in (("miss", miss), ("continuation", continuation)):
                for name in engines:
                    first[kind][name].append(answers[name].token_seconds[0])
                    later[kind][name].append(per_token(answers[name]))

    print(f"{options.model}: medians of {options.rounds} rounds, and of each round's ratio to no cache.")
    report(f"First token, {HISTORY} tokens cached and {NEW} new", first["continuation"], as_speed_up=True)
    report("Each output token of that continuation", later["continuation"])
    report("First token on a miss", first["miss"])
    report("Each output token on a miss, while the whole prompt is being stored", later["miss"])
    print(f"\n{same} of {options.rounds} continuations had the same tokens as with no cache.")


if __name__ == "__main__":
    main()
