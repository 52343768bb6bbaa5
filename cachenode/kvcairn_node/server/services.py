"""The parts of a running node that its requests use."""

import time
from dataclasses import dataclass, field

from kvcairn.interfaces.node import TRANSPORTS, Cluster, Prefetcher
from kvcairn.protocol import messages as wire
from kvcairn_node.cluster.balancing import Balancer
from kvcairn_node.cluster.handover import Handover
from kvcairn_node.cluster.neighbours import Neighbours
from kvcairn_node.cluster.redis_services import RedisServices
from kvcairn_node.config import Config
from kvcairn_node.observe.engines import ConnectedEngines
from kvcairn_node.observe.lookups import Lookups
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.observe.misses import Misses
from kvcairn_node.observe.recorder import Recorder
from kvcairn_node.server.admission import Admission
from kvcairn_node.server.sharing import Sharing
from kvcairn_node.server.tenants import Tenants
from kvcairn_node.server.tls import ServerTls
from kvcairn_node.storage.purging import Purging
from kvcairn_node.storage.shared_io import SharedIO
from kvcairn_node.storage.storage import Storage
from kvcairn_node.storage.transfers.loans import Loans
from kvcairn_node.storage.transfers.writing import Writing
from kvcairn_node.tiers.shared import SharedTier


@dataclass
class Services:
    """The parts of a running node, as its requests use them."""

    config: Config
    incarnation: str
    loopback_only: bool
    metrics: NodeMetrics
    storage: Storage
    tenants: Tenants
    tls: ServerTls
    redis: RedisServices | None
    shared: SharedIO | None
    purging: Purging
    cluster: Cluster  # This node first, and its peers.
    neighbours: Neighbours
    handover: Handover
    sharing: Sharing
    offer: wire.Offer
    started: bool = False  # Until it has learnt its peers' purges, it answers administrators only.
    engines: ConnectedEngines = field(default_factory=ConnectedEngines)
    lookups: Lookups = field(default_factory=Lookups)
    misses: Misses = field(default_factory=Misses)
    recorder: Recorder = field(default_factory=Recorder)
    prefetcher: Prefetcher = field(default_factory=Prefetcher)  # For routers.
    start_time: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self.loans, self.writing = Loans(self.storage), Writing(self.storage)
        self.admission = Admission(self.storage.shares, self.metrics.refusals, bool(self.redis))
        self.balancer = Balancer(self.storage, self.neighbours, self.config.rebalance)
        self.neighbours.takes_writes = lambda: self.started and not self.handover.draining

    @property
    def shared_tier(self) -> SharedTier | None:
        """The shared tier, for reading. It may have gone back in time, so every rule must be known first."""
        has_shared = not self.redis or self.redis.rules.are_known
        has_kept = self.purging.has_kept or not self.config.kept_purges
        return self.shared.tier if self.shared and has_shared and has_kept else None

    def transports(self, names: list[str], to_store: bool = False) -> dict[str, str]:
        """By tier, the transport that a client with these is to use. Other tiers go over its connection."""
        usable = (kind for kind in TRANSPORTS if kind.name in names and kind.name in self.offer.transports)
        return {kind.tier: kind.name for kind in reversed(list(usable)) if kind.stores or not to_store}

    def status(self) -> wire.Pong:
        with self.storage.locked() as index:
            used = (
                sum(share.used for share in index.shares.by_tenant.values()) - index.residency.extents_gained
            )
            # Fill counts in tenths, so that among full nodes the busier one has the higher load.
            load = round(min(1.0, used / max(1, index.capacity)), 1) + min(len(index.leases), 99) / 1000
            churn = round(index.churn.at(index.now), 3) if self.config.rebalance else 0.0
        return wire.Pong(
            zone=self.cluster.zone,
            load=load,
            churn=churn,
            draining=not self.neighbours.takes_writes(),
            redis=bool(self.shared and self.shared.tier.is_up and self.started),
            listed=self.redis.directory.listed if self.redis else "",
            rules=self.storage.purges.serial,
            has_kept=self.purging.has_kept,
            recording=self.recorder.is_on,
            ping_seconds=self.admission.ping_seconds,
        )
