"""The hit rate of a cache that knows the future, and evicts what is asked for last (Belady's rule).

It may keep any part of a store, or none. With pages of one size, no policy does better.
"""

import heapq
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcairn.model.hashing import DIGEST_BYTES
from kvcairn.protocol.admin_messages import Asked, Ended, Wrote
from kvcairn_cli.replay.traces import Use
from kvcairn_node.index.eviction.turns import fingerprints_of
from kvcairn_node.index.quotas.shares import scope_of

_Ids: TypeAlias = NDArray[np.intp]


class _Visit(NamedTuple):
    """A lookup or a store, with a number for each of its pages and checkpoints."""

    use: Asked | Wrote
    ids: _Ids
    lengths: list[int]  # Of the checkpoints, which come last.
    runs: list[tuple[int, int, int]]  # Spans of the ids, each with the visit that needs it next.


def _checkpoints(visits: list[Asked | Wrote]) -> Iterator[dict[int, bytes]]:
    """For each store its own, and for each lookup the longest that has been stored by then."""
    stored: set[bytes] = set()
    for use in visits:
        if isinstance(use, Wrote):
            own = {use.checkpoint.length: use.checkpoint.key} if use.checkpoint else {}
            stored.update(own.values())
            yield own
        else:
            fitting = [(n, key) for n, key in use.checkpoints.items() if n <= use.length and key in stored]
            yield dict(sorted(fitting)[-1:])


class Optimum:
    """A trace whose future has been worked out. It must have no recurrent space."""

    def __init__(self, uses: list[Use]) -> None:
        visits = [use for use in uses if not isinstance(use, Ended)]
        checkpoints = list(_checkpoints(visits))
        names = [
            fingerprints_of(scope_of(use.tenant), b"".join([use.chain[DIGEST_BYTES:], *own.values()]))
            for use, own in zip(visits, checkpoints, strict=True)
        ]
        known = np.unique(np.concatenate(names))
        self._sizes, self._never = np.zeros(len(known), np.int64), len(visits)
        self._visits: list[_Visit] = []
        needed = np.full(len(known), self._never)
        for number in reversed(range(len(visits))):
            use, ids = visits[number], np.searchsorted(known, names.pop())
            edges = [0, *(np.flatnonzero(np.diff(needed[ids])) + 1).tolist(), len(ids)] if len(ids) else []
            runs = [(first, end, int(needed[ids[first]])) for first, end in pairwise(edges)]
            self._visits.append(_Visit(use, ids, list(checkpoints[number]), runs))
            # What is stored again before it is asked for need not be kept until then.
            needed[ids] = number if isinstance(use, Asked) else self._never
            if isinstance(use, Wrote):
                self._sizes[ids] = use.page_bytes
                if use.checkpoint:
                    self._sizes[ids[-1]] = use.checkpoint.size
        self._visits.reverse()

    def hit_rate(self, capacity_bytes: int) -> float:
        sizes, is_here = self._sizes, np.zeros(len(self._sizes), bool)
        needed = np.zeros(len(sizes), np.int64)
        latest: list[tuple[int, int, int, _Ids]] = []  # A heap, in which a sequence's end precedes its start.
        used = asked = matched = 0
        for number, (use, ids, lengths, runs) in enumerate(self._visits):
            if isinstance(use, Asked):
                asked, matched = asked + use.length, matched + _matched(use, is_here[ids], lengths)
            else:
                used += int(sizes[ids[~is_here[ids]]].sum())
                is_here[ids] = True
            for first, end, when in runs:
                needed[ids[first:end]] = when
                heapq.heappush(latest, (-when, -first, number, ids[first:end]))
            while used > capacity_bytes:
                item = heapq.heappop(latest)
                run = item[-1][::-1]
                run = run[is_here[run] & (needed[run] == -item[0])]
                going = run[: np.searchsorted(np.cumsum(sizes[run]), used - capacity_bytes) + 1]
                used, is_here[going] = used - int(sizes[going].sum()), False
                if len(going) < len(run):
                    heapq.heappush(latest, item)
        return matched / asked


def _matched(use: Asked, is_here: NDArray[np.bool_], lengths: list[int]) -> int:
    pages = len(is_here) - len(lengths)
    paged = int(min(np.flatnonzero(~is_here[:pages])[:1], default=pages)) * use.page_tokens
    tails = [n for n, here in zip(lengths, is_here[pages:], strict=True) if here]
    return max([paged, *(length for length in tails if length < paged + use.page_tokens)])
