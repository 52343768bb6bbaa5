"""The engines that are connected, as their pings describe them."""

import threading
import time
from collections import OrderedDict

from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import TenantEngine
from kvcairn.util.latest import remember

MAX_ENGINES = 4096
_MISSED_PINGS = 4


class ConnectedEngines:
    """The engines that have pinged lately, up to a limit."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._engines: OrderedDict[tuple[str, str], tuple[TenantEngine, float]] = OrderedDict()

    def saw(self, tenant: str, engine: wire.EngineInfo) -> None:
        expiry = time.monotonic() + 1 + _MISSED_PINGS * engine.next_ping_seconds
        with self._lock:
            remember(self._engines, (tenant, engine.id), (TenantEngine(tenant, engine), expiry), MAX_ENGINES)

    def connected(self) -> list[TenantEngine]:
        with self._lock:
            return [engine for engine, expiry in self._engines.values() if expiry > time.monotonic()]
