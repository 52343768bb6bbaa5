"""A limit of a node, and how much of it each tenant holds."""

from collections import Counter
from collections.abc import Callable, Hashable


class Allowance:
    """A limit that tenants share.

    Where there are several tenants, each may hold half of what the others leave.

    So one that is alone gets much, a greedy one never gets all, and nothing is set aside for an idle one.
    """

    def __init__(self, total: int, is_shared: Callable[[], bool]) -> None:
        self.total = total
        self.taken = 0
        self.held: Counter[Hashable] = Counter()
        self._is_shared = is_shared

    def limit(self, holder: Hashable) -> int:
        left = self.total - self.taken + self.held[holder]
        return left // 2 if self._is_shared() else left

    def room(self, holder: Hashable) -> int:
        return self.limit(holder) - self.held[holder]

    def add(self, holder: Hashable, amount: int) -> None:
        """Count what a holder takes, or with a negative amount gives back."""
        self.taken += amount
        self.held[holder] += amount
        if not self.held[holder]:
            del self.held[holder]
