"""One request's tokens, caches and checkpoints. The scheduler decides what runs, and when."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from kvcairn.model.signals import stop_after
from kvcairn_engine.metrics import EngineMetrics
from kvcairn_engine.model import batches
from kvcairn_engine.model.drafts import Drafter
from kvcairn_engine.model.images import Image
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.sampling import Sample, Sampler, Sampling
from kvcairn_engine.model.snapshots import HIDDEN, Snapshot
from kvcairn_engine.model.text import TextStream
from kvcairn_engine.scheduling.checkpoints import Checkpoints


@dataclass(frozen=True)
class Request:
    """What a client has asked for."""

    prompt: list[int]
    max_tokens: int
    sampling: Sampling = field(default_factory=Sampling)
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    history: int = 0  # In a chat, the tokens before the template's generation prompt.
    salt: str | None = None
    id: str = ""
    images: tuple[Image, ...] = ()
    session: str | None = None
    arrived: float = field(default_factory=time.monotonic, compare=False)


class TokenStep(NamedTuple):
    """One generated token, with its text."""

    sample: Sample
    text: str
    finish_reason: str | None


# What a generation tells its listener: each step, and last None or the error that ended it.
News = TokenStep | Exception | None


class Generation:
    """One running request.

    Making one restores its prefix, on any thread. The rest belongs to the scheduler's.
    """

    def __init__(
        self,
        request: Request,
        model: Model,
        checkpoints: Checkpoints | None,
        drafter: Drafter | None,
        metrics: EngineMetrics,
        tell: Callable[[News], None],
    ) -> None:
        self.request = request
        self.tokens = list(request.prompt)  # The last one sampled has not been run.
        self.cached_tokens = 0
        self.cache: Any = None
        self.hidden = torch.empty(0)  # Of the tokens that were run last.
        self.draft = drafter.start() if drafter else None
        self.features: dict[int, torch.Tensor] = {}  # Of the image that a chunk ended in, by its start.
        self.places: dict[int, str] = {}  # Lengths within the prompt that are still to be captured.
        self.end: str | None = None
        self.last_capture: Future[bool] | None = None
        self._model, self._checkpoints, self._metrics, self._tell = model, checkpoints, metrics, tell
        self._sampler = Sampler(request.sampling)
        # A chat reply is a text of its own; a completion goes on from its prompt.
        self._text = TextStream(model.tokenizer, () if request.history else request.prompt, request.stop)
        self._uncut: Snapshot | None = None  # From before the tokens that a stop string may cut.
        self._untold: list[TokenStep] = []
        self._prefill_tokens, self._prefill_seconds = 0, 0.0
        self.closed = False
        if checkpoints:
            self._restore(checkpoints, drafter)
        self.computed = self._captured = self.cached_tokens
        metrics.prompt_tokens.labels("cached").inc(self.cached_tokens)

    def _restore(self, checkpoints: Checkpoints, drafter: Drafter | None) -> None:
        request = self.request
        media = [image[:3] for image in request.images]
        self._resume, snapshot = checkpoints.restore(request.prompt, request.salt, request.id, media)
        self._resume = self._resume._replace(session=request.session)
        if snapshot:
            self.cached_tokens = snapshot.length
            self.cache = checkpoints.snapshots.restore(snapshot)
            self.hidden = snapshot.state.get(HIDDEN, self.hidden)[None].to(self._model.module.device)
            self.draft = drafter.start(snapshot.kv[-1]) if drafter else None
        places = {
            self._resume.fork: "fork",
            request.history: "history_end",
            len(request.prompt): "prompt_end",
        }
        self.places = {
            length: place for length, place in sorted(places.items()) if length > self.cached_tokens
        }

    @property
    def replied(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def note_prefill(self, tokens: int, seconds: float) -> None:
        """Record the time of one chunk.

        A GPU may still be busy with it, so only the sum up to the first token is true.
        """
        self._prefill_tokens += tokens
        self._prefill_seconds += seconds
        if self._checkpoints and self.replied:
            self._checkpoints.prefill_rate.note(self._prefill_tokens, self._prefill_seconds)

    def sample(self, logits: torch.Tensor) -> bool:
        """Sample a token. Returns whether another token may follow before `settle`."""
        sample = self._sampler.sample(logits)
        self.tokens.append(sample.token)
        self._metrics.generated_tokens.inc()
        if self._checkpoints and self.replied == 1:
            seconds = time.monotonic() - self.request.arrived
            self._checkpoints.report_first_token(self._resume, seconds, self.cached_tokens)
        at_end_token = sample.token in self._model.end_tokens and not self.request.ignore_eos
        text = "" if at_end_token else self._text.add(sample.token)
        if self._text.stopped:
            self.end = "stop"
        elif at_end_token or self.replied >= self.request.max_tokens:
            self.end, self._uncut = "stop" if at_end_token else "length", None
            text += self._text.rest()
        elif not self._text.may_stop:
            self._uncut = None
        self._untold.append(TokenStep(sample, text, self.end))
        return not (self.end or self._needs_uncut())

    def _needs_uncut(self) -> bool:
        return bool(self._checkpoints and self._text.may_stop and self._uncut is None)

    def settle(self) -> None:
        """Take the captures that are due after a pass, once the caches hold exactly the `computed` tokens."""
        steps, self._untold = self._untold, []
        for step in steps:
            self._tell(step)
        for length in [length for length in self.places if length <= self.computed]:
            self._capture(self.places.pop(length), length)
        if self.end:
            self.close(self.end)
        elif self._needs_uncut():
            self._uncut = self._snapshot(self.computed)
        elif self.places and not (self.last_capture and not self.last_capture.done()):
            self._capture_pages()

    def close(self, end: str, error: Exception | None = None) -> None:
        """Capture where the generation ended. After an error the cache may be half updated."""
        if self.closed:
            return
        self.closed = True
        self._metrics.requests.labels(end).inc()
        try:
            if self._checkpoints and end != "error":
                self._resume = self._resume._replace(finish=stop_after(self.tokens) if end == "stop" else end)
                self._capture("generation_end", self._uncut.length if self._uncut else self.computed)
        finally:
            self.cache = self.draft = self._uncut = None
            self._tell(error)

    def _snapshot(self, length: int) -> Snapshot:
        assert self._checkpoints
        hidden = self.hidden[length - self.computed - 1]
        snapshot = self._checkpoints.snapshots.take(batches.alone(self.cache), length, hidden)
        return snapshot._replace(kv=[*snapshot.kv, self.draft.stored(length)]) if self.draft else snapshot

    def _capture(self, place: str, length: int) -> None:
        if not self._checkpoints or length <= self._captured:
            return
        capture = self._checkpoints.capture(
            place, self._resume, self.tokens[:length], lambda: self._uncut or self._snapshot(length)
        )
        if capture:
            self._captured, self.last_capture = length, capture

    def _capture_pages(self) -> None:
        """Store the pages of a middle chunk. A state for each would take more room than they do."""
        assert self._checkpoints
        length = self.computed
        if length > self._captured and length % self._resume.space.page_tokens == 0:
            capture = self._checkpoints.capture(
                "chunk", self._resume, self.tokens[:length], lambda: self._snapshot(length)._replace(state={})
            )
            self.last_capture = capture or self.last_capture
