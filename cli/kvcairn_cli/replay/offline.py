"""A trace through a node's own index, which needs no memory for the bytes."""

import math
from typing import NamedTuple

from kvcairn.model.hashing import DIGEST_BYTES
from kvcairn.model.identity import Origin, SpaceInfo
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Asked, Ended, Wrote, rates_of
from kvcairn.util.address import Address
from kvcairn_cli.replay.traces import Use
from kvcairn_node.config import Config, Eviction
from kvcairn_node.index.index import Index
from kvcairn_node.index.quotas.shares import scope_of, scoped
from kvcairn_node.index.write import IndexWrite

_BLANK = bytes(DIGEST_BYTES)


class ReplayResult(NamedTuple):
    """What a replay has counted."""

    requests: int
    input_tokens: int
    matched_tokens: int
    estimates: dict[float, float]  # The node's own, of the hit rate at multiples of its capacity.

    @property
    def hit_rate(self) -> float:
        return self.matched_tokens / self.input_tokens


def look_up(index: Index, use: Asked) -> int:
    """Look a prompt up, and return the tokens that are matched."""
    scope = scope_of(use.tenant)
    chain = scoped(scope, use.chain)
    found = index.match(chain, use.recurrent)
    index.note_lookup(chain, use.chain)
    # A client derives a key for each length that fits. The trace has only those that may exist.
    checkpoints = [scope + use.checkpoints.get(end, _BLANK) for end in found.lengths if end <= use.length]
    leased = index.acquire(checkpoints, chain[found.pages], use.recurrent, index.now)
    index.catch_up()
    index.let_go(index.leases.end(None, leased.lease))
    index.sizing.count(use.length, leased.length)
    return leased.length


def store(index: Index, use: Wrote, by_ranks: bool = False) -> None:
    request = wire.Prepare(
        space=SpaceInfo(use.chain[:DIGEST_BYTES], "trace", use.page_tokens, use.recurrent),
        chain=use.chain,
        page_bytes=use.page_bytes,
        origins=[(0, Origin("", "", "", use.time))],
        checkpoint=use.checkpoint,
        earlier=use.earlier,
        prompt_tokens=use.prompt_tokens,
        generated=use.generated,
        signals=use.signals,
        part=None if by_ranks else (wire.Slices(), wire.Slices()),
    )
    write = IndexWrite(index, use.tenant, request)
    while write.next < write.end:
        if room := write.reserve(write.next, write.alike(write.next)):
            write.publish(room, [_BLANK] * len(room))
        else:
            write.stop("no_room")
    write.finish()
    write.sample()


def replay(uses: list[Use], capacity_bytes: int, policy: Eviction, by_ranks: bool = False) -> ReplayResult:
    index = Index(Config(Address("", 0), None, capacity_bytes, policy=policy))
    index.sizing.half_life = math.inf
    requests = asked = matched = 0
    for use in uses:
        index.now = use.time
        if isinstance(use, Wrote):
            store(index, use, by_ranks)
        elif isinstance(use, Ended):
            while index.end_session(use.tenant, use.session):
                pass
        else:
            requests, asked, matched = requests + 1, asked + use.length, matched + look_up(index, use)
    return ReplayResult(requests, asked, matched, rates_of(index.sizing.recent_tokens()))
