"""Hits counted for a conversation, and the checkpoints that it has left behind.

A node sees no conversation ids. A store that extends an entry continues it, and claims the hits on it that no
other store has claimed. So a conversation gains one hit a turn, and a new one does not look hot merely
because its system prompt is.
"""

from typing import NamedTuple

from kvcairn_node.index.tree import CHECKPOINT, NONE, Tree

TURNS_KEPT = 2
# A checkpoint that was hit this often is a fork: more than one branch starts there.
FORK_HITS = 2
_LOOK_BACK = 32


class Lineage(NamedTuple):
    """What a new store inherits from the entry that it continues."""

    hits: int = 0
    earlier: int = NONE  # The entry that is continued,
    generation: int = 0  # if it still is this one.


class Conversations:
    """The hits of each entry's conversation, and which entry each continues."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._inherited = tree.numbers("q")
        self._own = tree.numbers("q")
        self._claimed = tree.numbers("q")
        self._earlier = tree.numbers("i")
        self._earlier_generation = tree.numbers("q")

    def hits(self, entry: int) -> int:
        return self._inherited[entry] + self._own[entry]

    def hit(self, entry: int) -> None:
        self._own[entry] += 1

    def claim(self, entry: int) -> Lineage:
        """What a store that extends `entry` inherits."""
        hits = self.hits(entry) - self._claimed[entry]
        self._claimed[entry] = self._own[entry]
        return Lineage(hits, entry, self._tree.generation[entry])

    def add(self, entries: list[int], lineage: Lineage) -> list[int]:
        """Record new entries. Returns the checkpoints that the last of the new entries supersedes.

        They are only ones that it grew out of: a checkpoint off to the side may be another user's newest.
        """
        for entry in entries:
            self._inherited[entry], self._earlier[entry], self._earlier_generation[entry] = lineage
            self._own[entry] = self._claimed[entry] = 0
        if self._tree.kind[entries[-1]] != CHECKPOINT:
            return []
        line = entries[-1:]
        while len(line) < _LOOK_BACK and self._tree.kind[line[-1]] == CHECKPOINT:
            earlier = self._earlier[line[-1]]
            if earlier == NONE or not self._tree.is_current(earlier, self._earlier_generation[line[-1]]):
                break
            line.append(earlier)
        return [
            old
            for old in line
            if self._tree.kind[old] == CHECKPOINT
            and self._inherited[old] <= lineage.hits - TURNS_KEPT
            and self._own[old] < FORK_HITS
        ]
