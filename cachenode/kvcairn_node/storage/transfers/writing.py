"""Room for writes. It is promised when a write opens, and taken when its sender is there with the bytes.

A promise evicts nothing. What a tenant's unfinished writes have taken is kept to half of the host tier.
"""

import contextlib
import math
import time
from collections.abc import Callable, Iterator

from kvcairn.protocol import messages as wire
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, extents_for
from kvcairn_node.index.index import Index
from kvcairn_node.index.write import IndexWrite
from kvcairn_node.storage.storage import Storage
from kvcairn_node.storage.transfers.pending import PendingWrite

# A store may evict an entry for each that it adds, so it holds the lock for this many at a time.
_STORED_AT_ONCE = 128
_TURN_SECONDS = 0.0001  # For others to take the lock.
# A write whose ranks have been silent for this long gives way to one that needs its room.
SILENT_SECONDS = 2.0
_LOOK_SECONDS = 0.1


def _fitting(write: IndexWrite, first: int, end: int, extents: int) -> tuple[int, int]:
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
    """Gives pending writes their room in the host tier, and publishes them."""

    def __init__(self, storage: Storage) -> None:
        self.open: dict[int, PendingWrite] = {}  # Those that wait for ranks, by their numbers.
        self._storage = storage

    @contextlib.contextmanager
    def promised(self, write: IndexWrite, whole: bool) -> Iterator[PendingWrite | None]:
        """Promise room to the write's next batch, or with `whole` to up to half of the host tier.

        No batch takes so much of the host tier that it starves the others. What is not published is freed.
        """
        storage, share = self._storage, write.share
        most = storage.host_bytes // 2 if whole else min(wire.BATCH_BYTES, storage.host_bytes // 4)
        deadline, first = time.monotonic() + write.patience, extents_for(write.size(write.next))
        with storage.locked() as index:
            most = max(first, min(most // EXTENT_BYTES, index.room.reach(share)))
            count, extents = _fitting(write, write.next, write.end, most)
            if whole:
                capacity = index.residency.host.capacity
                self._wait(
                    lambda: share.promised + extents <= capacity,
                    lambda other: other.tenant == share.tenant,
                    deadline,
                )
                count, extents = _fitting(write, write.next, write.next + count, capacity - share.promised)
            share.promised += extents * whole
        pending = PendingWrite(write, count)
        try:
            yield pending if count else None
        finally:
            with storage.locked() as index:
                share.promised -= extents * whole
                index.shares.in_transfer.add((share.tenant, "write"), -pending.in_transfer)
                for position, runs in enumerate(pending.places, pending.first + pending.published):
                    index.room.unreserve(runs, write.size(position), share)

    def _wait(
        self, has_room: Callable[[], bool], is_in_the_way: Callable[[PendingWrite], bool], deadline: float
    ) -> None:
        """Wait for room, with the lock held.

        The writes that are in the way are given up, if they stay silent.
        """
        while not has_room() and (left := deadline - time.monotonic()) > 0:
            others = list(filter(is_in_the_way, list(self.open.values())))
            if others and not any(other.failed for other in others):
                oldest = min(others, key=lambda other: other.silent_since)
                if time.monotonic() > oldest.silent_since + SILENT_SECONDS:
                    oldest.fail()
            self._storage.pause(min(left, _LOOK_SECONDS))

    def _admit(self, index: Index, pending: PendingWrite, whole: bool, deadline: float) -> int:
        """Count the entries against their tenant's account, and return where those end that fit it."""
        write, allowance, holder = pending.write, index.shares.in_transfer, (pending.tenant, "write")
        first = extents_for(write.size(pending.first))
        _, wanted = _fitting(write, pending.first, pending.end, allowance.total)

        def is_in_the_way(other: PendingWrite) -> bool:
            return bool(other.places) and allowance.held[other.tenant, "write"] >= allowance.held[holder]

        def room() -> int:
            limit, held, residency = allowance.limit(holder), allowance.held[holder], index.residency
            # Past half, a lone tenant gets what is free; and the rest while no write lacks a sender.
            if not index.shares.several and any(
                other.places and other.silent_since < math.inf for other in list(self.open.values())
            ):
                limit = max(limit // 2, residency.host.free + residency.incoming)
            return limit - held if held else max(limit, first)

        self._wait(lambda: room() >= (wanted if whole else first), is_in_the_way, deadline)
        count, extents = _fitting(write, pending.first, pending.end, room())
        if whole and extents < wanted:  # The ranks send all or nothing.
            return pending.first
        allowance.add(holder, extents)
        pending.in_transfer += extents
        return pending.first + count

    def take(self, pending: PendingWrite, whole: bool, deadline: float) -> None:
        """Fill its `places`. Without `whole`, that ends early where the rest would have to be waited for."""
        write, places = pending.write, pending.places
        with self._storage.locked() as index:
            end = self._admit(index, pending, whole, deadline)
            while (position := pending.first + len(places)) < end:
                most = min(write.alike(position), end - position)
                count = min(most, _STORED_AT_ONCE - len(places) % _STORED_AT_ONCE)
                if more := write.reserve(position, count):
                    places += more
                    if len(places) % _STORED_AT_ONCE or position + len(more) == end:
                        continue
                    if not whole:
                        break
                    self._storage.pause(_TURN_SECONDS)
                    continue
                # One that holds room must not wait for others who do.
                coming = whole and index.room.is_making_room() if places else index.room.in_motion()
                if write.is_outranked or not coming or (left := deadline - time.monotonic()) <= 0:
                    break
                self._storage.pause(left)

    def publish(self, pending: PendingWrite, content_hashes: list[bytes]) -> None:
        """Make the write's entries visible, and take them out of its `places`."""
        write, places = pending.write, pending.places
        for first in range(0, len(content_hashes), _STORED_AT_ONCE):
            with self._storage.locked():
                if write.next < write.end:
                    some, places[:] = places[:_STORED_AT_ONCE], places[_STORED_AT_ONCE:]
                    pending.published += len(some)
                    write.publish(some, content_hashes[first : first + _STORED_AT_ONCE])
