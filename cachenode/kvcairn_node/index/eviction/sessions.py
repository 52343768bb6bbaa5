"""Where the sequences of each session end, so that a client can give them all up by the session's id."""

from collections.abc import Sequence

from kvcairn_node.index.eviction.policy import Policy
from kvcairn_node.index.tree import PAGE, ROOT, Tree

# Ending a session stops at the next sequence after so many entries, since the index is locked meanwhile.
_ENDED_AT_ONCE = 1 << 14


class Sessions:
    """The sessions that have something here. Each is named by its tenant's scope and its id's digest.

    An entry ends at most one session's sequence, so there are never more sessions than entries.
    """

    def __init__(self, tree: Tree, policy: Policy) -> None:
        self.by_end: dict[int, bytes] = {}
        self._ends: dict[bytes, dict[int, None]] = {}  # The latest last.
        self._tree, self._policy = tree, policy

    def add(self, session: bytes, chain: Sequence[int]) -> None:
        for earlier in self._ends.get(session, {}).keys() & chain:
            self.forget(earlier)
        self.forget(chain[-1])
        self._mark(session, chain[-1])

    def _mark(self, session: bytes, end: int) -> None:
        self.by_end[end] = session
        self._ends.setdefault(session, {})[end] = None

    def forget(self, end: int) -> None:
        if session := self.by_end.pop(end, b""):
            del self._ends[session][end]
            if not self._ends[session]:
                del self._ends[session]

    def removing(self, subtree: list[int]) -> None:
        """Follow a sequence that loses its end. Call it while the entries are still in the tree."""
        tree, ends = self._tree, self.by_end.keys() & subtree
        if not ends:
            return
        parent = tree.parent[subtree[0]]
        if tree.kind[parent] == PAGE and not tree.has_siblings(subtree[0]) and parent not in self.by_end:
            self._mark(self.by_end[min(ends)], parent)
        for end in ends:
            self.forget(end)

    def end(self, session: bytes) -> list[int]:
        """Give the lowest rank to the entries that only this session needs, and return them.

        A very large session takes several calls, and has ended when one returns nothing.
        """
        given_up: list[int] = []
        while session in self._ends and len(given_up) < _ENDED_AT_ONCE:
            self.forget(end := next(reversed(self._ends[session])))
            given_up += self.give_up(end)
        return given_up

    def give_up(self, entry: int) -> list[int]:
        """Give the lowest rank to an entry and those before it, as far as nothing else goes on from them."""
        tree, policy, given_up = self._tree, self._policy, []
        while (
            tree.kind[entry] != ROOT
            and entry not in self.by_end
            and not policy.is_fork(entry)
            and all(map(policy.is_superseded, tree.children(entry)))
        ):
            if not policy.is_superseded(entry):
                policy.supersede(entry)
                given_up.append(entry)
            entry = tree.parent[entry]
        return given_up
