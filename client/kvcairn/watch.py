"""Watching stored sequences, to learn when they move or go.

It polls each sequence's node for the last entry alone, and looks the sequence up again once that is gone. So
nodes keep nothing for a watch, and one mechanism sees evictions, purges, hand-overs and restarts.
"""

import itertools
import logging
import math
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.lookup import Lookup
from kvcairn.cluster.peer import Peer
from kvcairn.model.keys import Keys
from kvcairn.protocol.watch_messages import MAX_POLLED, Poll, Polled

log = logging.getLogger("kvcairn")
T = TypeVar("T")

ROUND_SECONDS = 1.0
# Past either limit, the sequences that were stored longest ago are reported as gone.
MAX_SEQUENCES = 8192
MAX_TOKENS = 1 << 24
# Lookups take the engine's GIL, so a round makes few, and fewer for sequences that gave no sign of a change.
_LOOKUPS, _IDLE_LOOKUPS = 128, 8
# A node that restarts with its disks, or hands over, has the sequence again within this time.
_RETURN_SECONDS = 600.0
_LONGEST_PAUSE_SECONDS = 120.0


class Whereabouts(NamedTuple):
    """How many of a sequence's tokens can be resumed, and from where."""

    tokens: int = 0
    tier: str = ""
    is_on_this_host: bool = False


@dataclass(eq=False)
class _Watched(Generic[T]):
    """One sequence."""

    keys: Keys
    label: T
    name: bytes = b""  # The key of its last page, under which it is listed.
    where: Whereabouts = Whereabouts()  # noqa: RUF009
    end: bytes = b""  # The last key of what is left of it, and the node to poll for that.
    node: Peer | None = None
    incarnation: str = ""
    changed: float = 0.0
    due: float = 0.0  # For a lookup. At 0 it is known to have changed.
    awaited_until: float = 0.0  # Its node has gone, and may come back with it.


class SequenceWatch(Generic[T]):
    """Calls `on_change(label, before, now)` from a thread of its own. A new sequence comes from nowhere."""

    def __init__(self, cluster: Cluster, on_change: Callable[[T, Whereabouts, Whereabouts], None]) -> None:
        self._cluster, self._on_change = cluster, on_change
        self._added: deque[_Watched[T] | None] = deque()
        self._watched: dict[bytes, _Watched[T]] = {}  # The oldest first.
        self._tokens = 0
        self._added_tokens = self._taken_tokens = 0  # Ever. One thread writes each.
        self._wake = threading.Event()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="kvcairn-poll", daemon=True)
        self._thread.start()

    def add(self, keys: Keys, label: T) -> None:
        """Watch a sequence that has been stored, without waiting. It is passed over if too much waits."""
        waiting = self._added_tokens - self._taken_tokens
        if keys.pages and len(self._added) < MAX_SEQUENCES and waiting + keys.length <= MAX_TOKENS:
            self._added_tokens += keys.length
            self._added.append(_Watched(keys, label))
            self._wake.set()

    def clear(self) -> None:
        """Report all that was added so far as gone, and forget it."""
        self._added.append(None)
        self._wake.set()

    def close(self) -> None:
        self._closed = True
        self._wake.set()
        self._thread.join(self._cluster.timeout)

    def _run(self) -> None:
        next_round = 0.0
        while not self._closed:
            self._wake.wait(next_round - time.monotonic())
            self._wake.clear()
            try:
                for _ in range(min(len(self._added), _LOOKUPS)):
                    self._take(self._added.popleft())
                if time.monotonic() >= next_round:
                    next_round = time.monotonic() + ROUND_SECONDS
                    self._poll()
                    self._look_up_due()
            except Exception:  # The engine goes on, and so does its watch.
                log.exception("watching the stored sequences failed")
            if self._added:
                self._wake.set()

    def _take(self, new: _Watched[T] | None) -> None:
        if new is None:
            for each in list(self._watched.values()):
                self._drop(each)
            return
        self._tokens += new.keys.length
        self._taken_tokens += new.keys.length
        self._list(new, new.keys.chain[-1])
        self._look_up(new)
        pages = new.keys.chain[: new.where.tokens // new.keys.space.page_tokens]
        for earlier in [self._watched[key] for key in filter(self._watched.__contains__, pages)]:
            self._drop(earlier)  # The new one stands for its earlier turns.
        while len(self._watched) > MAX_SEQUENCES or self._tokens > MAX_TOKENS:
            self._drop(next(iter(self._watched.values())))

    def _list(self, sequence: _Watched[T], name: bytes) -> None:
        """List it as the newest, in the place of any other that ends there."""
        self._watched.pop(sequence.name, None)
        if other := self._watched.get(name):
            self._move(sequence, other.where)  # First, so that nothing seems to go for a moment.
            self._drop(other)
        self._watched[name], sequence.name = sequence, name

    def _drop(self, sequence: _Watched[T]) -> None:
        del self._watched[sequence.name]
        self._tokens -= sequence.keys.length
        self._move(sequence, Whereabouts())

    def _move(self, sequence: _Watched[T], where: Whereabouts) -> None:
        if where != sequence.where:
            before, sequence.where, sequence.changed = sequence.where, where, time.monotonic()
            self._on_change(sequence.label, before, where)

    def _poll(self) -> None:
        by_node: dict[Peer, list[_Watched[T]]] = defaultdict(list)
        for sequence in self._watched.values():
            if sequence.node:
                by_node[sequence.node].append(sequence)
        for node, sequences in by_node.items():
            for sequence, tier in itertools.zip_longest(sequences, self._tiers(node, sequences)):
                if tier is None or sequence.incarnation != node.incarnation:
                    sequence.node, sequence.due = None, 0.0
                    sequence.awaited_until = time.monotonic() + _RETURN_SECONDS
                    if not tier:
                        self._move(sequence, Whereabouts())
                elif not tier:
                    sequence.node, sequence.due = None, 0.0
                elif tier != sequence.where.tier:
                    self._move(sequence, sequence.where._replace(tier=tier))

    def _tiers(self, node: Peer, sequences: list[_Watched[T]]) -> list[str]:
        """The tiers of their ends, for as many as the node answers."""
        tiers: list[str] = []
        for first in range(0, len(sequences), MAX_POLLED):
            ends = [sequence.end for sequence in sequences[first : first + MAX_POLLED]]
            try:
                tiers += node.ask(Poll(b"".join(ends)), Polled).tiers[: len(ends)]
            except OSError:
                break
        return tiers

    def _look_up_due(self) -> None:
        now = time.monotonic()
        due = sorted((each for each in self._watched.values() if each.due <= now), key=lambda each: each.due)
        for number, sequence in enumerate(due[:_LOOKUPS]):
            is_late = time.monotonic() > now + ROUND_SECONDS
            if is_late or self._closed or (sequence.due and number >= _IDLE_LOOKUPS):
                break
            if self._watched.get(sequence.name) is sequence:
                self._look_up(sequence)

    def _look_up(self, sequence: _Watched[T]) -> None:
        keys, now = sequence.keys, time.monotonic()
        lookup = Lookup(self._cluster, keys, now + self._cluster.timeout, peek=True).run()
        pages = lookup.leased.length // keys.space.page_tokens
        node = lookup.peer if pages and not lookup.redis_chain else None
        where = Whereabouts(lookup.leased.length, lookup.leased.tier, bool(node and node.is_on_this_host))
        self._move(sequence, where if pages else Whereabouts())
        sequence.node, sequence.end = node, lookup.last_key
        sequence.incarnation, left = node.incarnation if node else "", keys.chain[pages]
        if not sequence.awaited_until and lookup.reason not in ("complete", "not_stored", "no_state"):
            sequence.awaited_until = now + _RETURN_SECONDS
        is_awaited = now < sequence.awaited_until and not (node and left == sequence.name)
        if is_awaited or (pages and not node):  # No poll would tell, so ask again, ever less often.
            sequence.due = now + min(max(ROUND_SECONDS, (now - sequence.changed) / 2), _LONGEST_PAUSE_SECONDS)
        else:
            sequence.due, sequence.awaited_until = math.inf, 0.0
        if is_awaited or left == sequence.name:
            return
        if pages and left not in self._watched:
            self._list(sequence, left)
        else:  # Nothing is left of it, or only what another stands for.
            self._drop(sequence)
