"""What clients say of their lookups and loads."""

from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import PastLookup
from kvcairn.protocol.misses import is_miss
from kvcairn_node.observe.metrics import REASONS, TIERS
from kvcairn_node.server.caller import Caller


def report(client: Caller, request: wire.Report) -> None:
    if client.is_probe:
        return
    node, tenant, metrics = client.node, client.tenant(request), client.metrics
    node.recorder.looked_up(tenant, request)
    lease, request.leased.lease = request.leased.lease, 0  # Others may read the report.
    request.chain, request.checkpoints = None, {}
    del request.leased.origins[: -wire.MAX_REPORTED_ORIGINS]
    past = node.lookups.add(tenant, client.engine, request)
    if not request.has_outcome:
        offered = max(0, request.leased.length - request.own_tokens)
        _count(client, tenant, request.space.model, request.asked_tokens, offered, 0)
        if lease:
            _join(client, tenant, lease, past)
    if is_miss(request):
        node.misses.add(past, node.cluster, metrics.savings)
    metrics.asked_tokens.labels(tenant).inc(request.asked_tokens)
    if request.leased.tier in (*TIERS, node.shared and node.shared.tier.name):
        metrics.hit_tokens.labels(tenant, request.leased.tier).inc(request.leased.length)
    if request.reason in REASONS:
        metrics.lookups.labels(request.reason).inc()


def outcomes(client: Caller, request: wire.Outcomes) -> None:
    tenant = client.identity.tenant
    for news in request.news:
        if isinstance(news, wire.Loaded):
            _join(client, tenant, news.lease, news)
        else:
            _take(client, tenant, news)
    client.reply(wire.Done())


def _join(client: Caller, tenant: str, lease: int, news: PastLookup | wire.Loaded) -> None:
    if past := client.node.lookups.join(tenant, lease, news):
        _count(client, tenant, past.report.space.model, 0, 0, past.loaded_tokens)


def _take(client: Caller, tenant: str, outcome: wire.Outcome) -> None:
    savings, model = client.metrics.savings, outcome.model
    offered = max(0, outcome.hit_tokens - outcome.own_tokens)
    _count(client, tenant, model, outcome.prompt_tokens, offered, outcome.loaded_tokens, outcome.gpu_seconds)
    if outcome.first_token_seconds is not None:
        savings.count_first_token(tenant, model, outcome.first_token_seconds, outcome.source)
    if outcome.declined:
        savings.count_miss(tenant, model, outcome.declined)
    client.node.lookups.note_outcome(tenant, outcome)


def _count(
    client: Caller, tenant: str, model: str, prompt: int, offered: int, loaded: int, gpu_seconds: float = 0.0
) -> None:
    with client.node.storage.locked(urgent=True) as index:
        index.sizing.count(prompt, offered, loaded)
    client.metrics.savings.count_tokens(tenant, model, prompt, loaded, gpu_seconds)
