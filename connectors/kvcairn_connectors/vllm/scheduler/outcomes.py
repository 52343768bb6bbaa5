"""What the cache did for each request. Only the scheduler knows vLLM's own hit, and all ranks' results."""

import time
from dataclasses import dataclass, field
from typing import Any

import kvcairn
from kvcairn.model.identity import as_text
from kvcairn.protocol import messages as wire
from kvcairn.util.prefill_rate import PrefillRate


@dataclass
class _Prefill:
    """The time from a request's arrival, or its return after a preemption, to its next token."""

    request: Any
    outcome: wire.Outcome
    arrived: float | None  # None after a preemption, which has no first token.
    node: str = ""  # The one that knows its lookup.
    started: float | None = None  # At its first step.
    steps: list[int] = field(default_factory=list)  # The tokens of each, with those of the other requests.

    @property
    def has_token(self) -> bool:
        return bool(self.request.num_tokens > self.outcome.prompt_tokens)


class RequestOutcomes:
    """Follows each request to its first token, and reports what the cache did for it."""

    def __init__(self, cache: kvcairn.Cache, tensor_ranks: int) -> None:
        self._outbox, self._gpus, self._rate = cache.outcomes, tensor_ranks, PrefillRate()
        self._outbox.by_engine = True
        self._prefills: dict[str, _Prefill] = {}

    def admitted(self, request: Any, model: str, arrived: float, local: int) -> None:
        """Begin to follow a request.

        `local` is vLLM's own hit. A request comes again if its load fails, or it is preempted.
        """
        if (name := request.request_id) not in self._prefills:
            outcome = wire.Outcome(as_text(model), as_text(name), request.num_tokens, local)
            is_first = request.num_tokens == request.num_prompt_tokens
            self._prefills[name] = _Prefill(request, outcome, arrived if is_first else None)

    def found(self, name: str, hit: kvcairn.Hit, declined: wire.Declined) -> None:
        if prefill := self._prefills.get(name):
            prefill.node, prefill.outcome.hit_tokens = hit.reported_to, hit.length
            prefill.outcome.declined = declined

    def loaded(self, name: str, tokens: int) -> None:
        """Record a load. With 0 tokens the load has failed."""
        if prefill := self._prefills.get(name):
            prefill.outcome.loaded_tokens = max(tokens, prefill.outcome.loaded_tokens)
            prefill.outcome.declined = "" if tokens else "load_failed"

    def step(self, scheduled: dict[str, int]) -> None:
        """Record a step that is about to run, with so many tokens of each request."""
        if not self._prefills:
            return
        now, tokens = time.monotonic(), sum(scheduled.values())
        for name, prefill in list(self._prefills.items()):
            if prefill.has_token:
                self.end(name)
            elif name in scheduled and prefill.request.num_computed_tokens < prefill.outcome.prompt_tokens:
                prefill.started = prefill.started or now
                prefill.steps.append(tokens)

    def end(self, name: str) -> None:
        if not (prefill := self._prefills.pop(name, None)):
            return
        now, outcome = time.monotonic(), prefill.outcome
        if prefill.has_token and prefill.started:
            self._rate.note(sum(prefill.steps), now - prefill.started)
        if prefill.has_token and prefill.arrived:
            outcome.first_token_seconds = now - prefill.arrived
        if outcome.loaded_tokens:
            # The stages of a pipeline take turns, so only one stage's GPUs are sure to have been busy.
            outcome.gpu_seconds = self._gpus * self._rate.seconds_for(outcome.loaded_tokens)
            outcome.source = "cache"
        elif 2 * outcome.own_tokens >= outcome.prompt_tokens:
            outcome.source = "engine"
        self._outbox.add(prefill.node, outcome)
