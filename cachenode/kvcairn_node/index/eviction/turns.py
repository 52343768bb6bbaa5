"""Conversations as the eviction policy follows them, also after their pages have gone.

A **turn** is what one request stored. It is continued by the first lookup that reaches at least half of it.
Any other lookup that parts from known pages makes a **fork**: a prefix that several branches share. Turns and
forks come back differently, so each kind has a model of its own. A third learns from the turns whose engine
said how they finished, and a fourth how often a prompt is asked for again while its request still runs.

Sequences are given as fingerprints, one integer for each page.
"""

from typing import NamedTuple, TypeAlias

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvcairn.model.signals import Signals, Standing
from kvcairn_node.index.eviction import finishes
from kvcairn_node.index.eviction.finishes import octaves
from kvcairn_node.index.eviction.hazard import ROWS, Floats, Hazard

Fingerprints: TypeAlias = NDArray[np.uint64]

_MARK_SLOTS = 1 << 20
_TURN_TRAITS, _FORK_TRAITS = 5, 2
_NEW_TOKENS = slice(1, 2)  # Among a turn's traits.
_MOST_SUCCESSORS = 16
# What a running request loses is sent again when it finishes, which counts as a quarter of a miss.
_RESEND_OCTAVES = 2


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
    scope: bytes
    signals: Signals


class Prediction(NamedTuple):
    """log2 of the factors of a sequence's shared start, and of the rest."""

    shared_pages: int
    shared: float
    own: float
    is_answered: bool = False
    worths: Floats | None = None  # At each age. With signals, these take the place of `own`.
    is_running: bool = False  # Its request has yet to finish, so no next turn is due.
    may_be_awaited: bool = True  # As by a decoder, unless its engine has said that it goes on itself.


class _TrackedTurn(msgspec.Struct, gc=False):
    """A turn or a fork whose return is being watched."""

    serial: int
    is_fork: bool
    time: float
    pages: int
    count: int = 0  # Of the turns before it, or of the fork's earlier uses.
    pause: int = 0  # Octaves of seconds since the last of those.
    first_new: int = 0
    shared_pages: int = 0
    shared: float = 0.0
    came_back: float | None = None
    successor: "_TrackedTurn | None" = None
    row: int | None = None
    traits: bytes = b""
    finish_row: int | None = None
    finish_traits: bytes = b""
    run_row: int | None = None
    paces: bytes = finishes.NO_PACES
    finish_before: bytes = b""  # The finish traits of the turn before.
    asked: float | None = None  # The time of its lookup.
    run_seconds: float = 0.0  # From a lookup to its finish: a running mean over its conversation.


class Turns:
    """The recent turns and forks, and the models that learn from them."""

    def __init__(self) -> None:
        self.of_turns, self.of_forks = Hazard(_TURN_TRAITS), Hazard(_FORK_TRAITS)
        self.of_finishes, self.of_runs = finishes.new_model(), Hazard(1)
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
        turn, depth = self._turns[int(serials[known[-1]]) % ROWS], max(int(known[-1]) + 1, present)
        # An agent's turn adds little, so the next may part from it before its first mark.
        for _ in range(_MOST_SUCCESSORS):
            if not (turn.finish_traits and turn.successor and 2 * depth >= turn.successor.pages):
                break
            turn = turn.successor
        return turn, depth

    def _add(self, is_fork: bool, now: float, pages: int) -> _TrackedTurn:
        self._serial += 1
        turn = self._turns[self._serial % ROWS] = _TrackedTurn(self._serial, is_fork, now, pages)
        return turn

    def _mark(self, turn: _TrackedTurn, fingerprints: Fingerprints) -> None:
        slots = fingerprints % np.uint64(_MARK_SLOTS)
        self._marked[slots], self._serials[slots] = fingerprints, turn.serial

    def looked_up(self, fingerprints: Fingerprints, present: int, now: float) -> Prediction | None:
        """The prediction of the fork that this lookup has come to, or of the turn that now runs."""
        last, depth = self._deepest(fingerprints, present)
        if not depth:
            return None
        is_awaited = last and last.came_back is None and 2 * depth >= last.pages
        if last and is_awaited:
            last.came_back = now
            if last.row is not None:
                (self.of_forks if last.is_fork else self.of_turns).came_back(last.row, now)
            if last.finish_row is not None:
                self.of_finishes.came_back(last.finish_row, now)
            elif last.run_row is not None:  # By a request that shares it, or after a preemption.
                self.of_runs.came_back(last.run_row, now)
            if not last.is_fork:
                return self._predict(last) if last.finish_traits and last.run_seconds else None
        fork = self._add(True, now, depth)
        fork.count = last.count + 1 if last and is_awaited else 0
        traits = bytes([octaves(fork.count), 1 + octaves(now - last.time) // 2 if last else 0])
        fork.row = self.of_forks.new_row(now)
        self.of_forks.begin(fork.row, now, traits)
        fork.shared_pages, fork.shared = depth, self.of_forks.factor(traits)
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
            return Prediction(pages, last.shared if last else 0.0, 0.0, request.generated > 1)
        else:
            turn = self._follow(last, depth, pages, now)
        self._mark_end(turn, fingerprints, depth)
        self._watch(turn, request, now)
        return self._predict(turn)._replace(may_be_awaited=not request.signals.running)

    def _follow(self, last: _TrackedTurn | None, depth: int, pages: int, now: float) -> _TrackedTurn:
        """A new turn, with the history of the one that it continues."""
        turn = self._add(False, now, pages)
        turn.first_new = depth
        if last:
            turn.shared_pages, turn.shared = min(depth, last.shared_pages), last.shared
        if last and not last.is_fork and last.came_back is not None and not last.successor:
            last.successor, pause = turn, last.came_back - last.time
            turn.count, turn.pause = last.count + 1, 1 + octaves(pause)
            if last.finish_traits:
                turn.finish_before, turn.asked = last.finish_traits, last.came_back
                turn.paces = finishes.paces_after(last.paces, finishes.ending_in(last.finish_traits), pause)
                turn.run_seconds = last.run_seconds
        return turn

    def _mark_end(self, turn: _TrackedTurn, fingerprints: Fingerprints, depth: int) -> None:
        """Mark some of a turn's pages from `depth` on. The next turn mostly parts at the end, or near it."""
        pages = turn.pages
        back = {pages - 1, *(pages - 1 - (1 << power) for power in range(pages.bit_length())), depth}
        self._mark(turn, fingerprints[[at for at in back if min(depth, pages - 1) <= at < pages]])

    def _watch(self, turn: _TrackedTurn, request: StoreInfo, now: float) -> None:
        prompt = request.prompt_tokens
        new = max(1, prompt - turn.first_new * request.page_tokens)
        later = 32 * bool(turn.count)  # A first turn's sizes say something else than a later one's.
        sizes = later + octaves(new), later + octaves(prompt // new)
        turn.traits = bytes([octaves(turn.count), *sizes, turn.pause, octaves(request.generated)])
        if turn.row is None:
            turn.row = self.of_turns.new_row(now)
        self.of_turns.begin(turn.row, now, turn.traits)
        if finishes.is_foretold(request.signals):
            history = turn.count, turn.pause, turn.paces, finishes.ending_in(turn.finish_before)
            turn.finish_traits = finishes.traits_of(
                request.signals, request.scope, request.generated, new, *history
            )
            if turn.finish_row is None:
                if turn.asked is not None:
                    turn.run_seconds = finishes.run_seconds_after(turn.run_seconds, now - turn.asked)
                if turn.run_row is not None:
                    self.of_runs.stop(turn.run_row, now)
                turn.finish_row = self.of_finishes.new_row(now)
            self.of_finishes.begin(turn.finish_row, now, turn.finish_traits)
        elif turn.finish_before and turn.finish_row is None:
            if turn.run_row is None:
                turn.run_row = self.of_runs.new_row(now)
            self.of_runs.begin(turn.run_row, now, turn.traits[_NEW_TOKENS])

    def _predict(self, turn: _TrackedTurn) -> Prediction:
        is_answered = bool(turn.traits) and turn.traits[-1] > 1  # The octaves of its reply.
        plain = Prediction(turn.shared_pages, turn.shared, self.of_turns.factor(turn.traits), is_answered)
        if turn.finish_traits and turn.came_back is None:
            return plain._replace(worths=self.of_finishes.worths(turn.finish_traits))
        if turn.run_seconds and (traits := turn.finish_traits or turn.finish_before):
            # It is taken to end as its last turn did, but each return costs the time that it runs besides.
            worths = -np.log2(2 ** -self.of_finishes.worths(traits) + turn.run_seconds) - _RESEND_OCTAVES
            if turn.run_row is not None and turn.finish_row is None:
                worths = np.logaddexp2(worths, self.of_runs.worths(turn.traits[_NEW_TOKENS]))
            return plain._replace(worths=worths, is_running=True)
        return plain

    def standing(self, fingerprints: Fingerprints) -> Standing | None:
        """What is known of the turn that ends with these pages, if it has yet to be continued."""
        turn, _ = self._deepest(fingerprints, 0)
        if not turn or turn.is_fork or turn.came_back is not None:
            return None
        return Standing(
            turn.count, turn.traits, turn.finish_traits, turn.paces if turn.finish_traits else b""
        )

    def arrived(
        self, fingerprints: Fingerprints, present: int, standing: Standing, then: float
    ) -> Prediction:
        """Take over a turn from another node.

        It teaches the models nothing: only turns that had not come back were sent, which is no fair sample.
        """
        turn = self._add(False, then, len(fingerprints))
        turn.count, turn.traits = standing.turns, standing.traits[:_TURN_TRAITS]
        if (len(standing.finish_traits), len(standing.paces)) == (finishes.TRAITS, len(turn.paces)):
            turn.finish_traits, turn.paces = standing.finish_traits, standing.paces
        self._mark_end(turn, fingerprints, present)
        return self._predict(turn)
