"""Plain objects under opaque keys, for caches that bring their own format. Each is a sequence of one page."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kvcairn.cluster import placement
from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.peer import Peer
from kvcairn.cluster.search import rng
from kvcairn.memory.selection import Selection
from kvcairn.model import hashing, page_format
from kvcairn.model.identity import MAX_CANDIDATES, Origin, SpaceInfo, as_text
from kvcairn.model.ticket import Ticket
from kvcairn.protocol import messages as wire
from kvcairn.transfer.load import run_alone
from kvcairn.transfer.store import store_alone
from kvcairn.transfer.transports.base import Worker
from kvcairn.util.counters import Counters
from kvcairn.util.threads import submit
from kvcairn_kernels.mover import Pieces, Sums, piece_of

LANES = 4  # Objects in motion for one call. Two calls then fit a node's idle connections.

T = TypeVar("T")


class _ObjectCopy(NamedTuple):
    """One stored copy of an object."""

    time: float
    size: int
    peer: Peer
    in_redis: bool


class _FoundObjects(NamedTuple):
    """What the nodes know of some objects."""

    copies: list[_ObjectCopy | None]  # The newest of each, wherever it is.
    order: int  # For a delete.
    is_sure: bool  # Every node has answered, and Redis.


def _memory(name: str, value: Any, writable: bool = False) -> NDArray[np.uint8]:
    try:
        view = memoryview(value)
        memory = np.frombuffer(view.cast("B") if view.nbytes else bytearray(), np.uint8)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be contiguous bytes or an array, not {type(value).__name__}") from error
    if writable and view.readonly:
        raise ValueError(f"{name} is read-only")
    return memory


class Objects:
    """One namespace of objects, from `Cache.objects`. Calls wait; a sick cache gives False or None."""

    def __init__(
        self, namespace: str, cluster: Cluster, origin: Callable[[], Origin], counters: Counters
    ) -> None:
        digest = hashing.digest(b"kvcairn objects 1" + hashing.encode(namespace))
        self._space = SpaceInfo(digest, as_text(namespace), 1, strict=True, objects=True)
        self._cluster = cluster
        self._origin = origin
        self._counters = counters

    def put(self, keys: Sequence[str | bytes], values: Sequence[Any]) -> list[bool]:
        """Store each value in place of what its key held. Returns whether each was stored."""
        digests = self._digests(keys, values)
        memories = [_memory(f"values[{number}]", value) for number, value in enumerate(values)]
        last = dict(zip(digests, memories, strict=True))  # Or two values of one key would race.
        found = self._find(list(last))
        # An older copy elsewhere would show again once this one is evicted.
        orders = [found.order if copy or not found.is_sure else 0 for copy in found.copies]
        done = _overlapped(self._put, list(last), list(last.values()), found.copies, orders)
        stored = dict(zip(last, done, strict=True))
        replaced = [key for key, order in zip(last, orders, strict=True) if order and stored[key]]
        self._delete(replaced, found.order)
        return [stored[digest] for digest in digests]

    def get(self, keys: Sequence[str | bytes], out: Sequence[Any] | None = None) -> list[memoryview | None]:
        """Each verified object, or None. With `out`, it lies at the start of its buffer, if it fits there."""
        digests = self._digests(keys, keys if out is None else out)
        buffers = [
            None if out is None else _memory(f"out[{n}]", out[n], writable=True) for n in range(len(keys))
        ]
        return _overlapped(self._get, digests, buffers, self._find(digests).copies)

    def exists(self, keys: Sequence[str | bytes]) -> list[bool]:
        return [copy is not None for copy in self._find(self._digests(keys, keys)).copies]

    def delete(self, keys: Sequence[str | bytes]) -> bool:
        """Delete the objects.

        Returns whether every node and Redis confirmed it; one that did not may still have them.
        """
        digests, cluster = self._digests(keys, keys), self._cluster
        peers = cluster.peers(cluster.timeout)
        nodes = cluster.ask(peers, wire.Find(b""), wire.Have, cluster.timeout)
        order = max((have.next_order for have in nodes.values()), default=0)
        return bool(nodes) and self._delete(digests, order) and len(nodes) == len(peers)

    def _delete(self, digests: list[bytes], order: int) -> bool:
        cluster, peers = self._cluster, self._cluster.peers()
        requests = [wire.Delete(batch, order) for batch in _batches(digests)]
        answers = [cluster.ask(peers, r, wire.Done, cluster.timeout, may_be_slow=True) for r in requests]
        return all(len(answered) == len(peers) for answered in answers)

    def _digests(self, keys: Sequence[str | bytes], others: Sequence[Any]) -> list[bytes]:
        if isinstance(keys, str | bytes) or not all(isinstance(key, str | bytes) for key in keys):
            raise TypeError("keys must be a list of text or bytes")
        if len(others) != len(keys):
            raise ValueError(f"there are {len(keys)} keys for {len(others)} buffers")
        return [hashing.object_key(self._space.digest, k.encode() if isinstance(k, str) else k) for k in keys]

    def _find(self, keys: list[bytes]) -> _FoundObjects:
        cluster, newest, order, is_sure = self._cluster, list[_ObjectCopy | None](), 0, True
        for batch in _batches(keys):
            peers = cluster.peers(cluster.timeout / 2)
            nodes = cluster.ask(peers, wire.Find(batch), wire.Have, cluster.timeout / 2)
            answers = [(peer, False, have) for peer, have in nodes.items()]
            if able := [peer for peer in nodes if (status := peer.status) and status.redis]:
                chosen, request = [rng.choice(able)], wire.Find(batch, True)
                tier = cluster.ask(chosen, request, wire.Have, cluster.timeout / 2, may_be_slow=True)
                answers += [(peer, True, have) for peer, have in tier.items()]
            order = max([order, *(have.next_order for have in nodes.values())])
            is_sure &= len(answers) == len(peers) + bool(able)
            is_sure &= not any(have.without_redis for *_, have in answers)
            for at in range(len(batch) // hashing.DIGEST_BYTES):
                copies = [
                    _ObjectCopy(found[1], found[0], peer, in_redis)
                    for peer, in_redis, have in answers
                    for found in have.objects[at : at + 1]
                    if found and found[0] >= page_format.SUM_BYTES
                ]
                newest.append(max(copies, key=lambda copy: copy.time, default=None))
        return _FoundObjects(newest, order, is_sure)

    def _put(self, key: bytes, memory: NDArray[np.uint8], old: _ObjectCopy | None, order: int) -> bool:
        def send(_entries: range, move: Callable[[Pieces], None]) -> list[Sums]:
            move([piece := piece_of(memory.ctypes.data, memory.size)])
            return [piece.sums]

        open_peers = placement.writable_peers(self._cluster.peers())
        if not open_peers:
            return False
        peer = old.peer if old else None
        if peer is None or peer not in open_peers:
            peer = placement.for_a_new_conversation(open_peers, self._cluster.zone)
        origin = self._origin()
        # Later than the copy that it replaces, whatever the clocks say.
        time = max(origin.time, math.nextafter(old.time, math.inf)) if old else origin.time
        size, origins = memory.size + page_format.SUM_BYTES, [(1, replace(origin, time=time, order=order))]
        request = wire.Prepare(self._space, self._space.digest + key, size, origins, slices=(1, 0))
        try:
            # One that a purge or delete has overtaken is as if it had come just before that.
            return store_alone(peer, request, send, Worker(self._counters)).cut in ("", "purged")
        except OSError as error:
            self._cluster.note_failure(peer, error)
            return False

    def _get(
        self, key: bytes, buffer: NDArray[np.uint8] | None, copy: _ObjectCopy | None
    ) -> memoryview | None:
        if copy is None or (buffer is not None and buffer.size < copy.size - page_format.SUM_BYTES):
            return None
        size, peer = copy.size - page_format.SUM_BYTES, copy.peer
        try:
            memory = np.empty(size, np.uint8) if buffer is None else buffer[:size]
        except MemoryError:
            return None
        request = wire.Acquire(b"", key, False, self._space.digest + key if copy.in_redis else None)
        answers = self._cluster.ask([peer], request, wire.Leased, self._cluster.timeout, copy.in_redis)
        if not ((leased := answers.get(peer)) and leased.lease):
            return None
        try:
            # If it was replaced since it was found, its size may be another.
            if leased.origins and leased.origins[-1][1].time == copy.time:
                ticket = Ticket(
                    str(peer.address), peer.incarnation, leased.lease, 1, self._space.digest, key, 0
                )
                whole = Selection.whole(0, False, copy.size, piece_of(memory.ctypes.data, size))
                if not run_alone(peer, ticket, [whole], self._counters).error:
                    return memory.data
            return None
        finally:
            peer.tell(wire.Release(leased.lease))


def _overlapped(move: Callable[..., T], *columns: Sequence[Any]) -> list[T]:
    """`map`, several at a time. Each call has its own threads, so no read queues behind another's writes."""
    rows = list(zip(*columns, strict=True))
    if len(rows) < 2:
        return [move(*row) for row in rows]
    lanes = ThreadPoolExecutor(LANES, "kvcairn-object")
    try:
        return [moved.result() for moved in [submit(lanes, move, *row) for row in rows]]
    finally:
        lanes.shutdown(cancel_futures=True)  # It waits: after an interrupt too, the buffers are left alone.


def _batches(keys: list[bytes]) -> list[bytes]:
    return [b"".join(keys[at : at + MAX_CANDIDATES]) for at in range(0, len(keys), MAX_CANDIDATES)]
