"""What `kvcairn status`, `dashboard`, `purge`, `drain`, `record` and `explain` ask of a node."""

import logging

from msgspec.structs import replace
from prometheus_client import generate_latest

from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn.util.address import parse_address
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.shares import scope_of, scoped
from kvcairn_node.index.rules.purges import MAX_PURGES
from kvcairn_node.observe import probes
from kvcairn_node.server.caller import Caller
from kvcairn_node.server.services import Services
from kvcairn_node.server.state import node_state
from kvcairn_node.storage import contents
from kvcairn_node.tiers.redis.tier import RedisTier
from kvcairn_node.tiers.s3.tier import S3Tier
from kvcairn_node.tiers.shared import SharedTier, TierFailed

log = logging.getLogger("kvcairn.node")

_MODELS_LISTED = 4096


def inspect(client: Caller, request: admin_messages.Inspect) -> None:
    state = node_state(client.node)
    state.read_only = not client.identity.is_admin
    state.models = contents.models_in(client.node.storage)[:_MODELS_LISTED] if request.models else []
    client.reply(state)


def probe(client: Caller, _request: admin_messages.Probe) -> None:
    try:
        probes.check_ready(client.node.cluster.all_peers()[0])
    except probes.Unhealthy as error:
        raise Gone(str(error)) from error
    client.reply(wire.Done())


def measure(client: Caller, _request: admin_messages.Measure) -> None:
    client.reply(admin_messages.Measured(generate_latest(client.node.metrics.registry).decode()))


def purge(client: Caller, request: admin_messages.Purge) -> None:
    node, answer = client.node, admin_messages.Purged()
    purges = node.storage.purges
    if purges.counts["purge"] + sum(bool(rule.model or rule.origin) for rule in request.rules) > MAX_PURGES:
        answer.warning = f"it has its limit of {MAX_PURGES} rules: end some by purging a tenant, or all"
        client.reply(answer)
        return
    parts = node.shared.tier.parts if node.shared else []
    swept = node.redis.rules.swept if node.redis else 0
    answer.entries, answer.oldest = node.purging.drop(request.rules)
    node.purging.save()
    log.info("purged %d entries for %s", answer.entries, request.rules[:4])
    if node.purging.error:
        answer.warning = f"the rule could not be written to its disk: {node.purging.error}"
    has_failed = False
    for part in parts:
        try:
            answer.redis_entries += _sweep(node, part)
            answer.oldest = min(answer.oldest, part.oldest)
        except TierFailed as error:
            answer.warning = f"{part.name.capitalize()} will be swept when it answers again: {error}"
            answer.oldest, has_failed = 0, True
    answer.redis_entries += node.redis.rules.swept - swept if node.redis else 0
    try:
        if request.persist and node.redis and not has_failed:
            node.redis.link.persist()
    except TierFailed as error:
        answer.warning = f"a restart of Redis could undo it, and not every node has a --disk: {error}"
    client.reply(answer)


def _sweep(node: Services, part: SharedTier) -> int:
    assert node.shared
    if node.redis and isinstance(part, RedisTier):  # It sweeps the tier for each rule that is new there.
        node.redis.rules.share()
        return 0
    swept = node.shared.sweep(part)
    # S3 does not say who deleted an object first, so of the nodes that all sweep it, only one counts.
    is_first = all(node.incarnation <= peer.incarnation for peer in node.cluster.peers() if peer.status)
    return swept if is_first or not isinstance(part, S3Tier) else 0


def preview(client: Caller, request: admin_messages.Preview) -> None:
    if not request.redis:
        client.reply(contents.preview_node(client.node.storage, request.rule))
    elif client.node.shared:
        each = [contents.preview_shared(part, request.rule) for part in client.node.shared.tier.parts]
        tiers = {name: amount for answer in each for name, amount in answer.tiers.items()}
        models = sorted({model for answer in each for model in answer.models})
        client.reply(admin_messages.Previewed(sum(answer.entries for answer in each), tiers, models))
    else:
        raise Gone("it has no Redis and no S3")


def list_rules(client: Caller, request: admin_messages.ListRules) -> None:
    rules, serial = client.node.storage.purges.after(request.after)
    client.reply(admin_messages.Rules([r for r in rules if not (request.purges_only and r.key)], serial))


def keep(client: Caller, request: admin_messages.Keep) -> None:
    client.node.purging.drop(request.rules)
    if request.serial is not None:
        client.node.purging.kept, client.node.purging.has_kept = request.serial, True
    client.reply(wire.Done())


def drain(client: Caller, request: admin_messages.Drain) -> None:
    handover = client.node.handover
    if request.action == "cancel":
        handover.cancel()
    elif request.action != "watch":
        try:
            handover.start(request.action == "flush", list(map(parse_address, request.peers)))
        except ValueError as error:
            raise Gone(str(error)) from error
    client.reply(handover.progress)


def record(client: Caller, request: admin_messages.Record) -> None:
    client.reply(client.node.recorder.fetch(request.recorder), wire.MAX_FRAME_BYTES)


def recall(client: Caller, request: admin_messages.Recall) -> None:
    lookups = client.node.lookups
    found = lookups.misses() if request.request_id is None else lookups.of_request(request.request_id)
    client.reply(admin_messages.Recalled(found))


def _traced(client: Caller, request: admin_messages.Trace) -> admin_messages.Traced:
    scope = scope_of(request.tenant)
    with client.node.storage.locked(urgent=True) as index:
        losses = index.history.losses(scoped(scope, request.keys), request.time)
        return admin_messages.Traced(losses, list(index.history.spaces(scope + request.opening)))


def trace(client: Caller, request: admin_messages.Trace) -> None:
    client.reply(_traced(client, request))


def trace_all(client: Caller, request: admin_messages.Traces) -> None:
    answers = [_traced(client, each) for each in request.traces]
    for answer in answers:
        answer.spaces = [replace(space, fields={}) for space in answer.spaces]
    client.reply(admin_messages.AllTraced(answers))
