"""What the hit rate would be with another capacity, from a sample of the entries.

A policy's order does not depend on the capacity, so a smaller cache holds a part of what a larger one does.
The sample is kept in four segments, which together stand for caches of half, once, twice and four times this
one. Only the differences between those are taken from it, and added to the true loads: so it does not matter
whether a hot system prompt is in the sample, and the figures of a cluster's nodes add up.
"""

from collections import OrderedDict
from collections.abc import Callable

import msgspec
import numpy as np

from kvcairn.protocol.admin_messages import CAPACITIES
from kvcairn_node.index.eviction.policy import Policy, Rank, is_foretold
from kvcairn_node.index.eviction.turns import Fingerprints

HALF_LIFE_SECONDS = 3600.0
_SAMPLES_A_CAPACITY = 1024
_TRUE_SEGMENT = CAPACITIES.index(1)


class _SampledEntry(msgspec.Struct, gc=False):
    """An entry in the sample, which also stands for some that are not."""

    extents: float
    tokens: float
    grade: int
    tick: int
    segment: int = 0


class SizingEstimator:
    """Estimates the tokens that would be loaded at other capacities."""

    def __init__(self, policy: Policy, capacity: int, clock: Callable[[], float]) -> None:
        self.half_life = HALF_LIFE_SECONDS
        self._policy, self._clock = policy, clock
        self._least_extents = capacity / _SAMPLES_A_CAPACITY
        self._room = (np.diff([0, *CAPACITIES]) * capacity).tolist()
        self._samples: dict[int, _SampledEntry] = {}
        self._segments: list[dict[int, OrderedDict[int, None]]] = [{} for _ in CAPACITIES]  # By grade.
        self._true = np.zeros(3)  # Tokens in prompts; hit beyond the engine's own; loaded.
        self._gains = np.zeros(len(CAPACITIES))  # What each capacity would have hit besides.
        self._counted_at = 0.0

    def _fade(self) -> None:
        now = self._clock()
        kept = 0.5 ** (max(0.0, now - self._counted_at) / self.half_life)
        self._true *= kept
        self._gains *= kept
        self._counted_at = now

    def recent_tokens(self) -> list[float]:
        """The recent tokens in prompts, and those loaded at each capacity. Older ones count for less."""
        self._fade()
        asked, hit, loaded = self._true.tolist()
        taken = min(1.0, loaded / hit) if hit else 1.0  # Engines would decline further hits as they do these.
        return [asked, *(loaded + taken * self._gains).tolist()]

    def count(self, asked: int, hit: int, loaded: int | None = None) -> None:
        """Count a request's true outcome, of which one node hears. By default all that was hit was loaded."""
        self._fade()
        self._true += [asked, hit, hit if loaded is None else loaded]

    def looked_up(
        self, fingerprints: Fingerprints, own_pages: int = 0, running_grade: int | None = None
    ) -> None:
        """What a smaller cache would miss enters it now, unless a store will come and be weighed."""
        self._fade()
        by_segment, segment = [0.0] * len(CAPACITIES), len(CAPACITIES)
        own = set(fingerprints[:own_pages].tolist())
        names = list(filter(self._samples.__contains__, fingerprints[::-1].tolist()))
        names = list(dict.fromkeys(names))  # A client may repeat a key.
        for tick, name in enumerate(names, self._policy.now_tick(len(names)) + 1 - len(names)):
            sample = self._samples[name]
            segment = min(segment, sample.segment)  # A page outlives its descendants.
            by_segment[segment] += 0 if name in own else sample.tokens
            sample.tick = tick
            # What is truly gone may be stored again on another node, and must not count here a second time.
            sample.tokens *= segment <= _TRUE_SEGMENT
            self.forget(name)
            if running_grade and is_foretold(sample.grade):
                sample.grade = running_grade
            if running_grade or is_foretold(sample.grade):
                self._put(name, sample, sample.segment)
            elif segment <= _TRUE_SEGMENT:
                self._put(name, sample)
        hits = np.cumsum(by_segment)
        self._gains += hits - hits[_TRUE_SEGMENT]

    def stored(
        self,
        fingerprints: Fingerprints,
        entries: list[int],
        extents: int,
        tokens: int,
        rest: int | None = None,
    ) -> None:
        """Sample stored entries of one size. The larger they are, the more of them are taken.

        There may be more fingerprints than entries. Those rank just below the last, or have the grade `rest`.
        With that grade, they displace nothing that outranks it, in a cache of any capacity.
        """
        rank = None if rest is None else self._policy.rank_of(rest, self._policy.now_tick())
        scale = max(1.0, self._least_extents / extents)
        taken = np.flatnonzero(fingerprints >> np.uint64(32) < (1 << 32) / scale)[::-1]
        last_tick = self._policy.ticks[entries[-1]] if entries else self._policy.now_tick(len(fingerprints))
        earlier: dict[int, int] = {}  # Each one's segment until now, the deepest page first.
        for at, name in zip(taken.tolist(), fingerprints[taken].tolist(), strict=True):
            if (beyond := at + 1 - len(entries)) > 0:
                grade, tick = self._policy.grades[entries[-1]] if rest is None else rest, last_tick - beyond
            else:
                grade, tick = self._policy.grades[entries[at]], self._policy.ticks[entries[at]]
            earlier[name] = self._samples[name].segment if name in self._samples else len(CAPACITIES)
            self.forget(name)
            self._put(name, _SampledEntry(extents * scale, tokens * scale, grade, tick))
        for segment in range(len(CAPACITIES)):
            if not self._spill(segment, rank):
                self._turn_away(segment, [name for name in earlier if earlier[name] > segment])
                self._spill(segment)

    def forget(self, name: int) -> None:
        if sample := self._samples.pop(name, None):
            grades = self._segments[sample.segment]
            del grades[sample.grade][name]
            if not grades[sample.grade]:
                del grades[sample.grade]
            self._room[sample.segment] += sample.extents

    def _put(self, name: int, sample: _SampledEntry, segment: int = 0) -> None:
        self._samples[name], sample.segment = sample, segment
        self._segments[segment].setdefault(sample.grade, OrderedDict())[name] = None
        self._room[segment] -= sample.extents

    def _spill(self, segment: int, highest: Rank | None = None) -> bool:
        """Move down what ranks lowest until the rest fits. Returns False at a rank above `highest`."""
        grades, samples, rank_of = self._segments[segment], self._samples, self._policy.rank_of

        def rank(grade: int) -> tuple[float, int]:
            return rank_of(grade, samples[next(iter(grades[grade]))].tick)

        ranks = {grade: rank(grade) for grade in grades} if self._room[segment] < 0 else {}
        while self._room[segment] < 0 and ranks:
            grade = min(ranks, key=ranks.__getitem__)
            if highest and ranks[grade] > highest:
                return False
            self._move_down(segment, grade)
            if grade in grades:
                ranks[grade] = rank(grade)
            else:
                del ranks[grade]
        return True

    def _turn_away(self, segment: int, new: list[int]) -> None:
        """Move these samples down a segment while room is short, as a cache cuts an outranked store."""
        for name in new:
            if self._room[segment] < 0 and (sample := self._samples.get(name)) and sample.segment == segment:
                self.forget(name)
                if segment + 1 < len(CAPACITIES):
                    self._put(name, sample, segment + 1)

    def _move_down(self, segment: int, grade: int) -> None:
        """Move a grade's oldest sample down a segment, and the rest of its sequence while room is short."""
        names, samples, moved = self._segments[segment][grade], self._samples, []
        tick, extents = samples[next(iter(names))].tick, 0.0
        for name in names:
            sample = samples[name]
            if self._room[segment] + extents >= 0 or not 0 <= sample.tick - tick <= 1:
                break
            sample.segment, tick, extents = segment + 1, sample.tick, extents + sample.extents
            moved.append(name)
        self._room[segment] += extents
        for name in moved:
            del names[name]
        if not names:
            del self._segments[segment][grade]
        if segment + 1 < len(CAPACITIES):
            self._room[segment + 1] -= extents
            self._segments[segment + 1].setdefault(grade, OrderedDict()).update(dict.fromkeys(moved))
        else:
            for name in moved:
                del samples[name]
