"""Lookups, loads and stores of one rank's pages. Every call blocks, within the client's deadlines.

SGLang names a page by a hash of all that leads up to it: tokens, media, adapter, extra key and cache salt. It
does not pass the tokens on. So a sequence is given here as its pages' hashes from the first page on, and each
hash takes the place of its page's tokens.
"""

import math
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import kvcairn
from kvcairn.interfaces.engine import first_pages
from kvcairn.model import page_format
from kvcairn.model.identity import as_text
from kvcairn.protocol import messages as wire
from kvcairn_connectors.gates import log
from kvcairn_connectors.sglang.counts import count

HASH_WORDS = 8  # A page needs so many tokens to hold its hash.
_HOLD_SECONDS = 10.0  # SGLang does not say when it has given a hit up.


class Pools(NamedTuple):
    """One rank's memory."""

    pages: list[Any]  # Tensors of (pages, tokens, values).
    states: list[Any]  # Tensors with one recurrent state in each row.
    order: str  # How the values lie within a page.
    is_replicated: bool  # Whether every tensor-parallel rank has the same bytes.

    @property
    def layout(self) -> kvcairn.Layout:
        """Each tensor is opaque, so that a page moves in as few runs as it lies in."""
        pages = [kvcairn.Group(1, 1, each.shape[2], each.dtype, value_size=0) for each in self.pages]
        states = [kvcairn.Group.state(1, each[0].nbytes) for each in self.states]
        return kvcairn.Layout(groups=pages + states)

    @property
    def buffers(self) -> list[kvcairn.Buffer]:
        pages = [kvcairn.Buffer(each, "latent", each.shape[1]) for each in self.pages]
        return pages + [kvcairn.Buffer(each, "state") for each in self.states]


@dataclass
class _HeldHit:
    """A hit, from its lookup to its last load."""

    hit: kvcairn.Hit
    hashes: Sequence[str]
    outcome: wire.Outcome
    used: float = field(default_factory=time.monotonic)


class Sequences:
    """One rank's sequences in the cache.

    Of the ranks that have the same bytes one `stores`, and of all ranks one `reports` the requests.
    """

    def __init__(
        self, cache: kvcairn.Cache, space: kvcairn.Space, pools: Pools, *, stores: bool, reports: bool
    ) -> None:
        self._cache, self._space, self._pools = cache, space, pools
        self._stores, self._reports = stores, reports
        self._buffers = cache.register(space, pools.buffers)
        self._page_bytes = page_format.page_bytes(space)
        self._held: dict[str, _HeldHit] = {}  # By request. One that is being loaded is not here.
        self._lock = threading.Lock()
        cache.outcomes.by_engine = True

    def find(self, request: str, hashes: Sequence[str], own: int) -> int:
        """How many pages can be restored beyond the `own` that SGLang has."""
        held = self._match(request, hashes, own)
        pages = max(0, held.hit.length // self._space.page_tokens - own)
        self._count("lookups", 1, held.hit.reason)
        self._count("asked_tokens", (len(hashes) - own) * self._space.page_tokens)
        self._hold(request, held) if pages else self._end(held)
        return pages

    def load(
        self, request: str, hashes: Sequence[str], blocks: Sequence[int], slot: int | None = None
    ) -> bool:
        """Load the last pages of `hashes` into `blocks`, and the state after them into `slot`."""
        own, length = len(hashes) - len(blocks), len(hashes) * self._space.page_tokens
        held = self._take(request, hashes) or self._match(request, hashes, own)
        started, hit = time.monotonic(), held.hit
        try:
            if not hit.ticket or hit.length < length or (slot is not None and hit.length != length):
                raise kvcairn.LoadFailed("the cache no longer has them")
            ticket = first_pages(hit, len(hashes)) if slot is None else hit.ticket
            self._buffers.load(ticket, self._tables([-1] * own, blocks, slot)).wait()
        except kvcairn.LoadFailed as error:
            log.warning("kvcairn could not load pages of request %s: %s", request, error)
            held.outcome.declined = "load_failed"
            if self._pools.states:  # Without the state the pages are of no use.
                held.outcome.loaded_tokens = 0
            self._end(held)
            return False
        count("load_bytes", len(blocks) * self._page_bytes + ticket.checkpoint_bytes)
        count("load_seconds", time.monotonic() - started)
        held.outcome.loaded_tokens += len(blocks) * self._space.page_tokens
        is_last = slot is not None if self._pools.states else hit.length == length
        self._end(held) if is_last else self._hold(request, held)
        return True

    def store(
        self,
        hashes: Sequence[str],
        blocks: Sequence[int],
        slot: int | None = None,
        start_by: float = math.inf,
    ) -> bool:
        """Store the last pages of `hashes` from `blocks`, and the state after them from `slot`.

        It fails if the cache lacks a page before those.
        """
        if not self._stores:
            return True
        result = self._write(hashes, blocks, slot) if time.monotonic() < start_by else "dropped"
        self._count("saves", 1, result)
        return result == "stored"

    def end_unused(self, seconds: float = _HOLD_SECONDS) -> None:
        """Give back the hits that SGLang has not loaded from for so long."""
        with self._lock:
            names = [name for name, held in self._held.items() if held.used <= time.monotonic() - seconds]
            unused = [self._held.pop(name) for name in names]
        for held in unused:
            self._end(held)

    def _write(self, hashes: Sequence[str], blocks: Sequence[int], slot: int | None) -> str:
        tokens, first, sent = self._as_tokens(hashes), len(hashes) - len(blocks), 0
        tables, write = self._tables([0] * first, blocks, slot), None
        while True:  # A node takes a long sequence in several writes.
            write = self._cache.prepare(self._space, tokens, after=write, checkpoint=slot is not None)
            if ticket := write.ticket.result():
                assert ticket.first is not None
                if ticket.first < first:
                    write.cancel()
                    return "no_prefix"
                started, pages = time.monotonic(), ticket.length // self._space.page_tokens - ticket.first
                self._buffers.store(ticket, tables).wait()
                count("save_bytes", pages * self._page_bytes + ticket.checkpoint_bytes)
                count("save_seconds", time.monotonic() - started)
            if write.stored.result() == len(tokens):
                return "stored"
            if not ticket or ticket.length <= sent:
                return "dropped"
            sent = ticket.length

    def _as_tokens(self, hashes: Sequence[str]) -> NDArray[np.uint32]:
        tokens = np.zeros((len(hashes), self._space.page_tokens), np.uint32)
        tokens[:, :HASH_WORDS] = np.frombuffer(bytes.fromhex("".join(hashes)), "<u4").reshape(-1, HASH_WORDS)
        return tokens.ravel()

    def _tables(self, before: list[int], blocks: Sequence[int], slot: int | None) -> list[Any]:
        pages = np.array([*before, *blocks])
        return [pages] * len(self._pools.pages) + [[slot or 0]] * len(self._pools.states)

    def _match(self, request: str, hashes: Sequence[str], own: int) -> _HeldHit:
        tokens, own = self._as_tokens(hashes), own * self._space.page_tokens
        hit = self._cache.match(self._space, tokens, request_id=request, own_tokens=own)
        outcome = wire.Outcome(self._space.info.model, as_text(request), len(tokens), own, hit.length)
        return _HeldHit(hit, hashes, outcome)

    def _hold(self, request: str, held: _HeldHit) -> None:
        held.used = time.monotonic()
        with self._lock:
            earlier, self._held[request] = self._held.get(request), held
        if earlier:  # SGLang has asked again, and the request counts once.
            earlier.hit.close()

    def _take(self, request: str, hashes: Sequence[str]) -> _HeldHit | None:
        with self._lock:
            held = self._held.pop(request, None)
        if held and held.hashes[len(hashes) - 1 : len(hashes)] != hashes[-1:]:
            self._end(held)
            return None
        return held

    def _end(self, held: _HeldHit) -> None:
        held.hit.close()
        outcome = held.outcome
        if outcome.hit_tokens > outcome.own_tokens:
            self._count(
                "loads", 1, "failed" if outcome.declined else "loaded" if outcome.loaded_tokens else "unused"
            )
        self._count("loaded_tokens", outcome.loaded_tokens)
        if self._reports:
            self._cache.outcomes.add(held.hit.reported_to, outcome)

    def _count(self, name: str, amount: int, label: str = "") -> None:
        if self._reports:
            count(name, amount, label)
