"""A cache node as the operator sees it: its pod, its volume, and what it says of itself."""

from dataclasses import dataclass, field
from datetime import datetime

from kvcairn.protocol.admin_messages import NodeState
from kvcairn.protocol.messages import EngineInfo
from kvcairn.protocol.peer_messages import HEADROOM
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import GROUP
from kvcairn_operator.resources.quantities import bytes_in

# When the operator asked a node to hand over. Being on the pod, it outlives the operator.
LEAVING_SINCE = f"{GROUP}/leaving-since"

Engines = dict[tuple[str, str], list[EngineInfo]]  # By tenant and pod.


def storage_bytes(resources: Object) -> int:
    return bytes_in(resources.get("storage", 0))


def condition_of(resource: Object, kind: str) -> Object:
    return next((c for c in resource.get("status", {}).get("conditions", []) if c["type"] == kind), {})


@dataclass
class Member:
    """One node: its pod, its volume, and what it says of itself."""

    pod: Object
    claim: Object | None = None
    state: NodeState | None = None
    error: str = ""  # Why there is no state, though the pod is ready.
    extra_claims: list[Object] = field(default_factory=list)

    @property
    def claims(self) -> list[Object]:
        return [self.claim, *self.extra_claims] if self.claim else []

    @property
    def name(self) -> str:
        return str(self.pod["metadata"]["name"])

    @property
    def ordinal(self) -> int:
        return int(self.name.rpartition("-")[2])

    @property
    def stopping(self) -> bool:
        """Whether it is stopping. The pod may have been listed just before that began."""
        return "deletionTimestamp" in self.pod["metadata"] or bool(
            self.state and self.state.progress.stopping
        )

    @property
    def answers_probes(self) -> bool:
        return condition_of(self.pod, "Ready").get("status") == "True"

    @property
    def ready(self) -> bool:
        return self.answers_probes and not self.stopping

    @property
    def ready_since(self) -> datetime:
        return datetime.fromisoformat(condition_of(self.pod, "Ready")["lastTransitionTime"])

    @property
    def leaving_since(self) -> datetime | None:
        since = self.pod["metadata"].get("annotations", {}).get(LEAVING_SINCE)
        return datetime.fromisoformat(since) if since else None

    @property
    def revision(self) -> str | None:
        labels: dict[str, str] = self.pod["metadata"]["labels"]
        return labels.get("controller-revision-hash")

    @property
    def has_volume(self) -> bool:
        return {claim.get("status", {}).get("phase") for claim in self.claims} == {"Bound"}

    @property
    def has_drained(self) -> bool:
        return bool(self.state and self.state.progress.is_final)

    @property
    def lacks_room(self) -> bool:
        """Whether it is stopping, and its hand-over has found no room."""
        return bool(self.stopping and self.state and self.state.progress.lacks_room)

    @property
    def spare_bytes(self) -> int:
        """The bytes that it can take in a hand-over."""
        if not (self.state and self.ready):
            return 0
        capacity = max(tier.capacity_bytes or 0 for tier in self.state.tiers.values())
        return max(0, self.state.balance.spare_bytes - int(HEADROOM * capacity))

    def bytes_to_hand_over(self, keeps_its_disk: bool) -> int:
        tiers = self.state.tiers if self.state else {}
        used = {name: tier.used_bytes for name, tier in tiers.items()}
        return max(used.get("host", 0), used.get("device", 0)) + (
            0 if keeps_its_disk else used.get("disk", 0)
        )

    @property
    def has_crashed(self) -> bool:
        return any(each["restartCount"] for each in self.pod["status"].get("containerStatuses", []))

    @property
    def lost(self) -> bool:
        """Whether its machine is gone, so that no kubelet will ever confirm that it has stopped."""
        evicted = condition_of(self.pod, "DisruptionTarget").get("reason") == "DeletionByTaintManager"
        return self.stopping and evicted and not self.answers_probes

    @property
    def engines(self) -> set[str]:
        return {seen.engine.id for seen in self.state.engines} if self.state else set()


def engines_of(members: list[Member]) -> Engines:
    """Each once, though it announces itself to every node."""
    found: Engines = {}
    for seen in {e.engine.id: e for m in members if m.state for e in m.state.engines}.values():
        found.setdefault((seen.tenant, seen.engine.pod), []).append(seen.engine)
    return found
