"""Each tenant's part of a node."""

import functools
from dataclasses import dataclass

import numpy as np

from kvcairn import _digests
from kvcairn_node.index.extents import EXTENT_BYTES
from kvcairn_node.index.tree import Tree

SCOPE_BYTES = 8
_SCOPED_KEY = np.dtype([("scope", f"V{SCOPE_BYTES}"), ("digest", f"V{_digests.DIGEST_BYTES}")])


@functools.lru_cache(1024)
def scope_of(tenant: str) -> bytes:
    return _digests.digest(b"T" + tenant.encode())[:SCOPE_BYTES]


def scoped(scope: bytes, digests: bytes) -> list[bytes]:
    """Each digest with the scope in front. A lookup may have thousands."""
    count = len(digests) // _digests.DIGEST_BYTES
    keys = np.empty(count, _SCOPED_KEY)
    keys["scope"], keys["digest"] = scope, np.frombuffer(digests, _SCOPED_KEY["digest"], count)
    joined: list[bytes] = keys.view(f"V{_SCOPED_KEY.itemsize}").tolist()
    return joined


@dataclass(slots=True)
class Share:
    """Sizes are in extents, and an entry counts once however many tiers hold it."""

    tenant: str
    scope: bytes
    number: int
    quota: int | None = None  # Both its limit and what is guaranteed to it.
    used: int = 0
    checkpoints: int = 0

    def fits(self, more: int) -> bool:
        return self.quota is None or self.used + more <= self.quota


class Shares:
    def __init__(self, tree: Tree) -> None:
        self.owner = tree.numbers("i")
        self.by_tenant: dict[str, Share] = {}
        self._by_number: dict[int, Share] = {}

    def named(self, tenant: str) -> Share:
        if tenant not in self.by_tenant:
            share = Share(tenant, scope_of(tenant), len(self.by_tenant) + 1)
            self.by_tenant[tenant] = self._by_number[share.number] = share
        return self.by_tenant[tenant]

    def of(self, entry: int) -> Share:
        return self._by_number[self.owner[entry]]

    def set_quotas(self, quota_bytes: dict[str, int], capacity: int) -> float:
        """Quotas that add up to more than there is cannot be guaranteed. Returns what they were scaled by."""
        scale = min(1.0, capacity * EXTENT_BYTES / max(1, sum(quota_bytes.values())))
        for share in self.by_tenant.values():
            share.quota = None
        for tenant, size in quota_bytes.items():
            self.named(tenant).quota = int(size * scale) // EXTENT_BYTES
        return scale
