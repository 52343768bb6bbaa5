"""Hits counted for a conversation, and the checkpoints that it has left behind.

A node sees no conversation ids. A store that extends an entry continues that entry's conversation, and claims
the hits on it that no other store has claimed. So a conversation gains one hit a turn, and a new one does not
look hot merely because its system prompt is.
"""

from typing import NamedTuple

from kvcairn_node.index.tree import CHECKPOINT, Tree

TURNS_KEPT = 2
# A checkpoint that was hit this often is a fork: more than one branch starts there.
FORK_HITS = 2


class Heritage(NamedTuple):
    conversation: int
    hits: int


class Conversations:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._conversation = tree.numbers("q")
        self._inherited = tree.numbers("q")
        self._own = tree.numbers("q")
        self._claimed = tree.numbers("q")
        self._recent: dict[int, list[int]] = {}  # Each conversation's checkpoints that are not superseded.
        self._last_id = 0

    def hits(self, entry: int) -> int:
        return self._inherited[entry] + self._own[entry]

    def hit(self, entry: int) -> None:
        self._own[entry] += 1

    def begin(self, hits: int = 0) -> Heritage:
        self._last_id += 1
        return Heritage(self._last_id, hits)

    def claim(self, entry: int) -> Heritage:
        """What a store that extends `entry` inherits."""
        hits = self.hits(entry) - self._claimed[entry]
        self._claimed[entry] = self._own[entry]
        return (
            self.begin(hits) if self._own[entry] >= FORK_HITS else Heritage(self._conversation[entry], hits)
        )

    def add(self, entry: int, heritage: Heritage) -> list[int]:
        """Returns the checkpoints that the new entry supersedes."""
        self._conversation[entry], self._inherited[entry] = heritage
        self._own[entry] = self._claimed[entry] = 0
        if self._tree.kind[entry] != CHECKPOINT:
            return []
        recent = self._recent.get(heritage.conversation, [])
        old = {other for other in recent if self._inherited[other] <= heritage.hits - TURNS_KEPT}
        self._recent[heritage.conversation] = [*(other for other in recent if other not in old), entry]
        return [other for other in old if self._own[other] < FORK_HITS]

    def forget(self, entry: int) -> None:
        recent = self._recent.get(self._conversation[entry], [])
        if entry in recent:
            recent.remove(entry)
            if not recent:
                del self._recent[self._conversation[entry]]
