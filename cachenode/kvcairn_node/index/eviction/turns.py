"""Conversations as the eviction policy follows them, also after their pages have gone.

A **turn** is what one request stored. It is continued by the first lookup that reaches at least half of it.
Any other lookup that parts from known pages makes a **fork**: a prefix that several branches share. Turns and
forks come back differently, so each kind has a model of its own.

Sequences are given as fingerprints, one integer for each page.
"""

from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvcairn_node.index.eviction.hazard import ROWS, Hazard

Fingerprints: TypeAlias = NDArray[np.uint64]

_MARK_SLOTS = 1 << 20


def fingerprints_of(scope: bytes, keys: bytes) -> Fingerprints:
    halves: Fingerprints = np.frombuffer(keys, "<u8", len(keys) // 16 * 2)
    return halves[::2] ^ np.uint64(int.from_bytes(scope, "little"))


class StoreInfo(NamedTuple):
    """What is known of a store."""

    fingerprints: Fingerprints
    page_tokens: int
    prompt_tokens: int
    generated: int  # Tokens after the prompt.
    present: int  # Its leading pages that were here already.


class Prediction(NamedTuple):
    """log2 of the factors of a sequence's shared start, and of the rest."""

    shared_pages: int
    shared: float
    own: float


class _TrackedTurn(msgspec.Struct, gc=False):
    """A turn or a fork whose return is being watched."""

    serial: int
    is_fork: bool
    row: int
    time: float
    pages: int
    count: int = 0  # Of the turns before it, or of the fork's earlier uses.
    pause: int = 0  # Octaves of seconds since the last of those.
    first_new: int = 0
    shared_pages: int = 0
    shared: float = 0.0
    came_back: float | None = None
    has_successor: bool = False


def _octaves(value: float) -> int:
    return int(max(0, value)).bit_length()


class Turns:
    """The recent turns and forks, and the two models that learn from them."""

    def __init__(self) -> None:
        self.of_turns, self.of_forks = Hazard(traits=5), Hazard(traits=2)
        self._turns: dict[int, _TrackedTurn] = {}  # By serial, modulo `ROWS`.
        self._serial = 0
        # A few of each turn's pages point to it. A newer mark just takes the slot of an older one.
        # They are filled now, or the first store would stop the node for their page faults.
        self._marked = np.full(_MARK_SLOTS, 0, np.uint64)
        self._serials = np.full(_MARK_SLOTS, 0, np.int64)

    def _deepest(self, fingerprints: Fingerprints, present: int) -> tuple[_TrackedTurn | None, int]:
        """The turn or fork that reaches furthest along these pages, and how far they are known."""
        slots = fingerprints % np.uint64(_MARK_SLOTS)
        serials = self._serials[slots]
        is_remembered = serials > max(0, self._serial - ROWS)
        known = np.flatnonzero((self._marked[slots] == fingerprints) & is_remembered)
        if not len(known):
            return None, present
        return self._turns[int(serials[known[-1]]) % ROWS], max(int(known[-1]) + 1, present)

    def _add(self, is_fork: bool, now: float, pages: int) -> _TrackedTurn:
        self._serial += 1
        row = (self.of_forks if is_fork else self.of_turns).new_row(now)
        turn = self._turns[self._serial % ROWS] = _TrackedTurn(self._serial, is_fork, row, now, pages)
        return turn

    def _mark(self, turn: _TrackedTurn, fingerprints: Fingerprints) -> None:
        slots = fingerprints % np.uint64(_MARK_SLOTS)
        self._marked[slots], self._serials[slots] = fingerprints, turn.serial

    def looked_up(self, fingerprints: Fingerprints, present: int, now: float) -> Prediction | None:
        """The prediction of the fork that this lookup has come to, if it has."""
        last, depth = self._deepest(fingerprints, present)
        if not depth:
            return None
        is_awaited = last and last.came_back is None and 2 * depth >= last.pages
        if last and is_awaited:
            last.came_back = now
            (self.of_forks if last.is_fork else self.of_turns).came_back(last.row, now)
            if not last.is_fork:
                return None
        fork = self._add(True, now, depth)
        fork.count = last.count + 1 if last and is_awaited else 0
        pause = 1 + _octaves(now - last.time) // 2 if last else 0
        fork.shared_pages = depth
        fork.shared = self.of_forks.begin(fork.row, now, [_octaves(fork.count), pause])
        self._mark(fork, fingerprints[depth - 1 : depth])
        return Prediction(depth, fork.shared, fork.shared)

    def stored(self, request: StoreInfo, now: float) -> Prediction:
        fingerprints, pages = request.fingerprints, len(request.fingerprints)
        last, depth = self._deepest(fingerprints, request.present)
        if last and not last.is_fork and last.came_back is None and depth >= last.pages:
            turn = last  # No lookup came between, so it is the same request, stored further.
            turn.time, turn.pages = now, pages
        elif not pages or (last and last.is_fork and pages <= last.pages):
            # It has no page by which it could be known again.
            return Prediction(pages, last.shared if last else 0.0, 0.0)
        else:
            turn = self._add(False, now, pages)
            turn.first_new = depth
            if last:
                turn.shared_pages, turn.shared = min(depth, last.shared_pages), last.shared
            if last and not last.is_fork and last.came_back is not None and not last.has_successor:
                last.has_successor = True
                turn.count, turn.pause = last.count + 1, 1 + _octaves(last.came_back - last.time)
        # The next turn mostly parts at the end, or near it.
        back = {pages - 1, *(pages - 1 - (1 << power) for power in range(pages.bit_length())), depth}
        self._mark(turn, fingerprints[[at for at in back if min(depth, pages - 1) <= at < pages]])
        own = self.of_turns.begin(turn.row, now, _traits(turn, request))
        return Prediction(turn.shared_pages, turn.shared, own)


def _traits(turn: _TrackedTurn, request: StoreInfo) -> list[int]:
    prompt = request.prompt_tokens
    new = max(1, prompt - turn.first_new * request.page_tokens)
    later = 32 * bool(turn.count)  # A first turn's sizes say something else than a later one's.
    return [
        _octaves(turn.count),
        later + _octaves(new),
        later + _octaves(prompt // new),
        turn.pause,
        _octaves(request.generated),
    ]
