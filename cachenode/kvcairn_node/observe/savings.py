"""What engines were saved, by tenant and model: as counters, and over the last minutes."""

import contextlib
import threading
import time
from collections import defaultdict
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvcairn.model.identity import without_revision
from kvcairn.protocol import messages as wire
from kvcairn.protocol.savings import WINDOW_MINUTES, Savings, merged

# Clients choose the names, so past these of one tenant the others share one.
MAX_MODELS = 32
OTHER_MODELS = "(other)"
_FIRST_TOKEN_SECONDS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


def model_label(model: str) -> str:
    """A model's name without its revision, and with nothing that could steer a terminal or break a line."""
    name = without_revision(model)
    return name if name.isprintable() else "".join(each if each.isprintable() else "?" for each in name)


class SavingsCounter:
    """Counts loaded tokens, saved time and misses, by tenant and model."""

    def __init__(self, registry: CollectorRegistry, clock: Callable[[], float] = time.monotonic) -> None:
        def counter(name: str, text: str, *labels: str) -> Counter:
            return Counter(f"kvcairn_{name}", text, ["tenant", "model", *labels], registry=registry)

        self._prompt_tokens = counter("prompt_tokens", "Tokens in engines' prompts")
        self._loaded_tokens = counter("loaded_tokens", "Tokens loaded beyond the engine's own hit")
        self._gpu_seconds = counter("saved_gpu_seconds", "Prefill that loads replaced, at measured rates")
        self._misses = counter("misses", "Misses, and hits that were not loaded", "cause")
        self._first_token = Histogram(
            "kvcairn_first_token_seconds",
            "Time to the first token, by where the prompt's KV came from",
            ["tenant", "model", "source"],
            registry=registry,
            buckets=_FIRST_TOKEN_SECONDS,
        )
        self._clock, self._lock = clock, threading.Lock()
        self._minutes: dict[int, dict[tuple[str, str], Savings]] = {}
        self._last_used = defaultdict[str, dict[str, int]](dict)  # The minute, by tenant and model.
        self._causes: set[str] = set()

    def count_tokens(self, tenant: str, model: str, prompt: int, loaded: int, gpu_seconds: float = 0) -> None:
        with self._lock:
            now = self._now(tenant, model)
            now.prompt_tokens += prompt
            now.loaded_tokens += loaded
            now.gpu_seconds += gpu_seconds
            self._prompt_tokens.labels(tenant, now.model).inc(prompt)
            self._loaded_tokens.labels(tenant, now.model).inc(loaded)
            self._gpu_seconds.labels(tenant, now.model).inc(gpu_seconds)

    def count_first_token(self, tenant: str, model: str, seconds: float, source: wire.Source) -> None:
        with self._lock:
            now = self._now(tenant, model)
            if source != "engine":  # Its own hits would make a miss look fast.
                (now.with_hit if source == "cache" else now.without_hit).add(seconds)
            self._first_token.labels(tenant, now.model, source).observe(seconds)

    def count_miss(self, tenant: str, model: str, cause: str) -> None:
        with self._lock:
            now = self._now(tenant, model)
            now.misses[cause] = now.misses.get(cause, 0) + 1
            self._causes.add(cause)
            self._misses.labels(tenant, now.model, cause).inc()

    def recent(self) -> list[Savings]:
        with self._lock:
            self._minute()
            return merged(part for parts in self._minutes.values() for part in parts.values())

    def _minute(self) -> int:
        minute = int(self._clock() // 60)
        if minute not in self._minutes:
            self._minutes = {at: kept for at, kept in self._minutes.items() if at > minute - WINDOW_MINUTES}
            self._minutes[minute] = {}
        return minute

    def _now(self, tenant: str, model: str) -> Savings:
        minute, models, name = self._minute(), self._last_used[tenant], model_label(model)
        if name not in models and len(models) >= MAX_MODELS:
            oldest = min(models, key=models.__getitem__)
            if models[oldest] <= minute - WINDOW_MINUTES:
                self._forget(tenant, oldest)
            else:
                name = OTHER_MODELS
        models[name] = minute
        return self._minutes[minute].setdefault((tenant, name), Savings(tenant, name))

    def _forget(self, tenant: str, model: str) -> None:
        del self._last_used[tenant][model]
        series: list[tuple[Counter | Histogram, tuple[str, ...]]] = [
            *((each, ()) for each in (self._prompt_tokens, self._loaded_tokens, self._gpu_seconds)),
            *((self._misses, (cause,)) for cause in self._causes),
            *((self._first_token, (source,)) for source in wire.SOURCES),
        ]
        for metric, labels in series:
            with contextlib.suppress(KeyError):
                metric.remove(tenant, model, *labels)
