"""How likely something is to be used again, and how soon, learnt from what has been so far.

It is a proportional hazards model: one rate of return for each age, times a factor for each trait. The ages
may be cut into bands with factors of their own, so that a trait can make a return late without making it
unlikely. What has not come back yet counts for as long as it has been away, so nothing has to wait for its
outcome.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from itertools import pairwise
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[np.float64]

ROWS = 1 << 16
TRAIT_VALUES = 64
# From a quarter of a second to twelve days, in half octaves.
_AGES = np.concatenate([[0], 2 ** np.arange(-2, 20.5, 0.5)])
_SPANS = np.diff(_AGES)
_AGE_LIST: list[float] = _AGES.tolist()
_FROM_AGE = np.triu(np.ones((len(_SPANS), len(_SPANS))))  # Row a sums from age a on.
# What is believed without evidence, and how many observations that weighs: no trait matters, and a return is
# as likely in any half octave, which ranks by recency.
_TRAIT_PRIOR, _AGE_PRIOR, _PRIOR_RATE = 4.0, 2.0, 0.03
_NEIGHBOURS = [0.25, 1, 0.25]  # Each age lends some evidence to the next.
_LENT = 0.5  # And so does each band, and each value of a trait that is a quantity: this much at each step.
_MOST_EVIDENCE = 1e12
# All bands are fitted again once the subjects have grown by this part, or after so long if traffic is light.
_FIT_PART, _FIT_SECONDS = 32, 60


def worths_of(rates: Floats, may_rise: bool = False) -> Floats:
    """For each age, log2 of the most returns per second that holding it longer can give (Gittins' index).

    If it `may_rise`, it does so up to its peak, as the usual time to return draws near. Otherwise it never
    rises: what was not worth keeping when it was younger is gone.
    """
    rates = np.clip(rates, 1e-12, 8)
    returns = np.exp(rates - np.cumsum(rates)) * -np.expm1(-rates)
    gains, costs = (np.cumsum(_FROM_AGE * x, 1) for x in (returns, returns / rates * _SPANS))
    best = (gains / np.maximum(costs, 1e-300)).max(1)
    peak = best.argmax() if may_rise else 0
    best[peak:] = np.minimum.accumulate(best[peak:])
    worths: Floats = np.log2(np.maximum(best, 1e-300))
    return worths


def worth_at(worths: list[float], age: float) -> float:
    at = min(bisect(_AGE_LIST, age) - 1, len(worths) - 2)
    young, old = worths[at : at + 2]
    return young + (old - young) * min(1.0, (age - _AGE_LIST[at]) / (_AGE_LIST[at + 1] - _AGE_LIST[at]))


def _values(traits: bytes) -> list[int]:
    return [min(value, TRAIT_VALUES - 1) for value in traits]


def _lending(size: int) -> Floats:
    lending: Floats = _LENT ** np.abs(np.subtract.outer(range(size), range(size)))
    return lending


class Hazard:
    """The model of one kind of subject.

    It remembers the last `ROWS` subjects, so it follows the traffic as that changes. Evidence that it has
    inherited counts beside those, and fades as they come.
    """

    def __init__(self, traits: int, quantities: int = 0, band_seconds: Sequence[float] = ()) -> None:
        """The first so many traits are quantities, with 0 for unknown. A band ends at each of those ages."""
        self._start, self._end = np.zeros(ROWS), np.zeros(ROWS)
        self._returned = np.zeros(ROWS)
        self._traits = np.zeros((traits, ROWS), np.uint8)
        self._quantities = quantities
        edges = [0, *np.searchsorted(_AGES, band_seconds).tolist(), len(_SPANS)]
        self._bands, self._band_of = list(pairwise(edges)), np.repeat(range(len(edges) - 1), np.diff(edges))
        self._among_bands, self._among_values = _lending(len(self._bands)), _lending(TRAIT_VALUES)
        self._among_values[0, 1:] = self._among_values[1:, 0] = 0
        # The evidence is the returns that came, and what they are measured against: by age, and by trait.
        self._by_age = np.zeros((2, len(_SPANS)))
        self._by_trait = np.zeros((traits, 2, len(self._bands), TRAIT_VALUES))
        self._inherited_by_age, self._inherited_by_trait = self._by_age.copy(), self._by_trait.copy()
        self._factors = np.ones((traits, len(self._bands), TRAIT_VALUES))
        self._believed = np.ones((traits, TRAIT_VALUES))
        self._count = self._next_fit = self._fits = self._inherited_at = 0
        self._fitted = -math.inf
        self._derive_rates()

    def believe(self, trait: int, factor: float) -> None:
        """Set the factor that a trait has without evidence, wherever its value is known."""
        self._believed[trait, 1:] = factor
        self._derive_factors(trait)

    def new_row(self, now: float) -> int:
        bands = len(self._bands)
        if self._count >= self._next_fit or now >= self._fitted + _FIT_SECONDS / bands:
            self._fit(now, self._fits % bands)
            self._fits, self._fitted = self._fits + 1, now
            self._next_fit = self._count + max(8, min(self._count, ROWS) // _FIT_PART) // bands
        self._count += 1
        return (self._count - 1) % ROWS

    def begin(self, row: int, now: float, traits: bytes) -> None:
        """Start to watch a subject."""
        self._start[row], self._end[row], self._returned[row] = now, math.inf, 0
        self._traits[:, row] = _values(traits)

    def came_back(self, row: int, now: float) -> None:
        self._end[row], self._returned[row] = now, 1

    def stop(self, row: int, now: float) -> None:
        """Stop watching a subject that has not come back."""
        self._end[row] = now

    def factor(self, traits: bytes) -> float:
        """log2 of a subject's factor, in a model with one band."""
        return math.log2(self._factors[np.arange(len(traits)), 0, _values(traits)].prod())

    def worths(self, traits: bytes) -> Floats:
        """`worths_of` a subject with these traits."""
        factors = self._factors[np.arange(len(traits)), :, _values(traits)].prod(0)
        return worths_of(self._rates * factors[self._band_of], may_rise=True)

    def worth(self, age: float) -> float:
        """log2 of the returns per second held, for a subject whose factor is 1."""
        return worth_at(self._worths, age)

    def evidence(self) -> bytes:
        """All that its rates and factors follow from. It holds no times, and nothing of any one subject."""
        by_age = self._by_age + self._fading() * self._inherited_by_age
        by_trait = self._by_trait + self._fading() * self._inherited_by_trait
        return np.concatenate([by_age.ravel(), by_trait.ravel()]).astype("<f4").tobytes()

    def inherit(self, evidence: bytes) -> None:
        """Take another's evidence, if it is sound and has more returns than all that is known here."""
        if len(evidence) != 4 * (self._by_age.size + self._by_trait.size):
            return
        numbers = np.frombuffer(evidence, "<f4")
        if not ((numbers >= 0) & (numbers < _MOST_EVIDENCE)).all():
            return
        by_age, by_trait = np.split(numbers.astype(float), [self._by_age.size])
        by_age = by_age.reshape(self._by_age.shape)
        if by_age[0].sum() <= (self._by_age + self._fading() * self._inherited_by_age)[0].sum():
            return
        self._inherited_by_age, self._inherited_by_trait = by_age, by_trait.reshape(self._by_trait.shape)
        self._inherited_at = self._count
        self._derive_rates()
        for trait in range(len(self._traits)):
            self._derive_factors(trait)

    def _fading(self) -> float:
        return max(0.0, 1 - (self._count - self._inherited_at) / ROWS)

    def _derive_rates(self) -> None:
        by_age = self._by_age + self._fading() * self._inherited_by_age
        returns, watched = (np.convolve(each, _NEIGHBOURS, "same") for each in by_age)
        self._rates: Floats = (returns + _AGE_PRIOR * _PRIOR_RATE) / (watched + _AGE_PRIOR)
        self._worths: list[float] = worths_of(self._rates).tolist()

    def _derive_factors(self, trait: int, bands: slice = slice(None)) -> None:
        evidence = self._by_trait[trait] + self._fading() * self._inherited_by_trait[trait]
        evidence = self._among_bands[bands] @ evidence
        seen, expected = evidence @ self._among_values if trait < self._quantities else evidence
        self._factors[trait, bands] = (seen + _TRAIT_PRIOR * self._believed[trait]) / (
            expected + _TRAIT_PRIOR
        )

    def _fit(self, now: float, band: int) -> None:
        """Take one step towards a band's most likely rates and factors, from where the last step ended."""
        (first, end), count = self._bands[band], min(self._count, ROWS)
        ages = np.clip(np.minimum(self._end[:count], now) - self._start[:count], 0, _AGES[-1] - 1)
        rows = np.flatnonzero(ages >= _AGES[first])
        ages, traits = ages[rows], self._traits.take(rows, 1)
        returned = self._returned[rows] * (ages < _AGES[end])
        spans = np.minimum(np.searchsorted(_AGES, ages, "right"), end) - 1
        lived = np.minimum(1, (ages - _AGES[spans]) / _SPANS[spans])  # Of its last span.
        factors, weight = self._factors[:, band], np.ones(len(rows))
        for table, values in zip(factors, traits, strict=True):
            weight *= table.take(values)

        ending = np.bincount(spans, weight, end)
        watched = np.cumsum(ending[::-1])[::-1] - ending + np.bincount(spans, weight * lived, end)
        self._by_age[:, first:end] = np.bincount(spans, returned, end)[first:], watched[first:]
        self._derive_rates()

        rates = self._rates
        expected = weight * (np.cumsum(rates)[spans] - rates[:first].sum() - rates[spans] * (1 - lived))
        expected = np.maximum(expected, 0)
        returns = np.flatnonzero(returned)
        for trait, small in enumerate(traits):
            values, before = small.astype(np.intp), factors[trait].copy()
            self._by_trait[trait, 0, band] = np.bincount(values.take(returns), minlength=TRAIT_VALUES)
            self._by_trait[trait, 1, band] = np.bincount(values, expected, TRAIT_VALUES) / before
            self._derive_factors(trait, slice(band, band + 1))
            expected *= (factors[trait] / before).take(values)
