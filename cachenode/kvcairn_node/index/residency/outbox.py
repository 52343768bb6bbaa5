"""The sequences that wait to be copied to the shared tier, each by its last entry."""

from collections import OrderedDict
from collections.abc import Callable

from kvcairn_node.config import WritePolicy
from kvcairn_node.index.tree import NONE, Tree


class Outbox:
    """The queue of sequences for the shared tier."""

    def __init__(self, tree: Tree, hit_threshold: int, is_private: Callable[[int], bool]) -> None:
        self.works = False  # While the tier does not, nothing waits for it.
        self.in_hand = NONE
        self._tree = tree
        self.policy: WritePolicy | None = None  # Without one, nothing is copied.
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
        is_due = self.policy and self._tried_in[entry] != self._era and entry != self.in_hand
        if is_due and not self._is_private(entry):
            self._waiting[entry] = None

    def consider(self, entry: int, hits: int) -> None:
        if self.policy and self.policy.copies(hits, self._hit_threshold):
            self.add(entry)

    def wants_before_eviction(self, entry: int) -> bool:
        if self.policy != WritePolicy.BACK or not self.works or not self._tree.is_end(entry):
            return False
        self.add(entry)
        return self.has(entry)

    def take(self) -> int:
        self.in_hand = self._waiting.popitem(last=False)[0] if self._waiting else NONE
        return self.in_hand

    def done(self, again: bool) -> None:
        """Finish the sequence in hand.

        With `again`, it waits for the tier to return. Else it was copied, or never will be.
        """
        entry, self.in_hand = self.in_hand, NONE
        if entry != NONE and again:
            self._waiting[entry] = None
        elif entry != NONE:
            for member in self._tree.chain(entry):
                self._tried_in[member] = self._era

    def doubt_all(self) -> None:
        """Have each sequence checked again at its next use, since the tier may have lost anything."""
        self._era += 1

    def forget(self, entries: list[int]) -> None:
        for entry in entries if self.policy else ():
            self._tried_in[entry] = 0
            self._waiting.pop(entry, None)
        if self.in_hand in entries:
            self.in_hand = NONE
