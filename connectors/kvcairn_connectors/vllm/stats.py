"""Counts from the scheduler and the workers, for vLLM's log and for Prometheus.

A count's name is a metric's, and for one with a label, a colon and the label's value.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

from kvcairn_connectors.metrics import METRICS

_RATES = {
    "hit_rate": ("loaded_tokens", "asked_tokens", 1),
    "load_gb_per_s": ("load_bytes", "load_seconds", 1e-9),
    "save_gb_per_s": ("save_bytes", "save_seconds", 1e-9),
}


@dataclass
class Stats(KVConnectorStats):
    """The counts since vLLM last asked."""

    def reset(self) -> None:
        self.data: dict[str, float] = {}

    def aggregate(self, other: Self) -> Self:
        total = Counter(self.data)
        total.update(other.data)
        self.data = dict(total)
        return self

    def reduce(self) -> dict[str, float]:
        """The figures for vLLM's log.

        Rates come from the sums, as a mean of rates would weigh a small load like a large one.
        """
        rates = {
            name: scale * self.data.get(above, 0) / self.data[below]
            for name, (above, below, scale) in _RATES.items()
            if self.data.get(below)
        }
        return {name: round(value, 3) for name, value in sorted((self.data | rates).items())}

    def is_empty(self) -> bool:
        return not any(self.data.values())


class ConnectorMetrics(KVConnectorPromMetrics):
    """The connector's Prometheus metrics."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters = {
            name: self._counter_cls(f"vllm:kvcairn_{name}", help, [*self._labelnames, *labels])
            for name, (help, labels) in METRICS.items()
        }

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        for key, amount in transfer_stats_data.items():
            name, *label = key.split(":", 1)
            self._counters[name].labels(*self.per_engine_labelvalues[engine_idx], *label).inc(amount)
