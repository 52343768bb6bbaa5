"""A node's Prometheus metrics; docs/node.md explains each."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvcairn_node.index.extents import EXTENT_BYTES
from kvcairn_node.index.tree import CHECKPOINT, PAGE

if TYPE_CHECKING:
    from kvcairn_node.storage import Storage

_SECONDS = (0.0001, 0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10)


class Metrics:
    def __init__(self) -> None:
        self.registry = CollectorRegistry()
        self.lookups = self._counter(
            "lookups", "Lookups, by why the hit went no further", reason="complete not_stored no_state"
        )
        self.asked_tokens = self._counter("asked_tokens", "Tokens in the prompts that were looked up")
        self.hit_tokens = self._counter("hit_tokens", "Tokens that lookups could resume")
        self.stores = self._counter(
            "stores", "Stores, by outcome", outcome="stored too_large no_room damaged abandoned"
        )
        self.received_bytes = self._counter("received_bytes", "Bytes of pages and checkpoints received")
        self.loaded_bytes = self._counter("loaded_bytes", "Bytes given to clients", transport="tcp shm")
        self.disk_bytes = self._counter(
            "disk_bytes", "Bytes read from and written to disk", direction="read written"
        )
        self.errors = self._counter(
            "errors", "Faults, by kind", kind="checksum disk_read disk_write header lease_expired protocol"
        )
        self.request_seconds = Histogram(
            "kvcairn_request_seconds",
            "Time to answer a request",
            ["request"],
            registry=self.registry,
            buckets=_SECONDS,
        )

    def _counter(self, name: str, text: str, **labels: str) -> Counter:
        counter = Counter(f"kvcairn_{name}", text, list(labels), registry=self.registry)
        for values in labels.values():
            for value in values.split():  # A series that starts at 0 shows its first increase.
                counter.labels(value)
        return counter


class StorageCollector(Collector):
    """What is read from the index at each scrape."""

    def __init__(self, storage: "Storage") -> None:
        self._storage = storage

    def collect(self) -> Iterator[Metric]:
        capacity = GaugeMetricFamily(
            "kvcairn_tier_capacity_bytes", "A tier's room for entries", labels=["tier"]
        )
        used = GaugeMetricFamily("kvcairn_tier_used_bytes", "Bytes resident or in motion", labels=["tier"])
        evictions = CounterMetricFamily(
            "kvcairn_evictions", "Entries evicted, by the budget that was full", labels=["budget"]
        )
        with self._storage.locked() as index:
            residency = index.residency
            tiers = {"host": residency.host} | ({"disk": residency.disk.extents} if residency.disk else {})
            for tier, extents in tiers.items():
                capacity.add_metric([tier], extents.capacity * EXTENT_BYTES)
                used.add_metric([tier], (extents.capacity - extents.free) * EXTENT_BYTES)
            for budget in (*tiers, "checkpoints"):
                evictions.add_metric([budget], residency.evictions[budget])
            gauges = [
                ("pages", "Whole pages, in any tier", index.tree.count[PAGE]),
                ("checkpoints", "Checkpoints, in any tier", index.tree.count[CHECKPOINT]),
                ("leases", "Leases held", len(index.leases)),
                ("disk_queue_entries", "Entries on their way to the disk", self._storage.unsaved()),
            ]
            if residency.disk:
                gauges.append(
                    ("disk_healthy", "0 while disk writes fail or hang", self._storage.disk_healthy())
                )
        yield from (capacity, used, evictions)
        for name, text, value in gauges:
            yield GaugeMetricFamily(f"kvcairn_{name}", text, value)
