"""Room for writes. It is promised when a write opens, and taken when its sender is there with the bytes.

A promise evicts nothing. It bounds what a tenant's unfinished writes can displace, to half of the host tier.
"""

import contextlib
import time
from collections.abc import Iterator

from kvcairn import _protocol as wire
from kvcairn_node.index.extents import EXTENT_BYTES, extents_for
from kvcairn_node.index.index import Index
from kvcairn_node.index.write import Write
from kvcairn_node.storage.pending import PendingWrite
from kvcairn_node.storage.storage import Storage

# A store may evict an entry for each that it adds, so it holds the lock for this many at a time.
_STORED_AT_ONCE = 128
_TURN_SECONDS = 0.0001  # For others to take the lock.
# A write whose ranks have been silent for this long gives way to one of its tenant's that needs the room.
SILENT_SECONDS = 2.0
_LOOK_SECONDS = 0.1


def _fitting(write: Write, first: int, end: int, extents: int) -> tuple[int, int]:
    """How many of those entries fit so many extents, and how many they take."""
    count = taken = 0
    while first + count < end:
        each, alike = (
            extents_for(write.size(first + count)),
            min(write.alike(first + count), end - first - count),
        )
        more = max(0, min(alike, (extents - taken) // each))
        count, taken = count + more, taken + more * each
        if more < alike:
            break
    return count, taken


class Writing:
    def __init__(self, storage: Storage) -> None:
        self.open: dict[int, PendingWrite] = {}  # Those that wait for ranks, by their numbers.
        self._storage = storage

    @contextlib.contextmanager
    def promised(self, write: Write, whole: bool) -> Iterator[PendingWrite | None]:
        """A batch of the write's next entries, or with `whole` up to half of the host tier.

        No batch takes so much of the host tier that it starves the others. What is not published is freed.
        """
        storage, holder = self._storage, (write.share.tenant, "write")
        most = storage.host_bytes // 2 if whole else min(wire.BATCH_BYTES, storage.host_bytes // 4)
        deadline = time.monotonic() + write.patience
        with storage.locked() as index:
            count, extents = self._wait_for_promise(index, write, most // EXTENT_BYTES, whole, deadline)
            index.shares.in_transfer.add(holder, extents)
        write.patience = deadline - time.monotonic()
        pending = PendingWrite(write, count)
        try:
            yield pending if count else None
        finally:
            with storage.locked() as index:
                index.shares.in_transfer.add(holder, -extents)
                for position, runs in enumerate(pending.places, pending.first + pending.published):
                    index.residency.unreserve(runs, write.size(position), write.share)

    def _wait_for_promise(
        self, index: Index, write: Write, most: int, whole: bool, deadline: float
    ) -> tuple[int, int]:
        allowance, holder = index.shares.in_transfer, (write.share.tenant, "write")
        first = extents_for(write.size(write.next))
        wanted = _fitting(
            write, write.next, write.end, max(first, min(most, index.residency.reach(write.share)))
        )
        while True:
            limit, held = allowance.limit(holder), allowance.held[holder]
            if not index.shares.several:  # Past half, only into room that is free.
                limit = max(limit // 2, index.residency.host.free + index.residency.incoming)
            room = min(wanted[1], limit - held if held else max(limit, first))
            left = deadline - time.monotonic()
            if room >= (wanted[1] if whole else first) or left <= 0:
                return _fitting(write, write.next, write.end, room)
            self._break_a_silent_promise(write.share.tenant)
            self._storage.pause(min(left, _LOOK_SECONDS))

    def _break_a_silent_promise(self, tenant: str) -> None:
        own = [pending for pending in list(self.open.values()) if pending.tenant == tenant]
        if own and not any(pending.failed for pending in own):
            oldest = min(own, key=lambda pending: pending.silent_since)
            if time.monotonic() > oldest.silent_since + SILENT_SECONDS:
                oldest.fail()

    def take(self, pending: PendingWrite, whole: bool, deadline: float) -> None:
        """Fill its `places`. Without `whole`, that ends early where the rest would have to be waited for."""
        write, places = pending.write, pending.places
        with self._storage.locked() as index:
            residency = index.residency
            while (position := pending.first + len(places)) < pending.end:
                most = min(write.alike(position), pending.end - position)
                count = min(most, _STORED_AT_ONCE - len(places) % _STORED_AT_ONCE)
                if more := residency.reserve(write.size(position), write.share, count):
                    places += more
                    if len(places) % _STORED_AT_ONCE or position + len(more) == pending.end:
                        continue
                    if not whole:
                        break
                    self._storage.pause(_TURN_SECONDS)
                    continue
                # One that holds room must not wait for others who do.
                coming = whole and residency.is_making_room() if places else residency.in_motion()
                if not coming or (left := deadline - time.monotonic()) <= 0:
                    break
                self._storage.pause(left)

    def publish(self, pending: PendingWrite, seals: list[bytes]) -> None:
        """Takes the entries that it makes visible out of its `places`."""
        write, places = pending.write, pending.places
        for first in range(0, len(seals), _STORED_AT_ONCE):
            with self._storage.locked():
                if write.next < write.end:
                    some, places[:] = places[:_STORED_AT_ONCE], places[_STORED_AT_ONCE:]
                    pending.published += len(some)
                    write.publish(some, seals[first : first + _STORED_AT_ONCE])
