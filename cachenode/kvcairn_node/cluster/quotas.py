"""Quotas that hold for the whole cache, wherever a tenant's sequences lie.

A node may always hold its equal part of a quota, and beyond that what the others leave. If the sum passes
the quota, as when a new node fills, those that hold more than their part give way.
"""

import time
from collections import Counter
from collections.abc import Mapping

from kvcairn_node.cluster.neighbours import Neighbours
from kvcairn_node.index.allocation.extents import EXTENT_BYTES
from kvcairn_node.storage.storage import Storage

# The sum may look too large for so long, while news is on its way.
OVER_SECONDS = 2.0
# Peers are told at once when a tenant's use has changed by this much of its part.
_NEWS = 0.02


class CacheWideQuotas:
    """Sets this node's limits from each tenant's use of the whole cache. Sizes are in bytes."""

    def __init__(self, storage: Storage, neighbours: Neighbours) -> None:
        self._storage, self._neighbours = storage, neighbours
        self._quotas: Mapping[str, int] = {}
        self._nodes = 0
        # The quota, or what the tenant held when that was lowered: a mistake evicts nothing.
        self._ceilings: dict[str, int] = {}
        self._over_since: dict[str, float] = {}
        self._told: Mapping[str, int] = {}

    def keep(self, quotas: Mapping[str, int]) -> None:
        if not (quotas or self._quotas):
            return
        neighbours = self._neighbours
        own = neighbours.own()
        if quotas != self._quotas or any(
            abs(own.tenants.get(tenant, 0) - self._told.get(tenant, 0)) * self._nodes > _NEWS * quota
            for tenant, quota in quotas.items()
        ):
            self._told = own.tenants
            neighbours.exchange()
        nodes = [own, *neighbours.others().values()]
        count = max(1, sum(node.takes_writes for node in nodes))
        totals, above = Counter[str](), Counter[str]()
        for tenant, size in (item for node in nodes for item in node.tenants.items() if item[0] in quotas):
            totals[tenant] += size
            above[tenant] += max(0, size - quotas[tenant] // count)
        may_trim = count == len(nodes) and not neighbours.is_held
        with self._storage.locked() as index:
            if (quotas, count) != (self._quotas, self._nodes):
                index.set_quotas({tenant: quota // count for tenant, quota in quotas.items()})
            for tenant, quota in quotas.items():
                share, here, total = index.shares.named(tenant), own.tenants.get(tenant, 0), totals[tenant]
                before = self._ceilings[tenant] if self._quotas.get(tenant) == quota else total
                self._ceilings[tenant] = ceiling = max(quota, min(before, total))
                copies, guaranteed = index.copies.extents[tenant], share.guaranteed * count * EXTENT_BYTES
                share.whole_quota, share.unused = quota // EXTENT_BYTES, max(0, quota - total) // EXTENT_BYTES
                share.limit = max(quota // count, quota - (total - here)) // EXTENT_BYTES + copies
                kept = guaranteed - (total - here) if total <= guaranteed else here * guaranteed // total
                share.kept = kept // EXTENT_BYTES + max(0, share.used - copies - here // EXTENT_BYTES)
                if self._has_been_over(tenant, may_trim and total > ceiling) and here > quota // count:
                    due = (total - ceiling) * (here - quota // count) // above[tenant]
                    index.residency.shrink(share, due // EXTENT_BYTES)
        self._quotas, self._nodes = quotas, count

    def _has_been_over(self, tenant: str, is_over: bool) -> bool:
        """Whether a tenant has been past its quota for long enough to be trimmed.

        Then the time starts again, so that the peers' trimming is known first.
        """
        now = time.monotonic()
        since = self._over_since.setdefault(tenant, now)
        if is_over and now < since + OVER_SECONDS:
            return False
        del self._over_since[tenant]
        return is_over
