"""`kvcairn doctor`"""

import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Literal, NamedTuple

import typer

from kvcairn.interfaces.admin import Peer
from kvcairn.model.identity import without_revision
from kvcairn.protocol.admin_messages import NodeState, Probe
from kvcairn.protocol.messages import Done
from kvcairn.util.sizes import format_size
from kvcairn_cli.admin.remote import DEFAULT_CACHE, KUBECTL, CacheAddress, reach
from kvcairn_cli.admin.status import engines_of
from kvcairn_cli.admin.views.spaces import differences
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure
from kvcairn_cli.common.output import AsJson, print_json, printable
from kvcairn_kernels import tls
from kvcairn_node.observe import probes

CLOCK_SECONDS = 5
CERTIFICATE_DAYS = 14


class Finding(NamedTuple):
    """One thing that the doctor has found."""

    level: Literal["ok", "warning", "error"]
    about: str
    text: str


def _try_node(peer: Peer, read_only: bool) -> Iterator[Finding]:
    address = str(peer.address)
    try:
        if read_only:  # The node then tries itself.
            peer.ask(Probe(), Done, 5 * probes.TIMEOUT_SECONDS)
        else:
            probes.check_ready(peer)
        yield Finding("ok", address, "stores, finds and loads a page")
        with peer.connection() as connection:
            days = tls.days_valid(connection.socket)
    except (probes.Unhealthy, OSError) as error:
        yield Finding("error", address, f"a trial store and load failed: {error}")
        return
    if days < CERTIFICATE_DAYS:
        yield Finding("warning", address, f"its certificate expires in {days:.0f} days; replace its files")


def _check_node(address: str, state: NodeState, nodes: int, now: float) -> Iterator[Finding]:
    redis, s3 = state.redis, state.s3
    errors = [
        (not state.disk_healthy, "its disk fails or hangs; see its log"),
        (
            redis and (redis.error or not redis.up),
            redis and f"it cannot use Redis at {redis.url}: {redis.error}",
        ),
        (s3 and s3.error, s3 and f"it cannot use S3 at {s3.url}: {s3.error}"),
        (state.rules.error, f"it cannot write a purge rule to its disk: {state.rules.error}"),
        *((True, f"it cannot use {why}") for why in state.refused_files),
        *((True, f"it cannot reach its peer {peer}") for peer in state.unreachable_peers),
    ]
    damage = sum(state.errors.get(kind, 0) for kind in ("checksum", "disk_read", "header"))
    warnings = [
        (state.progress.state != "serving", f"it is {state.progress.state}, and takes no writes"),
        *((True, f"it has lately refused clients: {why}") for why in state.limits_met),
        (
            (redis or s3) and state.rules.awaits_operator,
            "it leaves the shared tier alone until the operator has given it the purge rules",
        ),
        (damage, f"it has dropped damaged entries {damage:.0f} times; check its memory and disk"),
        (state.errors.get("unauthorized"), "it has refused clients with a wrong credential or none"),
        (
            abs(state.time - now) > CLOCK_SECONDS,
            f"its clock is {state.time - now:+.0f} s from this one, and so are the times that it shows",
        ),
        (
            not (state.loopback_only or state.credentials),
            "anyone who reaches it can read and purge; give it --tenants",
        ),
        (
            not (state.loopback_only or state.tls),
            "it lets clients in unencrypted; give it --tls-cert, or its CacheCluster spec.tls",
        ),
        (nodes > 1 and not state.peers, "it has no --peers, so SIGTERM cannot hand its sequences over"),
        (nodes > 16 and not redis, "past 16 nodes, lookups need the directory; give it --redis"),
        (
            redis and redis.eviction_policy and not redis.eviction_policy.startswith("allkeys"),
            "Redis will not evict old pages when it is full; set maxmemory-policy to allkeys-lru",
        ),
        (
            redis and redis.lacks_shares,
            "Redis does not tell its size, so tenants have no shares there; add ?maxmemory=SIZE to its URL",
        ),
    ]
    yield from (Finding("error", address, str(text)) for found, text in errors if found)
    yield from (Finding("warning", address, text) for found, text in warnings if found)


def _s3_setting(state: NodeState) -> str:
    return f"{state.s3.url} of {format_size(state.s3.usage.capacity_bytes or 0)}" if state.s3 else "none"


def _check_together(states: dict[str, NodeState]) -> Iterator[Finding]:
    for what, values in [
        ("versions", {state.version for state in states.values()}),
        ("Redis servers", {state.redis.url if state.redis else "none" for state in states.values()}),
        ("S3 tiers", {_s3_setting(state) for state in states.values()}),
    ]:
        if len(values) > 1:
            yield Finding(
                "warning", "cluster", f"the nodes have different {what}: {', '.join(sorted(values))}"
            )
    by_model = defaultdict(list)
    for engine in engines_of(states):
        if engine["level"] not in ("exact", "pages"):  # The highest of vLLM and of SGLang.
            text = f"the engine in {engine['pod']} has fallen back to {engine['level']}: {engine['why']}"
            yield Finding("error" if engine["level"] == "uncached" else "warning", engine["engine"], text)
        for space in engine["spaces"][:1]:
            by_model[engine["tenant"], without_revision(space.model)].append(space)
    for (_, model), (first, *others) in by_model.items():
        fields = {name for other in others for name in differences(first, other)} - {"salt", "adapter"}
        if fields and model != "local":
            yield Finding(
                "warning", model, f"its engines share nothing, as they differ in {', '.join(sorted(fields))}"
            )


def _check_cache_cluster() -> Iterator[Finding]:
    """Findings from the CacheCluster's conditions, since a node that is missing cannot say so itself."""
    if (kubectl := KUBECTL.get()) and (key := kubectl.reached):
        conditions = kubectl.get("cachecluster", key.name).get("status", {}).get("conditions", [])
        if not any(condition["type"] == "Ready" for condition in conditions):
            yield Finding("error", key.name, "it has no status; is the operator running?")
        for condition in conditions:
            if (condition["status"] == "True") != (condition["type"] == "Ready"):
                text = f"{condition['reason']}: {condition['message']}"
                is_error = condition["type"] in ("Ready", "Degraded")
                yield Finding("error" if is_error else "warning", key.name, text)


def doctor(
    cache: CacheAddress = DEFAULT_CACHE,
    as_json: AsJson = False,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Try each node, and say what is wrong and how to fix it. Exits with 1 on an error."""
    findings: list[Finding] = []
    with reach(cache, credential_file, ca_file, read_only=True) as remote:
        try:
            states = remote.states()
        except Failure:
            states = {}
        now = time.time()
        findings += [
            Finding("error", address, f"cannot be used: {why}") for address, why in remote.errors.items()
        ]
        for peer in remote.cluster.all_peers():
            if state := states.get(str(peer.address)):
                findings += [
                    *_try_node(peer, state.read_only),
                    *_check_node(str(peer.address), state, len(states), now),
                ]
    findings += [*_check_together(states), *_check_cache_cluster()]
    healthy = all(finding.level != "error" for finding in findings)
    if as_json:
        print_json({"healthy": healthy, "findings": [finding._asdict() for finding in findings]})
    else:
        for finding in findings:
            print(printable(f"{finding.level:8} {finding.about}: {finding.text}"))
    if not healthy:
        raise typer.Exit(1)
