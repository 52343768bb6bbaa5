"""What routers ask: which node and which engine hold the most of a prefix, and to fetch it ahead."""

import time
from typing import Annotated, Any

import msgspec

from kvcairn.interfaces.node import Lookup, Peer, plan
from kvcairn.model.identity import SpaceInfo
from kvcairn.model.keys import Keys
from kvcairn_node.server.services import Services

_SPACES_TRIED = 4


class Question(msgspec.Struct, forbid_unknown_fields=True):
    """The body of `POST /v1/locate`."""

    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]]
    model: str = ""  # With its revision or without.
    space: str = ""  # The start of a digest, in hex.


class PrefetchOrder(Question):
    """The body of `POST /v1/prefetch`."""

    zone: str = ""  # The engine's.


class TooMany(Exception):
    """More fetches are waiting than a node keeps."""


def _address(node: Services, peer: Peer) -> str:
    """The node calls itself by an address that may mean nothing to others."""
    same = [each for each in node.cluster.all_peers() if each.incarnation == peer.incarnation]
    return str((same[-1] if same else peer).address)


def _spaces(node: Services, tenant: str, question: Question) -> list[SpaceInfo]:
    """The spaces that the question may mean.

    Those of connected engines come first; every engine pings every node.
    """
    engines = [seen.engine for seen in reversed(node.engines.connected()) if seen.tenant == tenant]
    known = [space for engine in engines for space in engine.spaces]
    with node.storage.locked() as index:
        known += [home.space for home in reversed(index.spaces.values()) if home.tenant == tenant]
    wanted = {
        space.digest: space
        for space in known
        if space.is_of(question.model)
        and space.digest.hex().startswith(question.space)
        and not space.objects
        and (question.space or space.fields.get("salt", "None") == "None")
    }
    return list(wanted.values())[:_SPACES_TRIED]


def locate(node: Services, tenant: str, question: Question) -> dict[str, Any]:
    deadline = time.monotonic() + node.cluster.timeout
    best: dict[str, Any] = dict.fromkeys(["node", "tier", "space", "engine", "pod"]) | {"tokens": 0}
    for space in _spaces(node, tenant, question):
        if deadline - time.monotonic() < node.cluster.timeout / 2:
            break
        lookup = Lookup(node.cluster, Keys(space, question.tokens), deadline, tenant, peek=True).run()
        if lookup.peer and lookup.leased.length > best["tokens"]:
            leased, (_, origin) = lookup.leased, lookup.leased.origins[-1]
            best = {
                "tokens": leased.length,
                "node": None if lookup.redis_chain else _address(node, lookup.peer),
                "tier": leased.tier,
                "space": space.digest.hex(),
                "engine": origin.engine,
                "pod": origin.pod,
            }
    return best


def prefetch(node: Services, tenant: str, order: PrefetchOrder) -> dict[str, Any]:
    """Start to fetch the longest hit, and say what is on its way."""
    deadline, fetches = time.monotonic() + node.cluster.timeout, []
    for space in _spaces(node, tenant, order):
        if deadline - time.monotonic() > node.cluster.timeout / 2:
            fetches.append(plan(node.cluster, Keys(space, order.tokens), deadline, order.zone, tenant))
    if not (best := max(filter(None, fetches), key=lambda fetch: fetch.length, default=None)):
        return {"tokens": 0, "tier": None, "to": None}
    if not node.prefetcher.submit(best.run):
        raise TooMany("too many fetches are waiting; the engine will load it from where it is")
    return {"tokens": best.length, "tier": best.tier, "to": _address(node, best.target)}
