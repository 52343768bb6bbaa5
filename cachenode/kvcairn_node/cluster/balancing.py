"""After nodes have come or gone, each sequence is to be on one node, and the nodes equally full.

Both are done by a move: a sequence is marked as a copy, sent, and dropped if it is still marked. A move that
arrives takes the mark off, so two nodes that give each other the same sequence never both drop it.
"""

import contextlib
import logging
import time
from collections.abc import Callable

from kvcairn.interfaces.node import Peer, writable_peers
from kvcairn.protocol import messages as wire
from kvcairn.protocol.peer_messages import BalanceState
from kvcairn.util.sizes import format_size
from kvcairn_node.cluster.neighbours import Neighbours
from kvcairn_node.cluster.sending import Sender
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, extents_for
from kvcairn_node.index.index import Index
from kvcairn_node.index.leases import Gone
from kvcairn_node.storage.export import End, ends, exporting
from kvcairn_node.storage.storage import Storage

log = logging.getLogger("kvcairn.node")

# A node that is this much fuller than the emptiest gives away what it has above the mean.
UNEVEN = 0.1
# It first waits for the same nodes to have been there this long.
STEADY_SECONDS = 3.0
# A lookup that found the sequence only here has its lease by then.
LINGER_SECONDS = 1.5


def _after_a_rest(began: float) -> float:
    """When to try again, so that work which may be in vain takes at most a twentieth of the time."""
    return time.monotonic() + STEADY_SECONDS + 20 * (time.monotonic() - began)


class Balancer:
    """Returns copies to their owners, and moves sequences to emptier nodes."""

    def __init__(self, storage: Storage, neighbours: Neighbours, evens_out: bool) -> None:
        self._storage, self._neighbours, self._evens_out = storage, neighbours, evens_out
        self._sender = Sender(neighbours, neighbours.cluster)
        self._writable: frozenset[str] = frozenset()  # Those of whom the copies were last asked.
        self._steady_at = self._look_again_at = 0.0
        self._given: dict[End, float] = {}  # With when each may be dropped.
        self._is_moving = False

    def state(self, index: Index) -> BalanceState:
        unchecked = index.copies.new or (index.copies.ends and self._writable != self._writable_now())
        return BalanceState(
            index.residency.spare() * EXTENT_BYTES,
            len(index.copies.ends),
            bool(unchecked or self._given or self._is_moving) and self._neighbours.takes_writes(),
            self._neighbours.stop_reports(),
        )

    def _writable_now(self) -> frozenset[str]:
        return frozenset(peer.incarnation for peer in writable_peers(self._neighbours.answering()))

    def keep_balanced(self, stopping: Callable[[], bool]) -> None:
        self._drop_given()
        if not self._neighbours.takes_writes():
            return
        writable, began = self._writable_now(), time.monotonic()
        # Also again and again, since a peer may have failed to answer.
        look_at_all = writable != self._writable or began > self._look_again_at
        self._return_copies(writable, look_at_all, stopping)
        if look_at_all:
            self._look_again_at = _after_a_rest(began)
        if writable != self._writable:
            self._writable, self._steady_at = writable, time.monotonic() + STEADY_SECONDS
        elif self._evens_out and not self._given and self._is_steady() and (excess := self._excess()) > 0:
            self._is_moving, began = True, time.monotonic()
            try:
                moved = self._even_out(excess, stopping)
            finally:
                self._is_moving = False
            if moved:
                log.info("moved %s to emptier nodes", format_size(moved))
            else:
                self._steady_at = _after_a_rest(began)

    def _is_steady(self) -> bool:
        neighbours = self._neighbours
        is_calm = time.monotonic() > self._steady_at and not neighbours.is_held
        return is_calm and neighbours.takes_writes() and self._writable == self._writable_now()

    def _excess(self) -> float:
        # A new node's usage can come before the ping that starts the wait for it.
        heard = self._neighbours.others().values()
        others = [usage for usage in heard if usage.takes_writes and usage.incarnation in self._writable]
        if not others or (own := self._neighbours.own()).fill < min(h.fill for h in others) + UNEVEN:
            return 0
        nodes = [own, *others]
        spare = sum(h.spare_bytes for h in nodes) / sum(h.capacity_bytes for h in nodes)
        return spare * own.capacity_bytes - own.spare_bytes

    def _return_copies(self, writable: frozenset[str], every: bool, stopping: Callable[[], bool]) -> None:
        with self._storage.locked() as index:
            entries = index.copies.ends if every else index.copies.new
            copies = {End(entry, index.tree.generation[entry]) for entry in entries} - self._given.keys()
            index.copies.new = set()
        for end in copies:
            if stopping() or not self._neighbours.takes_writes():
                return
            with contextlib.suppress(Gone), exporting(self._storage, end) as export:
                holders = [
                    peer
                    for peer, found in self._sender.search(export).answers.items()
                    if peer.incarnation in writable
                    and found.pages == export.pages
                    and (not export.checkpoint or export.length in found.lengths)
                ]
                offers = (self._sender.send(export, peer, "copy") for peer in holders)
                has_original = any(not (stored.cut or stored.is_copy) for stored in offers)
                if has_original or (holders and not self._sender.send(export, holders[0], "move").cut):
                    self._given[end] = time.monotonic() + LINGER_SECONDS
            self._drop_given()

    def _even_out(self, excess: float, stopping: Callable[[], bool]) -> int:
        """Move about `excess` bytes to emptier nodes.

        The least valuable go, so that what engines are using stays where it is. Returns their bytes.
        """
        own, moved, sender = self._neighbours.own(), 0, self._sender
        allowed: dict[str, int] = {}
        for end in reversed(ends(self._storage)):
            writable = sender.writable()
            if moved >= excess or stopping() or not (writable and self._is_steady()):
                break
            with self._storage.locked() as index:
                is_here = index.tree.is_current(*end)
                own_ends, extents = index.copies.conversation(end.entry) if is_here else ([], 0)
                together = [End(entry, index.tree.generation[entry]) for entry in own_ends]
            peer, size = min(writable, key=lambda peer: writable[peer].fill), extents * EXTENT_BYTES
            there = writable[peer].fill + size / writable[peer].capacity_bytes
            evens = there <= own.fill - (moved + size) / own.capacity_bytes
            if together and evens and self._fits_its_quota(end, size, peer, allowed):
                moved += size * all(self._give(each, extents // len(together), peer) for each in together)
            self._drop_given()
        return moved

    def _fits_its_quota(self, end: End, freed: int, peer: Peer, allowed: dict[str, int]) -> bool:
        """Whether moving a sequence keeps its tenant within its quota.

        A prefix that many share stays here too. `allowed` is what this pass may still add by that.
        """
        with contextlib.suppress(Gone, OSError), exporting(self._storage, end) as export:
            share = self._storage.shares.named(export.tenant)
            if not share.whole_quota:
                return True
            found = peer.ask(wire.Match(b"".join(export.chain), False, tenant=export.tenant), wire.Found)
            sent = sum(extents_for(record.size) for record in export.records[found.pages :]) * EXTENT_BYTES
            nodes = len(self._writable) + 1  # All may be at it.
            left = allowed.setdefault(export.tenant, share.unused * EXTENT_BYTES // nodes)
            left -= max(0, sent - freed)
            if left >= 0:
                allowed[export.tenant] = left
                return True
        return False

    def _give(self, end: End, extents: int, peer: Peer) -> bool:
        with contextlib.suppress(Gone), exporting(self._storage, end) as export:
            with self._storage.locked() as index:
                if index.tree.is_current(*end):
                    index.copies.add(end.entry, extents)
            with contextlib.suppress(Gone):
                if not self._sender.send(export, peer, "move").cut:
                    self._given[end] = time.monotonic() + LINGER_SECONDS
                    return True
            with self._storage.locked() as index:
                if index.tree.is_current(*end):
                    index.copies.keep(end.entry)
        return False

    def _drop_given(self) -> None:
        for end, due in list(self._given.items()):
            if due > time.monotonic():
                return
            with self._storage.locked() as index:
                if not self._neighbours.takes_writes():  # A hand-over would count it as lost.
                    return
                if not index.tree.is_current(*end) or index.copies.drop(end.entry):
                    del self._given[end]
