"""One request, a token at a time."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kvcairn_engine.checkpoints import Checkpoints
from kvcairn_engine.metrics import Metrics
from kvcairn_engine.model import Model
from kvcairn_engine.sampling import Sample, Sampler, Sampling
from kvcairn_engine.snapshots import HIDDEN, Snapshot
from kvcairn_engine.text import TextStream


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    history: int = 0  # In a chat, the tokens before the template's generation prompt.
    salt: str | None = None
    id: str = ""


class Step(NamedTuple):
    sample: Sample
    text: str
    finish_reason: str | None


class Generation:
    """Making one restores its prefix, on any thread. `step` and `close` belong to the model's thread."""

    def __init__(
        self, request: Request, model: Model, checkpoints: Checkpoints | None, metrics: Metrics
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt)  # The last one sampled has not been run.
        self.cached_tokens = 0
        self.last_capture: Future[None] | None = None
        self._model = model
        self._checkpoints = checkpoints
        self._metrics = metrics
        self._sampler = Sampler(request.sampling)
        # A chat reply is a text of its own; a completion goes on from its prompt.
        self._text = TextStream(model.tokenizer, () if request.history else request.prompt, request.stop)
        self._cache: Any = None
        self._hidden = torch.empty(0)  # Of the tokens that were run last.
        self._accepted: Snapshot | None = None  # From before the tokens that a stop string may cut.
        self._end = "abort"
        self._closed = False
        if checkpoints:
            self._resume, snapshot = checkpoints.restore(request.prompt, request.salt, request.id)
            if snapshot:
                self.cached_tokens = snapshot.length
                self._cache = checkpoints.snapshots.restore(snapshot)
                self._hidden = snapshot.state.get(HIDDEN, self._hidden)[None]
        self._computed = self._captured = self.cached_tokens

    def step(self) -> Step:
        try:
            logits = (
                self._prefill()
                if len(self.tokens) == len(self.request.prompt)
                else self._run(len(self.tokens))
            )
            sample = self._sampler.sample(logits)
        except BaseException:
            self._end = "error"  # The cache may be half updated.
            raise
        self.tokens.append(sample.token)
        self._metrics.generated_tokens.inc()
        at_end_token = sample.token in self._model.end_tokens and not self.request.ignore_eos
        text = "" if at_end_token else self._text.add(sample.token)
        if self._text.stopped:
            self._end = "stop"
        elif at_end_token or len(self.tokens) - len(self.request.prompt) >= self.request.max_tokens:
            self._end, self._accepted = "stop" if at_end_token else "length", None
            text += self._text.rest()
        else:
            if not (self._checkpoints and self._text.may_stop):
                self._accepted = None
            elif self._accepted is None:
                self._accepted = self._snapshot(self._computed)
            return Step(sample, text, None)
        self.close()
        return Step(sample, text, self._end)

    def close(self) -> None:
        """Capture where the generation ended, however it did."""
        if self._closed:
            return
        self._closed = True
        self._metrics.requests.labels(self._end).inc()
        if self._end != "error":
            self._capture("generation_end", self._accepted.length if self._accepted else self._computed)
        self._cache = self._accepted = None

    def _prefill(self) -> torch.Tensor:
        prompt = len(self.tokens)
        self._metrics.prompt_tokens.labels("cached").inc(self.cached_tokens)
        self._metrics.prompt_tokens.labels("computed").inc(prompt - self.cached_tokens)
        if self._computed == prompt:
            self._metrics.head_only.inc()
            return self._model.head(self._hidden[-1])
        if not self._checkpoints:
            return self._run(prompt)
        places = {self._resume.fork: "fork", self.request.history: "history_end", prompt: "prompt_end"}
        recurrent = self._checkpoints.space.layout.recurrent
        for length in sorted(length for length in places if length > self.cached_tokens):
            # A state exists only where a pass ends; pages alone can be cut afterwards.
            if length > self._computed:
                logits = self._run(length if recurrent else prompt)
            self._capture(places[length], length)
        return logits

    def _run(self, end: int) -> torch.Tensor:
        logits, self._hidden, self._cache = self._model.forward(
            self.tokens[self._computed : end], self._computed, self._cache
        )
        self._computed = end
        return logits

    def _snapshot(self, length: int) -> Snapshot:
        assert self._checkpoints
        return self._checkpoints.snapshots.take(
            self._cache, length, self._hidden[length - self._computed - 1]
        )

    def _capture(self, place: str, length: int) -> None:
        if not self._checkpoints or length <= self._captured:
            return
        capture = self._checkpoints.capture(
            place, self._resume, self.tokens[:length], lambda: self._accepted or self._snapshot(length)
        )
        if capture:
            self._captured, self.last_capture = length, capture
