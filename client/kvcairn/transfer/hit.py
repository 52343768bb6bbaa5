"""The answer to a match."""

import os
from typing import Any, NoReturn, Self

from kvcairn.cluster.lookup import Lookup
from kvcairn.cluster.outcomes import OutcomeQueue
from kvcairn.memory.arrays import allocate
from kvcairn.model.keys import Keys
from kvcairn.model.space import Space
from kvcairn.model.ticket import LoadFailed, Ticket
from kvcairn.protocol import messages as wire
from kvcairn.transfer.arrays import load_arrays
from kvcairn.util.counters import Counters
from kvcairn.util.fork import check_process


def _ticket(space: Space, lookup: Lookup) -> Ticket | None:
    if not lookup.peer:
        return None
    leased, node = lookup.leased, (str(lookup.peer.address), lookup.peer.incarnation)
    key, size = lookup.last_key, leased.checkpoint_bytes
    return Ticket(*node, leased.lease, leased.length, space.digest, key, size, None, space.base)


class Hit:
    """The result of a lookup.

    How far a sequence can be resumed. While it is open, the node keeps those tokens.

    length: tokens that `load` gives; 0 on a miss.
    reason: why no further: complete, not_stored, no_state, timeout, unreachable, unauthorized, incompatible.
    fork: with no_state, how far pages were found. A checkpoint there serves the next such prompt.
    origins: (end, origin) for each run of tokens, in order.
    ticket: lets another process load this hit; None on a miss.
    """

    def __init__(
        self, space: Space, keys: Keys, lookup: Lookup, counters: Counters, outcomes: OutcomeQueue
    ) -> None:
        self.length = lookup.leased.length
        self.reason = lookup.reason
        self.fork = lookup.paged_tokens if lookup.reason == "no_state" else 0
        self.origins = lookup.leased.origins
        self.ticket = _ticket(space, lookup)
        self.could_be_on_this_host = lookup.could_be_on_this_host
        self.history = lookup.leased.history
        self._space = space
        self.keys = keys
        self._counters, self._outcomes = counters, outcomes
        self.reported_to = lookup.reporting_peer.incarnation if lookup.reporting_peer else ""
        self.peer = lookup.peer  # Set while a lease is held.
        self.loaded_hashes: list[bytes] = []
        self._process = os.getpid()

    def load(self, out: Any = None, *, as_torch: bool = False) -> tuple[Any, dict[str, Any]]:
        """The KV of the first `length` tokens, in `out` if that is given, and the state after them.

        Raises LoadFailed if they cannot be had whole and verified.
        """
        check_process(self._process)
        if self.ticket is None:
            return allocate(self._space.layout, 0, as_torch) if out is None else out, {}
        if (peer := self.peer) is None:  # Read once, since another thread may close it.
            raise LoadFailed("this hit is closed: load inside its `with` block")
        self.loaded_hashes = []
        kv, state, self.loaded_hashes = load_arrays(
            peer, self._space, self.ticket, out, as_torch, self._counters
        )
        self._outcomes.loaded_whole(self.ticket)
        return kv, state

    def inherited_by(self, keys: Keys) -> tuple[list[bytes], wire.Origins]:
        """The content hashes and origins that a store of `keys` takes from it: none, unless it was loaded."""
        if not keys.extends(self.keys, self.length):
            raise ValueError(f"these tokens do not continue the hit's {self.length} tokens in its space")
        return self.loaded_hashes, self.origins if self.loaded_hashes else []

    def close(self) -> None:
        """Give the lease back. One that cannot be given back expires. A forked child leaves it alone."""
        peer, self.peer = self.peer, None
        if peer and self.ticket and os.getpid() == self._process:
            peer.tell(wire.Release(self.ticket.lease))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("a hit cannot be copied or pickled: keep it open, and send its ticket")

    def __repr__(self) -> str:
        return f"Hit(length={self.length}, reason={self.reason!r})"
