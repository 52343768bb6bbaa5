"""How many connections and requests a node takes, and from whom."""

import contextlib
import resource
import threading
from collections.abc import Iterator

from kvcairn.protocol.channel import ProtocolError
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.allowance import Allowance
from kvcairn_node.index.quotas.shares import Shares
from kvcairn_node.observe.refusals import Refusals

# Descriptors for the node's own files, its HTTP port and its peers; and for its connections to Redis.
OWN_FILES, REDIS_FILES = 384, 1024
# Connections for probes, peers and administrators, which must get through to a node that is full.
SPARE_CONNECTIONS = 128
# Pings that a node asks its clients to stay below, together.
PINGS_PER_SECOND = 1000


class Admission:
    """The node's limits on connections, requests and open writes."""

    def __init__(self, shares: Shares, refusals: Refusals, has_redis: bool) -> None:
        self._shares, self._refusals = shares, refusals
        self._lock = threading.Lock()  # It guards the allowances for connections, requests and open writes.
        self._files, most = resource.getrlimit(resource.RLIMIT_NOFILE)[0], shares.connections.total
        left = self._files - min(OWN_FILES + REDIS_FILES * has_redis, self._files // 2)
        self._spare = min(SPARE_CONNECTIONS, left // 4)
        self._lacks_files = left - self._spare < most
        shares.connections.total = min(most, left - self._spare)

    @property
    def ping_seconds(self) -> float:
        return min(20, self._shares.connections.taken // PINGS_PER_SECOND)

    def why_full(self, connections: int) -> str:
        return self._no_connection() if connections >= self._shares.connections.total + self._spare else ""

    def _no_connection(self) -> str:
        why = f"the node has its limit of {self._shares.connections.total} connections"
        if self._lacks_files:
            why += f", as it may have {self._files} open files (ulimit -n)"
        return self._refusals.note("open_files" if self._lacks_files else "connections", why)

    def connection(self, tenant: str) -> contextlib.AbstractContextManager[None]:
        return self._one_of(self._shares.connections, "connections", tenant)

    @contextlib.contextmanager
    def lanes(self, tenant: str, count: int) -> Iterator[None]:
        """Count a stripe's lanes as connections. They only add speed, so they get no more than half."""
        allowance = self._shares.connections
        with self._lock:
            if (
                allowance.taken + count > allowance.total // 2
                or allowance.room(tenant) < allowance.held[tenant] + 2 * count
            ):
                raise Gone("the node has too many connections to give more lanes")
            allowance.add(tenant, count)
        try:
            yield
        finally:
            with self._lock:
                allowance.add(tenant, -count)

    def request(self, tenant: str) -> contextlib.AbstractContextManager[None]:
        return self._one_of(self._shares.requests, "requests", tenant)

    def open_write(self, tenant: str) -> contextlib.AbstractContextManager[None]:
        return self._one_of(self._shares.writes, "open_writes", tenant)

    @contextlib.contextmanager
    def _one_of(self, allowance: Allowance, name: str, tenant: str) -> Iterator[None]:
        with self._lock:
            if allowance.room(tenant) <= 0:
                if name == "connections" and not self._shares.several:
                    raise ProtocolError(self._no_connection(), "busy")
                why = f"tenant {tenant} has its limit of {allowance.limit(tenant)} {name.replace('_', ' ')}"
                raise ProtocolError(self._refusals.note(name, why), "busy")
            allowance.add(tenant, 1)
        try:
            yield
        finally:
            with self._lock:
                allowance.add(tenant, -1)
