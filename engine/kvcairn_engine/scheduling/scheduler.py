"""What runs next. A step serves head-only hits, repairs drafts, prefills one chunk, and decodes."""

import contextlib
import math
import time
from collections.abc import Iterator

import torch

from kvcairn_engine.metrics import EngineMetrics
from kvcairn_engine.model import batches
from kvcairn_engine.model.drafts import Drafter, recording
from kvcairn_engine.model.model import Model
from kvcairn_engine.roles import Role
from kvcairn_engine.scheduling.generation import Generation

_SHORT_TOKENS = 1024


def _by_length(generations: list[Generation]) -> list[list[Generation]]:
    """Batches in which padding at most doubles a row, or adds little."""
    groups: list[list[Generation]] = []
    for generation in sorted(generations, key=lambda g: -g.computed):
        if not groups or groups[-1][0].computed > max(2 * generation.computed, _SHORT_TOKENS):
            groups.append([])
        groups[-1].append(generation)
    return groups


class Scheduler:
    """Runs the engine's requests, a step at a time."""

    def __init__(
        self,
        model: Model,
        metrics: EngineMetrics,
        role: Role,
        chunk: int,
        page: int,
        recurrent: bool,
        batching: bool,
        drafter: Drafter | None,
    ) -> None:
        self._model, self._metrics, self._role, self._drafter = model, metrics, role, drafter
        self._chunk, self._page, self._recurrent, self._batching = chunk, page, recurrent, batching
        self._last_prefilled: Generation | None = None

    @torch.inference_mode()
    def step(self, generations: list[Generation]) -> None:
        """Each of them ends, or gains a token, or waits while another's chunk runs."""
        decoding = [g for g in generations if g.replied]
        self._answer_from_hidden([g for g in generations if g.computed == len(g.tokens)])
        self._repair([g for g in generations if not g.closed and g.draft and g.draft.slots < g.computed])
        self._prefill([g for g in generations if not (g.closed or g.replied)])
        if self._drafter:
            for generation in decoding:
                self._speculate(generation)
        else:
            for batch in _by_length(decoding) if self._batching else [[g] for g in decoding]:
                self._decode(batch)

    @torch.inference_mode()
    def abort(self, generation: Generation, why: Exception | None = None) -> None:
        with self._serving(generation):
            generation.close("abort", why)

    @contextlib.contextmanager
    def _serving(self, *generations: Generation) -> Iterator[None]:
        """An error ends these, and no others."""
        try:
            yield
        except Exception as error:  # noqa: BLE001
            for generation in generations:
                generation.close("error", error)

    def _sample(self, generation: Generation, logits: torch.Tensor) -> None:
        if self._role == Role.PREFILL:
            generation.end = "handed_over"
        else:
            generation.sample(logits)

    def _answer_from_hidden(self, hits: list[Generation]) -> None:
        if not hits:
            return
        self._metrics.head_only.inc(len(hits))
        with self._serving(*hits):
            for generation, logits in zip(
                hits, self._model.head(torch.cat([g.hidden for g in hits])), strict=True
            ):
                with self._serving(generation):
                    self._sample(generation, logits)
                    generation.settle()

    def _repair(self, restored: list[Generation]) -> None:
        if self._drafter and restored:
            with self._serving(*restored):
                drafts, hidden = [g.draft for g in restored if g.draft], [g.hidden[-1] for g in restored]
                self._drafter.repair(drafts, hidden, [g.tokens[g.computed] for g in restored])

    def _prefill(self, waiting: list[Generation]) -> None:
        """Prefill one chunk.

        Prompts take turns, so a short one waits for one chunk of a long one, and not for all.
        """
        turn = waiting.index(self._last_prefilled) + 1 if self._last_prefilled in waiting else 0
        left, self._last_prefilled = self._chunk or math.inf, None
        for generation in waiting[turn:] + waiting[:turn]:
            end = self._chunk_end(generation)
            if (left := left - (end - generation.computed)) < 0:
                return
            self._last_prefilled = generation
            with self._serving(generation):
                self._run_chunk(generation, end)

    def _chunk_end(self, generation: Generation) -> int:
        start, end = generation.computed, len(generation.tokens)
        if self._chunk and end - start > self._chunk:
            end = (start + self._chunk) // self._page * self._page
        # A state exists only where a pass ends; pages alone can be cut afterwards.
        return min([end, *generation.places]) if self._recurrent else end

    def _run_chunk(self, generation: Generation, end: int) -> None:
        start, tokens = generation.computed, generation.tokens[generation.computed : end]
        seen = [image for image in generation.request.images if image.start < end and start < image.end]
        known = generation.features
        generation.features = {
            i.start: known[i.start] if i.start in known else self._model.look(i.pixels) for i in seen
        }
        began = time.monotonic()
        logits, generation.hidden, generation.cache = self._model.forward(
            tokens, start, generation.cache, features=generation.features
        )
        generation.computed = end
        self._metrics.prompt_tokens.labels("computed").inc(end - start)
        if end == len(generation.tokens):
            generation.features = {}
            self._sample(generation, logits)
        generation.note_prefill(end - start, time.monotonic() - began)
        self._settle(generation)

    def _settle(self, generation: Generation) -> None:
        """The head gets each new hidden vector with the next token: after a middle chunk, the prompt's."""
        if self._drafter and (draft := generation.draft):
            next_tokens = generation.tokens[draft.slots + 1 : generation.computed + (not generation.end)]
            if next_tokens:
                self._drafter.feed(draft, generation.hidden[: len(next_tokens)], next_tokens)
        generation.settle()

    def _decode(self, batch: list[Generation]) -> None:
        if not batch:
            return
        tokens, lengths = [g.tokens[-1] for g in batch], [g.computed for g in batch]
        with self._serving(*batch):
            if len(batch) == 1:
                logits, hidden, cache = self._model.forward(tokens, lengths[0], batches.alone(batch[0].cache))
                logits, caches = logits[None], [cache]
            else:
                cache = batches.together([g.cache for g in batch], lengths)
                logits, hidden, cache = self._model.forward_batch(tokens, lengths, cache)
                caches = batches.rows_of(cache, [length + 1 for length in lengths])
            self._metrics.decode_passes.inc()
            for row, generation in enumerate(batch):
                generation.cache, generation.hidden = caches[row], hidden[row : row + 1]
                generation.computed += 1
                with self._serving(generation):
                    generation.sample(logits[row])
                    self._settle(generation)

    def _speculate(self, generation: Generation) -> None:
        """Check a request's drafts.

        A draft stands if the request's own sampler picks it, so the tokens are those of a plain run.
        """
        assert self._drafter and generation.draft
        count = min(self._drafter.count, generation.request.max_tokens - generation.replied - 1)
        if not count:
            return self._decode([generation])
        with self._serving(generation):
            drafts, cache, accepted = self._drafter.propose(generation.draft, count), generation.cache, 0
            with recording(cache, count):
                logits, hidden, _ = self._model.forward_all(
                    [generation.tokens[-1], *drafts], generation.computed, cache
                )
                while generation.sample(logits[accepted]) and drafts[accepted:][:1] == generation.tokens[-1:]:
                    accepted += 1
                cache.crop(accepted - count)
            generation.hidden = hidden[: accepted + 1]
            generation.computed += accepted + 1
            self._metrics.decode_passes.inc()
            self._metrics.drafts.labels("accepted").inc(accepted)
            self._metrics.drafts.labels("rejected").inc(count - accepted)
            self._settle(generation)
        return None
