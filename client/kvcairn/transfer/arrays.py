"""Loads and stores of whole sequences in plain arrays."""

from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np

import kvcairn_kernels as kernels
from kvcairn.cluster.peer import Peer
from kvcairn.memory.arrays import PagedArrays, allocate
from kvcairn.memory.selection import Selection
from kvcairn.memory.state import NamedState, unpack
from kvcairn.model import hashing, page_format
from kvcairn.model.keys import Keys
from kvcairn.model.space import Space
from kvcairn.model.ticket import LoadFailed, Ticket
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError
from kvcairn.transfer.load import run_alone
from kvcairn.transfer.store import prepare_for, store_alone
from kvcairn.transfer.transports.base import Worker
from kvcairn.util import tensors
from kvcairn.util.counters import Counters
from kvcairn_kernels.mover import UNSTAGED, Pieces, Sums, memory, piece_of, span_of


def load_arrays(
    peer: Peer, space: Space, ticket: Ticket, out: Any, as_torch: bool, counters: Counters
) -> tuple[Any, dict[str, Any], list[bytes]]:
    """Load a hit into arrays. Returns the KV, the state, and the content hashes of the whole pages."""
    ticket.check(space, for_store=False)
    kv = allocate(space.layout, ticket.length, as_torch) if out is None else out
    arrays, size = PagedArrays(space, kv, ticket.length, writable=True), ticket.checkpoint_bytes
    stateless_bytes = page_format.checkpoint_bytes(space, ticket.length, 0)
    try:
        state = tensors.empty_bytes(max(0, size - stateless_bytes))
    except MemoryError as error:
        raise LoadFailed(f"no memory for a checkpoint of {size} bytes") from error
    pages, selections = ticket.length // space.page_tokens, []
    if pages:
        selections.append(Selection.whole(0, False, page_format.page_bytes(space), arrays.pages(0, pages)))
    if size:
        selections.append(
            Selection.whole(pages, True, stateless_bytes + state.size, arrays.checkpoint(state))
        )
    loaded = run_alone(peer, ticket, selections, counters)
    if loaded.error:
        good = min(loaded.verified, pages) * space.page_tokens
        message = f"loading {ticket.length} tokens from {ticket.node} failed after {good}: {loaded.error}"
        raise LoadFailed(message, good)
    try:
        return kv, unpack(state, as_torch), loaded.content_hashes[:pages].tolist()
    except (KeyError, ValueError, msgspec.DecodeError) as error:
        raise LoadFailed(f"the state was stored in a form that this release cannot read: {error}") from error


class ArrayStore:
    """One store of plain arrays. It is copied on the caller's thread, and sent from the background.

    `known_hashes` are those of the leading pages that were loaded from the cache, which need no copy.
    """

    def __init__(
        self,
        space: Space,
        keys: Keys,
        kv: Any,
        state: Mapping[str, Any] | None,
        known_hashes: list[bytes],
        origins: wire.Origins,
        copy: bool,
    ) -> None:
        self.keys, self._space, self._origins, self._known_hashes = keys, space, origins, known_hashes
        self._arrays = PagedArrays(space, kv, keys.length)
        self._state: NamedState | None = NamedState(state)
        self._page_bytes = page_format.page_bytes(space)
        self._first_copied = len(self._known_hashes) if copy else keys.pages
        needed = page_format.has_checkpoint(space, keys.length, self._state.size)
        self._checkpoint_bytes = (
            page_format.checkpoint_bytes(space, keys.length, self._state.size) if needed else 0
        )
        self.copied_bytes = (keys.pages - self._first_copied) * self._page_bytes + self._checkpoint_bytes

    def copy(self) -> None:
        """Take the new pages, unless they are borrowed, and the checkpoint, in their packed form."""
        pages = self._arrays.pages(self._first_copied, self.keys.pages - self._first_copied)
        self._copied_sums, size = pages.sums, self._page_bytes - len(pages.slices) * page_format.SUM_BYTES
        self._copied_pages = tensors.empty_bytes(len(pages.sums) * size).reshape(len(pages.sums), size)
        UNSTAGED.move([pages], memory(self._copied_pages), gather=True)
        state, self._state = self._state, None
        if not (state and self._checkpoint_bytes):
            return
        tail = self._arrays.checkpoint()
        self._checkpoint = tensors.empty_bytes(
            self._checkpoint_bytes - tail.sums.nbytes - page_format.SUM_BYTES
        )
        of_tail, of_state = np.split(self._checkpoint, [self._checkpoint.size - state.size])
        UNSTAGED.move([tail], memory(of_tail), gather=True)
        state.copy_to(of_state)
        kernels.checksum(named := piece_of(of_state.ctypes.data, of_state.size))
        self._checkpoint_sums = np.hstack([tail.sums, named.sums])

    def send(self, peer: Peer, found: wire.Found, worker: Worker) -> wire.Stored:
        keys, checkpoint = self.keys, None
        if self._checkpoint_bytes:
            (content_hash,) = hashing.content_hashes(self._checkpoint_sums)
            checkpoint = wire.Checkpoint(
                keys.checkpoint(keys.length), keys.length, self._checkpoint_bytes, content_hash
            )
        content_hashes = b"".join(self._leading_hashes(found.pages)) if keys.space.strict else b""
        request = prepare_for(
            self._space, keys, found, self._origins, checkpoint, content_hashes=content_hashes
        )
        return store_alone(peer, request, self._send_entries, worker)

    def _leading_hashes(self, pages: int) -> list[bytes]:
        content_hashes = self._known_hashes[:pages]
        if borrowed := min(pages, self._first_copied) - len(content_hashes):
            kernels.checksum(piece := self._arrays.pages(len(content_hashes), borrowed))
            content_hashes += hashing.content_hashes(piece.sums)
        return content_hashes + hashing.content_hashes(self._copied_sums[: pages - len(content_hashes)])

    def _send_entries(self, entries: range, move: Callable[[Pieces], None]) -> list[Sums]:
        first, end = entries.start, min(entries.stop, self.keys.pages)
        split = min(max(first, self._first_copied), end)
        borrowed = self._arrays.pages(first, split - first)
        copied = slice(max(0, split - self._first_copied), max(0, end - self._first_copied))
        pieces: Pieces = [borrowed, span_of(self._copied_pages[copied])]
        sums = [borrowed.sums, self._copied_sums[copied]]
        if entries.stop > end:
            pieces.append(span_of(self._checkpoint))
            sums.append(self._checkpoint_sums)
        move(pieces)
        # The node has lost the hit's pages, which were not copied; the caller may have reused them since.
        known = self._known_hashes[first:split]
        if hashing.content_hashes(borrowed.sums[: len(known)]) != known:
            raise ProtocolError("the pages of the continued hit have changed in the caller's arrays")
        return sums
