"""The sequences that wait to be copied to the Redis tier, each by its last entry."""

from collections import OrderedDict
from collections.abc import Callable

from kvcairn_node.config import WritePolicy
from kvcairn_node.index.tree import NONE, Tree


class Outbox:
    def __init__(
        self, tree: Tree, policy: WritePolicy | None, hit_threshold: int, is_private: Callable[[int], bool]
    ) -> None:
        """With no `policy` there is no Redis tier."""
        self.works = False  # While Redis does not, nothing waits for it.
        self.in_hand = NONE
        self._tree = tree
        self._policy = policy
        self._hit_threshold = hit_threshold
        self._is_private = is_private
        self._waiting: OrderedDict[int, None] = OrderedDict()
        self._tried_in = tree.numbers("i")  # An era, or 0.
        self._era = 1

    def __len__(self) -> int:
        return len(self._waiting) + (self.in_hand != NONE)

    def has(self, entry: int) -> bool:
        return entry in self._waiting or entry == self.in_hand

    def busy(self) -> bool:
        return self.works and len(self) > 0

    def add(self, entry: int) -> None:
        if (
            self._policy
            and self._tried_in[entry] != self._era
            and entry != self.in_hand
            and not self._is_private(entry)
        ):
            self._waiting[entry] = None

    def consider(self, entry: int, hits: int) -> None:
        if self._policy and self._policy.copies(hits, self._hit_threshold):
            self.add(entry)

    def wants_before_eviction(self, entry: int) -> bool:
        if self._policy != WritePolicy.BACK or not self.works or not self._tree.is_end(entry):
            return False
        self.add(entry)
        return self.has(entry)

    def take(self) -> int:
        self.in_hand = self._waiting.popitem(last=False)[0] if self._waiting else NONE
        return self.in_hand

    def done(self, again: bool) -> None:
        """With `again`, it waits for Redis to return. Else it was copied, or never will be."""
        entry, self.in_hand = self.in_hand, NONE
        if entry != NONE and again:
            self._waiting[entry] = None
        elif entry != NONE:
            for member in self._tree.chain(entry):
                self._tried_in[member] = self._era

    def doubt_all(self) -> None:
        """Redis may have lost anything, so each sequence is checked again at its next use."""
        self._era += 1

    def forget(self, entries: list[int]) -> None:
        for entry in entries if self._policy else ():
            self._tried_in[entry] = 0
            self._waiting.pop(entry, None)
        if self.in_hand in entries:
            self.in_hand = NONE
