"""What keeps a sequence findable: a reader's lease, or a tenant's pin."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvcairn_node.index.extents import extents_for
from kvcairn_node.index.residency import Residency
from kvcairn_node.index.shares import Share, Shares
from kvcairn_node.index.tree import Tree

MAX_LEASES = 1 << 16

T = TypeVar("T")


class Gone(Exception):
    """What a request stands on is not there, or no longer. The client is told why."""


@dataclass(slots=True)
class _Lease(Generic[T]):
    tenant: str
    held: T
    deadline: float


class Leases(Generic[T]):
    """`tenant` is None for an administrator, who may use any lease."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._leases: dict[int, _Lease[T]] = {}  # In order of their deadlines.

    def __len__(self) -> int:
        return len(self._leases)

    def __contains__(self, lease: int) -> bool:
        return lease in self._leases

    def grant(self, tenant: str, held: T, now: float) -> int:
        """0 if there are too many."""
        if len(self._leases) >= MAX_LEASES:
            return 0
        lease = secrets.randbits(62) + 1
        self._leases[lease] = _Lease(tenant, held, now + self._seconds)
        return lease

    def renew(self, tenant: str | None, lease: int, now: float) -> T:
        found = self._leases.get(lease)
        if found is None or found.deadline <= now or tenant not in (None, found.tenant):
            raise Gone("the lease has expired, was revoked or was given back")
        found.deadline = now + self._seconds
        self._leases[lease] = self._leases.pop(lease)
        return found.held

    def end(self, tenant: str | None, lease: int) -> list[T]:
        found = self._leases.get(lease)
        return [self._leases.pop(lease).held] if found and tenant in (None, found.tenant) else []

    def end_oldest(self, of_tenant: Callable[[str], bool]) -> list[T]:
        return self.end(
            None, next((lease for lease, found in self._leases.items() if of_tenant(found.tenant)), 0)
        )

    def expire(self, now: float) -> list[T]:
        expired = []
        for lease, found in self._leases.items():
            if found.deadline > now:
                break
            expired.append(lease)
        return [self._leases.pop(lease).held for lease in expired]


class Pins:
    """Their ends are on the wall clock, since they outlive a restart."""

    def __init__(self, tree: Tree, residency: Residency, shares: Shares, capacity: int) -> None:
        self.until: dict[int, float] = {}
        self._tree = tree
        self._residency = residency
        self._shares = shares
        self._capacity = capacity

    def pin(self, entry: int, until: float) -> None:
        if entry not in self.until:
            share = self._shares.of(entry)
            quotas = sum(other.quota or 0 for other in self._shares.by_tenant.values())
            # A tenant that had pinned all its room could store nothing more.
            if (
                self.extents(share, entry)
                > (self._capacity - quotas if share.quota is None else share.quota) // 2
            ):
                raise Gone("pins may take half of a tenant's room, and this one would pass that")
            self._residency.hold(entry)
            self._residency.save(entry)
        self.until[entry] = until

    def unpin(self, entry: int) -> None:
        if self.until.pop(entry, None) is not None:
            self._residency.unhold(entry)

    def expire(self, now: float) -> None:
        for entry in [entry for entry, until in self.until.items() if until <= now]:
            self.unpin(entry)

    def extents(self, share: Share, *also: int) -> int:
        """What is pinned in this tenant's room. Tenants without a quota have one room together."""
        ends = [
            end
            for end in (*self.until, *also)
            if (owner := self._shares.of(end)) is share
            or (owner.quota is None and share.quota is None and also)
        ]
        return sum(
            extents_for(self._tree.size[e]) for e in {e for end in ends for e in self._tree.chain(end)}
        )
