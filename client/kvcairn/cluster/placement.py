"""Which node gets a sequence. It lives whole on one, so a lost node costs only its own conversations."""

from collections.abc import Callable

from kvcairn.cluster.peer import Peer
from kvcairn.cluster.search import Search, near, nearest, rng
from kvcairn.protocol import messages as wire

# Always taking the less loaded of two would give an empty newcomer twice its share; this gives it 1.5 times.
LESS_LOADED_ODDS = 0.75
# A zone whose nodes are full takes at most this much more than its part of the stores.
ZONE_CHURN = 1.2
_FULL = 0.95
ATTEMPTS = 2
_WORTH_ANOTHER_NODE = ("unreachable", "draining", "no_room", "too_large")


def writable_peers(peers: list[Peer]) -> list[Peer]:
    """The nodes that are up and take writes."""
    return [peer for peer in peers if (status := peer.status) and not status.draining]


def _load(peer: Peer) -> float:
    return status.load if (status := peer.status) else 1.0


def _churn(peers: list[Peer]) -> float:
    return sum(status.churn for peer in peers if (status := peer.status)) / len(peers)


def for_a_new_conversation(peers: list[Peer], zone: str) -> Peer:
    """Choose a node for a sequence that none holds yet: a near one, and mostly the emptier of two."""
    nearby = near(peers, zone)
    # Or with all engines in one zone, the other zones' nodes would never be used.
    if min(map(_load, nearby)) > _FULL and _churn(nearby) > ZONE_CHURN * _churn(peers):
        nearby = [peer for peer in peers if (status := peer.status) and status.zone != zone] or peers
    pair = sorted(rng.sample(nearby, min(2, len(nearby))), key=_load)
    would_evict = _load(pair[0]) < _FULL < _load(pair[-1])
    return pair[0] if would_evict or rng.random() < LESS_LOADED_ODDS else pair[-1]


def failure_reason(peers: list[Peer]) -> str:
    """Why none of these could be used."""
    if any((status := peer.status) and status.draining for peer in peers):
        return "draining"
    return next((code for peer in peers if (code := getattr(peer.error, "code", ""))), "unreachable")


def home_of(search: Search, open_peers: list[Peer]) -> Peer | None:
    """The node where this sequence's own conversation ends, and not just a prefix that many share."""
    sequence = search.sequence

    def holds_it(found: wire.Found) -> bool:
        return found.pages > 0 and (found.pages == sequence.pages or not found.shared)

    answers = {peer: found for peer, found in search.answers.items() if peer in open_peers}
    deepest = max((found.pages for found in answers.values()), default=0)
    homes = [peer for peer, found in answers.items() if found.pages == deepest and holds_it(found)]
    nearby = nearest(homes, search.zone)
    return max(homes, key=lambda peer: (search.longest_hit(answers[peer]), peer in nearby), default=None)


def place(search: Search, send: Callable[[Peer, wire.Found], wire.Stored]) -> wire.Stored:
    """Choose a node, and call `send` with it and with what it already has of the sequence."""
    # A status may be a ping old, so where none takes writes, the nodes get to say so themselves.
    open_peers = writable_peers(search.peers) or list(search.answers)
    stored = wire.Stored(0, failure_reason(search.peers))
    for _ in range(min(ATTEMPTS, len(open_peers))):
        peer = home_of(search, open_peers) or for_a_new_conversation(open_peers, search.zone)
        open_peers.remove(peer)
        try:
            found = search.answers.get(peer) or peer.ask(
                wire.Match(b"".join(search.sequence.chain), False, tenant=search.tenant), wire.Found
            )
            stored = send(peer, found)
        except OSError as error:
            search.cluster.note_failure(peer, error)
            stored = wire.Stored(0, "unreachable")
        if stored.length or stored.cut not in _WORTH_ANOTHER_NODE:
            break
    return stored
