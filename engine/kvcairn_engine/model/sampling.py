"""From logits to a token."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

# Below this a temperature overflows the logits, and means greedy anyway.
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Sampling:
    """A request's sampling settings."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # How many alternatives to report.


class Sample(NamedTuple):
    """A sampled token. Log-probabilities are the model's own, before any setting is applied."""

    token: int
    logprob: float
    alternatives: list[tuple[int, float]]


class Sampler:
    """Samples one request's tokens."""

    def __init__(self, settings: Sampling) -> None:
        self._settings = settings
        self._counts: Counter[int] = Counter()
        self._random = torch.Generator()
        if settings.seed is None:
            self._random.seed()
        else:
            self._random.manual_seed(settings.seed % (1 << 64))

    @torch.inference_mode()
    def sample(self, logits: torch.Tensor) -> Sample:
        logits = logits.float().cpu()
        token = self._choose(self._adjusted(logits))
        self._counts[token] += 1
        if self._settings.logprobs is None:
            return Sample(token, 0.0, [])
        logprobs = logits.log_softmax(-1).clamp(min=-9999.0)  # JSON has no infinity.
        values, tokens = logprobs.topk(min(self._settings.logprobs, len(logprobs)))
        return Sample(token, float(logprobs[token]), list(zip(tokens.tolist(), values.tolist(), strict=True)))

    def _adjusted(self, logits: torch.Tensor) -> torch.Tensor:
        settings = self._settings
        changes = dict(settings.logit_bias)
        if settings.presence_penalty or settings.frequency_penalty:
            for token, count in self._counts.items():
                changes[token] = (
                    changes.get(token, 0.0) - settings.presence_penalty - count * settings.frequency_penalty
                )
        if not changes:
            return logits
        return logits.index_add(
            0, torch.tensor(list(changes)), torch.tensor(list(changes.values()), dtype=logits.dtype)
        )

    def _choose(self, logits: torch.Tensor) -> int:
        settings = self._settings
        if settings.temperature < _GREEDY_BELOW:
            return int(logits.argmax())
        weights = (logits / settings.temperature).softmax(-1)
        if settings.top_k > 0 or settings.top_p < 1:
            ordered, tokens = weights.sort(descending=True)
            if settings.top_k > 0:
                ordered[settings.top_k :] = 0
            beyond = ordered.cumsum(0) - ordered >= settings.top_p * ordered.sum()
            beyond[0] = False
            weights = torch.zeros_like(weights).scatter(0, tokens, ordered.masked_fill(beyond, 0))
        return int(torch.multinomial(weights, 1, generator=self._random))
