"""The answer to a router's question: which node, and which engine, hold the most of a prefix."""

import time
from typing import Annotated, Any

import msgspec

from kvcairn.interfaces.node import Lookup
from kvcairn.model.identity import SpaceInfo
from kvcairn.model.keys import Keys
from kvcairn_node.server.services import Services

_SPACES_TRIED = 4


class Question(msgspec.Struct, forbid_unknown_fields=True):
    """The body of `POST /v1/locate`."""

    tokens: list[Annotated[int, msgspec.Meta(ge=0, lt=1 << 32)]]
    model: str = ""  # With its revision or without.
    space: str = ""  # The start of a digest, in hex.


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
            # The node calls itself by an address that may mean nothing to others.
            same = [peer for peer in node.cluster.all_peers() if peer.incarnation == lookup.peer.incarnation]
            best = {
                "tokens": leased.length,
                "node": None if leased.tier == "redis" else str(same[-1].address),
                "tier": leased.tier,
                "space": space.digest.hex(),
                "engine": origin.engine,
                "pod": origin.pod,
            }
    return best
