"""A node's periodic work. Each job has a thread, so that one that hangs holds up no other."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable

from kvcairn.interfaces.node import rules_of
from kvcairn_node.cluster.departures import Departures
from kvcairn_node.cluster.quotas import CacheWideQuotas
from kvcairn_node.server.services import Services
from kvcairn_node.server.tenants import DEFAULT_TENANT
from kvcairn_node.storage.expiry import Expiry
from kvcairn_node.storage.learning import SAVE_SECONDS, LearntFile
from kvcairn_node.tiers.s3.tier import S3Tier
from kvcairn_node.tiers.shared import TierFailed

log = logging.getLogger("kvcairn.node")

TICK_SECONDS = 0.2
REFRESH_SECONDS = 0.5
QUOTA_SECONDS = 0.05
S3_START_SECONDS = 3.0


class Maintenance:
    """The threads that do a node's periodic work."""

    def __init__(self, node: Services) -> None:
        self._node = node
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self._learnt: dict[str, int] = {}  # How far each peer's rules are known, by its incarnation.
        self._departures = Departures(node.storage.purges, node.purging)
        node.tenants.before_use = lambda table: self._departures.follow(table.fingerprints)
        self._next_exchange = 0.0
        self._unread_s3: S3Tier | None = None
        self._learnt_file = LearntFile(node.storage, node.config.disk) if node.config.disk else None
        self.apply_tenants()

    def start(self) -> None:
        """Learn the purges that were missed, and only then let the node serve."""
        node = self._node
        if self._learnt_file:
            self._learnt_file.load()
            self._repeat(self._learnt_file.save, SAVE_SECONDS)
        node.cluster.peers(2 * node.cluster.timeout)
        self.learn_purges()
        if redis := node.redis:
            redis.keep_connected()
            self.share_rules()
            self._repeat(self.share_rules, REFRESH_SECONDS)
            self._repeat(redis.keep_connected, REFRESH_SECONDS)
            self._repeat(lambda: redis.repair(self._closed.is_set), REFRESH_SECONDS)
        s3 = S3Tier.within(node.shared.tier) if node.shared else None
        if s3:
            self._follow_s3(s3)
        if shared := node.shared:
            shared.keep_time()
            self._repeat(shared.keep_time, TICK_SECONDS)
            self._repeat(shared.sweep_again, REFRESH_SECONDS)
            self._repeat(lambda: shared.copy_next(REFRESH_SECONDS), 0)
        self._unread_s3 = s3 if s3 and not s3.rules.are_known else None
        self._note_departures()
        self._repeat(node.purging.end_old_deletes, REFRESH_SECONDS)
        self._repeat(node.purging.save, TICK_SECONDS)
        self._repeat(node.storage.keep_time, TICK_SECONDS)
        self._repeat(self.reload_files, REFRESH_SECONDS)
        self._repeat(self.learn_purges, REFRESH_SECONDS)
        self._repeat(Expiry(node.storage, shared.tier if shared else None).remove_expired, REFRESH_SECONDS)
        node.started = True
        if node.config.peers:
            self._repeat(self.exchange_usage, REFRESH_SECONDS)
            self._repeat(lambda: node.balancer.keep_balanced(self._closed.is_set), REFRESH_SECONDS)
        if node.config.cache_wide_quotas:
            quotas = CacheWideQuotas(node.storage, node.neighbours)
            self._repeat(lambda: quotas.keep(node.tenants.current.quotas), QUOTA_SECONDS)

    def _follow_s3(self, s3: S3Tier) -> None:
        """Start on S3, and wait a little for its rules. Without them the node serves, but not from S3."""
        tried = threading.Event()

        def share_rules() -> None:
            with contextlib.suppress(TierFailed):  # It is logged and counted.
                s3.share_rules()
            tried.set()

        def follow() -> None:
            with contextlib.suppress(TierFailed):
                s3.follow()

        self._repeat(share_rules, 4 * REFRESH_SECONDS)
        tried.wait(S3_START_SECONDS)
        self._repeat(follow, 2 * REFRESH_SECONDS)

    def _note_departures(self) -> None:
        """Record the tenants that have left while the node was off."""
        node = self._node
        if node.tenants.required:
            owners = [share.tenant for share in list(node.storage.shares.by_tenant.values()) if share.used]
            # The default tenant's data is also an administrator's, and needs no entry in the file.
            self._departures.start(node.tenants.current.fingerprints, set(owners) - {DEFAULT_TENANT})

    def _repeat(self, job: Callable[[], object], pause: float) -> None:
        def run() -> None:
            while not self._closed.is_set():
                try:
                    job()
                except Exception:
                    log.exception("a background job failed, and will run again")
                    self._closed.wait(REFRESH_SECONDS)
                self._closed.wait(pause)

        self._threads.append(threading.Thread(target=run, name="maintenance", daemon=True))
        self._threads[-1].start()

    def reload_files(self) -> None:
        if self._unread_s3 and self._unread_s3.rules.are_known:  # Its rules say who was a tenant before.
            self._unread_s3 = None
            self._note_departures()
        self._node.tls.refresh()
        if self._node.tenants.refresh():
            log.info("took up the new %s", self._node.config.tenants)
            self.apply_tenants()

    def apply_tenants(self) -> None:
        table = self._node.tenants.current
        with self._node.storage.locked() as index:
            index.shares.several = len(table.names) > 1
            index.purges.retention.by_tenant = table.retention
            if self._node.config.cache_wide_quotas:
                return
            index.set_quotas(table.quotas)
            short = [s.tenant for s in index.shares.by_tenant.values() if s.guaranteed < (s.quota or 0)]
        if short:
            log.warning(
                "the quotas are more than this node holds, so it guarantees less to %s", ", ".join(short)
            )

    def exchange_usage(self) -> None:
        """Exchange usage with the peers. The more there are, the less often."""
        if time.monotonic() > self._next_exchange:
            peers = len(self._node.neighbours.exchange())
            self._next_exchange = time.monotonic() + min(20, peers / 8)

    def learn_purges(self) -> None:
        node = self._node
        learnt = {
            peer.incarnation: self._learnt.get(peer.incarnation, 0) for peer in node.cluster.all_peers()
        }
        for peer in node.cluster.peers():
            status, name = peer.status, peer.incarnation
            with contextlib.suppress(OSError):
                if status and name != node.incarnation and status.rules > learnt.get(name, 0):
                    rules, serial = rules_of(peer, learnt.get(name, 0))
                    node.purging.drop(rules)
                    if name == peer.incarnation:
                        learnt[name] = serial
                node.purging.has_kept |= bool(status and status.has_kept)
        self._learnt = learnt

    def share_rules(self) -> None:
        assert self._node.redis
        with contextlib.suppress(TierFailed):  # It is logged and counted, and a purge says so itself.
            self._node.redis.rules.share()

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(1)
        if self._learnt_file:
            self._learnt_file.close()
