"""The scheduler's side: when a request is looked up, and at which lengths it is saved."""

import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import kvcairn
from kvcairn.model.keys import Media
from kvcairn_connectors.gates import PRIVATE, RANKS_MISSING, Gate, as_gate, log
from kvcairn_connectors.vllm.identity.adapters import Adapters
from kvcairn_connectors.vllm.identity.media import MediaNames
from kvcairn_connectors.vllm.identity.spaces import Spaces
from kvcairn_connectors.vllm.internals import hooks, requests
from kvcairn_connectors.vllm.internals.config import facts_of
from kvcairn_connectors.vllm.internals.drafts import LastStep, end_tally, last_state, start_tally
from kvcairn_connectors.vllm.internals.layout.layers import arrange, lesser_gate
from kvcairn_connectors.vllm.internals.pool import VllmBlockPool
from kvcairn_connectors.vllm.internals.tables import BlockTables
from kvcairn_connectors.vllm.messages import Greeting, Rollback, StepJobs
from kvcairn_connectors.vllm.scheduler.announcer import Announcer
from kvcairn_connectors.vllm.scheduler.loads import HANDED_OVER, Loads
from kvcairn_connectors.vllm.scheduler.outcomes import RequestOutcomes
from kvcairn_connectors.vllm.scheduler.prefetches import Prefetches
from kvcairn_connectors.vllm.scheduler.saves import Run, Saves, Tokens
from kvcairn_connectors.vllm.settings import ConnectorSettings


@dataclass
class _Followed:
    """What the connector keeps about one request."""

    request: Any
    tokens: Tokens
    adapter: Future[str] | None
    media: Future[Media] | None
    arrived: float = field(default_factory=time.monotonic)
    may_load: bool = True
    # The rest is of its latest admission.
    space: kvcairn.Space | None = None
    local: int = 0  # vLLM's own hit.
    found: kvcairn.Hit | None = None
    loaded: bool = False
    run: Run | None = None  # From its first step of computing.
    last_step: LastStep | None = None  # Kept only where states meet drafts.
    prefill: tuple[float, int, int] = (0.0, 0, 0)  # At that step: the time, its tokens, and those to compute.


class SchedulerSide:
    """The connector in vLLM's scheduler.

    Making one raises the Gate that leaves the whole engine uncached, if there is one.
    """

    def __init__(
        self,
        config: Any,
        cache_config: Any,
        manager: Any,
        greetings: list[Greeting],
        settings: ConnectorSettings,
        cache: kvcairn.Cache,
        counts: Counter[str],
    ) -> None:
        self._facts = facts_of(config)
        if len(greetings) != self._facts.ranks:
            raise Gate(*RANKS_MISSING)
        if gate := next((greeting.gate for greeting in greetings if greeting.gate), None):
            raise gate
        self._config, self._settings, self._counts, self._pool = (
            config,
            settings,
            counts,
            VllmBlockPool(manager),
        )
        layers = {name: layer for each in greetings for name, layer in each.layers.items()}
        self._arrangement, self.gate = arrange(layers), lesser_gate(config, layers)
        self.spaces = Spaces().start(config, settings, self._arrangement)
        self._tables = BlockTables(manager, cache_config, self._arrangement)
        self._outcomes = RequestOutcomes(cache, self._facts.tensor_ranks)
        may_wait, shares_blocks = self._facts.steps_alone, config.cache_config.enable_prefix_caching
        self._loads = Loads(cache, self._tables, settings, counts, self._outcomes, may_wait, shares_blocks)
        self.saves = Saves(
            cache, self._pool, self._tables, len(greetings), 2 * settings.timeout, counts, self._on_stored
        )
        self._prefetches = Prefetches(counts)
        self._announcer = Announcer(config, cache, self._pool.hash_block) if self._pool.has_events else None
        self._drafts_states = bool(self._facts.draft_method and self._tables.states)
        self._followed: dict[str, _Followed] = {}
        self._prefilling: dict[str, _Followed] = {}
        self._logged: set[str] = set()
        self._cache, self._adapters, self._media = cache, Adapters(), MediaNames()
        self.apart: Gate | None = None  # Why it shares nothing with other engines any more.
        self._registered = False
        hooks.watch(self)

    def _pass_over(self, gate: Gate) -> None:
        self._counts[f"gated_requests:{gate.name}"] += 1
        if gate.name not in self._logged:
            self._logged.add(gate.name)
            log.warning("kvcairn restores no such request: %s", gate)

    def _is_handed_over(self, request: Any) -> bool:
        asked = request.kv_transfer_params  # It can be anything that a client sends.
        return self._settings.hand_over and isinstance(asked, dict) and bool(asked.get("do_remote_decode"))

    def follow(self, request: Any) -> None:
        # Even for a request that is passed over, since vLLM keeps what it makes of these for later ones.
        adapter = self._adapters.name(request.lora_request) if request.lora_request else None
        media = self._media.name(self._config, request) if request.mm_features else None
        try:
            if not self.spaces.base.done():
                raise Gate("weights_being_hashed", "the setting `revision` would spare this wait")
            if error := self.spaces.base.exception():
                raise as_gate(error)
            requests.check_request(request)
        except Gate as gate:
            return self._pass_over(gate)
        followed = _Followed(request, Tokens(request), adapter, media)
        self._followed[request.request_id] = followed
        if self._drafts_states:
            start_tally(request, self._facts.draft_tokens)
        followed.may_load = self._facts.loads
        if request.skip_reading_external_kv:
            followed.may_load = False
            self._pass_over(Gate("prompt_logprobs", "it needs its prompt computed"))
        elif self._is_handed_over(request) and not self.gate and request.num_prompt_tokens > 1:
            # The decoder computes the last token itself, and needs the state before it.
            requests.cut_last_token(self._config, request, self._pool.hash_block)
        if followed.may_load and self._settings.prefetch:
            self._prefetches.add(request.request_id)
        return None

    def _space_of(self, followed: _Followed) -> kvcairn.Space | None:
        """Returns None while its adapter or its media are being hashed. Raises Gate."""
        request, adapter = followed.request, followed.adapter
        for what, named in (("adapter", adapter), ("media", followed.media)):
            if named and not named.done():
                if time.monotonic() < followed.arrived + self._settings.timeout:
                    return None
                raise Gate(f"{what}_being_hashed", "reading it takes longer than `timeout`")
        if self._adapters.is_spoiled(request.lora_request):
            self._leave_spoiled()
            raise Gate("adapter_changed", "it has been replaced in place: give each version its own path")
        followed.tokens.media = followed.media.result() if followed.media else ()
        variant = adapter.result() if adapter else None, request.cache_salt, requests.extras_of(request)
        return self.spaces.of(*variant)

    def _prefetch(self, name: str) -> Future[int] | None:
        followed = self._followed[name]
        try:
            if space := self._space_of(followed):
                known = followed.tokens.first(followed.request.num_tokens - 1)
                return self._cache.prefetch(space, known, media=followed.tokens.media)
        except Exception:  # noqa: BLE001  # Its lookup meets the same, and says so.
            self._prefetches.forget(name)
        return None

    def matched(self, request: Any, local: int) -> int | None:
        """Tokens beyond vLLM's own hit, or None to be asked again."""
        if not (followed := self._followed.get(request.request_id)):
            return 0
        followed.found, followed.loaded, followed.run, followed.local = None, False, None, local
        self._prefetches.forget(request.request_id)
        try:
            if not (space := self._space_of(followed)):
                return None
            followed.space = space
            if not followed.may_load or local >= request.num_tokens - 1:
                return 0
            hit = self._loads.look_up(request, followed.tokens, followed.space, local)
        except Exception as error:  # noqa: BLE001
            self._pass_over(as_gate(error))
            self._forget(request.request_id)
            return 0
        if hit is None:
            return None
        fork = hit.fork - hit.fork % self._tables.state_block
        if self._tables.states and fork > max(hit.length, local):
            requests.keep_state_at(request, fork)  # Where this prompt parts from another.
        return self._loads.offer(request, local)

    def admitted(self, request: Any, tokens: int) -> None:
        """Record that a request has its blocks. vLLM calls it again when a load is done."""
        if (followed := self._followed.get(request.request_id)) and followed.space and not followed.loaded:
            self._outcomes.admitted(request, followed.space.model, followed.arrived, followed.local)
            followed.found, followed.loaded = self._loads.start(request, tokens) or followed.found, tokens > 0
            if self._facts.saves:
                self._prefilling[request.request_id] = followed

    def jobs(self, step: Any) -> StepJobs:
        self._outcomes.step(step.num_scheduled_tokens)
        self._prefetches.end_step(self._prefetch)
        jobs = StepJobs(None, self._loads.take_jobs(), self.saves.advance())
        jobs.idle = self._facts.steps_alone and not step.num_scheduled_tokens and len(self._followed) == 1
        if not self._registered and self.spaces.base.done() and not self.spaces.base.exception():
            jobs.registration, self._registered = (self.spaces.base.result(), self._arrangement), True
        for name in self._followed.keys() & (step.preempted_req_ids or ()):
            if name not in step.num_scheduled_tokens:
                self._followed[name].run = None
        for followed in self._followed.values() if self._drafts_states else ():
            followed.last_step = LastStep.seen(followed.request, step, followed.last_step)
        ends = {}
        for name, followed in list(self._prefilling.items()):
            request = followed.request
            if followed.run and request.num_tokens > followed.prefill[1]:
                self._end_prefill(name)
            elif scheduled := step.num_scheduled_tokens.get(name):
                followed.run = followed.run or self._start_run(followed)
                if request.num_computed_tokens < request.num_tokens:
                    ends[name] = min(request.num_computed_tokens + scheduled, request.num_tokens)
        for name, kept in self._pool.kept_states(step).items():
            if name in self._followed and (run := self._followed[name].run):
                self._save_states(run, kept)
        for name, end in ends.items():
            self._save_chunk(self._followed[name], end)
        return jobs

    def _start_run(self, followed: _Followed) -> Run:
        request, found = followed.request, followed.found
        assert followed.space
        followed.prefill = (
            time.monotonic(),
            request.num_tokens,
            request.num_tokens - request.num_computed_tokens,
        )
        reach, paged = (found.length, max(found.length, found.fork)) if found else (0, 0)
        loaded, is_awaited = found if followed.loaded else None, self._is_handed_over(request)
        return Run(
            request,
            followed.tokens,
            followed.space,
            loaded,
            paged,
            reach,
            is_awaited,
            self._soundness(followed),
        )

    def _soundness(self, followed: _Followed) -> Callable[[], bool | None]:
        adapter = self._adapters.watch_over(followed.request)
        return lambda: adapter() and self._media.is_sound(followed.tokens.media)

    def _end_prefill(self, name: str) -> None:
        started, _, tokens = self._prefilling.pop(name).prefill
        self._loads.costs.note_prefill(tokens, time.monotonic() - started)

    def _save_states(self, run: Run, kept: dict[int, dict[int, int]]) -> None:
        for length, states in sorted(kept.items()):
            fits = length % self._arrangement.unit == 0 and length <= run.request.num_tokens
            if fits and states.keys() == self._tables.states and length != run.reach:
                self.saves.add(run, length, True, states)

    def _save_chunk(self, followed: _Followed, end: int) -> None:
        request, run = followed.request, followed.run
        assert run
        if run.space.layout.recurrent and not self._tables.states:  # Windows, which can be cut anywhere.
            page = run.space.page_tokens
            last_page = (request.num_tokens - 1) // page * page
            for length in sorted({followed.found.fork if followed.found else 0, last_page}):
                if max(request.num_computed_tokens, run.reach) < length <= end:
                    self.saves.add(run, length, True)
        if not run.saves:  # Or a later save takes these pages along.
            self.saves.add(run, end, False)

    def finished(self, request: Any) -> dict[str, Any] | None:
        """Save what is left of a request that has ended. Returns `kv_transfer_params` for the reply."""
        try:
            return self._save_the_rest(request)
        finally:
            self._forget(request.request_id)
            end_tally(request)

    def _save_the_rest(self, request: Any) -> dict[str, Any] | None:
        name = request.request_id
        followed = self._followed.get(name)
        if (
            followed
            and followed.run
            and name in self._prefilling
            and request.num_tokens > followed.prefill[1]
        ):
            self._end_prefill(name)
        if not (followed and followed.run) or requests.has_failed(request):
            return None
        run = followed.run
        settled = max(0, min(requests.settled_tokens(request), request.num_tokens - 1))
        if (
            self.gate
            or not requests.has_ended_well(request)
            or not self._save_end(run, followed.last_step, settled)
        ):
            if run.reach < (held := self._tables.held_state(request)) <= request.num_tokens:
                self.saves.add(run, held, True)
            self.saves.add(run, settled, False)
        return {HANDED_OVER: run.reach} if self._is_handed_over(request) else None

    def _save_end(self, run: Run, last_step: LastStep | None, settled: int) -> bool:
        request, tables = run.request, self._tables
        if not tables.states:
            return self.saves.add(run, settled, True)
        if not self._drafts_states:
            # Under async scheduling, a step is already under way that takes the state past the stop token.
            length = request.num_computed_tokens
            return length <= request.num_tokens and self.saves.add(run, length, True)
        if not (end := last_step and last_state(request, last_step, tables.state_block)):
            return False
        length, token = end
        accepted = tables.states_at(request, length, token)
        return bool(accepted) and self.saves.add(
            run, length, True, rollback=Rollback(token, accepted) if token else None
        )

    def _forget(self, name: str) -> None:
        self._followed.pop(name, None)
        self._prefilling.pop(name, None)
        self._prefetches.forget(name)
        self._loads.forget(name)
        self._outcomes.end(name)

    def take_output(self, output: Any) -> None:
        if results := output.kv_connector_worker_meta:
            self._loads.note_seconds(results.load_seconds)
            self.saves.note_sent(results.saves)
        for name in output.finished_recving or ():
            self._loads.finish(name, name in output.failed_recving)
            if name in output.failed_recving and name in self._followed:
                self._followed[name].may_load = False  # vLLM asks again, and must not get the same hit.

    def before_weights_change(self, call: str) -> None:
        self.reset(f"its workers are to run {call}, which may change the weights")

    def before_adapter_loads(self, lora: Any) -> None:
        self._adapters.note_load(lora)
        self._leave_spoiled()

    def _leave_spoiled(self) -> None:
        """Stop caching the requests of an adapter that has changed.

        Those that are running go on with the new weights.
        """
        for name, followed in self._followed.items():
            if self._adapters.is_spoiled(followed.request.lora_request):
                followed.space = followed.run = None
                self._prefilling.pop(name, None)

    def reset(self, why: str) -> None:
        if not self.apart:
            self.apart = Gate(
                "reset", f"it shares nothing with other engines until it restarts, as {why}", PRIVATE
            )
            log.warning("kvcairn falls back to the level %s. %s", PRIVATE, self.apart)
            self._cache.announce(None, PRIVATE, str(self.apart))
        self.spaces.start_afresh()
        self.saves.drop_all()
        if self._announcer:  # What was announced is out of this engine's reach now.
            self._announcer.watch.clear()
        self._prefilling.clear()
        for name, followed in self._followed.items():
            followed.space = followed.run = None
            self._loads.forget(name)

    def _on_stored(self, run: Run, length: int) -> None:
        is_last = not run.saves and run.request.is_finished()
        if is_last and self._settings.prefetch and run.loaded and run.loaded.could_be_on_this_host:
            # The turn went to its conversation's node. This moves them both here, for the next one.
            self._cache.prefetch(run.space, run.tokens.first(length), media=run.tokens.media)
            self._counts["prefetches"] += 1
        if self._announcer and run.earlier:
            self._announcer.add(run.request, run.earlier[1])

    def close(self) -> None:
        if self._announcer:
            self._announcer.watch.close()
        self._adapters.close()
        self._media.close()
        self._loads.close()
