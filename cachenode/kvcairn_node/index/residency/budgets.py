"""What a tenant gives up, from whichever tier, to stay within its quota and its number of checkpoints."""

from collections.abc import Callable

from kvcairn_node.index.eviction.policy import Policy
from kvcairn_node.index.eviction.victims import Victims
from kvcairn_node.index.quotas.shares import Share, Shares
from kvcairn_node.index.tree import CHECKPOINT, NONE, Tree


class Budgets:
    """Ranks the ends of each tenant's sequences, and evicts the lowest."""

    def __init__(
        self,
        tree: Tree,
        policy: Policy,
        shares: Shares,
        may_go: Callable[[int], bool],
        evict: Callable[[str, int], None],
    ) -> None:
        """`evict` takes the budget's name and the entry."""
        self._tree, self._shares, self._may_go, self._evict = tree, shares, may_go, evict
        self._ranks_all = False  # Not only the ends of tenants with a quota. That takes time and memory.
        self._ends = Victims(tree, policy, shares.owner, may_go)
        self._checkpoints = Victims(tree, policy, shares.owner, self._is_spare_checkpoint)

    def offer(self, end: int) -> None:
        self._checkpoints.offer(end)
        if self._is_ranked(end):
            self._ends.offer(end)

    def apply_quotas(self) -> None:
        for entry in self._tree.childless():
            if self._may_go(entry) and self._is_ranked(entry):
                self._ends.offer(entry)

    def first_to_go(self, is_allowed: Callable[[Share], bool]) -> int:
        """The least valuable end of these tenants, in any tier."""
        if not self._ranks_all:
            self._ranks_all = True
            self.apply_quotas()
        return self._ends.first_of_all(lambda end: is_allowed(self._shares.of(end)))

    def shrink_to(self, share: Share, extents: int) -> None:
        self._trim("quota", self._ends, share, lambda: share.used > extents)

    def free_checkpoint(self, share: Share, limit: int) -> bool:
        """Leave the tenant fewer checkpoints than this, if enough of them may go."""
        return self._trim("checkpoints", self._checkpoints, share, lambda: share.checkpoints >= limit)

    def _trim(self, budget: str, victims: Victims, share: Share, over: Callable[[], bool]) -> bool:
        while over():
            victim = victims.first(share.number)
            if victim == NONE:
                return False
            self._evict(budget, victim)
        return True

    def _is_ranked(self, end: int) -> bool:
        return self._ranks_all or self._shares.of(end).quota is not None

    def _is_spare_checkpoint(self, entry: int) -> bool:
        return self._tree.kind[entry] == CHECKPOINT and self._may_go(entry)
