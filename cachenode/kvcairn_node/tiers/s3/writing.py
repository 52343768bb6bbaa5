"""Putting a sequence's new entries into the bucket, as segments."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from functools import partial

from kvcairn_node.tiers.s3 import segments
from kvcairn_node.tiers.s3.bucket import REQUEST_SECONDS, Bucket, result_of
from kvcairn_node.tiers.s3.catalog import SegmentCatalog
from kvcairn_node.tiers.shared import BytesOf, Entry

_SEGMENTS_IN_FLIGHT = 3


def runs(entries: list[Entry], positions: list[int]) -> Iterator[list[int]]:
    """These positions of a sequence, in runs that can each be a segment."""
    run: list[int] = []
    size = 0
    for position in positions:
        header = entries[position].header
        if run and (
            position != run[-1] + 1
            or header.origin != entries[run[0]].header.origin
            or len(run) == segments.SEGMENT_ENTRIES
            or size + header.size > segments.SEGMENT_BYTES
        ):
            yield run
            run, size = [], 0
        run.append(position)
        size += header.size
    if run:
        yield run


class SegmentWriter:
    """Packs and uploads segments, a few at a time."""

    def __init__(self, bucket: Bucket, catalog: SegmentCatalog, compress: bool) -> None:
        self._bucket, self._catalog, self._compress = bucket, catalog, compress

    def write(
        self, entries: list[Entry], positions: list[int], bytes_of: BytesOf, last_page: bytes
    ) -> Iterator[None]:
        """Upload the entries at these positions. It yields as each segment arrives. Raises TierFailed."""
        in_flight: deque[tuple[Future[None], float]] = deque()
        for run in runs(entries, positions):
            if len(in_flight) == _SEGMENTS_IN_FLIGHT:
                yield result_of(*in_flight.popleft())
            contents = []
            for position in run:
                with bytes_of(position) as views:
                    contents.append(b"".join(views))
            seconds = REQUEST_SECONDS * max(1, sum(map(len, contents)) / segments.SEGMENT_BYTES)
            parent_key = entries[run[0] - 1].key if run[0] else b""
            upload = partial(self._upload, entries[run[0] : run[-1] + 1], contents, parent_key, last_page)
            in_flight.append((self._bucket.start(upload), seconds))
        while in_flight:
            yield result_of(*in_flight.popleft())

    def _upload(
        self, entries: list[Entry], contents: list[bytes], parent_key: bytes, last_page: bytes
    ) -> None:
        segment, data = segments.pack(entries, contents, parent_key, last_page, self._compress)
        contents.clear()  # Or they would be held twice for as long as the upload takes.
        self._bucket.put(segment.name, data)
        self._catalog.add(segment)
