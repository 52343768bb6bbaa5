"""Load leased sequences, and verify every byte on the way in.

An entry's stored checksums cover its slices, its version covers those checksums and its key, and the last
key is the ticket's. So any slice can be verified by itself, whichever layers or heads a reader wants.
"""

import contextlib
import struct
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

import kvcairn_kernels as kernels
from kvcairn.cluster.peer import Peer
from kvcairn.memory.selection import Selection
from kvcairn.model import hashing
from kvcairn.model.hashing import DIGEST_BYTES
from kvcairn.model.page_format import SUM_BYTES
from kvcairn.model.ticket import Ticket
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError, due, seconds_until
from kvcairn.protocol.dialer import Connection
from kvcairn.transfer import transports
from kvcairn.transfer.transports import Transports
from kvcairn.transfer.transports.base import Transport, TransportFailed, Worker
from kvcairn.transfer.transports.compressed import Compressed
from kvcairn.transfer.transports.tcp import Tcp
from kvcairn.util.counters import Counters
from kvcairn.util.threads import submit
from kvcairn_kernels.mover import Pieces, Spans, Sums, range_bytes, spans_in

# So many stored checksums take longer to fetch and hash than another thread takes to wake.
_HELPED_SUM_BYTES = 128 << 10


class Load:
    """One reader's load of one sequence, in passes that each have the same entries.

    `report` is called after each pass whose bytes are in and verified, and once if the load ends with an
    `error`.
    """

    def __init__(
        self, ticket: Ticket, passes: Sequence[list[Selection]], report: "Callable[[Load], object]" = bool
    ) -> None:
        self.ticket, self.passes, self.report = ticket, passes, report
        self.next_pass = 0
        # Text, since an exception's frames would keep the caller's arrays alive until a full collection.
        self.error = ""
        self.damaged: int | None = None  # The entry that failed its checksum.
        self.verified = 0  # The first pass has found all entries before this one good.
        self._version = b""  # Of the last of those.
        entries = passes[0] if passes else []
        self._stored = {
            s.is_checkpoint: np.empty((s.end - s.first, s.entry_slices), np.uint32) for s in entries
        }
        self.content_hashes = np.empty(entries[-1].end if entries else 0, f"V{DIGEST_BYTES}")
        self.size = sum((s.end - s.first) * s.entry_bytes for s in entries)  # Of the whole entries.

    @property
    def goes_on(self) -> bool:
        return self.next_pass < len(self.passes) and not self.error

    def begin_pass(self) -> list[Selection]:
        """The selections of the next pass.

        Only the first needs entries of which it takes nothing, as links in the chain.
        """
        if not self.next_pass:
            self.verified, self._version = 0, b""
        return [each for each in self.passes[self.next_pass] if len(each.numbers) or not self.next_pass]

    def end_pass(self) -> None:
        if not self.error:
            self.next_pass += 1
            self.report(self)

    def ranges(self, selection: Selection) -> Spans:
        """The ranges to fetch of each entry: its slices, and then its checksums unless those are known."""
        size = 0 if self.next_pass else selection.entry_slices * SUM_BYTES
        return spans_in(selection.ranges.tobytes() + struct.pack("2q", selection.entry_bytes - size, size))

    def stored_sums(self, taken: "_BatchPart") -> Sums:
        return self._stored[taken.selection.is_checkpoint][taken.start : taken.start + len(taken.entries)]

    def authenticate(self, taken: "_BatchPart") -> int:
        """How many of the entries have the stored checksums that their versions stand for."""
        if self.next_pass:
            return len(taken.entries)
        content_hashes = hashing.content_hashes(self.stored_sums(taken))
        self.content_hashes[taken.first : taken.first + len(content_hashes)] = content_hashes
        return hashing.count_true_versions(taken.versions, taken.keys, content_hashes)

    def verify(self, taken: "_BatchPart", authentic: int) -> None:
        selection, first, count = taken.selection, taken.first, len(taken.entries)
        computed = selection.piece.sums[taken.start : taken.start + count]
        good = min(
            authentic, kernels.count_equal(computed, selection.numbers, self.stored_sums(taken), count)
        )
        if not self.next_pass:
            keys, versions = taken.keys, taken.versions
            follows = versions.startswith(self._version if first else self.ticket.space)
            if not follows or (
                first + count == len(self.content_hashes) and not keys.endswith(self.ticket.key)
            ):
                self.verified, self.error = 0, "the node sent another sequence"
                return
            self.verified, self._version = first + good, versions[-DIGEST_BYTES:]
        if good < count:
            self.damaged, self.error = first + good, "the stored bytes do not match their checksum"


class _BatchPart(NamedTuple):
    """The `entries` of a batch that belong to one selection, in which they begin at `start`."""

    load: Load
    selection: Selection
    start: int
    batch: wire.Batch
    entries: range

    @property
    def first(self) -> int:
        """The number of its first entry in the sequence."""
        return self.selection.first + self.start

    @property
    def keys(self) -> bytes:
        return self.batch.keys[self.entries.start * DIGEST_BYTES : self.entries.stop * DIGEST_BYTES]

    @property
    def versions(self) -> bytes:
        """The versions of its entries, after that of their parent."""
        return self.batch.versions[self.entries.start * DIGEST_BYTES : (self.entries.stop + 1) * DIGEST_BYTES]


def run(peer: Peer, loads: Sequence[Load], worker: Worker) -> None:
    """Run these loads from one node.

    What the node can lend moves together. Any other load still `goes_on`, unless it is the only one.

    Raises no OSError.
    """
    try:
        if peer.may_share:
            with _connected(peer, loads[0].ticket, worker, 0, peer.timeout) as (connection, usable):
                _borrow(connection, usable, [load for load in loads if load.goes_on], peer.timeout)
    except OSError as error:
        for load in loads:
            load.error = _why(error) if load.goes_on else load.error
    for load in loads:
        # Entries earn time whole, since the node works for each however little is wanted. Many passes share
        # twice that.
        until = due(len(load.passes) * peer.timeout, min(2, len(load.passes)) * load.size)
        while load.goes_on and len(loads) == 1:
            try:
                seconds = min(peer.timeout, seconds_until(until))  # A second attempt gets only what is left.
                with _connected(peer, load.ticket, worker, load.size, seconds) as (connection, usable):
                    while load.goes_on:
                        _read_pass(connection, usable, load, peer.timeout, until)
            except TransportFailed:
                continue
            except OSError as error:
                load.error = _why(error)
        if load.damaged is not None:
            with contextlib.suppress(OSError):
                peer.ask(wire.Discard(load.ticket.lease, load.damaged), wire.Done)
        if load.error:
            load.report(load)


def _why(error: OSError) -> str:
    return str(error) or repr(error)


def run_alone(peer: Peer, ticket: Ticket, selections: list[Selection], counters: Counters) -> Load:
    """Load one pass into host memory, on this thread."""
    run(peer, [load := Load(ticket, [selections])], Worker(counters))
    counters.add("loads_failed" if load.error else "loads")
    return load


@contextlib.contextmanager
def _connected(
    peer: Peer, ticket: Ticket, worker: Worker, size: int, seconds: float
) -> Iterator[tuple[Connection, Transports]]:
    with transports.connected(peer, worker, size, seconds) as (connection, usable):
        if connection.welcome.incarnation != ticket.incarnation:
            raise ProtocolError("the node has restarted since the match")
        yield connection, usable


def _count(batch: wire.Batch) -> int:
    count, rest = divmod(len(batch.keys), DIGEST_BYTES)
    if rest or len(batch.versions) != len(batch.keys) + DIGEST_BYTES:
        raise ProtocolError("the node sent another batch than was asked for")
    return count


def _timed_load(transport: Transport, pieces: Pieces, spans: Spans, size: int) -> None:
    started = time.monotonic()
    transport.load(pieces, spans)
    if transport.counted_as == Tcp.name:
        transport.link.peer.speed.note(size, time.monotonic() - started, transport.name == Compressed.name)


def _take(transport: Transport, all_taken: list[_BatchPart]) -> int:
    """Move and verify these parts, in one call of the transport. Returns their bytes."""
    spans, sums, size = [], [], 0
    for taken in all_taken:
        load, selection, _, batch, entries = taken
        ranges = wanted = load.ranges(selection)
        if batch.ranges and not np.array_equal((ranges := spans_in(batch.ranges))[:, 1], wanted[:, 1]):
            raise ProtocolError("the node sent other ranges than were asked for")
        place = batch.extents, batch.entry_bytes, entries
        if wanted[-1, 1]:
            sums.append((load.stored_sums(taken), transport.locate(*place, ranges[-1:])))
        spans.append(transport.locate(*place, ranges[:-1]))
        size += len(entries) * range_bytes(wanted)

    def authenticate(unread: list[tuple[Sums, Spans]]) -> list[int]:
        for each in unread:
            transport.read(*each)
        return [taken.load.authenticate(taken) for taken in all_taken]

    pieces: Pieces = [taken.selection.piece.pages(taken.start, len(taken.entries)) for taken in all_taken]
    worker, places = transport.link.worker, spans[0] if len(spans) == 1 else np.concatenate(spans)
    if worker.helper and sum(stored.nbytes for stored, _ in sums) >= _HELPED_SUM_BYTES:
        while sums and not transport.reads_aside:
            transport.read(*sums.pop(0))
        checking = submit(worker.helper, authenticate, sums)
        try:
            _timed_load(transport, pieces, places, size)
        finally:
            authentic = checking.result()
    else:
        authentic = authenticate(sums)
        _timed_load(transport, pieces, places, size)
    worker.counters.add(f"bytes_loaded_{transport.counted_as}", size)
    for taken, count in zip(all_taken, authentic, strict=True):
        if not taken.load.error:
            taken.load.verify(taken, count)
    return size


def _borrow(connection: Connection, usable: Transports, loads: list[Load], timeout: float) -> None:
    lenders = [name for name, transport in usable.items() if transport.lends]
    if not (lenders and loads):
        return
    sequences = connection.ask(
        wire.Borrow([load.ticket.lease for load in loads], lenders), wire.Lent
    ).sequences
    if not any(sequences):
        return
    lent = [
        (load, batches)
        for load, batches in zip(loads, sequences, strict=False)
        if _is_whole(load, batches, lenders)
    ]
    connection.allow(timeout, sum(load.size for load, _ in lent))
    read = Counter[str]()
    while lent := [(load, batches) for load, batches in lent if load.goes_on]:
        by_transport = defaultdict[str, list[_BatchPart]](list)
        for load, batches in lent:
            for selection in load.begin_pass():
                batch = batches[-selection.is_checkpoint]
                entries = range(1) if selection.is_checkpoint else range(selection.first, selection.end)
                by_transport[batch.transport].append(_BatchPart(load, selection, 0, batch, entries))
        for name, all_taken in by_transport.items():
            read[name] += _take(usable.chosen(name), all_taken)
        for load, _ in lent:
            load.end_pass()
    connection.allow(timeout)
    connection.send(wire.Return(read))


def _is_whole(load: Load, batches: list[wire.Batch], lenders: list[str]) -> bool:
    """Whether the lent batches have all the load's entries. If not, a read finds out why."""
    return bool(batches) and all(
        (batch := batches[-each.is_checkpoint]).transport in lenders
        and batch.entry_bytes == each.entry_bytes
        and (_count(batch) == 1 if each.is_checkpoint else _count(batch) >= each.end)
        for each in load.passes[0]
    )


def _read_pass(connection: Connection, usable: Transports, load: Load, timeout: float, until: float) -> None:
    if selections := load.begin_pass():
        sizes, ranges = [0, 0], [b"", b""]
        for each in selections:
            sizes[each.is_checkpoint], ranges[each.is_checkpoint] = (
                each.entry_bytes,
                load.ranges(each).tobytes(),
            )
        entries = selections[0].first, selections[-1].end
        connection.allow(timeout)
        connection.send(
            wire.Read(load.ticket.lease, *entries, (sizes[0], sizes[1]), (ranges[0], ranges[1]), list(usable))
        )
        until = min(until, due(timeout, load.size))
        for selection in selections:
            _receive(connection, usable, load, selection, timeout, until)
    load.end_pass()


def _receive(
    connection: Connection, usable: Transports, load: Load, selection: Selection, timeout: float, until: float
) -> None:
    start, size = 0, selection.entry_bytes
    while left := selection.end - selection.first - start:
        connection.allow(timeout, max(size, min(left * size, wire.BATCH_BYTES)), until)
        batch = connection.receive(wire.Batch)
        if not 0 < (count := _count(batch)) <= left:
            raise ProtocolError(f"the node sent {count} entries where {left} were left")
        if count * size > max(size, wire.BATCH_BYTES):
            connection.allow(timeout, count * size, until)
        _take(usable.chosen(batch.transport), [_BatchPart(load, selection, start, batch, range(count))])
        if load.error:
            # More batches are on their way, so the connection is of no further use.
            raise ProtocolError(load.error)
        if batch.held:
            connection.allow(timeout)
            connection.send(wire.Done())
        start += count
