"""What a CacheCluster and its tenants say of themselves. An idle cache's status does not change."""

from datetime import datetime
from typing import Any

from kvcairn.protocol.admin_messages import NodeState, Usage, hit_rates, savings_of
from kvcairn.protocol.peer_messages import StopReport
from kvcairn.protocol.savings import Savings
from kvcairn.util.sizes import format_size, parse_size
from kvcairn_operator.builders import secrets
from kvcairn_operator.builders.cache import Blocked, DesiredCache, Tenant
from kvcairn_operator.decisions.diagnosis import Cause, faults_of, why_not_ready
from kvcairn_operator.decisions.members import Member, condition_of
from kvcairn_operator.decisions.plan import Step
from kvcairn_operator.resources.models import (
    ClusterStatus,
    Condition,
    Object,
    Saved,
    Sizing,
    Status,
    TenantStatus,
)

_MESSAGE_CHARS = 1000


def condition(kind: str, holds: bool, cause: Cause) -> Condition:
    return Condition(
        type=kind, status="True" if holds else "False", reason=cause[0], message=cause[1][:_MESSAGE_CHARS]
    )


def _readiness(cache: DesiredCache, ready: int, wanted: int, causes: list[Cause]) -> Condition:
    count = f"{ready} of {wanted} nodes are ready"
    if not (wanted or cache.node_local):
        return condition("Ready", True, ("ScaledToZero", "it has no nodes, and engines serve uncached"))
    if not wanted:
        return condition("Ready", False, ("NoMachines", "no machine matches podTemplate"))
    if ready >= wanted:
        return condition("Ready", True, ("Ready", count))
    return condition("Ready", False, causes[0] if causes else ("Starting", count))


def _used(usages: list[Usage], capacity: int) -> str | None:
    if not usages:
        return None
    # In whole MiB, or a probe's page would make it flicker.
    used = format_size(sum(usage.used_bytes for usage in usages) >> 20 << 20)
    return f"{used}/{format_size(capacity)}" if capacity else used


def _sizing(states: list[NodeState]) -> Sizing | None:
    if not (rates := [f"{rate:.0%}" for rate in hit_rates(states).values()]):
        return None
    half, current, double, quadruple = rates
    return Sizing(half=half, current=current, double=double, quadruple=quadruple)


def _states(members: list[Member]) -> list[NodeState]:
    return [member.state for member in members if member.state]


def _saved(savings: Savings) -> Saved:
    times = savings.first_token_hit, savings.first_token_miss
    return Saved(
        tokens=f"{savings.loaded_tokens:,.0f}",
        gpu_time=f"{savings.gpu_seconds:,.1f}s" if savings.gpu_seconds else None,
        first_token="/".join(f"{1000 * t:.0f}ms" if t else "-" for t in times) if any(times) else None,
    )


def _figures(members: list[Member]) -> dict[str, Any]:
    states = _states(members)
    largest = [max(state.tiers.values(), key=lambda tier: tier.capacity_bytes or 0) for state in states]
    savings = savings_of(states)
    return {
        "used": _used(largest, sum(tier.capacity_bytes or 0 for tier in largest)),
        "hit_rate": f"{savings.loaded_tokens / savings.prompt_tokens:.0%}" if savings.prompt_tokens else None,
        "saved": _saved(savings) if savings.prompt_tokens else None,
        "sizing": _sizing(states),
        "engines": len({engine for member in members for engine in member.engines}),
    }


def _why_stuck(ready: int, wanted: int, step: Step, causes: list[Cause]) -> list[Cause]:
    if causes and ready == wanted < step.replicas:
        way_out = "To go on without it, and lose what the others have no room for, set spec.surge: false"
        return [("UpdateStuck", f"the surge node cannot start: {causes[0][1].rstrip('.')}. {way_out}")]
    is_changing = step.reason in ("Updating", "ScalingIn") or (step.reason and ready)
    return [("UpdateStuck", why) for reason, why in causes if is_changing and reason != "MachineLost"]


def cluster_status(
    cache: DesiredCache,
    members: list[Member],
    wanted: int,
    step: Step,
    refusal: str,
    warnings: list[Cause],
    now: datetime,
) -> ClusterStatus:
    # A surge node does not make up for one that is down, whose disk may have what it lacks.
    ready = min(
        wanted, sum(member.ready and (cache.node_local or member.ordinal < wanted) for member in members)
    )
    causes = [cause for member in members if not member.ready and (cause := why_not_ready(member, now))]
    causes += [("PodRefused", refusal)] if refusal else []
    faults = [
        *_why_stuck(ready, wanted, step, causes),
        *(f for m in members for f in faults_of(m)),
        *warnings,
    ]
    return ClusterStatus(
        conditions=[
            _readiness(cache, ready, wanted, causes),
            condition("Progressing", bool(step.reason), (step.reason or "UpToDate", step.message)),
            condition("Degraded", bool(faults), faults[0] if faults else ("Healthy", "")),
        ],
        replicas=len(members),
        ready_replicas=ready,
        ready=f"{ready}/{wanted}",
        selector=cache.key.selector("node"),
        address=cache.key.address,
        connection_secret=cache.key.connection_secret(cache.key.namespace),
        **_figures(members),
    )


def blocked_status(resource: Object, members: list[Member], why: Blocked) -> ClusterStatus:
    """The nodes go on as they were. The change is not complete, so a wait for it must not end."""
    status, cause = ClusterStatus.model_validate(resource.get("status", {})), (why.reason, str(why))
    status.conditions = [
        condition("Ready", False, cause),
        condition("Progressing", True, cause),
        condition("Degraded", True, ("UpdateStuck", str(why))),
    ]
    return status.model_copy(update=_figures(members)) if _states(members) else status


def stop_event(stop_report: StopReport) -> tuple[str, str, bool]:
    """The Event for a node that has stopped: its reason, its message, and whether it is a warning."""
    message = f"{stop_report.name} has stopped. Sequences moved: {stop_report.moved}"
    if stop_report.on_disk:
        message += (
            f", kept on its disk: {stop_report.on_disk}, of those copied to peers: {stop_report.copied}"
        )
    message += f", lost: {stop_report.lost}" + (f" ({stop_report.why})" if stop_report.lost else "")
    return "SequencesLost" if stop_report.lost else "HandedOver", message, bool(stop_report.lost)


def tenant_status(
    cache: DesiredCache | None,
    tenant: Tenant,
    members: list[Member],
    secret: str | None,
    made: secrets.NodeFiles | None,
) -> TenantStatus:
    """A tenant's status.

    `secret` is that of its last status. Having one marks a tenant that has been let in, so it stays.
    """
    if not cache:
        cause = "NoSuchCache", "its cache is not in this namespace"
        return TenantStatus(conditions=[condition("Ready", False, cause)], connection_secret=secret)
    if tenant.name in cache.withheld:
        cause = "MemoryShared", "it is let in once no node lets engines reach all of its memory"
        return TenantStatus(conditions=[condition("Ready", False, cause)])
    if cache.named_tenants[tenant.name] is not tenant:
        cause = "NameTaken", f"another CacheTenant is the tenant {tenant.name} of this cache"
        return TenantStatus(conditions=[condition("Ready", False, cause)])
    states = _states(members)
    usages = [state.tenants[tenant.name] for state in states if tenant.name in state.tenant_names]
    known = bool(
        made and states and len(usages) == len(states) and tenant.name not in secrets.leaving(made.files)
    )
    own = secrets.credentials_in(made.files).get(tenant.name) if made else None
    cause = ("Ready", "")
    if made and tenant.name in made.bad_credentials:
        cause = (
            "BadCredentialSecret",
            f"{made.bad_credentials[tenant.name]}, so the credential stays as it was",
        )
    elif not known or (own and own.next):
        cause = "WaitingForNodes", "not every node has its credential yet"
    return TenantStatus(
        conditions=[condition("Ready", cause[0] == "Ready", cause)],
        connection_secret=cache.key.connection_secret(cache.key.namespace, tenant.name) if known else secret,
        used=_used(usages, parse_size(tenant.quota) if tenant.quota else 0),
    )


def stamped(status: Status, resource: Object, now: datetime) -> Object:
    """The status with its generation, and with each condition's time kept unless that has flipped."""
    status.observed_generation = resource["metadata"]["generation"]
    for new in status.conditions or []:
        old = condition_of(resource, new.type)
        new.observed_generation = status.observed_generation
        same = old.get("status") == new.status
        new.last_transition_time = old["lastTransitionTime"] if same else f"{now:%Y-%m-%dT%H:%M:%SZ}"
    return status.dump()
