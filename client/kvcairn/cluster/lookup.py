"""From a search to the best lease."""

import time
from typing import Self

import msgspec

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.peer import Peer
from kvcairn.cluster.placement import failure_reason, writable_peers
from kvcairn.cluster.search import Search, nearest
from kvcairn.model.identity import MAX_CANDIDATES, as_text
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire

MAX_LEASE_ATTEMPTS = 3
_REPEATED_SEARCHES = 2  # Of one node, in one lookup.
_GONE_REPORTED = 64


class Lookup:
    """One lookup: it searches the nodes, and leases the longest hit.

    With `peek` it only finds that, and counts as no use.
    """

    def __init__(
        self,
        cluster: Cluster,
        keys: Keys,
        deadline: float,
        tenant: str = "",
        peek: bool = False,
        own_tokens: int = 0,
    ) -> None:
        self.peer: Peer | None = None
        self.leased = wire.Leased()
        self.redis_chain: bytes | None = None  # If the hit is in the Redis tier.
        self._keys = keys
        self._peek = peek
        self._own_tokens = own_tokens
        own_pages = own_tokens // keys.space.page_tokens
        self._search = Search(cluster, keys, deadline, tenant, is_use=not peek, own_pages=own_pages)

    def run(self) -> Self:
        """Lease the longest hit, and set `peer`, `leased` and `reason`."""
        search, keys = self._search.run(), self._keys
        nearby = nearest(writable_peers(list(search.answers)), search.zone)
        ranked = sorted(
            search.answers.items(),
            key=lambda a: (search.longest_hit(a[1]), a[0] in nearby, bool(writable_peers([a[0]]))),
            reverse=True,
        )
        for peer, found in ranked[:MAX_LEASE_ATTEMPTS]:
            self._try_node(peer, found)
        self._answers = list(search.answers.values())
        if (in_redis := search.ask_redis(self.leased.length)) and search.locator:
            self._answers.append(in_redis)
            self._try(search.locator, in_redis, redis=True)
        self.paged_tokens = max((found.pages for found in self._answers), default=0) * keys.space.page_tokens
        self._unreachable = search.unreachable(self.leased.length)
        self.reason = self._reason()
        self.requests = search.requests
        self.reporting_peer = self.peer or next(iter(search.answers), search.locator)
        return self

    def _try_node(self, peer: Peer, found: wire.Found) -> None:
        """Lease what the node offered, or what is left if it has evicted the end of that since."""
        search = self._search
        leased = self._try(peer, found, redis=False)
        for _ in range(_REPEATED_SEARCHES):
            offered = search.certain_hit(found)
            if leased is None or leased.length >= offered:
                return
            left = search.ask_again(peer)
            # A node that still offers as much has refused the lease, and would again.
            if left is None or search.certain_hit(left) == offered:
                return
            found, leased = left, self._try(peer, left, redis=False)

    def _try(self, peer: Peer, found: wire.Found, redis: bool) -> wire.Leased | None:
        """Ask for a lease if it could be the longest, and keep it if it is. Returns the answer, if any."""
        search, keys = self._search, self._keys
        if search.longest_hit(found) <= self.leased.length:
            return None
        request = wire.Acquire(
            keys.checkpoints(found.lengths),
            keys.chain[found.pages],
            keys.space.recurrent,
            b"".join(keys.chain[: found.pages + 1]) if redis else None,
            self._peek,
            tenant=search.tenant,
        )
        leased = search.request([peer], request, wire.Leased, 0.9 * search.seconds_left(), redis).get(peer)
        search.note_answer(peer, leased)
        if leased is None:
            return None
        loser, lease = peer, leased.lease
        # Checksums cover only what is sent, so a tail or a state must not simply be left out.
        is_whole = leased.checkpoint_bytes or not (
            keys.space.recurrent or leased.length % keys.space.page_tokens
        )
        if is_whole and leased.origins and self.leased.length < leased.length <= keys.length:
            loser, lease = self.peer or peer, self.leased.lease
            self.peer, self.leased, self.redis_chain = peer, leased, request.redis_chain
            peer.last_useful = time.monotonic()
        if lease:
            loser.tell(wire.Release(lease), search.seconds_left())
        return leased

    @property
    def could_be_on_this_host(self) -> bool:
        """Whether the hit is on another host's node, though this host has one that takes writes."""
        has_own = any(peer.is_on_this_host for peer in writable_peers(self._search.peers))
        return bool(self.peer and has_own and not (self.peer.is_on_this_host or self.redis_chain))

    @property
    def last_key(self) -> bytes:
        """The key of the hit's checkpoint, or of its last page."""
        keys, length = self._keys, self.leased.length
        return (
            keys.checkpoint(length)
            if self.leased.checkpoint_bytes
            else keys.chain[length // keys.space.page_tokens]
        )

    def _reason(self) -> str:
        search, length = self._search, self.leased.length
        if length < self._keys.length and search.timed_out and any(peer.status for peer in search.peers):
            return "timeout"
        if not search.answers and not search.locator:
            return failure_reason(search.peers).replace("draining", "unreachable")
        if length == self._keys.length:
            return "complete"
        if self._keys.space.recurrent and self.paged_tokens > length:
            return "no_state"
        return "unreachable" if self._unreachable else "not_stored"

    def report(self, request_id: str) -> wire.Report:
        keys, length = self._keys, self.leased.length
        gone = sorted({n for found in self._answers for n in found.gone if n > length}, reverse=True)
        next_page = self.paged_tokens // keys.space.page_tokens + 1
        return wire.Report(
            space=keys.space,
            request_id=as_text(request_id),
            asked_tokens=keys.length,
            paged_tokens=self.paged_tokens,
            reason=self.reason,
            node=str(self.peer.address) if self.peer else "",
            leased=msgspec.structs.replace(
                self.leased, origins=self.leased.origins[-wire.MAX_REPORTED_ORIGINS :]
            ),
            unreachable=[str(peer.address) for peer in self._unreachable[:16]],
            wanted=keys.checkpoints(gone[:_GONE_REPORTED]) + b"".join(keys.chain[next_page : next_page + 1]),
            opening=keys.opening,
            own_tokens=self._own_tokens,
            tenant=self._search.tenant,
        )

    def send_report(self, request_id: str, has_outcome: bool) -> None:
        search = self._search
        if reporting_peer := self.reporting_peer:
            report = self.report(request_id)
            report.has_outcome = has_outcome
            if (status := reporting_peer.status) and status.recording:
                keys = self._keys
                lengths = {
                    n
                    for found in self._answers
                    for n in (*found.lengths, *found.recorded)
                    if 0 < n <= keys.length
                }
                report.chain = b"".join(keys.chain)
                report.checkpoints = {n: keys.checkpoint(n) for n in sorted(lengths)[-MAX_CANDIDATES:]}
            reporting_peer.tell(report, search.seconds_left())
