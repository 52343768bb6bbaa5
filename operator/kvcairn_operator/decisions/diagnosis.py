"""Why a node is not ready, or not well, in words for its owner."""

from collections.abc import Iterable
from datetime import datetime, timedelta

from kvcairn_operator.builders.pods import GPU
from kvcairn_operator.decisions.members import Member, condition_of

_TIME_FOR_A_VOLUME = timedelta(seconds=20)
Cause = tuple[str, str]  # A reason and a message.


def _why_unscheduled(member: Member, now: datetime) -> Cause | None:
    scheduled = condition_of(member.pod, "PodScheduled")
    if scheduled.get("reason") != "Unschedulable":
        return None
    why = scheduled.get("message", "")
    if member.claim and "unbound" in why:
        if now < datetime.fromisoformat(member.claim["metadata"]["creationTimestamp"]) + _TIME_FOR_A_VOLUME:
            return None
        named = member.claim["spec"].get("storageClassName")
        lack = (
            f"the storage class {named} has given it none" if named else "there is no default storage class"
        )
        return "NoVolume", f"{member.name} waits for a volume: {lack}"
    return "NoGpuAvailable" if GPU in why else "Unschedulable", f"{member.name} has no machine: {why}"


def why_not_ready(member: Member, now: datetime) -> Cause | None:
    """Why a node is not ready, if it is more than that it is still starting."""
    status = member.pod.get("status", {})
    if cause := _why_unscheduled(member, now):
        return cause
    for container in (*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])):
        state, waiting = container["state"], container["state"].get("waiting", {})
        if waiting.get("reason", "").startswith(("ErrImage", "ImagePull", "InvalidImage")):
            # Not in Kubernetes' words, which change with every attempt.
            return "ImageUnavailable", f"{member.name} cannot pull {container['image']}"
        if waiting.get("reason", "").startswith("CreateContainer"):
            return "NodeFailing", f"{member.name} cannot start: {waiting.get('message', '')}"
        ended = state.get("terminated") or container.get("lastState", {}).get("terminated", {})
        if ended.get("exitCode") and not container["ready"]:
            lines = ended.get("message", "").strip().splitlines()
            how = ended.get("reason", "Error")
            said = how if how == "OOMKilled" or not lines else lines[-1]
            reason = "NoWorkingGpu" if "--device-memory" in said else "NodeFailing"
            return reason, f"{member.name} stopped: {said.removeprefix('kvcairn: ')}"
    if not member.ready and any(container["ready"] for container in status.get("containerStatuses", [])):
        return None if member.stopping else ("MachineLost", f"the machine of {member.name} does not answer")
    return None


def faults_of(member: Member) -> Iterable[Cause]:
    if member.error and member.ready:
        yield "NodeUnreachable", f"the operator cannot reach {member.name}: {member.error}"
    if state := member.state:
        if not state.disk_healthy:
            yield "DiskFailing", f"the disk of {member.name} fails or hangs"
        if state.redis and not state.redis.up:
            yield "RedisDown", f"{member.name} cannot use Redis: {state.redis.error}"
        if state.s3 and state.s3.error:
            yield "S3Down", f"{member.name} cannot use S3: {state.s3.error}"
        if state.progress.state != "serving" and member.ready and not member.leaving_since:
            yield (
                "NodeDrained",
                f"{member.name} takes no writes until `kubectl kvcairn drain --cancel {member.name}`",
            )
