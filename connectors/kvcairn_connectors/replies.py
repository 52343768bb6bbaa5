"""Comparing replies, for the self-checks."""

import math
from typing import NamedTuple

# A restore may differ from the uninterrupted run by this part of what another context changes.
TOLERANCE = 0.1


class CheckedReply(NamedTuple):
    """One reply of the engine under test."""

    tokens: list[int]
    likeliest: list[dict[int, float]]
    cached: int


def distance(reply: CheckedReply, whole: CheckedReply, start: int) -> float:
    """How far two replies differ in log-probability, until they part.

    Rounding alone can part them, where two tokens are nearly tied.
    """
    most = 0.0
    for token, own, expected, theirs in zip(
        reply.tokens, reply.likeliest, whole.tokens[start:], whole.likeliest[start:], strict=False
    ):
        apart = abs(own.get(expected, min(own.values())) - theirs[expected])
        if not math.isfinite(apart):  # `max` would pass over a NaN.
            return math.inf
        most = max(most, apart)
        if token != expected:
            break
    return most
