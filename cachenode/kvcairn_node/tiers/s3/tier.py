"""The S3 tier: a sequence's new entries go into large objects, which every node keeps a catalog of."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import Self

from kvcairn.protocol import compression
from kvcairn_node.config import S3Config
from kvcairn_node.index.allocation.ranges import Ranges
from kvcairn_node.tiers.s3 import segments
from kvcairn_node.tiers.s3.bucket import Breaker, Bucket
from kvcairn_node.tiers.s3.catalog import FILL, SegmentCatalog, is_covered
from kvcairn_node.tiers.s3.reading import SegmentReader
from kvcairn_node.tiers.s3.rules import BucketRules
from kvcairn_node.tiers.s3.segments import Segment
from kvcairn_node.tiers.s3.upkeep import Upkeep
from kvcairn_node.tiers.s3.writing import SegmentWriter
from kvcairn_node.tiers.shared import BytesOf, Entry, Listing, SharedTier, TierFailed, TierSetup


class S3Tier(SharedTier):
    """The shared tier in S3. `share_rules` and `follow` are to be called every second or so."""

    name = "s3"

    def __init__(self, config: S3Config, setup: TierSetup) -> None:
        super().__init__(setup.purges)
        self.catalog = catalog = SegmentCatalog(config.size)
        self._bucket = bucket = Bucket(config, metrics := setup.metrics)
        self.upkeep = Upkeep(bucket, catalog, setup)
        self.rules = BucketRules(bucket, setup.purges, setup.adopt)
        self._metrics = metrics
        self._reader = SegmentReader(bucket, catalog, self._remove_damaged)
        self._writer = SegmentWriter(bucket, catalog, setup.config.compression and compression.is_available())
        # Apart, so that a bucket which takes no writes is still read.
        self._learning, self._reading = Breaker("read its rules", metrics), Breaker("read", metrics)
        self._writing, self._following = Breaker("write", metrics), Breaker("list or delete", metrics)

    @classmethod
    def open(cls, setup: TierSetup) -> Self | None:
        return cls(setup.config.s3, setup) if setup.config.s3 else None

    @classmethod
    def within(cls, tier: SharedTier) -> Self | None:
        return next((part for part in tier.parts if isinstance(part, cls)), None)

    def close(self) -> None:
        self._bucket.close()

    @property
    def error(self) -> str:
        breakers = self._learning, self._reading, self._writing, self._following
        lately = next(filter(None, (breaker.error for breaker in breakers)), "")
        return lately or ("" if self.rules.are_known else "it has not answered lately")

    @property
    def is_up(self) -> bool:
        return self.rules.are_known and not self._reading.error

    @property
    def is_writable(self) -> bool:
        """Only while it can also keep to its size."""
        return self.is_up and self.upkeep.is_complete and not (self._writing.error or self._following.error)

    def share_rules(self) -> None:
        with self._learning.watching():
            self.rules.learn()
        with self._writing.watching():
            self.rules.offer()

    def follow(self) -> None:
        if self.rules.are_known and not self._following.error:
            with self._following.watching():
                self.upkeep.follow()

    def sweep(self) -> int:
        """The rules go first, so that any node finishes a sweep that is cut short."""
        before = self.upkeep.swept
        self.share_rules()
        with self._following.watching():
            self.upkeep.sweep()
        orders = (segment.table.origin.order for segment in self.catalog.all())
        self.oldest = min(orders, default=self.purges.highest)
        return self.upkeep.swept - before

    def expire(self) -> None:
        """`follow` sweeps often enough."""

    def find(self, keys: Sequence[bytes]) -> list[Listing]:
        if not self.is_up:
            raise TierFailed(f"S3: {self.error}")
        return self.catalog.listings(keys, self.purges)

    def read(self, entries: list[Entry], wanted: list[Ranges]) -> Iterator[tuple[list[Entry], list[bytes]]]:
        if not self.is_up:
            raise TierFailed(f"S3: {self.error}")
        with self._reading.watching():
            yield from self._reader.read(entries, wanted)

    def _has(self, entry: Entry) -> bool:
        return not all(is_covered(s, self.purges) for s in self.catalog.holding(entry.key, entry.version))

    def write(self, entries: list[Entry], bytes_of: BytesOf, last_page: bytes) -> list[Entry]:
        if entries[0].header.term:  # A plain object, which could not be deleted from its segment.
            return []
        if not self.is_writable:
            raise TierFailed(f"S3: {self.error or 'its segments are still being read'}")
        room, missing = FILL * self.catalog.capacity, []
        for position, entry in enumerate(entries):
            room -= self.catalog.charge(entry.header.size, 1)
            if room < 0 or entry.header.size > segments.MAX_ENTRY_BYTES:
                break
            if not self._has(entry):
                missing.append(position)
        with self._writing.watching():
            for _ in self._writer.write(entries, missing, bytes_of, last_page):
                self.upkeep.trim()
        return list(takewhile(self._has, entries))

    def remove(self, entries: Sequence[Entry]) -> int:
        """Their whole segments go."""
        holders = [self.catalog.holding(entry.key, entry.version) for entry in entries]
        with self._following.watching():
            self.upkeep.remove({segment for some in holders for segment in some})
        return sum(map(bool, holders))

    def _remove_damaged(self, damaged: list[Segment]) -> None:
        self._metrics.errors.labels("checksum").inc()
        with contextlib.suppress(TierFailed), self._following.watching():
            self.upkeep.remove(damaged)

    def scan(self) -> Iterator[Entry]:
        with self._following.watching():
            self.upkeep.learn_all()
        return (entry for segment in self.catalog.all() for entry in segment.entries())
