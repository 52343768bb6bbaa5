"""A whole node, started from its configuration."""

import contextlib
import functools
import logging
import os
import secrets
import socket
import time
from collections.abc import Sequence
from typing import Self

from prometheus_client import ProcessCollector

from kvcairn.interfaces.node import PING_SECONDS, Cluster, Peer
from kvcairn.model.identity import as_label, as_text
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import NO_ROOM, Progress
from kvcairn.protocol.dialer import Dialer, in_zone, resolve, trust
from kvcairn.protocol.peer_messages import StopReport
from kvcairn.util.address import Address
from kvcairn_kernels.tls import unchecked_client
from kvcairn_node.cluster.directory import INCARNATION_CHARS
from kvcairn_node.cluster.handover import Handover
from kvcairn_node.cluster.neighbours import Neighbours
from kvcairn_node.cluster.redis_services import RedisServices
from kvcairn_node.config import Config, OnStop, StartError
from kvcairn_node.maintenance import Maintenance
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.server import session
from kvcairn_node.server.http import routes
from kvcairn_node.server.listener import Listener, at_most
from kvcairn_node.server.services import Services
from kvcairn_node.server.sharing import Sharing
from kvcairn_node.server.state import StateCollector
from kvcairn_node.server.tenants import Tenants
from kvcairn_node.server.tls import ServerTls
from kvcairn_node.storage.purging import Purging
from kvcairn_node.storage.shared_io import SharedIO
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers import SHARED_TIERS
from kvcairn_node.tiers.device import Device
from kvcairn_node.tiers.disk.files import open_disk
from kvcairn_node.tiers.host import Arena
from kvcairn_node.tiers.layered import LayeredTier
from kvcairn_node.tiers.locality import gpu_numa_node
from kvcairn_node.tiers.redis.link import RedisLink
from kvcairn_node.tiers.shared import SharedTier, TierSetup

log = logging.getLogger("kvcairn.node")

MAX_HTTP_CONNECTIONS = 64
PEER_SECONDS = 2.0
_ANY_ADDRESS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class Node:
    """One cache node: its tiers, its index, its listeners and its background work."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._disk_seconds = 20.0  # For the writes that are queued when it closes.

    def start(self) -> Self:
        """Serve from background threads, until `close`. Raises StartError, with nothing left running."""
        config = self._config
        self._tenants = Tenants(
            config.tenants, bool(config.shared_memory or config.nixl), config.viewer_credential_file
        ).read()
        self._tls = ServerTls(config.tls_cert, config.tls_key, config.allow_plain_file).read()
        self._peer_dialer = in_zone(self._dialer_for_peers(), config.zone, config.zone_file)
        # A node's certificate is for its name, and it calls itself by its address.
        own_tls = unchecked_client() if self._tls.offered else None
        self._own_dialer = Dialer(session.PEER_ENGINE, lambda: self._tenants.own_credential, lambda: own_tls)
        with contextlib.ExitStack() as self._parts:
            self._start(config)
            self._parts = self._parts.pop_all()
        return self

    def _start(self, config: Config) -> None:
        metrics, incarnation = NodeMetrics(), secrets.token_hex(INCARNATION_CHARS // 2)
        link = (
            RedisLink.open(config.redis, config.redis_password_file, config.ca_file, metrics)
            if config.redis
            else None
        )
        # Ports first: a taken one must not leave a newly reserved disk behind.
        data = self._listen(config.listen, "--listen", metrics)
        http = self._listen(config.http, "--http", metrics) if config.http else None
        self.address, self.http_address = data.address, http.address if http else None
        self._own_address = resolve(
            data.address._replace(host=_ANY_ADDRESS.get(data.address.host, data.address.host))
        )[0]
        sharing = self._parts.enter_context(contextlib.closing(Sharing(config).open()))  # Likewise.
        # Without tenants it sends with `sendfile`, which cannot read reserved huge pages.
        arena = Arena.create(
            config.host_bytes, gpu_numa_node(bool(config.device_bytes)), bool(config.tenants)
        )
        self._parts.callback(arena.close)
        self.storage = self._open_storage(config, arena, metrics)
        self._parts.callback(sharing.close)  # Before the files that it hands out.
        if link:
            self._parts.callback(link.close)
        purging = Purging(self.storage)
        tier = self._open_shared_tier(
            TierSetup(
                config, self.storage.purges, metrics, self.storage.locked, incarnation, link, purging.drop
            )
        )
        redis = RedisServices(link, tier, self.storage, purging, incarnation) if link and tier else None
        shared = SharedIO(tier, self.storage, config, redis.note_copy if redis else bool) if tier else None
        cluster = self._parts.enter_context(contextlib.closing(self._cluster_with([])))
        neighbours = Neighbours(self.storage, cluster, incarnation)
        handover = Handover(
            self.storage, shared if tier and tier.takes_writes else None, neighbours, self._cluster_with
        )
        self._parts.callback(handover.cancel)
        self.services = node = Services(
            config,
            incarnation,
            data.is_loopback,
            metrics,
            self.storage,
            self._tenants,
            self._tls,
            redis,
            shared,
            purging,
            cluster,
            neighbours,
            handover,
            sharing,
            sharing.offer(self.storage),
        )
        metrics.registry.register(StateCollector(node))
        ProcessCollector(registry=metrics.registry)
        maintenance = self._parts.enter_context(contextlib.closing(Maintenance(node)))
        data.serve(functools.partial(session.serve, node), node.admission.why_full, session.refusal)
        self._parts.callback(data.close)  # Before what it uses.
        maintenance.start()
        if http:
            http.serve(functools.partial(routes.serve, node), at_most(MAX_HTTP_CONNECTIONS))

    def _open_shared_tier(self, setup: TierSetup) -> SharedTier | None:
        opened = filter(None, (kind.open(setup) for kind in SHARED_TIERS))
        tiers = [self._parts.enter_context(contextlib.closing(tier)) for tier in opened]
        return LayeredTier(tiers) if len(tiers) > 1 else next(iter(tiers), None)

    def _listen(self, address: Address, flag: str, metrics: NodeMetrics) -> Listener:
        open_to_all = self._tenants.required or self._config.allow_anonymous
        return self._parts.enter_context(
            contextlib.closing(Listener.open(address, flag, open_to_all, metrics.refusals))
        )

    def _open_storage(self, config: Config, arena: Arena, metrics: NodeMetrics) -> Storage:
        with contextlib.ExitStack() as reserving:
            reserving.enter_context(arena.reserving())
            device = None
            if config.device_bytes:
                reserving.close()  # The device pins the arena's pages.
                device = self._parts.enter_context(
                    contextlib.closing(Device(config.device_bytes, arena).open())
                )
            disk = open_disk(config)
            storage = Storage(config, arena, disk, device, metrics)
            storage.start()
            self._parts.callback(lambda: storage.close(self._disk_seconds))
        if disk:
            log.info("recovered %d entries from %s", len(disk.recovered), config.disk)
            disk.recovered = []
            if disk.damaged_headers:
                log.warning("skipped %d damaged headers, and what followed them", disk.damaged_headers)
                metrics.errors.labels("header").inc(disk.damaged_headers)
        return storage

    def _dialer_for_peers(self) -> Dialer:
        config = self._config
        if config.peers and self._tls.offered and not config.ca_file:
            raise StartError("with TLS, --peers needs --ca-file to check their certificates")
        if config.peers and self._tenants.required and not self._tenants.admin_credential():
            raise StartError(
                f"--peers needs an [admin] credential in {config.tenants}: nodes call each other with it"
            )
        try:
            context = trust(config.ca_file) if config.ca_file else None
        except ValueError as error:
            raise StartError(f"--ca-file: {error}") from error
        return Dialer(
            session.PEER_ENGINE,
            self._tenants.admin_credential,
            lambda: context.value if context and self._tls.required else None,
            lambda: context and context.refresh(),
            # While TLS is being turned on. What would have gone in the clear is no worse off unchecked.
            (lambda: context.value) if context else functools.cache(unchecked_client),
        )

    def _cluster_with(self, more: Sequence[Address]) -> Cluster:
        itself = Peer(self._own_address, self._own_address.host, self._own_dialer, PEER_SECONDS, False)
        return Cluster(
            list(dict.fromkeys([*self._config.peers, *more])), self._peer_dialer, PEER_SECONDS, fixed=[itself]
        ).start()

    def prepare_to_stop(self, how: OnStop, seconds: float) -> None:
        """Save the most valuable sequences that `seconds` allow, while reads go on."""
        deadline, handover, config = time.monotonic() + seconds, self.services.handover, self._config
        handover.stopping = True
        if how == OnStop.AUTO and config.disk:  # A node with a disk is expected back.
            how = OnStop.FLUSH
        elif how == OnStop.AUTO:
            how = OnStop.HAND_OVER if config.peers or self.services.shared else OnStop.NOTHING
        noticed = time.monotonic() + 2 * max(PING_SECONDS, self.services.admission.ping_seconds)
        if how != OnStop.NOTHING:
            was_drained = handover.progress.state == "drained"
            saved_by = deadline - min(wire.NODE_WAIT_SECONDS, seconds / 10) * bool(config.peers)
            self._report_stop(self._save(how, saved_by))
            # Engines are to turn to the copies, and finish the loads that they began here.
            if config.peers and not was_drained:
                time.sleep(max(0.0, min(noticed, saved_by) - time.monotonic()))
            if config.peers:
                with self.storage.locked():
                    self.storage.grants_leases = False
                left = min(wire.NODE_WAIT_SECONDS, deadline - time.monotonic())
                shared = self.services.shared
                self.storage.wait_until(lambda index: not (index.leases or (shared and shared.leases)), left)
            if how == OnStop.BOTH and config.disk:  # Or it would come back with copies, and not know them.
                with self.storage.locked() as index:
                    for end in list(index.copies.ends):
                        index.copies.drop(end)
        self._disk_seconds = max(0.0, deadline - time.monotonic())

    def _save(self, how: OnStop, deadline: float) -> Progress:
        handover, config, seconds = self.services.handover, self._config, deadline - time.monotonic()
        flush, progress = how == OnStop.FLUSH or (how == OnStop.BOTH and bool(config.disk)), handover.progress
        if not progress.is_final:
            handover.start(flush, and_copy=how == OnStop.BOTH, patience=config.surge * seconds / 2)
            handover.wait(seconds)
            progress = handover.progress
        if progress.state == "draining":
            handover.give_up()  # Or it would go on to move what is counted as lost.
            progress.why = "the grace period ended"
            log.warning("%s at %d of %d sequences", progress.why, progress.moved, progress.sequences)
        elif progress.failed and config.disk and not progress.on_disk:  # In case the node does come back.
            handover.start(flush=True)
            handover.wait(deadline - time.monotonic())
        return progress

    def _report_stop(self, progress: Progress) -> None:
        """Tell the peers what became of the node's sequences. They pass that on to the operator."""
        stop_report = StopReport(
            as_label(os.environ.get("POD_NAME") or socket.gethostname()),
            self.services.incarnation,
            progress.on_disk,
            progress.moved - progress.on_disk,
            progress.copied,
            progress.sequences - progress.moved + progress.displaced,
            as_text(progress.why or NO_ROOM * bool(progress.displaced)),
        )
        self.services.neighbours.exchange(stop_report=stop_report)

    def close(self) -> None:
        self._parts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
