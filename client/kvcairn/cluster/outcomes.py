"""What came of a client's hits, on its way to the nodes. Adding to it never waits."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Iterable

from kvcairn.cluster.cluster import Cluster
from kvcairn.model.ticket import Ticket
from kvcairn.protocol import messages as wire
from kvcairn.protocol.session_messages import EndSession, SessionEnded
from kvcairn.util.counters import Counters

_MOST_WAITING = 16384


class OutcomeQueue:
    """The reports of loads and requests that wait to be sent to the nodes."""

    def __init__(self, counters: Counters) -> None:
        # Set by an engine that sends an `Outcome` with each request's tokens. Nodes then count no others.
        self.by_engine = False
        self._counters = counters
        self._waiting = deque[tuple[str, wire.Outcome | wire.Loaded]]()

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def add(self, incarnation: str, news: wire.Outcome | wire.Loaded) -> None:
        """Queue a report for the node that was told of the lookup. Any node will do for an `Outcome`."""
        if len(self._waiting) < _MOST_WAITING:
            self._waiting.append((incarnation, news))
        else:
            self._counters.add("reports_dropped")

    def loaded(
        self, rank: int, ranks: int, all_layers: int, ticket: Ticket, first_token: int, layers: Iterable[int]
    ) -> None:
        """Queue a report of one rank's load. The node counts the tokens once it has heard from all ranks."""
        bits = sum(1 << int(layer) for layer in layers).to_bytes(-(-all_layers // 8), "little")
        self.add(ticket.incarnation, wire.Loaded(ticket.lease, first_token, rank, ranks, bits, all_layers))

    def loaded_whole(self, ticket: Ticket) -> None:
        self.loaded(0, 1, 1, ticket, 0, [0])

    def send(self, cluster: Cluster) -> None:
        """Send all queued reports.

        What does not arrive is dropped, since a second try could count it twice.
        """
        peers = {peer.incarnation: peer for peer in cluster.peers() if peer.status}
        by_node = defaultdict[str, list[wire.Outcome | wire.Loaded]](list)
        with contextlib.suppress(IndexError):  # `close` may be sending too.
            for _ in range(len(self._waiting)):
                node, news = self._waiting.popleft()
                if node not in peers and isinstance(news, wire.Outcome):
                    node = next(iter(peers), "")
                by_node[node].append(news)
        for node, left in by_node.items():
            with contextlib.suppress(OSError):
                while left and node in peers:
                    peers[node].ask(wire.Outcomes(left[: wire.MAX_OUTCOMES]), wire.Done)
                    del left[: wire.MAX_OUTCOMES]
            if left:
                self._counters.add("reports_dropped", len(left))


def end_session(cluster: Cluster, session: bytes, tenant: str = "") -> int:
    """Tell every node that a session has ended. Returns the tokens that now go first."""
    request, peers = EndSession(session, tenant=tenant), cluster.peers(cluster.timeout)
    answers = cluster.ask([peer for peer in peers if peer.status], request, SessionEnded, cluster.timeout)
    return sum(answer.tokens for answer in answers.values())
