"""What a node knows of its peers' room and tenants."""

import time
from collections import OrderedDict
from collections.abc import Callable

from kvcairn.interfaces.node import Cluster, Peer
from kvcairn.protocol.peer_messages import NodeUsage, StopReport
from kvcairn.util.latest import remember
from kvcairn_node.index.allocation.extents import EXTENT_BYTES
from kvcairn_node.storage.storage import Storage

# The operator says so every second.
HOLD_SECONDS = 5.0
_STOP_REPORTS, _STOP_REPORT_SECONDS = 64, 600


class Neighbours:
    """What this node and its peers have told one another about their room and their tenants."""

    def __init__(self, storage: Storage, cluster: Cluster, incarnation: str) -> None:
        self.cluster, self.incarnation = cluster, incarnation
        self.takes_writes: Callable[[], bool] = lambda: False
        self._stop_reports: OrderedDict[StopReport, float] = OrderedDict()
        self.held_until = 0.0
        self._storage = storage
        self._has_compared = False  # What it has learnt with what a peer has.
        self._heard: dict[str, NodeUsage] = {}  # By incarnation.

    @property
    def is_held(self) -> bool:
        return time.monotonic() < self.held_until

    def own(self, with_learnt: bool = False) -> NodeUsage:
        with self._storage.locked(urgent=True) as index:
            shares = index.shares.by_tenant.values() if index.config.cache_wide_quotas else ()
            tenants = {
                share.tenant: max(0, share.used - index.copies.extents[share.tenant]) * EXTENT_BYTES
                for share in shares
                if share.used
            }
            capacity, spare = index.residency.capacity * EXTENT_BYTES, index.residency.spare() * EXTENT_BYTES
            learnt = index.policy.learnt() if with_learnt else b""
            return NodeUsage(self.incarnation, self.takes_writes(), capacity, spare, tenants, learnt=learnt)

    def answering(self, cluster: Cluster | None = None) -> list[Peer]:
        peers = (cluster or self.cluster).peers()
        return [peer for peer in peers if peer.status and peer.incarnation != self.incarnation]

    def others(self) -> dict[Peer, NodeUsage]:
        """Each answering peer's usage, as last heard."""
        return {peer: heard for peer in self.answering() if (heard := self._heard.get(peer.incarnation))}

    def stop_reports(self) -> list[StopReport]:
        return [report for report, until in self._stop_reports.copy().items() if time.monotonic() < until]

    def hear(self, usage: NodeUsage) -> None:
        if usage.learnt:
            with self._storage.locked() as index:
                index.policy.inherit(usage.learnt)
            usage.learnt = b""
        self._heard[usage.incarnation] = usage
        if report := usage.stop_report:
            remember(self._stop_reports, report, time.monotonic() + _STOP_REPORT_SECONDS, _STOP_REPORTS)

    def exchange(
        self, cluster: Cluster | None = None, stop_report: StopReport | None = None, with_learnt: bool = False
    ) -> dict[Peer, NodeUsage]:
        cluster = cluster or self.cluster
        if not (peers := self.answering(cluster)):
            return {}
        own = self.own(with_learnt or not self._has_compared)
        own.stop_report = stop_report
        answers = cluster.ask(peers, own, NodeUsage, cluster.timeout, may_be_slow=True)
        self._has_compared |= bool(answers)
        for gone in self._heard.copy().keys() - {peer.incarnation for peer in self.cluster.all_peers()}:
            self._heard.pop(gone, None)
        for usage in answers.values():
            self.hear(usage)
        return answers
