"""A node's Prometheus metrics; docs/reference/node.md explains each."""

from collections import defaultdict

from prometheus_client import CollectorRegistry, Counter, Histogram

from kvcairn_node.observe.refusals import Refusals
from kvcairn_node.observe.savings import SavingsCounter

REASONS = ("complete", "not_stored", "no_state", "timeout", "unreachable")
TIERS = ("device", "host", "disk", "redis", "s3")
_OUTCOMES = "stored too_large no_room outranked damaged abandoned draining purged"
_FAULTS = "checksum disk_read disk_write header device lease_expired protocol redis s3 unauthorized"
_LIMITS = "connections open_files threads requests open_writes"
_WAYS = "read written"
_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class NodeMetrics:
    """A node's counters and histograms."""

    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.savings = SavingsCounter(self.registry)

        def counter(name: str, text: str, **labels: str) -> Counter:
            made = Counter(f"kvcairn_{name}", text, list(labels), registry=self.registry)
            for value in " ".join(labels.values()).split():
                made.labels(value)  # A series that starts at 0 shows its first increase.
            return made

        self.lookups = counter("lookups", "Lookups, by why the hit went no further", reason=" ".join(REASONS))
        self.asked_tokens = counter("asked_tokens", "Tokens in the prompts looked up", tenant="")
        self.hit_tokens = counter("hit_tokens", "Tokens that lookups could resume", tenant="", tier="")
        self.stores = counter("stores", "Stores, by outcome", outcome=_OUTCOMES)
        self.redis_bytes = counter("redis_bytes", "Bytes of entries from and to Redis", direction=_WAYS)
        self.s3_bytes = counter("s3_bytes", "Bytes from and to S3", direction=_WAYS)
        self.s3_requests = counter("s3_requests", "Requests to S3", request="get put list delete")
        self.received_bytes = counter("received_bytes", "Bytes of pages and checkpoints received")
        self.loaded_bytes = counter("loaded_bytes", "Bytes given to clients", transport="tcp shm")
        self.disk_bytes = counter("disk_bytes", "Bytes read from and written to disk", direction=_WAYS)
        self.device_bytes = counter("device_bytes", "Bytes from and to the device tier", direction=_WAYS)
        self.errors = counter("errors", "Faults, by kind", kind=_FAULTS)
        refused = counter("refusals", "Refusals, by the limit that was met", limit=_LIMITS)
        self.refusals = Refusals(lambda limit: refused.labels(limit).inc())
        self.request_seconds = Histogram(
            "kvcairn_request_seconds",
            "Time to answer a request",
            ["request"],
            registry=self.registry,
            buckets=_SECONDS,
        )

    def totals(self, counter: Counter, label: str = "") -> dict[str, float]:
        """The counter's sum for each value of `label`."""
        sums: dict[str, float] = defaultdict(float)
        for family in counter.collect():
            for sample in family.samples:
                if sample.name.endswith("_total"):
                    sums[sample.labels.get(label, "")] += sample.value
        return dict(sums)
