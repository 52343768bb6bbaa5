"""How likely something is to be used again, and how soon, learnt from what has been so far.

It is a proportional hazards model: one rate of return for each age, times a factor for each trait. What has
not come back yet counts for as long as it has been away, so nothing has to wait for its outcome.
"""

import math
from bisect import bisect
from collections.abc import Sequence

import numpy as np

ROWS = 1 << 16
_TRAIT_VALUES = 64
# From a quarter of a second to twelve days, in half octaves.
_AGES = np.concatenate([[0], 2 ** np.arange(-2, 20.5, 0.5)])
_SPANS = np.diff(_AGES)
_AGE_LIST: list[float] = _AGES.tolist()
# What is believed without evidence, and how many observations that weighs: no trait matters, and a return is
# as likely in any half octave, which ranks by recency.
_TRAIT_PRIOR, _AGE_PRIOR, _PRIOR_RATE = 4.0, 2.0, 0.03
_NEIGHBOURS = [0.25, 1, 0.25]  # Each age lends some evidence to the next.


def _best_returns(rates: np.ndarray) -> list[float]:
    """For each age, log2 of the most returns per second that holding it longer can give (Gittins' index).

    It never rises: what was not worth keeping when it was younger is gone.
    """
    away = np.exp(-np.concatenate([[0], np.cumsum(np.minimum(rates, 8))]))
    returns = -np.diff(away)
    # Row a sums from age a on.
    from_age = np.triu(np.ones((len(rates), len(rates))))
    gains, costs = (np.cumsum(from_age * x, 1) for x in (returns, returns / rates * _SPANS))
    best = np.minimum.accumulate((gains / np.maximum(costs, 1e-300)).max(1))
    worths: list[float] = np.log2(np.maximum(best, 1e-300)).tolist()
    return worths


class Hazard:
    """The model of one kind of subject.

    It remembers the last `ROWS` subjects, so it follows the traffic as that changes.
    """

    def __init__(self, traits: int) -> None:
        self._start, self._end = np.zeros(ROWS), np.zeros(ROWS)
        self._returned = np.zeros(ROWS)
        self._traits = np.zeros((traits, ROWS), np.uint8)
        self._factors = np.ones((traits, _TRAIT_VALUES))
        self._worths = _best_returns(np.full(len(_SPANS), _PRIOR_RATE))
        self._count = self._next_fit = 0

    def new_row(self, now: float) -> int:
        if self._count >= self._next_fit:
            self._fit(now)
            self._next_fit = self._count + max(8, min(self._count, ROWS) // 32)
        self._count += 1
        return (self._count - 1) % ROWS

    def begin(self, row: int, now: float, traits: Sequence[int]) -> float:
        """Start to watch a subject. Returns log2 of its factor."""
        self._start[row], self._end[row], self._returned[row] = now, math.inf, 0
        self._traits[:, row] = np.minimum(traits, _TRAIT_VALUES - 1)
        return math.log2(self._factors[np.arange(len(traits)), self._traits[:, row]].prod())

    def came_back(self, row: int, now: float) -> None:
        self._end[row], self._returned[row] = now, 1

    def worth(self, age: float) -> float:
        """log2 of the returns per second held, for a subject whose factor is 1."""
        at = min(bisect(_AGE_LIST, age) - 1, len(self._worths) - 2)
        young, old = self._worths[at : at + 2]
        return young + (old - young) * min(1.0, (age - _AGE_LIST[at]) / (_AGE_LIST[at + 1] - _AGE_LIST[at]))

    def _fit(self, now: float) -> None:
        """Take one step towards the most likely rates and factors, from where the last step ended."""
        if not (rows := min(self._count, ROWS)):
            return
        ages = np.clip(np.minimum(self._end[:rows], now) - self._start[:rows], 0, _AGES[-1] - 1)
        spans = np.searchsorted(_AGES, ages, "right") - 1
        lived = (ages - _AGES[spans]) / _SPANS[spans]  # Of its last span.
        returned, traits = self._returned[:rows], self._traits[:, :rows].astype(np.intp)
        factors = [table[values] for table, values in zip(self._factors, traits, strict=True)]
        weight = np.prod(factors, 0)

        ending = np.bincount(spans, weight, len(_SPANS))
        watched = np.cumsum(ending[::-1])[::-1] - ending + np.bincount(spans, weight * lived, len(_SPANS))
        returns = np.convolve(np.bincount(spans, returned, len(_SPANS)), _NEIGHBOURS, "same")
        watched = np.convolve(watched, _NEIGHBOURS, "same")
        rates = (returns + _AGE_PRIOR * _PRIOR_RATE) / (watched + _AGE_PRIOR)
        self._worths = _best_returns(rates)

        expected = weight * (np.cumsum(rates)[spans] - rates[spans] * (1 - lived))
        for table, values, factor in zip(self._factors, traits, factors, strict=True):
            expected /= factor
            seen = np.bincount(values, returned, _TRAIT_VALUES) + _TRAIT_PRIOR
            table[:] = seen / (np.bincount(values, expected, _TRAIT_VALUES) + _TRAIT_PRIOR)
            expected *= table[values]
