"""Lookups and leases."""

import contextlib
import time

from kvcairn.protocol import messages as wire
from kvcairn.protocol.watch_messages import Poll, Polled
from kvcairn_node.server.caller import Caller
from kvcairn_node.tiers.redis.tier import RedisTier
from kvcairn_node.tiers.shared import TierFailed, TierSlow


def locate(client: Caller, request: wire.Locate) -> None:
    redis, shared = client.node.redis, client.node.shared
    located = redis.directory.locate(client.tenant(request), request) if redis else wire.Located()
    # The directory is lost with Redis, so any other shared tier may have the last page, and a tail on it.
    if shared and any(part.is_up and not isinstance(part, RedisTier) for part in shared.tier.parts):
        located.hints = [*located.hints, wire.Hint(0, [], True, [1])]
    client.reply(located)


def match(client: Caller, request: wire.Match) -> None:
    node, chain, found = client.node, client.keys(request, request.chain), wire.Found()
    if not request.redis:
        with node.storage.locked(urgent=True) as index:
            found = index.match(chain, request.recurrent)
            if request.is_use and not client.is_probe:
                index.note_lookup(chain, request.chain, request.own_pages)
        if request.is_use and node.recorder.is_on:
            found.recorded = node.recorder.lengths_on(client.tenant(request), request.chain)
    elif tier := node.shared_tier:
        # Where the tier fails, this node has not, so the answer is a miss and no refusal.
        with contextlib.suppress(TierFailed):
            found = tier.match(chain, request.recurrent, time.monotonic() + request.seconds)
    client.reply(found)


def poll(client: Caller, request: Poll) -> None:
    keys = client.keys(request, request.keys)
    with client.node.storage.locked() as index:
        tiers = index.tiers_of(keys)
    client.reply(Polled(tiers))


def acquire(client: Caller, request: wire.Acquire) -> None:
    storage, shared = client.node.storage, client.node.shared
    checkpoints, (last_page,) = (
        client.keys(request, request.checkpoints),
        client.keys(request, request.last_page),
    )
    leased = wire.Leased()
    if request.redis_chain is None:
        with storage.locked(urgent=True) as index:
            if storage.grants_leases or client.is_probe:
                leased = index.acquire(
                    checkpoints, last_page, request.recurrent, None if request.peek else time.monotonic()
                )
    elif shared and (tier := client.node.shared_tier):
        try:
            entries = tier.best(client.keys(request, request.redis_chain), checkpoints, request.recurrent)
            leased = shared.lease(client.tenant(request), entries, request.peek)
        except TierFailed as error:
            leased.timed_out = isinstance(error, TierSlow)
    client.reply(leased)


def release(client: Caller, request: wire.Release) -> None:
    client.node.storage.release(client.lease_owner, request.lease)
    if client.node.shared:
        with client.node.storage.locked():
            client.node.shared.leases.end(client.lease_owner, request.lease)
