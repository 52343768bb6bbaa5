"""`kvcairn status`"""

from collections import Counter
from typing import Any

from kvcairn.protocol.admin_messages import ModelUsage, NodeState, Usage, hit_rates, savings_of
from kvcairn.util.sizes import format_size
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, reach
from kvcairn_cli.admin.views import misses, savings
from kvcairn_cli.common.options import CaFile, CredentialFile
from kvcairn_cli.common.output import AsJson, print_json, printable, table, unreachable

_MISSES_SHOWN = 5
_WORTH_GROWING = 0.05  # Of all prompt tokens.


def fill(usage: Usage | None) -> str:
    if usage is None:
        return "-"
    used = format_size(usage.used_bytes)
    return used if usage.capacity_bytes is None else f"{used}/{format_size(usage.capacity_bytes)}"


def engines_of(states: dict[str, NodeState]) -> list[dict[str, Any]]:
    """Each once, though every node sees it."""
    seen = {e.engine.id: e for state in states.values() for e in state.engines}
    return [
        {
            "engine": e.engine.name,
            "pod": e.engine.pod,
            "tenant": e.tenant,
            "version": e.engine.version,
            "level": e.engine.level,
            "why": e.engine.why,
            "spaces": e.engine.spaces,
        }
        for e in sorted(seen.values(), key=lambda e: (e.tenant, e.engine.pod, e.engine.name))
    ]


def models_of(states: dict[str, NodeState]) -> list[ModelUsage]:
    sizes = Counter[tuple[str, str]]()
    for usage in (usage for state in states.values() for usage in state.models):
        sizes[usage.tenant, usage.model] += usage.used_bytes
    return [ModelUsage(*names, size) for names, size in sizes.most_common()]


def model_rows(states: dict[str, NodeState]) -> list[list[str]]:
    return [[usage.model, usage.tenant, format_size(usage.used_bytes)] for usage in models_of(states)]


def tenant_rows(states: dict[str, NodeState]) -> list[list[str]]:
    return [[name, fill(usage), format_size(usage.pinned_bytes)] for name, usage in _tenants(states).items()]


def sizing_advice(states: dict[str, NodeState]) -> str:
    if not (rates := hit_rates(states.values())):
        return ""
    others = ", ".join(f"{rate:.0%} at {times}x" for times, rate in rates.items() if times != 1)
    if max(rates.values()) - rates[1] >= _WORTH_GROWING:
        advice = "More room would help."
    else:
        advice = "More room would gain little so far."
    return (
        f"Lately {rates[1]:.0%} of prompt tokens were loaded. "
        f"With another capacity it would be about {others}. {advice}"
    )


def _tenants(states: dict[str, NodeState]) -> dict[str, Usage]:
    totals: dict[str, Usage] = {}
    for state in states.values():
        for name, usage in state.tenants.items():
            total = totals.setdefault(name, Usage(0, None))
            total.used_bytes += usage.used_bytes
            total.pinned_bytes += usage.pinned_bytes
            if usage.capacity_bytes is not None:
                total.capacity_bytes = (total.capacity_bytes or 0) + usage.capacity_bytes
    return totals


def _s3_lines(states: dict[str, NodeState]) -> list[str]:
    """All nodes share it, so it has a line of its own and no column."""
    tiers = {address: state.s3 for address, state in states.items() if state.s3}
    fullest = sorted(tiers.values(), key=lambda s3: s3.usage.used_bytes)
    sizes = {s3.url: f"S3 tier {s3.url}: {fill(s3.usage)}" for s3 in fullest}
    errors = [f"{address} cannot use S3: {s3.error}" for address, s3 in tiers.items() if s3.error]
    return list(map(printable, [*sizes.values(), *errors]))


def _node_row(address: str, state: NodeState) -> list[object]:
    return [
        address,
        state.progress.state,
        state.zone or "-",
        fill(state.tiers.get("device")),
        fill(state.tiers["host"]),
        fill(state.tiers.get("disk")) + ("" if state.disk_healthy else " failing"),
        "-" if state.redis is None else "up" if state.redis.up else "down",
        state.pages,
        state.checkpoints,
        f"{savings_of([state]).loaded_tokens:,}",
        state.version,
    ]


def _engine_row(engine: dict[str, Any]) -> list[object]:
    spaces = ", ".join(f"{space.model} ({space.digest.hex()[:8]})" for space in engine["spaces"][:2])
    level = engine["level"] + (f": {engine['why']}" if engine["why"] else "")
    return [engine["engine"], engine["pod"], engine["tenant"], engine["version"], spaces or "-", level]


def status(
    cache: CacheAddress = DEFAULT_CACHE,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show what the cache saves, its nodes, models, tenants and misses, and the connected engines."""
    with reach(cache, credential_file, ca_file, read_only=True) as remote:
        states, errors = remote.states(models=True), remote.errors
        answering = [peer for peer in remote.cluster.peers() if str(peer.address) in states]
        recent = misses.recent(remote, _MISSES_SHOWN, answering)
    engines = engines_of(states)
    if as_json:
        print_json(
            {
                "savings": savings.as_object(states.values()),
                "cache": remote.name,
                "nodes": states,
                "unreachable": errors,
                "models": models_of(states),
                "tenants": _tenants(states),
                "engines": engines,
                "misses": recent,
                "sizing": hit_rates(states.values()),
            }
        )
        return
    headings = "NODE STATE ZONE DEVICE HOST DISK REDIS PAGES CHECKPOINTS LOADED VERSION"
    nodes = table(headings, [_node_row(*node) for node in states.items()])
    causes = ", ".join(f"{count:,} {cause}" for cause, count in misses.by_cause(states.values()))
    parts = [
        savings.in_words(states.values()),
        "\n".join([printable(f"Cache {remote.name}"), nodes, *_s3_lines(states), *unreachable(errors)]),
        table("MODEL TENANT STORED", models) if (models := model_rows(states)) else "",
        table("TENANT USED/QUOTA PINNED", tenant_rows(states)),
        printable(f"Misses {savings.WINDOW}: {causes}") if causes else "",
        table(misses.HEADINGS, list(map(misses.row, recent))) if recent else "",
        sizing_advice(states),
        table("ENGINE POD TENANT VERSION SPACE LEVEL", list(map(_engine_row, engines)))
        if engines
        else "No engine is connected.",
    ]
    print("\n\n".join(filter(None, parts)))
