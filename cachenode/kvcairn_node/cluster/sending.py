"""Sending whole sequences to the peers that have room for them."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

import numpy as np

from kvcairn.interfaces.node import Cluster, Peer, Search, Worker, home_of, near, rng, store_alone
from kvcairn.model.identity import SpaceInfo
from kvcairn.model.signals import Signals, Standing
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import NO_ROOM
from kvcairn.protocol.peer_messages import HEADROOM, NodeUsage
from kvcairn.util.counters import Counters
from kvcairn_kernels.mover import Pieces, Sums, span_of
from kvcairn_node.cluster.neighbours import Neighbours
from kvcairn_node.index.records import EntryRecord
from kvcairn_node.storage.export import Export

NO_WRITABLE_PEER = "no other node takes writes"
_ATTEMPTS = 3
_WORTH_ANOTHER_NODE = ("no_room", "too_large", "draining", "unreachable")
_FRESH_SECONDS = 0.25


class Sendable(Protocol):
    """A sequence with its bytes, as `Export` has it."""

    tenant: str
    space: SpaceInfo
    records: list[EntryRecord]
    chain: list[bytes]
    pages: int
    checkpoint: wire.Checkpoint | None
    origins: wire.Origins
    idle_seconds: float
    pinned_seconds: float
    is_superseded: bool
    standing: Standing | None
    signals: Signals

    def bytes_of(self, position: int) -> AbstractContextManager[list[memoryview]]: ...


class Sender:
    """Sends whole sequences to peers. It is for one thread."""

    def __init__(self, neighbours: Neighbours, cluster: Cluster) -> None:
        self.sent_bytes = self.displaced = 0
        self._neighbours, self._cluster = neighbours, cluster
        self._writable: dict[Peer, NodeUsage] = {}
        self._lacks_answers = False
        self._asked: tuple[float, list[Peer]] = (-_FRESH_SECONDS, [])

    def writable(self) -> dict[Peer, NodeUsage]:
        peers, (then, before) = self._neighbours.answering(self._cluster), self._asked
        if peers != before or time.monotonic() > then + _FRESH_SECONDS:
            answers = self._neighbours.exchange(self._cluster)
            self._writable = {peer: usage for peer, usage in answers.items() if usage.takes_writes}
            self._asked, self._lacks_answers = (time.monotonic(), peers), len(answers) < len(peers)
        return self._writable

    def misses_an_answer(self) -> bool:
        """Whether a peer is slow to answer, and may yet take something."""
        return self._lacks_answers or any(peer.silent for peer in self._cluster.peers())

    def search(self, export: Export) -> Search:
        deadline = time.monotonic() + self._cluster.timeout
        return Search(self._cluster, export, deadline, tenant=export.tenant).run()

    def place(self, export: Export, arrival: wire.Arrival, use_headroom: bool) -> str:
        """Send a sequence to its conversation's node, or else where it adds least and there is most room.

        Returns why not, or "".
        """
        writable, size = self.writable(), sum(record.size for record in export.records)
        if not writable:
            return NO_WRITABLE_PEER
        search = self.search(export)
        home = home_of(search, list(writable))
        pages = {peer: found.pages for peer, found in search.answers.items()}
        roomy = [peer for peer, u in writable.items() if u.spare_bytes >= size + HEADROOM * u.capacity_bytes]
        nearby = near(roomy, self._cluster.zone)
        ranked = sorted(
            writable,
            key=lambda peer: (peer in roomy, pages.get(peer, 0), peer in nearby, writable[peer].spare_bytes),
            reverse=True,
        )
        if arrival == "displace":
            rng.shuffle(ranked)
        elif not use_headroom:  # A peer that looks full may hold what it has given away.
            ranked = [peer for peer in ranked if peer in roomy]
        cuts = set()
        for peer in list(dict.fromkeys(filter(None, [home, *ranked])))[:_ATTEMPTS]:
            if (cut := self.send(export, peer, arrival).cut) not in _WORTH_ANOTHER_NODE:
                return cut
            cuts.add(cut)
        return "it is too large for the other nodes" if cuts == {"too_large"} else NO_ROOM

    def send(self, export: Sendable, peer: Peer, arrival: wire.Arrival) -> wire.Stored:
        records, before = export.records, self.sent_bytes

        def send_entries(entries: range, move: Callable[[Pieces], None]) -> list[Sums]:
            for position in entries:
                with export.bytes_of(position) as views:
                    move([span_of(np.frombuffer(view, np.uint8)) for view in views])
                self.sent_bytes += records[position].size
            return []

        prepare = wire.Prepare(
            space=export.space,
            chain=b"".join(export.chain),
            page_bytes=records[0].size if export.pages else 0,
            origins=export.origins,
            content_hashes=b"".join(record.content_hash for record in records[: export.pages]),
            checkpoint=export.checkpoint,
            verbatim=True,  # A node does not know the slices, and the reader is to catch any damage here.
            hits=min(records[-1].hits, 0xFFFFFFFF),
            idle_seconds=export.idle_seconds,
            pinned_seconds=export.pinned_seconds,
            arrival=arrival,
            superseded=export.is_superseded,
            standing=export.standing,
            signals=export.signals,
            tenant=export.tenant,
        )
        try:
            stored = store_alone(peer, prepare, send_entries, Worker(Counters()), may_lend=False)
        except OSError as error:
            self._cluster.note_failure(peer, error)
            return wire.Stored(0, "unreachable")
        self.displaced += stored.displaced
        if usage := self._writable.get(peer):
            usage.spare_bytes = max(0, usage.spare_bytes - (self.sent_bytes - before))
        return stored
