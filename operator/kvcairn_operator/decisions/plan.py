"""The next step from the nodes that there are to those that are wanted, with the cache kept warm.

It follows from what can be seen now, so an operator that was killed picks up where it left off.
"""

from dataclasses import dataclass, field
from datetime import datetime, timedelta

from kvcairn.protocol.peer_messages import Hold
from kvcairn_operator.decisions.diagnosis import why_not_ready
from kvcairn_operator.decisions.members import Member, condition_of, storage_bytes
from kvcairn_operator.resources.models import ClusterSpec, DiskTier, Object
from kvcairn_operator.resources.names import NAMED_CLASS

# Longer than DNS answers are usually cached.
SETTLE = timedelta(seconds=60)


@dataclass
class Step:
    """What to do next with a cache's nodes."""

    replicas: int
    reason: str = ""  # Empty if there is nothing left to do.
    message: str = ""
    hand_over: list[Member] = field(default_factory=list)
    restart: list[Member] = field(default_factory=list)
    drop_volume: list[Member] = field(default_factory=list)


def _same_class(disk: DiskTier, member: Member) -> bool:
    assert member.claim
    if disk.storage_class_name:
        return bool(disk.storage_class_name == member.claim["spec"].get("storageClassName"))
    # Any will do, except one that was asked for by name and gave no volume.
    return member.has_volume or NAMED_CLASS not in member.claim["metadata"].get("annotations", {})


def requested(claim: Object) -> int:
    return storage_bytes(claim["spec"]["resources"]["requests"])


def could_grow(disk: DiskTier | None, member: Member) -> bool:
    """Whether the volume could grow, if its storage class allows it, which only an attempt shows."""
    if not (disk and member.claim and _same_class(disk, member)):
        return False
    return min(map(requested, member.claims)) < disk.bytes


def _needs_another_volume(disk: DiskTier | None, member: Member) -> bool:
    if not member.claim:
        return False
    if not disk or any("deletionTimestamp" in claim["metadata"] for claim in member.claims):
        return True
    return not _same_class(disk, member) or list(map(requested, member.claims)) != [disk.bytes] * disk.volumes


def _is_growing(claim: Object) -> bool:
    """Whether the volume is being expanded.

    A volume whose file system grows only when it is mounted again does not count.
    """
    if not (capacity := claim.get("status", {}).get("capacity")):
        return False
    return storage_bytes(capacity) < requested(claim) and not condition_of(claim, "FileSystemResizePending")


def _is_settled(member: Member, members: list[Member], now: datetime) -> bool:
    """Whether engines and peers have found it, and its copies are back.

    Only then is what is handed to it found too.
    """
    if not member.ready:
        return False
    others = [other for other in members if other.ready and other is not member]
    known = member.state and all(
        other.state
        and member.state.incarnation in other.state.reached_peers
        and other.engines <= member.engines
        and not other.state.balance.busy
        for other in others
    )
    return bool(known) or now >= member.ready_since + SETTLE


def _has_handed_over(member: Member, spec: ClusterSpec, now: datetime) -> bool:
    if not member.ready:
        return True
    if not member.leaving_since:
        return False
    return member.has_drained or now >= member.leaving_since + timedelta(seconds=spec.hand_over_seconds)


def _names(members: list[Member]) -> str:
    return ", ".join(member.name for member in members)


def _handing_over(members: list[Member]) -> str:
    progress = [member.state.progress for member in members if member.state]
    moved, total = sum(p.moved for p in progress), sum(p.sequences for p in progress)
    return f"{_names(members)} handing over" + (f": {moved} of {total} sequences" if total else "")


def _scale_in(
    spec: ClusterSpec, wanted: int, members: list[Member], leaving: list[Member], now: datetime
) -> Step:
    if not wanted or all(_has_handed_over(member, spec, now) for member in leaving):
        return Step(wanted, "ScalingIn", f"removing {_names(leaving)}", hand_over=leaving if wanted else [])
    hold = max(member.ordinal for member in leaving) + 1
    staying = [member for member in members if member not in leaving and member.ready]
    begun = any(member.leaving_since for member in leaving)
    if not begun and not (staying and all(_is_settled(member, members, now) for member in staying)):
        return Step(hold, "ScalingIn", f"waiting for a node to take over from {_names(leaving)}")
    return Step(hold, "ScalingIn", _handing_over(leaving), hand_over=leaving)


def _restart(spec: ClusterSpec, wanted: int, chosen: list[Member], new_volume: list[Member]) -> Step:
    keep = not spec.tiers.disk and spec.volume_retention == "Retain"
    return Step(
        wanted, "Updating", f"restarting {_names(chosen)}", new_volume, chosen, [] if keep else new_volume
    )


def _repair(spec: ClusterSpec, wanted: int, members: list[Member], revision: str) -> Step | None:
    """What is outdated and does not work anyway goes at once, so that a bad spec can be put right."""
    disk, broken = spec.tiers.disk, [m for m in members if not (m.ready or m.stopping)]
    # A volume is kept while its node may yet start, and hand it over.
    useless = [
        member
        for member in broken
        if _needs_another_volume(disk, member)
        and (not disk or not member.has_volume or (member.revision == revision and member.has_crashed))
    ]
    chosen = [member for member in broken if member.revision != revision or member in useless]
    return _restart(spec, wanted, chosen, useless) if chosen else None


def _update(
    spec: ClusterSpec, wanted: int, members: list[Member], outdated: list[Member], now: datetime
) -> Step:
    disk = spec.tiers.disk

    def wait(what: str) -> Step:
        return Step(wanted, "Updating", f"waiting for {what}", [m for m in outdated if m.leaving_since])

    # Kubernetes cannot give a running pod a volume, and keeps trying before it makes any pod with a higher
    # number. So where volumes are being added, the lowest goes first, and those that are missing must wait.
    diskless = [member for member in outdated if disk and len(member.claims) < disk.volumes]
    if not set(range(diskless[0].ordinal if diskless else wanted)) <= {member.ordinal for member in members}:
        return wait("a node to be made")
    if unsettled := [member for member in members if not _is_settled(member, members, now)]:
        return wait(f"{_names(unsettled)} to be ready and found by engines")
    member = (
        diskless[0] if diskless else max(outdated, key=lambda m: (m.leaving_since is not None, m.ordinal))
    )
    if not _needs_another_volume(disk, member):
        # On SIGTERM it flushes to its disk, and hands what it has in memory to its peers.
        growing = any(map(_is_growing, member.claims))
        return (
            wait(f"the volume of {member.name} to grow") if growing else _restart(spec, wanted, [member], [])
        )
    if _has_handed_over(member, spec, now):
        return _restart(spec, wanted, [member], [member])
    return Step(wanted, "Updating", _handing_over([member]), hand_over=[member])


def _fits(member: Member, others: list[Member], keeps_its_disk: bool) -> bool:
    room = sum(other.spare_bytes for other in others if other is not member)
    return member.bytes_to_hand_over(keeps_its_disk) <= room


def needs_surge(spec: ClusterSpec, members: list[Member], outdated: list[Member], now: datetime) -> bool:
    """Whether there is to be one node more than `replicas`, to take hand-overs."""
    staying = [member for member in members if member.ordinal < spec.replicas]
    surge = next((m for m in members if m.ordinal == spec.replicas and not m.stopping), None)
    to_restart, ready = [m for m in outdated if m.ready], [m for m in staying if m.ready]
    if not (spec.surge and spec.replicas):
        return False
    if any(member.lacks_room for member in staying) or (to_restart and (surge or spec.replicas == 1)):
        return True
    if len(ready) < spec.replicas:  # It stays until the node whose sequences it has is back.
        if not (surge and surge.ready):
            return False
        is_stuck = ready and any(why_not_ready(member, now) for member in staying if not member.ready)
        return not (is_stuck and _fits(surge, ready, keeps_its_disk=False))
    return not all(_fits(m, ready, not _needs_another_volume(spec.tiers.disk, m)) for m in to_restart)


def holds(step: Step, members: list[Member]) -> list[tuple[Member, Hold]]:
    """What to tell the nodes while some come or go."""
    if not (step.reason and any(member.stopping or member.leaving_since for member in members)):
        return [(m, Hold()) for m in members if m.state and step.reason in ("Updating", "ScalingIn")]

    def hold(member: Member) -> Hold:
        if not (member.state and member.lacks_room):
            return Hold()
        found = {m.ordinal for m in members if m.state and m.state.incarnation in member.state.reached_peers}
        is_coming = set(range(step.replicas)) - found - {m.ordinal for m in members if m.stopping}
        return Hold("coming" if is_coming else "none")

    return [(member, hold(member)) for member in members if member.state]


def next_step(spec: ClusterSpec, members: list[Member], revision: str | None, now: datetime) -> Step:
    """The next step towards the spec.

    `revision` is that of the StatefulSet's template, or None while Kubernetes has yet to work it out.
    """
    members = sorted(members, key=lambda member: member.ordinal)
    if revision is None:
        held = [member.ordinal + 1 for member in members if not member.stopping]
        leaving = [member for member in members if member.leaving_since]
        return Step(max([spec.replicas, *held]), "Updating", "waiting for the StatefulSet", leaving)
    staying = [member for member in members if member.ordinal < spec.replicas]
    outdated = [
        member
        for member in staying
        if member.revision != revision or _needs_another_volume(spec.tiers.disk, member)
    ]
    wanted = spec.replicas + needs_surge(spec, members, outdated, now)
    if leaving := [member for member in members if member.ordinal >= wanted and not member.stopping]:
        return _scale_in(spec, wanted, members, leaving, now)
    if repair := _repair(spec, wanted, members, revision):
        return repair
    if outdated := [member for member in outdated if not member.stopping]:
        return _update(spec, wanted, members, outdated, now)
    if len(members) != wanted or not all(member.ready for member in members):
        return Step(wanted, "WaitingForNodes", "nodes are starting or stopping")
    return Step(wanted)
