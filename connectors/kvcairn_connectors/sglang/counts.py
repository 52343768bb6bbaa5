"""Counts for Prometheus. SGLang's server collects those of all its processes."""

import functools
from typing import Any

from kvcairn_connectors.metrics import METRICS


@functools.cache
def _counter(name: str) -> Any:
    from prometheus_client import Counter  # Only once SGLang has chosen the folder that its processes share.

    help, labels = METRICS[name]
    return Counter(f"sglang:kvcairn_{name}", help, labels)


def count(name: str, amount: float = 1, label: str = "") -> None:
    (_counter(name).labels(label) if label else _counter(name)).inc(amount)
