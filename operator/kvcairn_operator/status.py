"""What a CacheCluster and its tenants say of themselves. An idle cache's status does not change."""

from datetime import datetime

from kvcairn._admin import NodeState, Usage, hit_rates
from kvcairn._sizes import format_size
from kvcairn_operator.builders.cache import Blocked, Cache, Tenant
from kvcairn_operator.diagnosis import Cause, faults_of, why_not_ready
from kvcairn_operator.members import Member, condition_of
from kvcairn_operator.models import ClusterStatus, Condition, Object, Sizing, Status, TenantStatus
from kvcairn_operator.plan import Step

_MESSAGE_CHARS = 1000


def condition(kind: str, holds: bool, cause: Cause) -> Condition:
    return Condition(
        type=kind, status="True" if holds else "False", reason=cause[0], message=cause[1][:_MESSAGE_CHARS]
    )


def _readiness(ready: int, wanted: int, causes: list[Cause]) -> Condition:
    count = f"{ready} of {wanted} nodes are ready"
    if not wanted:
        return condition("Ready", False, ("NoMachines", "no machine matches podTemplate"))
    if ready >= wanted:
        return condition("Ready", True, ("Ready", count))
    return condition("Ready", False, causes[0] if causes else ("Starting", count))


def _used(usages: list[Usage]) -> str | None:
    if not usages:
        return None
    # In whole MiB, or a probe's page would make it flicker.
    used = format_size(sum(usage.used_bytes for usage in usages) >> 20 << 20)
    capacity = sum(usage.capacity_bytes or 0 for usage in usages)
    return f"{used}/{format_size(capacity)}" if capacity else used


def _sizing(states: list[NodeState]) -> Sizing | None:
    if not (rates := [f"{rate:.0%}" for rate in hit_rates(states).values()]):
        return None
    half, current, double, quadruple = rates
    return Sizing(half=half, current=current, double=double, quadruple=quadruple)


def _states(members: list[Member]) -> list[NodeState]:
    return [member.state for member in members if member.state]


def cluster_status(
    cache: Cache,
    members: list[Member],
    wanted: int,
    step: Step,
    refusal: str,
    warnings: list[Cause],
    now: datetime,
) -> ClusterStatus:
    states, ready = _states(members), min(wanted, sum(member.ready for member in members))
    asked, found = (sum(state.counters[name] for state in states) for name in ("asked_tokens", "hit_tokens"))
    causes = [cause for member in members if not member.ready and (cause := why_not_ready(member, now))]
    causes += [("PodRefused", refusal)] if refusal else []
    if causes and ready == wanted < step.replicas:
        alone = f"To update without a hand-over, delete {cache.key.name}-0"
        warnings = [
            ("UpdateStuck", f"the update's second node cannot start. {alone}. {causes[0][1]}"),
            *warnings,
        ]
    faults = [*warnings, *(fault for member in members for fault in faults_of(member))]
    return ClusterStatus(
        conditions=[
            _readiness(ready, wanted, causes),
            condition("Progressing", bool(step.reason), (step.reason or "UpToDate", step.message)),
            condition("Degraded", bool(faults), faults[0] if faults else ("Healthy", "")),
        ],
        replicas=len(members),
        ready_replicas=ready,
        ready=f"{ready}/{wanted}",
        selector=cache.key.selector("node"),
        address=cache.key.address,
        connection_secret=cache.key.connection_secret(cache.key.namespace),
        used=_used(
            [max(state.tiers.values(), key=lambda tier: tier.capacity_bytes or 0) for state in states]
        ),
        hit_rate=f"{found / asked:.0%}" if asked else None,
        sizing=_sizing(states),
        engines=len({engine for member in members for engine in member.engines}),
    )


def blocked_status(resource: Object, why: Blocked) -> ClusterStatus:
    """The nodes go on as they were, so the last figures stand."""
    status, cause = ClusterStatus.model_validate(resource.get("status", {})), (why.reason, str(why))
    status.conditions = [condition("Ready", False, cause), condition("Progressing", False, cause)]
    return status


def tenant_status(
    cache: Cache | None, tenant: Tenant, members: list[Member], secret: str | None, is_barred: bool
) -> TenantStatus:
    """`secret` is that of its last status. Having one marks a tenant that has been let in, so it stays."""
    if not cache:
        cause = "NoSuchCache", "its cache is not in this namespace"
        return TenantStatus(conditions=[condition("Ready", False, cause)], connection_secret=secret)
    if tenant.name not in [served.name for served in cache.tenants]:
        cause = "NodeLocal", "a NodeLocal cache has only the default tenant, as engines map all its memory"
        return TenantStatus(conditions=[condition("Ready", False, cause)])
    states = _states(members)
    usages = [state.tenants[tenant.name] for state in states if tenant.name in state.roster]
    known = bool(states) and len(usages) == len(states) and not is_barred
    cause = ("Ready", "") if known else ("WaitingForNodes", "not every node has its credential yet")
    return TenantStatus(
        conditions=[condition("Ready", known, cause)],
        connection_secret=cache.key.connection_secret(cache.key.namespace, tenant.name) if known else secret,
        used=_used(usages),
    )


def stamped(status: Status, resource: Object, now: datetime) -> Object:
    """With its generation, and with each condition's time kept unless that has flipped."""
    status.observed_generation = resource["metadata"]["generation"]
    for new in status.conditions or []:
        old = condition_of(resource, new.type)
        new.observed_generation = status.observed_generation
        same = old.get("status") == new.status
        new.last_transition_time = old["lastTransitionTime"] if same else f"{now:%Y-%m-%dT%H:%M:%SZ}"
    return status.dump()
