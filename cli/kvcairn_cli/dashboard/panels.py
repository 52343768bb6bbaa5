"""From two readings of the nodes' metrics to one point on each of the page's charts."""

from collections import defaultdict
from collections.abc import Iterable

from prometheus_client.parser import text_string_to_metric_families

Samples = dict[tuple[str, frozenset[tuple[str, str]]], float]
Values = dict[str, float]  # By series.

_TIMED_REQUESTS = ("match", "read", "prepare")


def parse(metrics: str) -> Samples:
    families = text_string_to_metric_families(metrics)
    return {
        (s.name.removeprefix("kvcairn_"), frozenset(s.labels.items())): s.value
        for f in families
        for s in f.samples
    }


def _sum(nodes: Iterable[Samples], name: str, by: str = "", **only: str) -> Values:
    sums: Values = defaultdict(float)
    for samples in nodes:
        for (metric, labels), value in samples.items():
            if metric == name and only.items() <= labels:
                sums[dict(labels).get(by, "")] += value
    return dict(sums)


def _quantile(part: float, buckets: Values) -> float | None:
    """A histogram's quantile, as Prometheus estimates it."""
    bounds = sorted((float(bound), count) for bound, count in buckets.items())
    if not bounds or not (rank := part * bounds[-1][1]):
        return None
    lower = below = 0.0
    for bound, count in bounds[:-1]:
        if count >= rank:
            return lower + (bound - lower) * (rank - below) / (count - below)
        lower, below = bound, count
    return lower


def point(before: dict[str, Samples], now: dict[str, Samples], seconds: float) -> dict[str, Values]:
    """One point for each panel. Nodes are by incarnation, so one that has restarted starts afresh."""
    rates = [
        {series: (value - before[node].get(series, 0.0)) / seconds for series, value in samples.items()}
        for node, samples in now.items()
        if node in before
    ]
    all_asked = sum(_sum(rates, "asked_tokens_total").values())
    used, capacity = (_sum(now.values(), f"tier_{name}_bytes", "tier") for name in ("used", "capacity"))
    if s3_capacity := _sum(now.values(), "s3_capacity_bytes"):
        used["s3"], capacity["s3"] = _sum(now.values(), "s3_used_bytes")[""], s3_capacity[""]
    latency = {
        r: _quantile(0.99, _sum(rates, "request_seconds_bucket", "le", request=r)) for r in _TIMED_REQUESTS
    }
    return {
        "tiers": {
            tier: n / all_asked for tier, n in _sum(rates, "hit_tokens_total", "tier").items() if all_asked
        },
        "tenants": _sum(rates, "loaded_tokens_total", "tenant"),
        "models": _sum(rates, "loaded_tokens_total", "model"),
        "reasons": _sum(rates, "misses_total", "cause"),
        "latency": {request: value for request, value in latency.items() if value is not None},
        "throughput": {f"load {way}": n for way, n in _sum(rates, "loaded_bytes_total", "transport").items()}
        | {"store": sum(_sum(rates, "received_bytes_total").values())},
        "fill": {tier: used[tier] / room for tier, room in capacity.items()},
        "evictions": _sum(rates, "evictions_total", "budget"),
        "errors": _sum(rates, "errors_total", "kind"),
    }
