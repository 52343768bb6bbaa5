"""Entries that are promised room, and whose bytes come in parts. Each byte must come exactly once."""

import math
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcairn.model import hashing
from kvcairn.model.page_format import SUM_BYTES
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError
from kvcairn_kernels.mover import UNSTAGED, Packed, Spans, Sums, range_bytes, span_of
from kvcairn_node.index.allocation.extents import Runs
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.write import IndexWrite
from kvcairn_node.storage.transfers import ranges
from kvcairn_node.tiers.host import Arena


class EntryGroup:
    """The pages of a pending write, or its checkpoint."""

    def __init__(self, size: int, slices: int, places: list[Runs]) -> None:
        self.size, self.places, self.data_bytes = size, places, size - slices * SUM_BYTES
        # They stay out of the arena until all are in, since any client on this host can write there.
        self.sums: Sums = np.empty((len(places), slices), np.uint32)
        self.missing = size if places else 0  # Of each entry's bytes.
        self._claimed_slices = np.zeros(slices if places else 0, bool)
        self._claimed: Spans | None = None

    def claim(self, slices: wire.Slices) -> "Claim":
        numbers = np.frombuffer(slices.numbers, np.uint32, len(slices.numbers) // 4)
        own, size = ranges.parse(slices.ranges, self.data_bytes)
        claimed = own
        if self._claimed is not None:
            claimed = np.concatenate([self._claimed, own])
            claimed = claimed[np.lexsort(claimed.T[::-1])]
        self._claimed, before = claimed, np.count_nonzero(self._claimed_slices)
        try:
            self._claimed_slices[numbers] = True
        except IndexError:
            raise ProtocolError(f"an entry has only {len(self._claimed_slices)} slices") from None
        is_new = np.count_nonzero(self._claimed_slices) == before + len(numbers)
        if not is_new or range_bytes(claimed) < 0 or len(claimed) > wire.MAX_SLICES:
            raise Gone(
                "these slices were sent before: do two ranks have the same number, or the same layers?"
            )
        return Claim(self, numbers, own, size)

    def content_hash(self, arena: Arena) -> list[bytes]:
        """Put the checksums in the arena, and return each entry's content hash."""
        trailer = np.array([[self.data_bytes, self.size - self.data_bytes]], np.int64)
        spans = arena.locate(self.places, self.size, trailer)
        UNSTAGED.move([span_of(self.sums)], Packed(math.inf, arena.address, spans), gather=True)
        return hashing.content_hashes(self.sums)


class Claim(NamedTuple):
    """What one sender has undertaken to send of each entry of a kind."""

    kind: EntryGroup
    numbers: NDArray[np.uint32]
    ranges: Spans
    size: int

    def fulfil(self, sums: Sums) -> None:
        if np.array_equal(self.numbers, np.arange(self.kind.sums.shape[1])):
            self.kind.sums = sums  # Spares a lone rank a copy by index, which is slow.
        else:
            self.kind.sums[:, self.numbers] = sums
        self.kind.missing -= self.size + len(self.numbers) * SUM_BYTES


class PendingWrite:
    """The next entries of a write. All that changes in it is guarded by `changed`."""

    def __init__(self, write: IndexWrite, count: int) -> None:
        self.write, self.tenant = write, write.share.tenant
        self.first, self.end = write.next, write.next + count
        self.size = sum(map(write.size, range(self.first, self.end)))
        self.places: list[Runs] = []  # Those that it has taken and not yet published.
        self.published = 0
        self.in_transfer = 0  # Its extents, in its tenant's account.
        self.kinds: tuple[EntryGroup, ...] = ()  # Once it has its room.
        self.failed = self.had_no_room = False
        self.senders = 0  # Who may be writing into its room, which cannot be freed until they have stopped.
        self.changed = threading.Condition()
        self._last_heard = time.monotonic()
        self._taking = threading.Lock()

    @property
    def is_complete(self) -> bool:
        return bool(self.kinds) and not any(kind.missing for kind in self.kinds)

    @property
    def silent_since(self) -> float:
        return math.inf if self.senders or self.is_complete else self._last_heard

    def settle(self) -> None:
        """Limit the write to the entries that have places now."""
        write, pages = self.write, self.write.pages - self.first
        self.end = self.first + len(self.places)
        self.kinds = (
            EntryGroup(write.request.page_bytes, write.request.slices[0], self.places[:pages]),
            EntryGroup(write.size(write.pages), write.request.slices[1], self.places[pages:]),
        )

    def begin(self, part: wire.Part, take_room: Callable[["PendingWrite"], None]) -> list[Claim]:
        """Claim a sender's part.

        `end_part` must follow, unless this raises. A part that is refused here fails the write.
        """
        with self.changed:
            if self.failed or (self.is_complete and self.size):
                raise Gone("the write has ended, expired or been cancelled")
            self.senders += 1
        try:
            with self._taking:
                if not (self.kinds or self.had_no_room):
                    take_room(self)
                    self.had_no_room = self.first + len(self.places) < self.end
                if self.had_no_room:
                    raise Gone("the node has no room for the write")
                if not self.kinds:
                    self.settle()
            with self.changed:
                pairs = zip(self.kinds, part, strict=True)
                return [kind.claim(slices) for kind, slices in pairs if kind.places]
        except BaseException:
            self.fail()
            self.end_part([])
            raise

    def fail(self) -> None:
        with self.changed:
            self.failed = True
            self.changed.notify_all()

    def end_part(self, arrived: list[tuple[Claim, Sums]]) -> None:
        with self.changed:
            for claim, sums in arrived:
                claim.fulfil(sums)
            self.senders, self._last_heard = self.senders - 1, time.monotonic()
            self.changed.notify_all()
