"""Fetching a sequence's bytes with ranged GETs, several of them ahead of the reader."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from kvcairn.protocol import messages as wire
from kvcairn_node.index.allocation.ranges import Ranges
from kvcairn_node.index.leases import Gone
from kvcairn_node.tiers.s3 import segments
from kvcairn_node.tiers.s3.bucket import Bucket, result_of
from kvcairn_node.tiers.s3.catalog import SegmentCatalog
from kvcairn_node.tiers.s3.segments import Segment, TableRow
from kvcairn_node.tiers.shared import Entry

PART_BYTES = 4 << 20
PART_SECONDS = 2.0  # An engine waits.
ROOM_BYTES = 64 << 20  # Entries take twice their size meanwhile.
_AHEAD_OF_ONE, _AHEAD_OF_ALL = 12, 24


class _Stretch(NamedTuple):
    """Pages that lie side by side in a segment and fit one GET, or else one entry."""

    segment: Segment
    entries: list[Entry]
    rows: list[TableRow]

    def takes(self, segment: Segment, entry: Entry, row: TableRow) -> bool:
        first, last = self.rows[0], self.rows[-1]
        is_next = segment is self.segment and row.offset == last.offset + last.stored_size
        fits = row.offset + row.stored_size - first.offset <= PART_BYTES
        return is_next and fits and not entry.header.is_checkpoint

    def parts(self) -> Ranges:
        table = segments.table_bytes(self.segment.name)
        start, end = table + self.rows[0].offset, table + self.rows[-1].offset + self.rows[-1].stored_size
        return [(at, min(PART_BYTES, end - at)) for at in range(start, end, PART_BYTES)]

    def unpacked(self, parts: Iterator[bytes]) -> list[memoryview]:
        """Its entries, from the next of these parts."""
        data, start = memoryview(b"".join([next(parts) for _ in self.parts()])), self.rows[0].offset
        return [segments.unpacked(row, data[row.offset - start :][: row.stored_size]) for row in self.rows]


class _WorkingRoom:
    """Bounds the bytes of the entries that are being fetched and unpacked. A larger one is there alone."""

    def __init__(self) -> None:
        self._taken = 0
        self._changed = threading.Condition()
        self._queue: deque[object] = deque()  # Or small entries could keep a large one out for ever.

    @contextlib.contextmanager
    def taken(self, size: int) -> Iterator[None]:
        def fits() -> bool:
            return self._queue[0] is this and (not self._taken or self._taken + size <= ROOM_BYTES)

        with self._changed:
            self._queue.append(this := object())
            has_room = self._changed.wait_for(fits, wire.NODE_WAIT_SECONDS)
            self._queue.remove(this)
            self._changed.notify_all()
            if not has_room:
                raise Gone("the node is busy with other reads from S3")
            self._taken += size
        try:
            yield
        finally:
            with self._changed:
                self._taken -= size
                self._changed.notify_all()


class SegmentReader:
    """Reads entries. `on_damage` is given each segment that cannot be read."""

    def __init__(
        self, bucket: Bucket, catalog: SegmentCatalog, on_damage: Callable[[list[Segment]], None]
    ) -> None:
        self._bucket, self._catalog, self._on_damage = bucket, catalog, on_damage
        self._reads: set[object] = set()  # Those under way, which share the memory for reading ahead.
        self._room = _WorkingRoom()

    def read(self, entries: list[Entry], wanted: list[Ranges]) -> Iterator[tuple[list[Entry], list[bytes]]]:
        """As `SharedTier.read`. Whole entries are fetched, as a GET for each slice would cost far more."""
        stretches = self._stretches(entries)
        with contextlib.closing(self._fetch(stretches)) as parts:
            for stretch in stretches:
                own = wanted[stretch.entries[0].header.is_checkpoint]
                yield stretch.entries, self._pieces(stretch, parts, own)

    def _pieces(self, stretch: _Stretch, parts: Iterator[bytes], own: Ranges) -> list[bytes]:
        """Only these outlast the call, so a reader that stalls keeps no other waiting for room."""
        with self._room.taken(sum(row.size for row in stretch.rows)):
            try:
                contents = stretch.unpacked(parts)
            except Gone:
                self._catalog.forget(stretch.segment.name)
                raise
            except ValueError as error:
                self._on_damage([stretch.segment])
                raise Gone(f"part of it was damaged in S3: {error}") from error
            return [_joined(contents, own[-1:]), _joined(contents, own[:-1])]

    def _stretches(self, entries: list[Entry]) -> list[_Stretch]:
        stretches: list[_Stretch] = []
        for entry in entries:
            if not (holders := self._catalog.holding(entry.key, entry.version)):
                raise Gone("S3 no longer has it")
            segment, row = holders[-1], holders[-1].row_of(entry.key)
            if not (stretches and stretches[-1].takes(segment, entry, row)):
                stretches.append(_Stretch(segment, [], []))
            stretches[-1].entries.append(entry)
            stretches[-1].rows.append(row)
        return stretches

    def _fetch(self, stretches: list[_Stretch]) -> Generator[bytes, None, None]:
        """Each part of each stretch, in order."""
        waiting = deque(partial(self._bucket.get, s.segment.name, *p) for s in stretches for p in s.parts())
        ahead: deque[Future[bytes]] = deque()
        self._reads.add(this := object())
        try:
            while waiting or ahead:
                most = max(1, min(_AHEAD_OF_ONE, _AHEAD_OF_ALL // len(self._reads)))
                while waiting and len(ahead) < most:
                    ahead.append(self._bucket.start(waiting.popleft(), for_load=True))
                yield result_of(ahead.popleft(), PART_SECONDS)
        finally:
            self._reads.remove(this)
            for request in ahead:
                request.cancel()


def _joined(contents: list[memoryview], ranges: Ranges) -> bytes:
    return b"".join([content[at : at + size] for content in contents for at, size in ranges])
