"""A node's state, for `kvcairn status` and as metrics."""

import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from kvcairn.protocol.admin_messages import (
    CAPACITIES,
    ModelUsage,
    NodeState,
    RedisState,
    RulesState,
    S3State,
    Usage,
)
from kvcairn.util.release import release
from kvcairn_node.index.allocation.extents import EXTENT_BYTES
from kvcairn_node.index.index import PROBE_MODEL
from kvcairn_node.index.tree import CHECKPOINT, PAGE
from kvcairn_node.observe.savings import MAX_MODELS, OTHER_MODELS, model_label
from kvcairn_node.server.services import Services
from kvcairn_node.storage.contents import models_in
from kvcairn_node.tiers.s3.tier import S3Tier

_SPACES_LISTED = 1000


def node_state(node: Services) -> NodeState:
    metrics, redis, disk_io = node.metrics, node.redis, node.storage.disk_io
    counters = {
        name: sum(metrics.totals(getattr(metrics, name)).values())
        for name in ("lookups", "asked_tokens", "hit_tokens", "loaded_bytes", "received_bytes")
    }
    savings = metrics.savings.recent()
    with node.storage.locked() as index:
        residency, link = index.residency, redis and redis.link
        tiers = {"host": residency.host} | ({"disk": residency.disk.extents} if residency.disk else {})
        tiers |= {"device": residency.device} if residency.device else {}
        shares = {name: index.shares.named(name) for name in node.tenants.current.names}
        shares |= {name: share for name, share in index.shares.by_tenant.items() if share.used}
        return NodeState(
            incarnation=node.incarnation,
            version=release(),
            time=time.time(),
            uptime_seconds=time.monotonic() - node.start_time,
            zone=node.cluster.zone,
            progress=node.handover.progress,
            tiers={
                name: Usage((t.capacity - t.free) * EXTENT_BYTES, t.capacity * EXTENT_BYTES)
                for name, t in tiers.items()
            },
            disk_healthy=not disk_io or disk_io.healthy(),
            pages=index.tree.count[PAGE],
            checkpoints=index.tree.count[CHECKPOINT],
            leases=len(index.leases) + (len(node.shared.leases) if node.shared else 0),
            counters=counters | {"evictions": residency.evictions.total()},
            errors={kind: count for kind, count in metrics.totals(metrics.errors, "kind").items() if count},
            tenants={
                name: Usage(
                    s.used * EXTENT_BYTES,
                    s.quota and s.quota * EXTENT_BYTES,
                    s.pinned * EXTENT_BYTES,
                    index.shares.held_by(name),
                )
                for name, s in shares.items()
            },
            engines=node.engines.connected(),
            spaces=[home for home in index.spaces.values() if home.space.model != PROBE_MODEL][
                -_SPACES_LISTED:
            ],
            peers=list(map(str, node.config.peers)),
            unreachable_peers=[f"{peer.address}: {peer.error}" for peer in node.cluster.peers() if peer.error]
            + [f"{name}: {error}" for name, error in node.cluster.unresolved.items()],
            reached_peers=[peer.incarnation for peer in node.cluster.peers() if peer.status],
            redis=RedisState(
                link.url,
                link.up,
                link.error,
                bool(redis.directory.listed),
                len(index.outbox),
                link.eviction_policy,
                bool(redis.shares) and link.up and link.max_bytes is None,
            )
            if redis and link
            else None,
            rules=RulesState(
                index.purges.counts["purge"],
                index.purges.counts["delete"],
                index.purges.serial,
                index.purges.next_order(time.time()),
                node.purging.error,
                node.config.kept_purges,
                node.purging.kept,
                node.config.kept_purges and not node.purging.has_kept,
            ),
            credentials=node.tenants.required,
            tls=node.tls.required,
            loopback_only=node.loopback_only,
            recent_tokens=index.sizing.recent_tokens(),
            tenant_names=tuple(node.tenants.current.names),
            tenants_digest=node.tenants.current.digest,
            balance=node.balancer.state(index),
            refused_files=tuple(filter(None, (node.tenants.error, node.tls.error))),
            savings=savings,
            limits_met=tuple(metrics.refusals.lately()),
            s3=_s3_state(node, len(index.outbox)),
        )


def _s3_state(node: Services, queued: int) -> S3State | None:
    if not (node.config.s3 and node.shared and (tier := S3Tier.within(node.shared.tier))):
        return None
    usage = Usage(tier.catalog.used, tier.catalog.capacity)
    return S3State(node.config.s3.url, tier.is_writable, tier.error, queued, usage)


def _gauge(name: str, text: str, label: str, values: Mapping[str, float | None]) -> Metric:
    gauge = GaugeMetricFamily(f"kvcairn_{name}", text, labels=[label])
    for key, value in values.items():
        if value is not None:
            gauge.add_metric([key], value)
    return gauge


def _model_bytes(largest_first: list[ModelUsage]) -> Metric:
    sizes = defaultdict[str, Counter[str]](Counter)
    for usage in largest_first:
        own, name = sizes[usage.tenant], model_label(usage.model)
        own[name if name in own or len(own) < MAX_MODELS else OTHER_MODELS] += usage.used_bytes
    gauge = GaugeMetricFamily("kvcairn_model_used_bytes", "A model's entries", labels=["tenant", "model"])
    for tenant, own in sizes.items():
        for name, size in own.items():
            gauge.add_metric([tenant, name], size)
    return gauge


class StateCollector(Collector):
    """Gives Prometheus the node's state as gauges."""

    def __init__(self, node: Services) -> None:
        self._node = node

    def collect(self) -> Iterator[Metric]:
        state, disk_io = node_state(self._node), self._node.storage.disk_io
        tiers, tenants = state.tiers.items(), state.tenants.items()
        yield _gauge("tier_capacity_bytes", "A tier's room", "tier", {n: u.capacity_bytes for n, u in tiers})
        yield _gauge(
            "tier_used_bytes", "Bytes resident or in motion", "tier", {n: u.used_bytes for n, u in tiers}
        )
        yield _gauge(
            "tenant_quota_bytes", "A tenant's quota", "tenant", {n: u.capacity_bytes for n, u in tenants}
        )
        yield _gauge(
            "tenant_used_bytes", "A tenant's entries", "tenant", {n: u.used_bytes for n, u in tenants}
        )
        yield _gauge(
            "tenant_pinned_bytes", "What it has pinned", "tenant", {n: u.pinned_bytes for n, u in tenants}
        )
        held = GaugeMetricFamily("kvcairn_tenant_held", "What else a tenant holds", labels=["tenant", "what"])
        for name, usage in tenants:
            for what, count in usage.held.items():
                held.add_metric([name, what], count)
        yield held
        yield _model_bytes(models_in(self._node.storage))
        rules = {"purge": state.rules.purges, "delete": state.rules.deletes}
        yield _gauge("rules", "Purge and delete rules in force", "kind", rules)
        shares = self._node.redis and self._node.redis.shares
        in_redis = dict.fromkeys(state.tenants, 0) | shares.used if shares else {}
        yield _gauge("tenant_redis_bytes", "What it takes of Redis, from all nodes", "tenant", in_redis)
        asked, *hits = state.recent_tokens
        yield _gauge(
            "recent_hit_tokens",
            "Tokens lately loaded, had the capacity been this multiple",
            "capacity",
            dict(zip(map(str, CAPACITIES), hits, strict=True)),
        )
        evictions = CounterMetricFamily("kvcairn_evictions", "Entries evicted, by budget", labels=["budget"])
        with self._node.storage.locked() as index:
            for budget in (*state.tiers, "checkpoints", "quota"):
                evictions.add_metric([budget], index.residency.evictions[budget])
            unsaved = disk_io.unsaved() if disk_io else 0
        yield evictions
        gauges = [
            ("recent_asked_tokens", "Tokens in recent prompts", asked),
            ("pages", "Whole pages, in any tier", state.pages),
            ("checkpoints", "Checkpoints, in any tier", state.checkpoints),
            ("leases", "Leases held", state.leases),
            ("engines", "Engines connected", len(state.engines)),
            ("draining", "1 while the node takes no writes", state.progress.state != "serving"),
            ("refused_files", "Files that have changed, and cannot be used", len(state.refused_files)),
            ("rules_unsaved", "1 while a purge rule cannot be written to the disk", bool(state.rules.error)),
            ("disk_queue_entries", "Entries on their way to the disk", unsaved),
        ]
        if disk_io:
            gauges.append(("disk_healthy", "0 while the disk fails or hangs", state.disk_healthy))
        if device_io := self._node.storage.device_io:
            gauges.append(("device_healthy", "0 while copies to or from the device fail", device_io.healthy))
        if state.redis:
            gauges += [
                ("redis_up", "1 if Redis takes writes", state.redis.up),
                ("redis_queue_sequences", "Sequences on their way to Redis", state.redis.queued),
                ("directory_listed", "1 if the directory lists all that the node holds", state.redis.listed),
            ]
        if state.s3:
            gauges += [
                ("s3_up", "1 if S3 is read and takes writes", state.s3.up),
                ("s3_queue_sequences", "Sequences on their way to S3", state.s3.queued),
                ("s3_used_bytes", "What S3 holds, from all nodes", state.s3.usage.used_bytes),
                ("s3_capacity_bytes", "What S3 may hold", state.s3.usage.capacity_bytes or 0),
            ]
        for name, text, value in gauges:
            yield GaugeMetricFamily(f"kvcairn_{name}", text, value)
