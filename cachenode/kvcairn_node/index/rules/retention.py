"""How long KV may be kept after it was computed."""

import math
from collections.abc import Callable, Mapping

from kvcairn.model.identity import Origin


class Retention:
    """The retention times, in seconds. Of a tenant's and the node's, the shorter counts."""

    def __init__(self, clock: Callable[[], float] = lambda: 0.0, usual: float = math.inf) -> None:
        self.usual = usual
        self.by_tenant: Mapping[str, float] = {}
        self._clock = clock

    def of(self, tenant: str) -> float:
        return min(self.usual, self.by_tenant.get(tenant, math.inf))

    @property
    def shortest(self) -> float:
        return min([self.usual, *self.by_tenant.values()])

    def seconds_left(self, tenant: str, origin: Origin) -> float:
        return origin.time + self.of(tenant) - self._clock()

    def is_over(self, tenant: str, origin: Origin) -> bool:
        return self.seconds_left(tenant, origin) <= 0
