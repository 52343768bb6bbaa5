"""An administrator's side of a purge: giving it its order, telling every node, and seeing that it lasts."""

import time
from dataclasses import dataclass, field

from kvcairn.cluster.cluster import Cluster
from kvcairn.cluster.peer import Peer
from kvcairn.protocol.admin_messages import Inspect, ListRules, NodeState, Purge, Purged, Rule, Rules
from kvcairn.protocol.channel import Channel

PURGE_SECONDS = 600.0
OPERATOR_SECONDS = 40.0
# A disk that is away may hold entries that are older than any other, so the latest rules never end for that.
RULES_THAT_STAY = 1000
_LOOK_SECONDS = 0.2


@dataclass
class PurgeResult:
    """What a purge removed, and where it may not last."""

    rule: Rule
    nodes: int = 0
    entries: int = 0
    redis_entries: int = 0
    warnings: dict[str, str] = field(default_factory=dict)  # Why it may not last, by address.
    unreachable: dict[str, str] = field(default_factory=dict)


def rules_of(peer: Peer, after: int = 0, purges_only: bool = False) -> tuple[list[Rule], int]:
    """The rules that a node has learnt after that serial number, and its last one. Raises OSError."""
    with peer.connection() as connection:
        return rules_on(connection, peer.timeout, after, purges_only)


def rules_on(channel: Channel, seconds: float, after: int, purges_only: bool) -> tuple[list[Rule], int]:
    rules: list[Rule] = []
    while (some := channel.ask(ListRules(after, purges_only), Rules)).serial > after:
        rules += some.rules
        after = some.serial
        channel.allow(seconds)
    return rules, after


def purge_cluster(cluster: Cluster, tenant: str = "", model: str = "", origin: str = "") -> PurgeResult:
    """Purge every node. It has succeeded if the outcome has no warning and no node that was unreachable."""
    peers = cluster.peers(2 * cluster.timeout)
    states = cluster.ask(peers, Inspect(), NodeState, cluster.timeout)
    order = max((state.rules.next_order for state in states.values()), default=0)
    outcome = PurgeResult(Rule(time.time(), tenant, model, origin, order))
    answers = cluster.ask(list(states), Purge((outcome.rule,)), Purged, PURGE_SECONDS)
    outcome.nodes = len({peer.incarnation for peer in answers})
    outcome.entries = sum(answer.entries for answer in answers.values())
    outcome.redis_entries = sum(answer.redis_entries for answer in answers.values())
    outcome.warnings = {str(peer.address): a.warning for peer, a in answers.items() if a.warning}
    outcome.unreachable = cluster.why_missing(peers, answers)
    if answers and not outcome.warnings:
        first = next(iter(answers))
        try:
            if not outcome.unreachable and states[first].rules.purges > 2 * RULES_THAT_STAY:
                _end_old_rules(cluster, list(answers), min(answer.oldest for answer in answers.values()))
            why = _make_it_last({peer: states[peer] for peer in answers})
        except OSError as error:
            why = f"it could not be made to last: {error}"
        outcome.warnings = {str(first.address): why} if why else {}
    return outcome


def _end_old_rules(cluster: Cluster, peers: list[Peer], oldest: int) -> None:
    """Replace the rules that cover nothing any more by one rule for all that is as old."""
    rules = sorted(rules_of(peers[0], purges_only=True)[0], key=lambda rule: (rule.order, rule.time))
    if ended := [rule for rule in rules[:-RULES_THAT_STAY] if max(1, rule.order) <= oldest]:
        wide = Rule(ended[-1].time, order=max(1, ended[-1].order))
        cluster.ask(peers, Purge((wide,)), Purged, PURGE_SECONDS)


def _make_it_last(states: dict[Peer, NodeState]) -> str:
    """Make a purge survive a restart of every node and a rollback of Redis. Returns why it will not."""
    for peer, state in states.items():
        if state.rules.operator_keeps:
            return _wait_for_operator(peer)
    with_redis = [peer for peer, state in states.items() if state.redis and "disk" not in state.tiers]
    request = Purge(persist=True)
    return with_redis[0].ask(request, Purged, PURGE_SECONDS).warning if with_redis else ""


def _wait_for_operator(peer: Peer) -> str:
    deadline, serial = time.monotonic() + OPERATOR_SECONDS, None
    while time.monotonic() < deadline:
        rules = peer.ask(Inspect(), NodeState).rules
        serial = rules.serial if serial is None else serial
        if (rules.kept or 0) >= serial:
            return ""
        time.sleep(_LOOK_SECONDS)
    return f"the operator has not stored the rule within {OPERATOR_SECONDS:.0f} s; is it running?"
