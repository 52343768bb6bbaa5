"""The engine's Prometheus metrics; docs/reference/serve.md explains each."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge
from prometheus_client.core import CounterMetricFamily, Metric
from prometheus_client.registry import Collector

import kvcairn


class EngineMetrics:
    """The engine's counters and histograms."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.prompt_tokens = self._counter("prompt_tokens", "Prompt tokens, cached or computed", "source")
        self.generated_tokens = self._counter("generated_tokens", "Tokens sampled")
        self.head_only = self._counter("head_only", "Prompts for which only the output head ran")
        self.requests = self._counter("requests", "Generations, by how they ended", "end")
        self.captures = self._counter(
            "captures", "Checkpoints: stored, dropped or skipped", "place", "outcome"
        )
        self.restores = self._counter("restores", "Hits, from the pool or loaded from the cache", "source")
        self.decode_passes = self._counter(
            "decode_passes", "Passes after the prompt, each for one or more requests"
        )
        self.drafts = self._counter("drafts", "Draft tokens, accepted or rejected", "outcome")
        self.running = Gauge(
            "kvcairn_engine_running", "Requests that the scheduler has", registry=self.registry
        )
        self.caching = Gauge("kvcairn_engine_caching", "1 if the cache is in use", registry=self.registry)

    def _counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(f"kvcairn_engine_{name}", text, labels, registry=self.registry)


class ClientCollector(Collector):
    """Gives Prometheus the cache client's counters."""

    def __init__(self, cache: kvcairn.Cache) -> None:
        self._cache = cache

    def collect(self) -> Iterator[Metric]:
        events = CounterMetricFamily("kvcairn_client_events", "The cache client's counters", labels=["event"])
        for name, count in self._cache.stats().items():
            events.add_metric([name], count)
        yield events
