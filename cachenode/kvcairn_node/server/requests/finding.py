"""Lookups and leases."""

import contextlib
import time

from kvcairn.protocol import messages as wire
from kvcairn_node.server.caller import Caller
from kvcairn_node.tiers.redis import tier
from kvcairn_node.tiers.redis.link import RedisFailed, RedisSlow


def locate(client: Caller, request: wire.Locate) -> None:
    redis = client.node.redis
    client.reply(redis.directory.locate(client.tenant(request), request) if redis else wire.Located())


def match(client: Caller, request: wire.Match) -> None:
    node, chain, found = client.node, client.keys(request, request.chain), wire.Found()
    if not request.redis:
        with node.storage.locked(urgent=True) as index:
            found = index.match(chain, request.recurrent)
            if request.is_use and not client.is_probe:
                index.note_lookup(chain, request.chain, request.own_pages)
        if request.is_use and node.recorder.is_on:
            found.recorded = node.recorder.lengths_on(client.tenant(request), request.chain)
    elif in_redis := node.redis_tier:
        # Where Redis fails, this node has not, so the answer is a miss and no refusal.
        with contextlib.suppress(RedisFailed):
            found = in_redis.match(chain, request.recurrent, time.monotonic() + request.seconds)
    client.reply(found)


def acquire(client: Caller, request: wire.Acquire) -> None:
    storage, redis = client.node.storage, client.node.redis
    checkpoints, (last_page,) = (
        client.keys(request, request.checkpoints),
        client.keys(request, request.last_page),
    )
    leased = wire.Leased()
    if request.redis_chain is None:
        with storage.locked(urgent=True) as index:
            leased = index.acquire(
                checkpoints, last_page, request.recurrent, None if request.peek else time.monotonic()
            )
    elif redis and (in_redis := client.node.redis_tier):
        try:
            entries = in_redis.best(client.keys(request, request.redis_chain), checkpoints, request.recurrent)
        except RedisFailed as error:
            entries, leased.timed_out = [], isinstance(error, RedisSlow)
        lease = redis.lease(client.tenant(request), entries) if entries and not request.peek else 0
        if lease or (entries and request.peek):
            leased = tier.leased(entries, lease)
    client.reply(leased)


def release(client: Caller, request: wire.Release) -> None:
    client.node.storage.release(client.lease_owner, request.lease)
    if client.node.redis:
        with client.node.storage.locked():
            client.node.redis.leases.end(client.lease_owner, request.lease)
