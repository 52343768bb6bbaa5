"""From a waiting request to its load. vLLM asks again at each step, so a slow lookup holds up no other."""

import time
from collections import Counter
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import kvcairn
from kvcairn.model.page_format import page_bytes
from kvcairn.protocol.messages import Declined
from kvcairn.util.threads import submit
from kvcairn_connectors.vllm.internals.tables import BlockTables
from kvcairn_connectors.vllm.messages import WorkerJob
from kvcairn_connectors.vllm.scheduler.costs import Costs
from kvcairn_connectors.vllm.scheduler.outcomes import RequestOutcomes
from kvcairn_connectors.vllm.scheduler.saves import Tokens
from kvcairn_connectors.vllm.settings import ConnectorSettings
from kvcairn_connectors.waiting import WaitBudget

# In `kv_transfer_params`: the tokens that another engine is saving for this request.
HANDED_OVER = "kvcairn_tokens"
_HAND_OVER_SECONDS = 5.0
# A hit that has waited this long for room is looked up again, as its lease may have run out.
_FRESH_SECONDS = 10.0


@dataclass
class _PendingLookup:
    """A waiting request's lookup."""

    space: kvcairn.Space
    first_asked: float
    asked: float
    answer: Future[kvcairn.Hit]
    local: int = 0  # Tokens that vLLM has itself.
    declined: Declined = ""


@dataclass
class _PendingLoad:
    """A load that the workers have yet to finish."""

    hit: kvcairn.Hit
    tokens: int
    size: int
    seconds: float = 0.0


def _size(lookup: _PendingLookup, hit: kvcairn.Hit) -> int:
    assert hit.ticket
    page = lookup.space.page_tokens
    return (hit.length // page - lookup.local // page) * page_bytes(
        lookup.space
    ) + hit.ticket.checkpoint_bytes


class Loads:
    """The lookups and loads of waiting requests."""

    def __init__(
        self,
        cache: kvcairn.Cache,
        tables: BlockTables,
        settings: ConnectorSettings,
        counts: Counter[str],
        outcomes: RequestOutcomes,
        may_wait: bool,
        shares_blocks: bool,
    ) -> None:
        self._cache, self._tables, self._settings, self._counts = cache, tables, settings, counts
        self._outcomes, self._shares_blocks = outcomes, shares_blocks
        self.costs, self._budget = Costs(), WaitBudget() if may_wait else None
        self._lookups: dict[str, _PendingLookup] = {}
        self._loads: dict[str, _PendingLoad] = {}
        self._jobs: dict[str, WorkerJob] = {}
        self._closer = ThreadPoolExecutor(1, "kvcairn-release")  # Giving a lease back may have to dial.

    def look_up(self, request: Any, tokens: Tokens, space: kvcairn.Space, local: int) -> kvcairn.Hit | None:
        """Start or poll a request's lookup. Returns None until there is an answer."""
        name, now = request.request_id, time.monotonic()
        lookup = self._lookups.get(name)
        if lookup and not lookup.answer.done():
            return None
        if lookup:
            hit, awaited = lookup.answer.result(), (request.kv_transfer_params or {}).get(HANDED_OVER)
            waited = lookup.asked - lookup.first_asked
            if (
                isinstance(awaited, int)
                and hit.length < awaited < request.num_tokens
                and hit.reason in ("not_stored", "no_state")
                and waited < _HAND_OVER_SECONDS
            ):
                if now - lookup.asked < 0.005 + waited / 4:
                    return None
            elif not hit.length or now - lookup.asked < _FRESH_SECONDS:
                return hit
            self.forget(name)
        # vLLM needs the last token computed, and a state cannot be taken back by one.
        known = tokens.first(request.num_tokens - 1)
        answer = self._cache.match_async(space, known, request_id=name, media=tokens.media, own_tokens=local)
        self._lookups[name] = _PendingLookup(space, lookup.first_asked if lookup else now, now, answer)
        if not lookup and self._budget and self._budget.wait_for(answer):
            return self.look_up(request, tokens, space, local)
        return None

    def offer(self, request: Any, local: int) -> int | None:
        """How many tokens to load beyond vLLM's own hit, or None to be asked again."""
        lookup = self._lookups[request.request_id]
        hit, lookup.local, lookup.declined = lookup.answer.result(), local, ""
        if hit.length <= local:
            return 0
        if local and lookup.space.strict:
            lookup.declined = "another_history"
        elif self._is_on_its_way(lookup, hit):
            return None
        elif not self._settings.always_load and self.costs.load_is_slower(
            _size(lookup, hit), hit.length - local
        ):
            lookup.declined = "slower"
        return 0 if lookup.declined else hit.length - local

    def _is_on_its_way(self, lookup: _PendingLookup, hit: kvcairn.Hit) -> bool:
        """Whether another request is loading most of these pages, which vLLM will then share."""
        space, is_patient = lookup.space, time.monotonic() < lookup.first_asked + self._settings.timeout
        if not (self._shares_blocks and is_patient) or space.strict or space.layout.recurrent:
            return False
        pages = (lookup.local + hit.length) // 2 // space.page_tokens + 1
        return any(
            min(hit.length, load.hit.length) >= pages * space.page_tokens
            and load.hit.keys.chain[pages : pages + 1] == [hit.keys.chain[pages]]
            for load in self._loads.values()
        )

    def start(self, request: Any, tokens: int) -> kvcairn.Hit | None:
        """Start a load, once the request has blocks for so many tokens of the offer. Returns the hit."""
        name = request.request_id
        lookup = self._lookups.get(name)
        hit = lookup.answer.result() if lookup and lookup.answer.done() else None
        if lookup and hit:
            self._outcomes.found(name, hit, lookup.declined)
            self._counts[f"lookups:{hit.reason}"] += 1
            self._counts["asked_tokens"] += request.num_tokens - lookup.local
            if lookup.declined:
                self._counts[f"loads:{lookup.declined}"] += 1
        if not tokens:
            self.forget(name)
            return hit
        assert lookup and hit
        del self._lookups[name]
        self._loads[name] = _PendingLoad(hit, tokens, _size(lookup, hit))
        blocks = self._tables.at(request, hit.length) if lookup.local + tokens == hit.length else None
        self._tables.keep_private(request, hit.length)
        # vLLM's own hit is shared with other requests, and must not be written.
        self._jobs[name] = (
            WorkerJob(hit.ticket, self._tables.beyond(blocks, lookup.local, True))
            if blocks
            else WorkerJob(None, [])
        )
        return hit

    def take_jobs(self) -> dict[str, WorkerJob]:
        jobs, self._jobs = self._jobs, {}
        return jobs

    def note_seconds(self, seconds: dict[str, float]) -> None:
        for name in seconds.keys() & self._loads.keys():
            self._loads[name].seconds = max(self._loads[name].seconds, seconds[name])

    def finish(self, name: str, failed: bool) -> None:
        if load := self._loads.pop(name, None):  # Or it is another connector's.
            submit(self._closer, load.hit.close)
            self._counts["loads:failed" if failed else "loads:loaded"] += 1
            self._outcomes.loaded(name, 0 if failed else load.tokens)
            if not failed:
                self._counts["loaded_tokens"] += load.tokens
                self.costs.note_load(load.size, load.seconds)

    def forget(self, name: str) -> None:
        if lookup := self._lookups.pop(name, None):
            lookup.answer.add_done_callback(lambda answer: submit(self._closer, answer.result().close))

    def close(self) -> None:
        self._closer.shutdown(wait=False)
