"""The account of what each tenant holds on a node."""

import functools
from dataclasses import dataclass

import numpy as np

from kvcairn.model import hashing
from kvcairn_node.index.allocation.extents import EXTENT_BYTES
from kvcairn_node.index.quotas.allowance import Allowance
from kvcairn_node.index.tree import Tree

MAX_CONNECTIONS = 1 << 16
MAX_REQUESTS = 4096
MAX_OPEN_WRITES = 2048
MAX_LEASES = 1 << 16
MAX_PINS = 1 << 16

SCOPE_BYTES = 8
_SCOPED_KEY = np.dtype([("scope", f"V{SCOPE_BYTES}"), ("digest", f"V{hashing.DIGEST_BYTES}")])


@functools.lru_cache(1024)
def scope_of(tenant: str) -> bytes:
    return hashing.digest(b"T" + tenant.encode())[:SCOPE_BYTES]


def scoped(scope: bytes, digests: bytes) -> list[bytes]:
    """Each digest with the scope in front. A lookup may have thousands."""
    count = len(digests) // hashing.DIGEST_BYTES
    keys = np.empty(count, _SCOPED_KEY)
    keys["scope"], keys["digest"] = scope, np.frombuffer(digests, _SCOPED_KEY["digest"], count)
    joined: list[bytes] = keys.view(f"V{_SCOPED_KEY.itemsize}").tolist()
    return joined


@dataclass(slots=True)
class Share:
    """One tenant's quota and use on this node.

    Sizes are in extents, and an entry counts once however many tiers hold it.
    """

    tenant: str
    scope: bytes
    number: int
    quota: int | None = None  # It does not grow past this.
    guaranteed: int = 0  # No other tenant evicts this much.
    # With a quota for the whole cache, those two are a node's equal part, and these follow what peers hold.
    whole_quota: int = 0
    unused: int = 0
    limit: int = 0
    kept: int = 0
    used: int = 0
    pinned: int = 0
    promised: int = 0  # To writes that wait for their ranks.
    checkpoints: int = 0

    @property
    def excess(self) -> int:
        """What others may evict."""
        return max(0, self.used - max(self.guaranteed, self.kept))


class Shares:
    """Every tenant's share.

    `capacity` is what can be guaranteed: with a disk, all that the host tier evicts must fit there.
    """

    def __init__(self, tree: Tree, capacity: int, host_extents: int) -> None:
        self.owner = tree.numbers("i")
        self.by_tenant: dict[str, Share] = {}
        self.several = False  # Whether the node has more than one tenant.
        self.capacity = self.unreserved = capacity  # The second is what the guarantees leave.
        totals = MAX_CONNECTIONS, MAX_REQUESTS, MAX_OPEN_WRITES, MAX_LEASES, MAX_PINS, host_extents
        self.connections, self.requests, self.writes, self.leases, self.pins, self.in_transfer = (
            Allowance(total, lambda: self.several) for total in totals
        )
        self._by_number: dict[int, Share] = {}

    def named(self, tenant: str) -> Share:
        if tenant not in self.by_tenant:
            share = Share(tenant, scope_of(tenant), len(self.by_tenant) + 1)
            self.by_tenant[tenant] = self._by_number[share.number] = share
        return self.by_tenant[tenant]

    def of(self, entry: int) -> Share:
        return self._by_number[self.owner[entry]]

    def set_quotas(self, quota_bytes: dict[str, int]) -> None:
        """Set the quotas and guarantees.

        Where not all can be guaranteed, the largest give way, so a mistake harms no other tenant.
        """
        for share in self.by_tenant.values():
            share.quota, share.guaranteed, share.whole_quota, share.limit, share.kept = None, 0, 0, 0, 0
        self.unreserved = self.capacity
        for served, (tenant, size) in enumerate(sorted(quota_bytes.items(), key=lambda item: item[1])):
            share = self.named(tenant)
            share.quota = size // EXTENT_BYTES
            share.guaranteed = min(share.quota, self.unreserved // (len(quota_bytes) - served))
            self.unreserved -= share.guaranteed

    def room_of(self, share: Share) -> int:
        """The extents that a tenant can count on. Those without a quota have one room together."""
        return self.unreserved if share.quota is None else share.guaranteed

    def part_of(self, tenant: str) -> float:
        return self.room_of(self.named(tenant)) / self.capacity

    def held_by(self, tenant: str) -> dict[str, int]:
        names = "connections", "requests", "open_writes", "leases", "pins"
        counted = self.connections, self.requests, self.writes, self.leases, self.pins
        counts = {name: allowance.held[tenant] for name, allowance in zip(names, counted, strict=True)}
        in_transfer = sum(self.in_transfer.held[tenant, way] for way in ("write", "read"))
        return counts | {"transfer_bytes": in_transfer * EXTENT_BYTES}
