"""Which entry goes first. A policy only ranks; whether an entry may go at all is decided elsewhere.

Each entry has a **grade** and a **tick**, the time of its last use. Within a grade the oldest goes first, and
a policy says what each grade is worth at each age. So one policy serves every tier, whatever its size.
"""

import contextlib
import math
from collections.abc import Callable, Sequence
from typing import Annotated, TypeAlias

import msgspec
import numpy as np

from kvcairn.model.identity import SpaceInfo
from kvcairn.model.signals import Standing
from kvcairn_node.config import Eviction
from kvcairn_node.index.eviction.hazard import Floats, Hazard, worth_at
from kvcairn_node.index.eviction.turns import Fingerprints, Prediction, StoreInfo, Turns
from kvcairn_node.index.tree import CHECKPOINT, Tree

Rank: TypeAlias = tuple[float, int]  # The lowest goes first.

_TICKS_A_SECOND = 10**8
_SUPERSEDED = 0
# Any other grade stands for a step of worth, and for one of three kinds.
_ANSWERED, _UNANSWERED, _FORK = _KINDS = range(3)
_STEPS_AN_OCTAVE, _MOST_STEPS = 4, 40
_STEP_ZERO = 1 + len(_KINDS) * _MOST_STEPS
_PLAIN = _STEP_ZERO + _UNANSWERED
# From here on, a grade stands for a step of first worth and one of lifetime, and ages as its members do.
_FIRST_FORETOLD = 256
_WORTH_STEPS, _WORTH_STEPS_AN_OCTAVE, _LIFETIME_STEPS = 64, 3, 24
_FIRST_RUNNING = _FIRST_FORETOLD + _LIFETIME_STEPS * _WORTH_STEPS  # These have only a step of worth.
_FIRST_AWAITED = _FIRST_RUNNING + _WORTH_STEPS  # So have these, which are kept while they are fresh.
_LIFETIME_OCTAVES = 3  # A lifetime ends when the worth has fallen by so many.
_NEWEST_MEMBER = 0.25  # Its weight in the worths of its grade.
# A store without an answer may be a prompt's first chunk, or on its way to a decoder: it needs no evidence.
_FRESH_SECONDS = 1.0
_TAILS_MEMORY = 0.999
# A recurrent layer's state is about as large as this many tokens of an attention layer's KV.
_STATE_TOKENS = 512


class LeastRecentlyUsed:
    """The policy that evicts the entry which was used longest ago.

    Times are in seconds. A chain is the entries of one sequence, first page first.
    """

    def __init__(self, tree: Tree, clock: Callable[[], float]) -> None:
        self.ticks, self.grades = tree.numbers("q"), tree.numbers("H")
        self._tick = 0
        self._tree, self._clock = tree, clock
        self._read = self._stepped_back = 0.0

    def now(self) -> float:
        """The time that ages are measured in. It goes on when the clock is set back, or nothing would age."""
        read = self._clock()
        self._stepped_back += max(0.0, self._read - read)
        self._read = read
        return read + self._stepped_back

    def now_tick(self, count: int = 1) -> int:
        """The last of `count` ticks that are later than any before."""
        self._tick = max(self._tick + count, int(self.now() * _TICKS_A_SECOND))
        return self._tick

    def add(self, entries: Sequence[int]) -> None:
        for tick, entry in enumerate(entries, self.now_tick(len(entries)) + 1 - len(entries)):
            self.grades[entry], self.ticks[entry] = _PLAIN, tick

    def touch(self, chain: Sequence[int]) -> None:
        """Mark a sequence as just stored or matched."""
        self._stamp(chain, self.now_tick(len(chain)))
        if chain and self._tree.kind[chain[-1]] == CHECKPOINT:
            self.grades[chain[-1]] = self.grades[chain[-2]] if len(chain) > 1 else _PLAIN

    def backdate(self, chain: Sequence[int], last_use: float) -> None:
        """Give a sequence from another node the time of its last use there. This may lower its ranks."""
        self._stamp(chain, max(len(chain), int(last_use * _TICKS_A_SECOND)))

    def _stamp(self, chain: Sequence[int], first: int) -> None:
        ticks = self.ticks
        # A sequence loses its end before its start.
        for entry, tick in zip(chain, range(first, 0, -1), strict=False):
            ticks[entry] = tick

    def supersede(self, entry: int) -> None:
        """Give an entry the lowest rank, since its conversation has moved on or another node has it."""
        self.grades[entry] = _SUPERSEDED

    def is_superseded(self, entry: int) -> bool:
        return self.grades[entry] == _SUPERSEDED

    def reinstate(self, entries: Sequence[int]) -> None:
        for entry in filter(self.is_superseded, entries):
            self.grades[entry] = _PLAIN

    def looked_up(self, fingerprints: Fingerprints, present: int, last_page: int) -> int | None:
        """Learn from a lookup of these pages, of which some are present, down to the entry `last_page`.

        If their request will store them again when it finishes, returns its own pages' grade until then.
        """

    def predict(self, request: StoreInfo) -> Prediction | None:
        """Learn from an engine's store, and say what will become of it."""

    def standing(self, fingerprints: Fingerprints) -> Standing | None:
        """What another node should know of the conversation that ends with these pages."""

    def arrived(
        self, fingerprints: Fingerprints, present: int, standing: Standing, last_use: float
    ) -> Prediction | None:
        """`predict`, for a sequence from another node."""

    def stored(self, chain: Sequence[int], space: SpaceInfo, prediction: Prediction, first: int = 0) -> None:
        """Grade a stored sequence's entries, from the `first` on."""

    def grade_for(self, prediction: Prediction, octaves: float = 0.0) -> int:
        """The grade of a sequence's own pages, if they are worth so many octaves more than plain KV."""
        return _PLAIN

    def is_fork(self, entry: int) -> bool:
        """Whether several conversations have been seen to start with this entry."""
        return False

    def learnt(self) -> bytes:
        """What it has learnt, for `inherit` after a restart or on another node."""
        return b""

    def inherit(self, learnt: bytes) -> None:
        """Take what another has learnt, where that is more than is known here. Damage is passed over."""

    def offered_tail(self, taken: bool) -> None:
        """Learn that a lookup came to a page with a checkpoint on it, in a space that needs none."""

    def last_use(self, entry: int) -> float:
        return self.ticks[entry] / _TICKS_A_SECOND

    def goes_right_after(self, entry: int, parent: int) -> bool:
        """Whether the parent is next to go after this entry, as with pages that were last used together."""
        return self.ticks[parent] == self.ticks[entry] + 1 and self.grades[parent] == self.grades[entry]

    def rank(self, entry: int) -> Rank:
        return self.rank_of(self.grades[entry], self.ticks[entry])

    def rank_of(self, grade: int, tick: int) -> Rank:
        return -math.inf if grade == _SUPERSEDED else 0.0, tick


def is_foretold(grade: int) -> bool:
    """Whether it is that of a conversation whose engine says how its requests finish."""
    return grade >= _FIRST_FORETOLD


def _grade(octaves: float, kind: int) -> int:
    steps = max(-_MOST_STEPS, min(_MOST_STEPS, round(octaves * _STEPS_AN_OCTAVE)))
    return _STEP_ZERO + len(_KINDS) * steps + kind


class _Lessons(msgspec.Struct):
    """What a policy has learnt, as it is kept and sent."""

    evidence: dict[str, bytes]
    tails_offered: Annotated[float, msgspec.Meta(ge=0, le=1e12)]
    tails_taken: Annotated[float, msgspec.Meta(ge=0, le=1e12)]


class Learned(LeastRecentlyUsed):
    """Keeps what promises to save the most compute for each byte and second that it is held."""

    def __init__(self, tree: Tree, clock: Callable[[], float]) -> None:
        super().__init__(tree, clock)
        self._turns = Turns()
        self._worths: dict[int, list[float]] = {}  # At each age, by foretold grade.
        # Where chat templates rewrite the end of a turn, its unfinished last page is of no use.
        self._tails_offered = self._tails_taken = 0.0

    def looked_up(self, fingerprints: Fingerprints, present: int, last_page: int) -> int | None:
        if not (prediction := self._turns.looked_up(fingerprints, present, self.now())):
            return None
        chain = self._tree.chain(last_page) if present else []
        if prediction.is_running:
            self._assign(chain[prediction.shared_pages :], grade := self.grade_for(prediction))
            return grade
        self._assign(chain, _grade(prediction.shared, _FORK))
        return None

    def predict(self, request: StoreInfo) -> Prediction:
        return self._turns.stored(request, self.now())

    def standing(self, fingerprints: Fingerprints) -> Standing | None:
        return self._turns.standing(fingerprints)

    def arrived(
        self, fingerprints: Fingerprints, present: int, standing: Standing, last_use: float
    ) -> Prediction:
        return self._turns.arrived(fingerprints, present, standing, last_use)

    def stored(self, chain: Sequence[int], space: SpaceInfo, prediction: Prediction, first: int = 0) -> None:
        compute_per_byte = self._compute_per_byte(chain) if space.recurrent else 0.0
        own = max(first, prediction.shared_pages)
        self._assign(chain[first:own], _grade(prediction.shared, _FORK))
        self._assign(chain[own:], self.grade_for(prediction, compute_per_byte))
        if not space.recurrent and self._tree.kind[chain[-1]] == CHECKPOINT:
            self._tails_offered *= _TAILS_MEMORY
            self._tails_taken *= _TAILS_MEMORY
            fits = (self._tails_taken + 1) / (self._tails_offered + 1)
            self.grades[chain[-1]] = self.grade_for(prediction, math.log2(fits))

    def grade_for(self, prediction: Prediction, octaves: float = 0.0) -> int:
        if prediction.worths is None:
            return _grade(prediction.own + octaves, _ANSWERED if prediction.is_answered else _UNANSWERED)
        worths: Floats = prediction.worths + octaves
        step = max(0, min(_WORTH_STEPS - 1, round((2 - worths[0]) * _WORTH_STEPS_AN_OCTAVE)))
        lifetime = min(_LIFETIME_STEPS - 1, int((worths > worths[0] - _LIFETIME_OCTAVES).sum()) // 2)
        if prediction.is_running:
            grade = step + (_FIRST_AWAITED if prediction.may_be_awaited else _FIRST_RUNNING)
        else:
            grade = step + _FIRST_FORETOLD + lifetime * _WORTH_STEPS
        before = np.asarray(self._worths.get(grade, worths))
        self._worths[grade] = (before + _NEWEST_MEMBER * (worths - before)).tolist()
        return grade

    def is_fork(self, entry: int) -> bool:
        grade = self.grades[entry]
        return _SUPERSEDED < grade < _FIRST_FORETOLD and (grade - _STEP_ZERO) % len(_KINDS) == _FORK

    def _models(self) -> dict[str, Hazard]:
        """By name. A model whose traits come to mean something else needs a new one."""
        turns = self._turns
        return {
            "turns": turns.of_turns,
            "forks": turns.of_forks,
            "finishes": turns.of_finishes,
            "runs": turns.of_runs,
        }

    def learnt(self) -> bytes:
        evidence = {name: model.evidence() for name, model in self._models().items()}
        return msgspec.msgpack.encode(_Lessons(evidence, self._tails_offered, self._tails_taken))

    def inherit(self, learnt: bytes) -> None:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            lessons = msgspec.msgpack.decode(learnt, type=_Lessons)
            for name, model in self._models().items():
                model.inherit(lessons.evidence.get(name, b""))
            if lessons.tails_offered > self._tails_offered:
                self._tails_offered, self._tails_taken = lessons.tails_offered, lessons.tails_taken

    def offered_tail(self, taken: bool) -> None:
        self._tails_offered += 1
        self._tails_taken += taken

    def _compute_per_byte(self, chain: Sequence[int]) -> float:
        """log2 of the compute that a sequence with a state saves for each byte, where plain KV saves 1.

        The bytes of a token's KV stand for its compute, so a small model is not preferred to a large one.
        """
        tree, end = self._tree, chain[-1]
        if tree.kind[end] != CHECKPOINT:
            return 0.0
        paged, state = (len(chain) - 1) * tree.size[chain[0]], tree.size[end]
        return math.log2((paged + state * tree.length[end] / _STATE_TOKENS) / (paged + state))

    def _assign(self, entries: Sequence[int], grade: int) -> None:
        grades = self.grades
        for entry in entries:
            grades[entry] = grade

    def rank_of(self, grade: int, tick: int) -> Rank:
        age = max(0.0, self.now() - tick / _TICKS_A_SECOND)
        if grade == _SUPERSEDED:
            return -math.inf, tick
        if grade >= _FIRST_AWAITED and age < _FRESH_SECONDS:
            return math.inf, tick
        if is_foretold(grade):
            return worth_at(self._worths[grade], age), tick
        steps, kind = divmod(grade - _STEP_ZERO, len(_KINDS))
        if kind != _ANSWERED and age < _FRESH_SECONDS:
            return math.inf, tick
        hazard = self._turns.of_forks if kind == _FORK else self._turns.of_turns
        return steps / _STEPS_AN_OCTAVE + hazard.worth(age), tick


Policy: TypeAlias = LeastRecentlyUsed
POLICIES = {Eviction.LEARNED: Learned, Eviction.LRU: LeastRecentlyUsed}
