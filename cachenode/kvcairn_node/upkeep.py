"""A node's periodic work. Each job has a thread, so that one that hangs holds up no other."""

import logging
import threading
from collections.abc import Callable

from kvcairn import _admin
from kvcairn_node.services import Services

log = logging.getLogger("kvcairn.node")

TICK_SECONDS = 0.2
REFRESH_SECONDS = 0.5


class Upkeep:
    def __init__(self, node: Services) -> None:
        self._node = node
        self._closed = threading.Event()
        self._threads: list[threading.Thread] = []
        self.apply_quotas()

    def start(self) -> None:
        """Learn the purges that were missed, and only then let the node serve."""
        node = self._node
        node.cluster.peers(2 * node.cluster.timeout)
        self.learn_purges()
        if redis := node.redis:
            redis.keep_connected()
            self._repeat(redis.keep_connected, REFRESH_SECONDS)
            self._repeat(lambda: redis.directory.keep_listed(self._closed.is_set), REFRESH_SECONDS)
            self._repeat(lambda: redis.copy_next(REFRESH_SECONDS), 0)
        self._repeat(node.storage.keep_time, TICK_SECONDS)
        self._repeat(self.reload_files, REFRESH_SECONDS)
        self._repeat(self.learn_purges, REFRESH_SECONDS)
        node.started = True

    def _repeat(self, job: Callable[[], object], pause: float) -> None:
        def run() -> None:
            while not self._closed.is_set():
                try:
                    job()
                except Exception:
                    log.exception("a background job failed, and will run again")
                    self._closed.wait(REFRESH_SECONDS)
                self._closed.wait(pause)

        self._threads.append(threading.Thread(target=run, name="upkeep", daemon=True))
        self._threads[-1].start()

    def reload_files(self) -> None:
        self._node.tls.refresh()
        if self._node.tenants.refresh():
            log.info("took up the new %s", self._node.config.tenants)
            self.apply_quotas()

    def apply_quotas(self) -> None:
        roster = self._node.tenants.roster
        with self._node.storage.locked() as index:
            index.set_quotas(roster.quotas)
            index.shares.several = len(roster.names) > 1
            short = [s.tenant for s in index.shares.by_tenant.values() if s.guaranteed < (s.quota or 0)]
        if short:
            log.warning(
                "the quotas add up to more than this node holds, so not all of those of %s is guaranteed",
                short,
            )

    def learn_purges(self) -> None:
        cluster, storage = self._node.cluster, self._node.storage
        different = [
            p for p in cluster.peers() if (s := p.status) and s.purges not in (b"", storage.purges.digest)
        ]
        for answer in cluster.ask(different, _admin.Purge(), _admin.Purged, cluster.timeout).values():
            storage.learn_purges(answer.rules)

    def close(self) -> None:
        self._closed.set()
        for thread in self._threads:
            thread.join(1)
