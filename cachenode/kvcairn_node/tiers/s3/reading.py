"""Fetching a sequence's bytes with ranged GETs, several of them ahead of the reader."""

import contextlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from kvcairn_node.index.allocation.ranges import Ranges
from kvcairn_node.index.leases import Gone
from kvcairn_node.tiers.s3 import segments
from kvcairn_node.tiers.s3.bucket import Bucket, result_of
from kvcairn_node.tiers.s3.catalog import SegmentCatalog
from kvcairn_node.tiers.s3.segments import Segment, TableRow
from kvcairn_node.tiers.shared import Entry

PART_BYTES = 4 << 20
PART_SECONDS = 2.0  # An engine waits.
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


class SegmentReader:
    """Reads entries. `on_damage` is given each segment that cannot be read."""

    def __init__(
        self, bucket: Bucket, catalog: SegmentCatalog, on_damage: Callable[[list[Segment]], None]
    ) -> None:
        self._bucket, self._catalog, self._on_damage = bucket, catalog, on_damage
        self._reads: set[object] = set()  # Those under way, which share the memory for reading ahead.

    def read(self, entries: list[Entry], wanted: list[Ranges]) -> Iterator[tuple[list[Entry], list[bytes]]]:
        """As `SharedTier.read`. Whole entries are fetched, as a GET for each slice would cost far more."""
        stretches = self._stretches(entries)
        with contextlib.closing(self._fetch(stretches)) as parts:
            for stretch in stretches:
                try:
                    data, first = (
                        memoryview(b"".join([next(parts) for _ in stretch.parts()])),
                        stretch.rows[0],
                    )
                    contents = [
                        segments.unpacked(row, data[row.offset - first.offset :][: row.stored_size])
                        for row in stretch.rows
                    ]
                except Gone:
                    self._catalog.forget(stretch.segment.name)
                    raise
                except ValueError as error:
                    self._on_damage([stretch.segment])
                    raise Gone(f"part of it was damaged in S3: {error}") from error
                own = wanted[stretch.entries[0].header.is_checkpoint]
                yield stretch.entries, [_joined(contents, own[-1:]), _joined(contents, own[:-1])]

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
