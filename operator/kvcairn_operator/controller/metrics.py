"""The operator's Prometheus metrics; docs/reference/operator.md explains each."""

from collections.abc import Callable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvcairn_operator.controller.engine_pods import EnginePods
from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.kube.queue import Queue


class OperatorCollector(Collector):
    """Gives Prometheus the operator's gauges."""

    def __init__(
        self, queue: Queue, reconciler: Reconciler, pods: EnginePods, is_leading: Callable[[], bool]
    ) -> None:
        self._queue, self._reconciler, self._pods, self._is_leading = queue, reconciler, pods, is_leading

    def collect(self) -> Iterator[Metric]:
        yield CounterMetricFamily("kvcairn_operator_passes", "Passes over a CacheCluster", self._queue.passes)
        yield CounterMetricFamily("kvcairn_operator_failures", "Passes that failed", self._queue.failures)
        leads = self._is_leading()
        yield GaugeMetricFamily("kvcairn_operator_leader", "1 on the replica that leads", leads)
        if leads:
            yield from self._of_caches()

    def _of_caches(self) -> Iterator[Metric]:
        # Not `namespace` and `pod`, which a scrape sets to the operator's own.
        ready = GaugeMetricFamily(
            "kvcairn_cache_ready",
            "1 if it is Ready, and no update is stuck",
            labels=["cache_namespace", "cache"],
        )
        for key, is_ready in list(self._reconciler.ready.items()):
            ready.add_metric(key, is_ready)
        yield ready
        degraded = GaugeMetricFamily(
            "kvcairn_cache_degraded", "1 while it is Degraded", labels=["cache_namespace", "cache", "reason"]
        )
        for key, reason in list(self._reconciler.degraded.items()):
            degraded.add_metric([*key, reason], 1)
        yield degraded
        estimated = GaugeMetricFamily(
            "kvcairn_cache_estimated_hit_rate",
            "The recent hit rate, had the capacity been this multiple",
            labels=["cache_namespace", "cache", "capacity"],
        )
        for key, rates in list(self._reconciler.hit_rates.items()):
            for times, rate in rates.items():
                estimated.add_metric([*key, str(times)], rate)
        yield estimated
        connected = GaugeMetricFamily(
            "kvcairn_engine_pod_connected",
            "1 if a running pod with the label is connected to its cache, and not uncached",
            labels=["engine_namespace", "engine_pod", "cache_namespace", "cache"],
        )
        for pod in self._pods.engine_pods:
            connected.add_metric([pod.namespace, pod.name, *pod.cache], pod.connected)
        yield connected
