"""Which entry goes first. A policy only ranks; whether an entry may go at all is decided elsewhere.

Each entry has a **grade** and a **tick**, the time of its last use. Within a grade the oldest goes first, and
a policy says what each grade is worth at each age. So one policy serves every tier, whatever its size.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from kvcairn.model.identity import SpaceInfo
from kvcairn_node.config import Eviction
from kvcairn_node.index.eviction.turns import Fingerprints, StoreInfo, Turns
from kvcairn_node.index.tree import CHECKPOINT, Tree

Rank: TypeAlias = tuple[float, int]  # The lowest goes first.

_TICKS_A_SECOND = 10**8
_SUPERSEDED = 0
# Any other grade stands for a step of worth, and for one of three kinds.
_ANSWERED, _UNANSWERED, _FORK = _KINDS = range(3)
_STEPS_AN_OCTAVE, _MOST_STEPS = 4, 40
_STEP_ZERO = 1 + len(_KINDS) * _MOST_STEPS
_PLAIN = _STEP_ZERO + _UNANSWERED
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
        self.ticks, self.grades = tree.numbers("q"), tree.numbers("B")
        self._tick = 0
        self._tree, self._clock = tree, clock

    def now_tick(self, count: int = 1) -> int:
        """The last of `count` ticks that are later than any before."""
        self._tick = max(self._tick + count, int(self._clock() * _TICKS_A_SECOND))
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

    def looked_up(self, fingerprints: Fingerprints, present: int, last_page: int) -> None:
        """Learn from a lookup of these pages, of which some are present, down to the entry `last_page`."""

    def stored(self, chain: Sequence[int], space: SpaceInfo, request: StoreInfo) -> None:
        """Learn from an engine's store."""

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


def _grade(octaves: float, kind: int) -> int:
    steps = max(-_MOST_STEPS, min(_MOST_STEPS, round(octaves * _STEPS_AN_OCTAVE)))
    return _STEP_ZERO + len(_KINDS) * steps + kind


class Learned(LeastRecentlyUsed):
    """Keeps what promises to save the most compute for each byte and second that it is held."""

    def __init__(self, tree: Tree, clock: Callable[[], float]) -> None:
        super().__init__(tree, clock)
        self._turns = Turns()
        # Where chat templates rewrite the end of a turn, its unfinished last page is of no use.
        self._tails_offered = self._tails_taken = 0.0

    def looked_up(self, fingerprints: Fingerprints, present: int, last_page: int) -> None:
        if (fork := self._turns.looked_up(fingerprints, present, self._clock())) and present:
            self._assign(self._tree.chain(last_page), _grade(fork.shared, _FORK))

    def stored(self, chain: Sequence[int], space: SpaceInfo, request: StoreInfo) -> None:
        prediction = self._turns.stored(request, self._clock())
        compute_per_byte = self._compute_per_byte(chain) if space.recurrent else 0.0
        self._assign(chain[: prediction.shared_pages], _grade(prediction.shared, _FORK))
        kind = _ANSWERED if request.generated > 1 else _UNANSWERED
        self._assign(chain[prediction.shared_pages :], _grade(prediction.own + compute_per_byte, kind))
        if not space.recurrent and self._tree.kind[chain[-1]] == CHECKPOINT:
            self._tails_offered *= _TAILS_MEMORY
            self._tails_taken *= _TAILS_MEMORY
            fits = (self._tails_taken + 1) / (self._tails_offered + 1)
            self.grades[chain[-1]] = _grade(prediction.own + math.log2(fits), kind)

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
        age = max(0.0, self._clock() - tick / _TICKS_A_SECOND)
        if grade == _SUPERSEDED:
            return -math.inf, tick
        steps, kind = divmod(grade - _STEP_ZERO, len(_KINDS))
        if kind != _ANSWERED and age < _FRESH_SECONDS:
            return math.inf, tick
        hazard = self._turns.of_forks if kind == _FORK else self._turns.of_turns
        return steps / _STEPS_AN_OCTAVE + hazard.worth(age), tick


Policy: TypeAlias = LeastRecentlyUsed
POLICIES = {Eviction.LEARNED: Learned, Eviction.LRU: LeastRecentlyUsed}
