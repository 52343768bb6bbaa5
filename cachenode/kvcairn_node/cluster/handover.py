"""A node that is to stop takes no more writes, and saves its most valuable sequences first."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

from kvcairn.interfaces.node import Cluster
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import NO_ROOM, Progress
from kvcairn.util.address import Address
from kvcairn_node.cluster.neighbours import Neighbours
from kvcairn_node.cluster.sending import NO_WRITABLE_PEER, Sender
from kvcairn_node.index.allocation.extents import EXTENT_BYTES
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.residency import states
from kvcairn_node.storage.export import End, ends, exporting, holding
from kvcairn_node.storage.shared_io import SharedIO
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.shared import TierFailed

log = logging.getLogger("kvcairn.node")

# How long a node waits for the operator's next word about room. That looks every 10 s.
WORD_SECONDS = 15.0
_LOOK_SECONDS = 0.25
_LOOKS_FOR_SLOW_PEERS = 40  # In a whole hand-over.
_LOG_SECONDS = 2.0


class NotSaved(Exception):
    """A sequence could not be saved. The message says why."""


class Handover:
    """Saves a node's sequences before it stops. Reads go on throughout, so a sequence is never nowhere."""

    def __init__(
        self,
        storage: Storage,
        shared: SharedIO | None,
        neighbours: Neighbours,
        cluster_with: Callable[[Sequence[Address]], Cluster],
    ) -> None:
        self.progress = Progress()
        self.stopping = False
        self.writes_under_way = 0  # Guarded by the index's lock.
        self._storage, self._shared = storage, shared
        self._neighbours, self._cluster_with = neighbours, cluster_with
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._cancelled = False
        self._waits_until = self._word_due = 0.0
        self._looks_left = 0

    @property
    def draining(self) -> bool:
        return self.progress.state != "serving"

    def start(
        self, flush: bool, peers: Sequence[Address] = (), and_copy: bool = False, patience: float = 0.0
    ) -> None:
        """Begin in the background.

        `and_copy` has peers serve what is in memory meanwhile. `patience` is for waiting for room.
        """
        with self._lock:
            if self.progress.state != "draining":
                self.progress, self._cancelled = Progress("draining", stopping=self.stopping), False
                self._waits_until, self._looks_left = time.monotonic() + patience, _LOOKS_FOR_SLOW_PEERS
                self._thread = threading.Thread(
                    target=self._run, args=[flush, peers, and_copy], name="drain", daemon=True
                )
                self._thread.start()

    def expect_room(self, is_coming: bool) -> None:
        self._word_due = time.monotonic() + WORD_SECONDS * is_coming

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def give_up(self) -> None:
        """Stop saving, and leave the progress as it is."""
        self._cancelled = True

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            self.wait(1.0)
            self.progress = Progress()

    def _run(self, flush: bool, peers: Sequence[Address], and_copy: bool) -> None:
        progress, storage = self.progress, self._storage
        storage.wait_until(lambda _: not self.writes_under_way, wire.NODE_WAIT_SECONDS)
        waiting = ends(storage)
        progress.sequences, logged = len(waiting), time.monotonic()
        with contextlib.ExitStack() as held:
            cluster = self._neighbours.cluster
            if peers:
                cluster = held.enter_context(contextlib.closing(self._cluster_with(peers)))
            # One that was down at its last ping may have started since.
            absent = [peer for peer in cluster.peers(cluster.timeout) if not peer.status]
            cluster.ask(absent, wire.Ping(), wire.Pong, cluster.timeout)
            # First, so that the peers rank what comes by it.
            self._neighbours.exchange(cluster, with_learnt=True)
            sender = Sender(self._neighbours, cluster)
            move = partial(self._move, sender=sender, progress=progress)
            destinations: list[Callable[[End], None]] = [move]
            if flush:
                destinations = [self._flush, move] if storage.disk or self._shared else [self._flush]
            if and_copy and flush:  # Its disk is to evict nothing that a peer could have spared it.
                destinations[:0] = [self._flush_if_it_fits, partial(move, may_displace=False)]
            to_copy = []
            for end in waiting:
                if self._cancelled or progress is not self.progress:
                    return
                is_superseded = self._is_superseded(end)
                try:
                    if flush:
                        # Held to the end, or the less valuable that follow could push it off a small disk.
                        held.enter_context(holding(storage, end))
                    state = self._state_of(end)
                    if not (flush and state in states.ON_DISK):
                        _save(end, destinations)
                        state = self._state_of(end)
                    progress.moved += 1
                    progress.on_disk += flush and state in states.ON_DISK
                    if and_copy and state == states.BOTH:
                        to_copy.append(end)
                except (NotSaved, Gone) as error:
                    if is_superseded:  # An old turn is no loss.
                        progress.sequences -= 1
                    else:
                        progress.failed, progress.why = progress.failed + 1, str(error)
                if time.monotonic() > logged + _LOG_SECONDS:
                    logged = time.monotonic()
                    log.info("saved %d of %d sequences", progress.moved, progress.sequences)
            why = progress.why and f": {progress.why}"
            log.info("saved %d of %d sequences%s", progress.moved, progress.sequences, why)
            for end in to_copy:
                with contextlib.suppress(Gone):
                    progress.copied += not (self._cancelled or self._place(end, sender, "copy", progress))
        progress.state = "drained"

    def _state_of(self, end: End) -> int:
        with self._storage.locked() as index:
            return index.residency.state[end.entry] if index.tree.is_current(*end) else states.FREE

    def _is_superseded(self, end: End) -> bool:
        with self._storage.locked() as index:
            return index.copies.is_old_turn(end.entry) and index.tree.is_current(*end)

    def _flush_if_it_fits(self, end: End) -> None:
        with self._storage.locked() as index:
            if index.tree.is_current(*end) and not index.residency.fits_on_disk(end.entry):
                raise NotSaved("the disk is full")
        self._flush(end)

    def _flush(self, end: End) -> None:
        """Save a sequence to the disk if there is one, and else to Redis."""
        storage = self._storage
        if not storage.disk:
            if not self._shared:
                raise NotSaved("there is no disk and no Redis to flush to")
            self._shared.copy(end)
            return
        with storage.locked() as index:
            if index.tree.is_current(end.entry, end.generation):
                index.residency.save(end.entry)
        storage.wait_until_saved(*end)
        if self._state_of(end) not in states.ON_DISK:
            raise NotSaved("the disk is full, failing or too slow")

    def _move(self, end: End, sender: Sender, progress: Progress, may_displace: bool = True) -> None:
        with self._storage.locked() as index:
            is_a_copy = end.entry in index.copies.ends
        before = sender.sent_bytes
        why = self._place(end, sender, "copy" if is_a_copy else "move", progress)
        if why == NO_ROOM and may_displace and not (is_a_copy or self._is_superseded(end)):
            why = self._place(end, sender, "displace", progress)
        if not why:
            with self._storage.locked() as index:  # For the quotas, and in case the drain is cancelled.
                if index.tree.is_current(*end):
                    index.copies.add(end.entry, (sender.sent_bytes - before) // EXTENT_BYTES)
        elif self._shared and self._shared.tier.is_up:
            self._shared.copy(end)
        else:
            raise NotSaved(why)

    def _place(self, end: End, sender: Sender, arrival: wire.Arrival, progress: Progress) -> str:
        with exporting(self._storage, end) as export:
            while True:
                is_patient = not (export.is_superseded or self._cancelled) and self._is_patient(progress)
                why = sender.place(export, arrival, use_headroom=not is_patient)
                if why not in (NO_ROOM, NO_WRITABLE_PEER):
                    break
                if not (is_patient or self._awaits_a_slow_peer(sender)):
                    break
                if is_patient and not progress.lacks_room:
                    log.info("no peer has room, so it waits for a surge node")
                    self.expect_room(True)
                    progress.lacks_room = True
                time.sleep(_LOOK_SECONDS)
        progress.sent_bytes, progress.displaced = sender.sent_bytes, sender.displaced
        return why

    def _is_patient(self, progress: Progress) -> bool:
        now = time.monotonic()
        return now < self._waits_until and (not progress.lacks_room or now < self._word_due)

    def _awaits_a_slow_peer(self, sender: Sender) -> bool:
        awaits = bool(self._looks_left) and not self._cancelled and sender.misses_an_answer()
        self._looks_left -= awaits
        return awaits


def _save(end: End, destinations: list[Callable[[End], None]]) -> None:
    """Save a sequence to the first destination that takes it.

    That goes first from now on, so that a sick disk is waited for once.
    """
    failures = []
    for destination in destinations:
        try:
            destination(end)
        except (NotSaved, TierFailed) as error:
            failures.append(str(error))
        else:
            destinations.sort(key=lambda other: other != destination)
            return
    raise NotSaved("; ".join(dict.fromkeys(failures)))
