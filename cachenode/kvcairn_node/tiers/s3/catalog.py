"""What a node knows of the bucket's segments, so that a lookup asks S3 nothing; and which go first."""

import threading
from collections import Counter, defaultdict, deque
from collections.abc import Iterable

from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.tiers.s3.segments import Segment
from kvcairn_node.tiers.shared import Listing

# Each entry takes memory on every node, so a tier holds one for so many of its bytes, or the least number.
BYTES_FOR_AN_ENTRY, _LEAST_ENTRIES = 256 << 10, 1 << 16
_ENTRIES_FOR_A_TABLE = 4
# Of its size, after it was full. Choosing what goes takes a look at every segment.
FILL = 0.9
_VERSIONS_FOUND = 64


def is_covered(segment: Segment, purges: Purges) -> bool:
    return purges.cover(segment.table.tenant, segment.table.model, segment.table.origin)


class SegmentCatalog:
    """The segments of a bucket, by name and by key. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self.capacity, self.used = capacity, 0
        self._charged = 0
        self._least_charge = min(BYTES_FOR_AN_ENTRY, capacity // _LEAST_ENTRIES)
        self._by_name: dict[str, Segment] = {}
        self._by_key: dict[bytes, tuple[Segment, ...]] = {}
        self._lengths: dict[bytes, tuple[int, ...]] = {}  # Of the checkpoints on a page.
        self._lock = threading.Lock()  # For changes. They replace values, so reading needs none.

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def all(self) -> list[Segment]:
        with self._lock:
            return list(self._by_name.values())

    def charge(self, size: int, entries: int) -> int:
        """What so many entries count against the capacity."""
        return max(size, entries * self._least_charge)

    def _charge_of(self, segment: Segment) -> int:
        return self.charge(segment.size, len(segment.table.keys) + _ENTRIES_FOR_A_TABLE)

    def add(self, segment: Segment) -> None:
        table, alone = segment.table, (segment,)
        with self._lock:
            if self._by_name.setdefault(segment.name, segment) is not segment:
                return
            for key in table.keys:
                self._by_key[key] = self._by_key[key] + alone if key in self._by_key else alone
            if page := table.last_page:
                self._lengths[page] = (*self._lengths.get(page, ()), segment.last_row.length)
            self.used += segment.size
            self._charged += self._charge_of(segment)

    def forget(self, name: str) -> None:
        with self._lock:
            if not (segment := self._by_name.pop(name, None)):
                return
            for key in segment.table.keys:
                self._by_key[key] = tuple(other for other in self._by_key[key] if other is not segment)
                if not self._by_key[key]:
                    del self._by_key[key]
            if page := segment.table.last_page:
                lengths = list(self._lengths[page])
                lengths.remove(segment.last_row.length)
                self._lengths[page] = tuple(lengths)
                if not lengths:
                    del self._lengths[page]
            self.used -= segment.size
            self._charged -= self._charge_of(segment)

    def holding(self, key: bytes, version: bytes) -> list[Segment]:
        return [segment for segment in self._by_key.get(key, ()) if segment.row_of(key).version == version]

    def listings(self, keys: Iterable[bytes], purges: Purges) -> list[Listing]:
        numbers: dict[Segment, dict[bytes, int]] = {}  # None are noted for a segment that a rule covers.
        found = []
        for key in keys:
            entries = []
            for segment in self._by_key.get(key, ())[-_VERSIONS_FOUND:]:
                if segment not in numbers:
                    usable = [] if is_covered(segment, purges) else segment.table.keys
                    numbers[segment] = {own: number for number, own in enumerate(usable)}
                if numbers[segment]:
                    entries.append(segment.entry(numbers[segment][key]))
            entries.sort(key=lambda entry: entry.header.origin.time, reverse=True)
            found.append(Listing(entries, list(set(self._lengths.get(key, ())))))
        return found

    def _parents(self, segment: Segment) -> list[Segment]:
        return self.holding(segment.table.parent_key, segment.table.parent_version)

    def _deepest_first(self) -> list[Segment]:
        """Each segment comes before the one that it continues."""
        return sorted(self.all(), key=lambda s: (s.row(0).length, bool(s.table.last_page)), reverse=True)

    def covered(self, purges: Purges) -> list[Segment]:
        """What the rules cover or was computed on such, with parents last."""
        found = {segment for segment in self.all() if is_covered(segment, purges)}
        ordered = self._deepest_first() if found else []
        for segment in reversed(ordered):
            if (parents := self._parents(segment)) and found.issuperset(parents):
                found.add(segment)
        return [segment for segment in ordered if segment in found]

    def victims(self) -> list[Segment]:
        """What has to go for the rest to fit. Nodes that know the same segments choose the same.

        The tenant with the most gives way, with the sequence that has gone on least lately, from its end.
        """
        if self._charged <= self.capacity:
            return []
        ordered = self._deepest_first()
        newest = {segment: segment.name for segment in ordered}  # Among it and all that continues it.
        for segment in ordered:
            for parent in self._parents(segment):
                newest[parent] = max(newest.get(parent, ""), newest[segment])
        held, queues = Counter[str](), defaultdict[str, deque[Segment]](deque)
        for segment in sorted(ordered, key=newest.__getitem__):
            held[segment.table.tenant] += self._charge_of(segment)
            queues[segment.table.tenant].append(segment)
        victims, excess = [], held.total() - FILL * self.capacity
        while excess > 0:
            tenant = max(held, key=lambda name: (held[name], name))
            victims.append(queues[tenant].popleft())
            held[tenant] -= (charge := self._charge_of(victims[-1]))
            excess -= charge
        return victims
