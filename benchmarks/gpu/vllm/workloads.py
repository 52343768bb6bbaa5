"""What the engines are asked. Each gets the same prompts, and they take turns in every round."""

import random
import statistics
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from benchmarks.gpu.rows import Findings, Row, in_turn
from benchmarks.gpu.vllm.engine import Engine, Reply

NO_CACHE, OFFLOADING, KVCAIRN = "no cache", "vLLM's offloading", "kvcairn"
# vLLM keeps a hybrid's state only at a block's end, which a prompt of 257 tokens does not reach.
FINE_UNIT = "kvcairn with --prefix-match-unit 16"

OVER_TCP = "kvcairn over TCP"

NEW_TOKENS = 50  # What a user adds in the next turn.
REPLY_TOKENS = 16  # Of a first turn that is not itself timed.


class Figure(NamedTuple):
    value: float
    notes: dict[str, float]
    reuse: float  # The share of the history that the cache gave back, then or in the next turn.


class Goal(NamedTuple):
    unit: str
    peer: str
    at_most: float  # Our time over the peer's.


class Workload(NamedTuple):
    """`run` is one engine's turn in a round, with a seed for its prompts. Its figures match `goals`."""

    goals: dict[str, Goal]
    run: Callable[[Engine, int], list[Figure]]
    rounds: int


def _words(chance: random.Random, count: int) -> list[int]:
    return chance.choices(range(10, 1000), k=count)


def _cached(replies: list[Reply]) -> dict[str, float]:
    return {"cached_tokens": statistics.fmean(reply.cached for reply in replies)}


def _next_turn(history: int, engine: Engine, seed: int) -> list[Figure]:
    chance = random.Random(f"{history} {seed}")
    prompt = _words(chance, history - REPLY_TOKENS)
    (reply,) = engine.generate([prompt], REPLY_TOKENS)
    engine.forget()
    (reply,) = engine.generate([prompt + reply.tokens + _words(chance, NEW_TOKENS)], 1)
    engine.forget()
    return [Figure(reply.first * 1e3, _cached([reply]), reply.cached / history)]


def _conversations(count: int, tokens_in: int, tokens_out: int, engine: Engine, seed: int) -> list[Figure]:
    chance = random.Random(seed)
    prompts = [_words(chance, tokens_in) for _ in range(count)]
    firsts = engine.generate(prompts, tokens_out)
    held = engine.forget()
    histories = [prompt + reply.tokens for prompt, reply in zip(prompts, firsts, strict=True)]
    nexts = engine.generate([each + _words(chance, NEW_TOKENS) for each in histories], tokens_out // 4)
    engine.forget()
    first_token = {"mean_first_token_ms": 1e3 * statistics.fmean(reply.first for reply in nexts)}
    reuse = sum(reply.cached for reply in nexts) / sum(map(len, histories))
    return [
        Figure(max(reply.last for reply in firsts), _cached(firsts) | {"saves_trail_s": held}, reuse),
        Figure(max(reply.last for reply in nexts), _cached(nexts) | first_token, reuse),
    ]


def _repeats(engine: Engine, _seed: int) -> list[Figure]:
    """The same prompts in every round, so the warm-up is what fills the cache."""
    replies = engine.generate([_words(random.Random(client), 257) for client in range(8)], 8)
    engine.forget()
    later = [(reply.last - reply.first) / (len(reply.tokens) - 1) for reply in replies]
    reuse = statistics.fmean(reply.cached for reply in replies) / 257
    return [
        Figure(1e3 * statistics.fmean(reply.first for reply in replies), _cached(replies), reuse),
        Figure(1e3 * statistics.fmean(later), {}, reuse),
    ]


def turns(rehearsal: bool) -> list[Workload]:
    histories, batch = ((100, 300), (3, 150, 8)) if rehearsal else ((2000, 8000, 32000), (32, 3000, 200))
    single = [
        Workload(
            {f"next turn's first token after {history}": Goal("ms", OFFLOADING, 1.0)},
            partial(_next_turn, history),
            3 if history > 10_000 else 7,
        )
        for history in histories
    ]
    goals = {
        f"{batch[0]} new conversations": Goal("s", NO_CACHE, 1.02),
        f"their {batch[0]} next turns": Goal("s", OFFLOADING, 1.0),
    }
    return [*single, Workload(goals, partial(_conversations, *batch), 3)]


def long_turn(rehearsal: bool) -> list[Workload]:
    history = 300 if rehearsal else 32000
    goals = {f"next turn's first token after {history}": Goal("ms", NO_CACHE, 0.25)}
    return [Workload(goals, partial(_next_turn, history), 5)]


def repeats(_rehearsal: bool) -> list[Workload]:
    goals = {"first token": Goal("ms", NO_CACHE, 0.666), "time per token": Goal("ms", NO_CACHE, 1.02)}
    return [Workload(goals, _repeats, 21)]


def _mishaps(engine: Engine) -> list[float]:
    counted = engine.counters()
    return [counted.get(name, 0) for name in ("loads:failed", "staged_bytes")]


def compare(title: str, workload: Workload, engines: dict[str, Engine], seeds: range) -> Findings:
    """A row for each of ours against each peer that is up. Only the goal's own peer has the target."""
    rounds = defaultdict[str, list[list[Figure]]](list)
    ours = {way: _mishaps(engines[way]) for way in engines if way in (KVCAIRN, FINE_UNIT, OVER_TCP)}
    for seed in seeds:
        for way in in_turn(list(engines), seed):
            rounds[way].append(workload.run(engines[way], seed))
    unwell = [way for way, before in ours.items() if _mishaps(engines[way]) != before]
    for at, (name, goal) in enumerate(workload.goals.items()):
        figures = {way: [each[at] for each in rounds[way]] for way in engines}
        for way, peer in [(way, peer) for way in ours for peer in engines if peer not in ours]:
            notes = {
                f"{whose}{note}": statistics.fmean(figure.notes[note] for figure in figures[one])
                for whose, one in (("", way), ("peer_", peer))
                for note in figures[one][0].notes
            }
            # A cache that does nothing costs nothing, and a peer that misses is easy to beat.
            idle = [
                one for one in (way, peer) if one != NO_CACHE and min(f.reuse for f in figures[one]) < 0.5
            ]
            void = f"{idle[0]} gave back under half of the history" if idle else ""
            yield Row(
                f"{title}, {name}, {way}",
                goal.unit,
                [figure.value for figure in figures[way]],
                peer,
                [figure.value for figure in figures[peer]],
                at_most=goal.at_most if peer == goal.peer else None,
                notes=notes,
                void="loads failed, or the CPU copied bytes" if way in unwell else void,
            )
