"""The answer to a match."""

import contextlib
from typing import Any, Self

from kvcairn import _pages
from kvcairn import _protocol as wire
from kvcairn._counters import Counters
from kvcairn._keys import Keys
from kvcairn._load import Load, LoadFailed, Ticket
from kvcairn._peer import Peer


class Hit:
    """How far a sequence can be resumed. While it is open, the node keeps those tokens.

    length: tokens that `load` gives; 0 on a miss.
    reason: why no further: "complete", "not_stored", "no_state", "unreachable" or "incompatible".
    fork: with "no_state", how far pages were found. A checkpoint there serves the next such prompt.
    origins: (end, origin) for each run of tokens, in order.
    ticket: lets another process load this hit; None on a miss.
    """

    def __init__(self, keys: Keys, counters: Counters, reason: str) -> None:
        self.length = 0
        self.reason = reason
        self.fork = 0
        self.origins: list[tuple[int, wire.Origin]] = []
        self.ticket: Ticket | None = None
        self._keys = keys
        self._counters = counters
        self._peer: Peer | None = None  # Set while a lease is held.
        self._loaded_seals: list[bytes] = []

    @classmethod
    def _acquire(cls, peer: Peer, keys: Keys, found: wire.Found, counters: Counters, seconds: float) -> Self:
        space = keys.space
        paged_tokens = found.pages * space.page_tokens
        page = keys.chain[found.pages] if found.pages and not space.layout.recurrent else None
        with peer.connection(seconds) as connection:
            connection.send(wire.Acquire(keys.checkpoints(found.lengths), page, keys.length, paged_tokens))
            leased = connection.receive(wire.Leased)
        length = leased.length if leased.length <= keys.length else 0
        hit = cls(keys, counters, wire.hit_reason(length, keys.length, paged_tokens))
        hit.fork = paged_tokens if paged_tokens > length else 0
        if length:
            key = (
                keys.checkpoint(length)
                if leased.checkpoint_bytes
                else keys.chain[length // space.page_tokens]
            )
            node, incarnation = str(peer.address), connection.welcome.incarnation
            hit.ticket = Ticket(
                node, incarnation, leased.lease, length, space.digest, key, leased.checkpoint_bytes
            )
            hit.length, hit.origins, hit._peer = length, leased.origins, peer
        return hit

    def load(self, out: Any = None, *, as_torch: bool = False) -> tuple[Any, dict[str, Any]]:
        """The KV of the first `length` tokens, in `out` if that is given, and the state after them.

        Raises LoadFailed if they cannot be had whole and verified.
        """
        space = self._keys.space
        if self.ticket is None:
            return _pages.allocate(space.layout, 0, as_torch) if out is None else out, {}
        if self._peer is None:
            raise LoadFailed("this hit is closed: load inside its `with` block")
        self._loaded_seals = []
        load = Load(self._peer, space, self.ticket, self._counters)
        loaded = load.run(out, as_torch)
        self._loaded_seals = load.seals[: self.length // space.page_tokens]
        return loaded

    def close(self) -> None:
        """Give the lease back. One that cannot be given back expires."""
        peer, self._peer = self._peer, None
        if peer and self.ticket:
            with contextlib.suppress(OSError), peer.connection() as connection:
                connection.send(wire.Release(self.ticket.lease))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Hit(length={self.length}, reason={self.reason!r})"
