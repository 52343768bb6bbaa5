"""Carrying out the plan for a cache whose nodes are a StatefulSet."""

from datetime import datetime

from kvcairn.util.sizes import format_size
from kvcairn_operator.builders import nodes
from kvcairn_operator.builders.cache import DesiredCache
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.controller.calls import Calls
from kvcairn_operator.decisions import plan
from kvcairn_operator.decisions.members import LEAVING_SINCE, Member, storage_bytes
from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.resources.models import Object


def _volumes(templates: list[Object]) -> list[tuple[int, str | None]]:
    specs = [template["spec"] for template in templates]
    return [(storage_bytes(spec["resources"]["requests"]), spec.get("storageClassName")) for spec in specs]


class NodePool:
    """One pass over the StatefulSet of a cache's nodes."""

    def __init__(
        self, api: Api, calls: Calls, cache: DesiredCache, resource: Object, files: Files, now: datetime
    ) -> None:
        self._api, self._calls = api, calls
        self._cache, self._resource, self._files, self._now = cache, resource, files, now

    def advance(self, live: Object | None, members: list[Member]) -> plan.Step:
        api, spec = self._api, self._cache.spec
        self._replace_lost(members)
        templates = live["spec"].get("volumeClaimTemplates", []) if live else []
        if live and _volumes(templates) != _volumes(nodes.claim_templates(self._cache)):
            staying = [member for member in members if member.ordinal < spec.replicas]
            if (
                len(templates) < len(nodes.claim_templates(self._cache))
                and sum(member.ready for member in members) == sum(m.ready for m in staying) == spec.replicas
                and plan.needs_surge(spec, members, staying, self._now)
            ):
                # Under the new StatefulSet, the surge node could not be made before the others had gone.
                if live["spec"]["replicas"] == spec.replicas:
                    api.patch(live, {"spec": {"replicas": spec.replicas + 1}})
                return plan.Step(spec.replicas + 1, "Updating", "waiting for a surge node")
            # They cannot be changed, so a new StatefulSet adopts the pods.
            api.delete(live, propagationPolicy="Orphan")
        elif not (live and "deletionTimestamp" in live["metadata"]):
            return self._step(live, members)
        return plan.next_step(spec, members, None, self._now)

    def hold_steady(self, live: Object, members: list[Member]) -> None:
        """Look after the nodes that there are.

        While the spec cannot be followed, machines are still lost and drained. A surge node then stays.
        """
        self._replace_lost(members)
        spec, replicas = self._cache.spec, live["spec"]["replicas"]
        if spec.surge and replicas == spec.replicas and any(member.lacks_room for member in members):
            self._api.patch(live, {"spec": {"replicas": (replicas := replicas + 1)}})
        if any(member.stopping for member in members):
            self._calls.hold(plan.holds(plan.Step(replicas, "WaitingForNodes"), members))

    def _replace_lost(self, members: list[Member]) -> None:
        for member in members:
            if member.lost:
                self._api.delete(member.pod, gracePeriodSeconds=0)
                self._api.event(self._resource, "MachineLost", f"replacing {member.name}", warning=True)

    def _apply(self, live: Object | None, replicas: int) -> Object:
        return self._api.apply(nodes.stateful_set(self._cache, self._files, replicas), live)

    def _step(self, live: Object | None, members: list[Member]) -> plan.Step:
        spec = self._cache.spec
        # First the template, as it decides which pods are outdated.
        replicas = (
            live["spec"]["replicas"] if live else plan.next_step(spec, members, None, self._now).replicas
        )
        live = self._apply(live, replicas)
        status = live.get("status", {})
        current = status.get("observedGeneration") == live["metadata"]["generation"]
        for member in members:
            self._grow_volume(member)
        step = plan.next_step(spec, members, status.get("updateRevision") if current else None, self._now)
        self._calls.hold(plan.holds(step, members))
        for member in members:
            self._set_leaving(member, member in step.hand_over)
        for claim in (claim for member in step.drop_volume for claim in member.claims):
            self._api.delete(claim)  # It stays for as long as its pod does.
        for member in step.restart:
            self._api.delete(member.pod)
            self._api.event(self._resource, "Restarting", f"restarting {member.name}")
        for member in step.hand_over:
            if (
                member.ordinal >= replicas == step.replicas
            ):  # Kubernetes may be stuck on a pod with no volume.
                self._api.delete(member.pod)
        if spec.replicas and not step.reason and spec.volume_retention == "Delete":
            self._drop_unused_volumes(members)
        if step.replicas != replicas and current:
            self._apply(live, step.replicas)
            why = ", with a surge node" if step.replicas == spec.replicas + 1 > replicas else ""
            self._api.event(self._resource, "Scaling", f"from {replicas} to {step.replicas} nodes{why}")
            held = sum(member.bytes_to_hand_over(keeps_its_disk=False) for member in members)
            if not (step.replicas or spec.tiers.disk) and held:
                message = f"no node is left to take over the {format_size(held)} in memory"
                self._api.event(self._resource, "SequencesLost", message, warning=True)
        return step

    def _drop_unused_volumes(self, members: list[Member]) -> None:
        """Delete the volumes of nodes that are gone.

        Replacing the StatefulSet leaves some with no owner. Those that an earlier cache retained stay.
        """
        key, born = self._cache.key, self._resource["metadata"]["creationTimestamp"]
        used = {claim["metadata"]["name"] for member in members for claim in member.claims}
        for claim in self._api.each("PersistentVolumeClaim", key.namespace, key.selector("node")):
            metadata = claim["metadata"]
            if (
                metadata["name"] not in used
                and metadata["creationTimestamp"] >= born
                and "deletionTimestamp" not in metadata
            ):
                self._api.delete(claim)

    def _grow_volume(self, member: Member) -> None:
        disk = self._cache.spec.tiers.disk
        if disk and member.claim and plan.could_grow(disk, member) and not member.leaving_since:
            larger = {"spec": {"resources": {"requests": {"storage": disk.size}}}}
            try:
                member.claim, *member.extra_claims = [
                    self._api.patch(claim, larger) if plan.requested(claim) < disk.bytes else claim
                    for claim in member.claims
                ]
            except ApiError as error:
                if error.code not in (403, 422):  # Its class cannot expand, so the plan replaces it.
                    raise

    def _set_leaving(self, member: Member, leaving: bool) -> None:
        def mark(value: str | None) -> None:
            self._api.patch(member.pod, {"metadata": {"annotations": {LEAVING_SINCE: value}}})

        if not member.ready:
            return
        if leaving and not member.leaving_since:
            mark(self._now.isoformat())
            self._api.event(self._resource, "HandingOver", f"{member.name} hands its sequences to its peers")
        if leaving and member.state and member.state.progress.state != "draining" and not member.has_drained:
            self._calls.hand_over(member)
        if not leaving and member.leaving_since and self._calls.take_writes_again(member):
            mark(None)
