"""Which nodes hold how much of a sequence: by the directory's hints, or else by asking many."""

import random
import time
from collections.abc import Iterable
from typing import NamedTuple, Protocol, Self

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.peer import Peer
from kvcairn.model.identity import SpaceInfo
from kvcairn.protocol import directory_sampling
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import M

MAX_PARALLEL_ASKS = 16
# Past this, a late answer says more about the prompt than about the node.
_LONG_PAGES = 1024
rng = random.SystemRandom()  # Not the caller's seeded generator.


class SequenceKeys(Protocol):
    """What a search needs of a sequence: its keys."""

    space: SpaceInfo
    length: int
    pages: int

    @property
    def chain(self) -> list[bytes]: ...
    def checkpoints(self, lengths: Iterable[int]) -> bytes: ...


class _Candidate(NamedTuple):
    """What one of the directory's entries suggests."""

    tokens: int
    hint: wire.Hint


def near(peers: list[Peer], zone: str) -> list[Peer]:
    """The nodes in this zone, or all of them if it has none."""
    return [peer for peer in peers if zone and (status := peer.status) and status.zone == zone] or peers


def nearest(peers: list[Peer], zone: str) -> list[Peer]:
    """The nodes that are `near`, or those of them that are on this host."""
    nearby = near(peers, zone)
    return [peer for peer in nearby if peer.is_on_this_host] or nearby


class Search:
    """Finds out which nodes hold how much of a sequence.

    Each step takes only a part of the time that is left, so a silent node leaves some for the next.
    """

    def __init__(
        self,
        cluster: Cluster,
        sequence: SequenceKeys,
        deadline: float,
        tenant: str = "",
        is_use: bool = False,
        own_pages: int = 0,
    ) -> None:
        self._is_use, self._own_pages = is_use, own_pages
        self.cluster = cluster
        self.sequence = sequence
        self.zone = cluster.zone
        self.tenant = tenant
        self.answers: dict[Peer, wire.Found] = {}
        self.locator: Peer | None = None
        self.requests = 0
        self._deadline = deadline
        self._chain = b"".join(sequence.chain)
        self._failed: list[Peer] = []
        self._redis_timed_out = False
        self._candidates: list[_Candidate] = []
        self.peers: list[Peer] = []
        self._has_directory = False

    def run(self) -> Self:
        """Fill `answers`: from the nodes that the directory names, and from those that it does not cover."""
        self.peers = self.cluster.peers(self.seconds_left() / 2)
        epoch = self._locate()
        self._has_directory = bool(epoch)
        # A node that is not wholly in the directory could hold anything.
        unlisted = [peer for peer in self.peers if not (epoch and (s := peer.status) and s.listed == epoch)]
        rng.shuffle(unlisted)
        unlisted.sort(key=lambda peer: (peer.silent, -peer.last_useful))
        by_incarnation = {peer.incarnation: peer for peer in self.peers}
        hinted = [
            (candidate.tokens, known)
            for candidate in self._candidates
            if (known := [by_incarnation[node] for node in candidate.hint.nodes if node in by_incarnation])
        ]
        self.ask([*unlisted[:MAX_PARALLEL_ASKS], *(hinted[0][1] if hinted else [])])
        if hinted and max(map(self.longest_hit, self.answers.values()), default=0) < hinted[0][0]:
            others = dict.fromkeys(peer for _, peers in hinted for peer in peers if not self._was_asked(peer))
            self.ask(list(others)[: wire.HINTED_NODES])
        return self

    def seconds_left(self) -> float:
        return max(0.0, self._deadline - time.monotonic())

    def request(
        self, peers: list[Peer], request: wire.Message, expected: type[M], seconds: float, redis: bool
    ) -> dict[Peer, M]:
        self.requests += len(peers)
        return self.cluster.ask(peers, request, expected, seconds, redis or self.sequence.pages > _LONG_PAGES)

    @property
    def timed_out(self) -> bool:
        """Whether Redis, or a node that is otherwise well, was too slow for this sequence."""
        return self._redis_timed_out or any(peer.status for peer in self._failed)

    def longest_hit(self, found: wire.Found) -> int:
        """The longest hit, in tokens, that this answer can lead to."""
        paged = 0 if self.sequence.space.recurrent else found.pages * self.sequence.space.page_tokens
        return max([paged, *(length for length in found.lengths if length <= self.sequence.length)])

    def certain_hit(self, found: wire.Found) -> int:
        """The hit that this answer promises. A checkpoint with a tail may be another conversation's."""
        whole = [length for length in found.lengths if not length % self.sequence.space.page_tokens]
        return self.longest_hit(wire.Found(found.pages, whole))

    def _was_asked(self, peer: Peer) -> bool:
        return peer in self.answers or peer in self._failed

    def ask(self, peers: list[Peer]) -> None:
        peers = [peer for peer in dict.fromkeys(peers) if not self._was_asked(peer)]
        answers = self._match(peers, self._seconds_to_ask(), redis=False, is_use=self._is_use)
        self.answers |= answers
        self._failed += [peer for peer in peers if peer not in answers]

    def ask_again(self, peer: Peer) -> wire.Found | None:
        """Replace a node's answer with a new one. That is no use, since the node has counted the first."""
        found = self._match([peer], self._seconds_to_ask(), redis=False, is_use=False).get(peer)
        self.note_answer(peer, found)
        if found is not None:
            found.recorded = self.answers[peer].recorded  # Only a use is told these.
            self.answers[peer] = found
        return found

    def _seconds_to_ask(self) -> float:
        return (0.9 if len(self.peers) == 1 else 0.5) * self.seconds_left()

    def note_answer(self, peer: Peer, answer: wire.Found | wire.Leased | None) -> None:
        if answer is None:
            self._failed.append(peer)
        else:
            self._redis_timed_out |= answer.timed_out

    def _match(self, peers: list[Peer], seconds: float, redis: bool, is_use: bool) -> dict[Peer, wire.Found]:
        request = wire.Match(
            self._chain,
            self.sequence.space.recurrent,
            redis,
            is_use,
            own_pages=self._own_pages,
            tenant=self.tenant,
        )
        if redis:
            request.seconds = 0.8 * seconds
        answers = self.request(peers, request, wire.Found, seconds, redis)
        return {peer: found for peer, found in answers.items() if found.pages <= self.sequence.pages}

    def ask_redis(self, beyond: int) -> wire.Found | None:
        """What the locator finds in the Redis tier, if the directory suggests more than `beyond` tokens."""
        if not self.locator or not any(
            candidate.hint.in_redis and self._reach(candidate) > beyond for candidate in self._candidates
        ):
            return None
        seconds = 0.9 * self.seconds_left()
        found = self._match([self.locator], seconds, redis=True, is_use=self._is_use).get(self.locator)
        self.note_answer(self.locator, found)
        return found

    def _reach(self, candidate: _Candidate) -> int:
        lengths = (candidate.tokens + tail for tail in candidate.hint.tails)
        return max([candidate.tokens, *(length for length in lengths if length <= self.sequence.length)])

    def unreachable(self, beyond: int) -> list[Peer]:
        """The nodes that did not answer, and may hold more than `beyond` tokens."""
        suspects = {
            node
            for candidate in self._candidates
            if self._reach(candidate) > beyond
            for node in candidate.hint.nodes
        }
        return [peer for peer in self._failed if not self._has_directory or peer.incarnation in suspects]

    def _locate(self) -> str:
        """Have a node read the directory. Keeps its candidates, best first, and returns its epoch."""
        sequence, page_tokens = self.sequence, self.sequence.space.page_tokens
        able = [peer for peer in self.peers if (status := peer.status) and status.redis]
        staying = [peer for peer in able if (status := peer.status) and not status.draining]
        able = near(staying or able, self.zone)
        if not able:
            return ""
        depths = directory_sampling.pages_to_ask(sequence.pages)
        # A node that has just died refuses at once, which leaves time for another.
        for locator in rng.sample(able, min(2, len(able))):
            self.locator = locator
            if located := self._look_up(b"".join([sequence.chain[depth] for depth in depths])):
                break
        else:
            self.locator, self._redis_timed_out = None, bool(locator.status)
            return ""
        self._redis_timed_out = located.timed_out
        self._candidates = [
            _Candidate(depths[h.position] * page_tokens, h)
            for h in located.hints
            if 0 <= h.position < len(depths)
        ]
        if self._candidates and len(self._candidates[0].hint.nodes) == wire.HINTED_NODES:
            # More conversations may end on this page than it can list, so ask about ours by its own key.
            start, hint = self._candidates[0]
            lengths = [start + tail for tail in hint.tails if 0 < start + tail <= sequence.length]
            keys = sequence.checkpoints(lengths)
            if keys and (exact := self._look_up(keys)):
                self._candidates[:0] = [
                    _Candidate(lengths[h.position], h) for h in exact.hints if 0 <= h.position < len(lengths)
                ]
        return located.epoch

    def _look_up(self, keys: bytes) -> wire.Located | None:
        assert self.locator
        request = wire.Locate(self.sequence.space.digest, keys, tenant=self.tenant)
        answers = self.request([self.locator], request, wire.Located, self.seconds_left() / 3, redis=True)
        return answers.get(self.locator)
