"""A node that is to stop takes no more writes, and saves its most valuable sequences first."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence

import numpy as np

from kvcairn import _protocol as wire
from kvcairn._address import Address
from kvcairn._admin import Progress
from kvcairn._cluster import Cluster
from kvcairn._counters import Counters
from kvcairn._peer import Peer
from kvcairn._placement import place
from kvcairn._survey import Survey
from kvcairn.transfer.store import store_alone
from kvcairn.transfer.transports.base import Worker
from kvcairn_kernels.mover import Pieces, Sums, span_of
from kvcairn_node.index import states
from kvcairn_node.index.leases import Gone
from kvcairn_node.redis.link import RedisFailed
from kvcairn_node.redis.shared import SharedRedis
from kvcairn_node.storage.export import End, Parcel, ends, holding, parcel_of
from kvcairn_node.storage.storage import Storage

log = logging.getLogger("kvcairn.node")

_LOG_SECONDS = 2.0


class NotSaved(Exception):
    pass


class Handover:
    """Reads go on throughout, so a sequence is never nowhere."""

    def __init__(
        self,
        storage: Storage,
        redis: SharedRedis | None,
        incarnation: str,
        zone: str,
        cluster_with: Callable[[Sequence[Address]], Cluster],
    ) -> None:
        self.progress = Progress()
        self.writes_under_way = 0  # Guarded by the index's lock.
        self._storage, self._redis = storage, redis
        self._incarnation, self._zone, self._cluster_with = incarnation, zone, cluster_with
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._cancelled = False

    @property
    def draining(self) -> bool:
        return self.progress.state != "serving"

    def start(self, flush: bool, peers: Sequence[Address] = (), in_memory_only: bool = False) -> None:
        with self._lock:
            if self.progress.state != "draining":
                self.progress, self._cancelled = Progress("draining"), False
                self._thread = threading.Thread(
                    target=self._run, args=[flush, peers, in_memory_only], name="drain", daemon=True
                )
                self._thread.start()

    def wait(self, seconds: float) -> None:
        if self._thread:
            self._thread.join(seconds)

    def cancel(self) -> None:
        with self._lock:
            self._cancelled = True
            self.wait(1.0)
            self.progress = Progress()

    def _run(self, flush: bool, peers: Sequence[Address], in_memory_only: bool) -> None:
        progress = self.progress
        self._storage.wait_until(lambda _: not self.writes_under_way, wire.NODE_WAIT_SECONDS)
        waiting = ends(self._storage, in_memory_only)
        progress.sequences, logged = len(waiting), time.monotonic()
        with contextlib.ExitStack() as held:
            cluster = held.enter_context(contextlib.closing(self._cluster_with(peers)))
            ways: list[Callable[[End], None]] = [lambda end: self._move(end, cluster, progress)]
            if flush:
                ways = [self._flush, *ways] if self._storage.disk or self._redis else [self._flush]
            for end in waiting:
                if self._cancelled or progress is not self.progress:
                    return
                try:
                    if flush:
                        # Held to the end, or the less valuable that follow could push it off a small disk.
                        held.enter_context(holding(self._storage, end))
                    _save(end, ways)
                    progress.moved += 1
                except (NotSaved, Gone) as error:
                    progress.failed, progress.why = progress.failed + 1, str(error)
                if time.monotonic() > logged + _LOG_SECONDS:
                    logged = time.monotonic()
                    log.info("saved %d of %d sequences", progress.moved, progress.sequences)
        log.info(
            "saved %d of %d sequences%s",
            progress.moved,
            progress.sequences,
            progress.why and f": {progress.why}",
        )
        progress.state = "drained"

    def _flush(self, end: End) -> None:
        """To the disk if there is one, and else to Redis."""
        storage = self._storage
        if not storage.disk:
            if not self._redis:
                raise NotSaved("there is no disk and no Redis to flush to")
            self._redis.copy(end)
            return
        with storage.locked() as index:
            if index.tree.is_current(end.entry, end.generation):
                index.residency.save(end.entry)
        storage.wait_until_saved(*end)
        with storage.locked() as index:
            if index.residency.state[end.entry] not in states.ON_DISK:
                raise NotSaved("the disk is full, failing or too slow")

    def _move(self, end: End, cluster: Cluster, progress: Progress) -> None:
        with parcel_of(self._storage, end) as parcel:
            survey = Survey(cluster, parcel, time.monotonic() + cluster.timeout, self._zone, parcel.tenant)
            survey.answers = {
                p: found for p, found in survey.answers.items() if p.incarnation != self._incarnation
            }
            stored = place(survey, lambda peer, _: _send(parcel, peer, progress), avoid=self._incarnation)
        if not stored.cut:
            return
        if self._redis and self._redis.link.up:
            self._redis.copy(end)
        else:
            raise NotSaved(
                "no other node takes writes" if stored.cut in ("draining", "unreachable") else stored.cut
            )


def _save(end: End, ways: list[Callable[[End], None]]) -> None:
    """By any of them. The one that works goes first from now on, so that a sick disk is waited for once."""
    failures = []
    for way in ways:
        try:
            way(end)
        except (NotSaved, RedisFailed) as error:
            failures.append(str(error))
        else:
            ways.sort(key=lambda other: other != way)
            return
    raise NotSaved("; ".join(failures))


def _send(parcel: Parcel, peer: Peer, progress: Progress) -> wire.Stored:
    records = parcel.records

    def send_entries(entries: range, move: Callable[[Pieces], None]) -> list[Sums]:
        for position in entries:
            with parcel.bytes_of(position) as views:
                move([span_of(np.frombuffer(view, np.uint8)) for view in views])
            progress.sent_bytes += records[position].size
        return []

    prepare = wire.Prepare(
        space=parcel.space,
        chain=b"".join(parcel.chain),
        page_bytes=records[0].size if parcel.pages else 0,
        origins=parcel.origins,
        seals=b"".join(record.seal for record in records[: parcel.pages]),
        checkpoint=parcel.checkpoint,
        sealed=True,  # A node does not know an entry's slices, and its reader is to catch any damage here.
        hits=min(records[-1].hits, 0xFFFFFFFF),
        idle_seconds=parcel.idle_seconds,
        pinned_seconds=parcel.pinned_seconds,
        tenant=parcel.tenant,
    )
    return store_alone(peer, prepare, send_entries, Worker(Counters()), may_lend=False)
