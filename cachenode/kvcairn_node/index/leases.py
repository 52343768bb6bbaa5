"""A lease keeps a sequence findable for its reader, until a deadline."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass
from itertools import takewhile
from typing import Generic, TypeVar

from kvcairn_node.index.quotas.allowance import Allowance

T = TypeVar("T")


class Gone(Exception):
    """What a request needs is not there, or no longer. The client is told why."""


@dataclass(slots=True)
class _Lease(Generic[T]):
    """One lease."""

    tenant: str
    held: T
    deadline: float


class Leases(Generic[T]):
    """The open leases. `tenant` is None for an administrator, who may use any lease."""

    def __init__(self, seconds: float, allowance: Allowance) -> None:
        self._seconds = seconds
        self._allowance = allowance
        self._leases: dict[int, _Lease[T]] = {}  # In order of their deadlines.

    def __len__(self) -> int:
        return len(self._leases)

    def __contains__(self, lease: int) -> bool:
        return lease in self._leases

    def grant(self, tenant: str, held: T, now: float) -> int:
        """Open a lease, and return its number, or 0 if there are too many."""
        if self._allowance.room(tenant) <= 0:
            return 0
        self._allowance.add(tenant, 1)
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
        return [self._remove(lease)] if found and tenant in (None, found.tenant) else []

    def _remove(self, lease: int) -> T:
        found = self._leases.pop(lease)
        self._allowance.add(found.tenant, -1)
        return found.held

    def end_oldest(self, of_tenant: Callable[[str], bool]) -> list[T]:
        oldest = next((lease for lease, found in self._leases.items() if of_tenant(found.tenant)), 0)
        return self.end(None, oldest)

    def expire(self, now: float) -> list[T]:
        expired = list(takewhile(lambda lease: self._leases[lease].deadline <= now, self._leases))
        return list(map(self._remove, expired))
