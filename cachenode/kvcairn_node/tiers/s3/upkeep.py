"""Following the bucket's segments, and removing those that are purged, damaged or too many."""

import logging
import math
import threading
import time
from collections.abc import Iterable

from kvcairn_node.index.leases import Gone
from kvcairn_node.tiers.s3 import segments
from kvcairn_node.tiers.s3.bucket import Bucket, stamp
from kvcairn_node.tiers.s3.catalog import SegmentCatalog
from kvcairn_node.tiers.s3.segments import Segment
from kvcairn_node.tiers.shared import TierSetup

log = logging.getLogger("kvcairn.node")

# Most listings are only of names from the last moments. A whole one finds what a wrong clock has misnamed,
# and what other nodes have removed.
_RECENT_SECONDS = 60
WHOLE_SECONDS = 10.0
_SEGMENTS_A_SECOND = 200  # In whole listings, on average, since each of their pages is paid for.
_AT_ONCE = 16  # Few, so that writes and rules get their turn.


class Upkeep:
    """Keeps the catalog the same as the bucket, and the bucket within its rules. Calls raise TierFailed."""

    def __init__(self, bucket: Bucket, catalog: SegmentCatalog, setup: TierSetup) -> None:
        self.is_complete = False  # Whether it has read the whole bucket once.
        self.swept = 0  # Entries that rules have removed.
        self._bucket, self._catalog, self._setup = bucket, catalog, setup
        self._next_whole = -math.inf
        self._following, self._trimming = threading.RLock(), threading.Lock()

    def follow(self) -> None:
        """Learn of new segments, and from time to time sweep."""
        if time.monotonic() > self._next_whole:
            self.sweep()
        else:
            with self._following:
                self._learn(self._bucket.list(segments.FOLDER, stamp(time.time() - _RECENT_SECONDS)))
        self.trim()

    def learn_all(self) -> None:
        with self._following:
            known = self._catalog.all()  # Before the listing, which may lack what is written meanwhile.
            sizes = self._bucket.list(segments.FOLDER)
            for segment in known:
                if segment.name not in sizes:
                    self._catalog.forget(segment.name)
            self._learn(sizes)
            self.is_complete = True

    def sweep(self) -> None:
        """Learn of all segments, and remove those that the node's rules cover."""
        with self._following:
            self._next_whole = -math.inf
            known = self._catalog.covered(self._setup.purges)  # Other nodes may be deleting them already.
            self.learn_all()
            self.remove(covered := self._catalog.covered(self._setup.purges))
            self.swept += sum(len(segment.table.keys) for segment in {*known, *covered})
            pause = max(WHOLE_SECONDS, len(self._catalog.all()) / _SEGMENTS_A_SECOND)
            self._next_whole = time.monotonic() + pause

    def _learn(self, sizes: dict[str, int]) -> None:
        new = [name for name in reversed(sizes) if name not in self._catalog and segments.table_bytes(name)]
        for at in range(0, len(new), _AT_ONCE):
            read = self._bucket.each(lambda name: self._read(name, sizes[name]), new[at : at + _AT_ONCE])
            for segment in filter(None, read):
                with self._setup.locked() as index:  # So that any later purge is ordered after it.
                    index.purges.observe(segment.table.origin.order)
                self._catalog.add(segment)

    def _read(self, name: str, size: int) -> Segment | None:
        try:
            return segments.parse(
                name, size, self._bucket.get(name, 0, min(size, segments.table_bytes(name)))
            )
        except Gone:
            return None
        except ValueError as error:
            log.error("removing %s from S3: %s", name, error)
            self._setup.metrics.errors.labels("header").inc()
            self._bucket.delete(name)
            return None

    def trim(self) -> None:
        if self.is_complete:
            with self._trimming:
                self.remove(self._catalog.victims())

    def remove(self, doomed: Iterable[Segment]) -> None:
        names = [segment.name for segment in doomed]
        for at in range(0, len(names), _AT_ONCE):
            for name in self._bucket.each(self._bucket.delete, names[at : at + _AT_ONCE]):
                self._catalog.forget(name)
