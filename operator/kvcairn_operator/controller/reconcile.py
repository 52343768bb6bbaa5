"""One pass over one CacheCluster: make what is wanted, take the next step, and report."""

import contextlib
from dataclasses import replace
from datetime import UTC, datetime

from pydantic import ValidationError

from kvcairn.protocol.admin_messages import hit_rates
from kvcairn_operator.builders import nodes, overlap, secrets
from kvcairn_operator.builders.cache import Blocked, DesiredCache, Tenant, digest
from kvcairn_operator.builders.pods import (
    DISK_VOLUMES,
    check_all_is_used,
    check_tenants,
    shares_all_memory,
    uses_nixl,
)
from kvcairn_operator.controller.calls import Calls
from kvcairn_operator.controller.children import Children
from kvcairn_operator.controller.connections import Connections, Sent, hasten
from kvcairn_operator.controller.pool import NodePool
from kvcairn_operator.controller.purge_rules import PurgeRuleStore
from kvcairn_operator.decisions import status
from kvcairn_operator.decisions.diagnosis import Cause
from kvcairn_operator.decisions.members import Engines, Member, condition_of, engines_of
from kvcairn_operator.decisions.plan import Step
from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.resources.models import ClusterSpec, ClusterStatus, Object, Status
from kvcairn_operator.resources.names import DEFAULT_TENANT, Key
from kvcairn_operator.resources.settings import Settings

_BUSY_SECONDS, _OVERLAP_SECONDS = 1.0, 3.0
_UNREMARKABLE = ("Starting", "Healthy", "UpToDate", "WaitingForNodes", "Updating", "ScalingIn")
_WELL = ("Ready", "ScaledToZero")


class Reconciler:
    """Brings each CacheCluster a step nearer to its spec."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        # For the webhook, the metrics and the check on engine pods.
        self.ready: dict[Key, bool] = {}
        self.hit_rates: dict[Key, dict[float, float]] = {}
        self.caches: dict[Key, DesiredCache] = {}
        self.engines: dict[Key, Engines] = {}
        self.degraded: dict[Key, str] = {}
        # From the check on engine pods.
        self.engine_faults: dict[Key, list[Cause]] = {}
        self.inherited_faults: dict[Key, Cause] = {}  # What the last leader found, until it has looked.
        self.engine_tolerations: dict[Key, list[Object]] = {}
        self._rule_stores: dict[Key, PurgeRuleStore] = {}
        self._files: dict[Key, secrets.NodeFiles] = {}  # Of the last pass.
        self._sent: dict[Key, Sent] = {}
        self._stop_reports: dict[Key, set[str]] = {}  # Those that have their Event, by incarnation.

    def reconcile(self, key: Key) -> float | None:
        """Make one pass over a cache.

        Returns the seconds until the next pass, if it is to come before the next resync.
        """
        api, now = self._api, datetime.now(UTC)
        resource = api.get("CacheCluster", *key)
        declared = [t for t in api.each("CacheTenant", key.namespace) if t["spec"]["cache"] == key.name]
        tenants = list(map(Tenant.of, declared))
        cache, members, states = None, list[Member](), list[Status]()
        if resource and "deletionTimestamp" not in resource["metadata"]:
            last = condition_of(resource, "Degraded")
            if key not in self.caches and last.get("reason", "").startswith("Engines"):
                self.inherited_faults[key] = last["reason"], last["message"]
            try:
                cache = self._cache_of(key, resource, tenants)
                self.caches.setdefault(key, cache)
                members = self._members(cache)
                cache = self.caches[key] = replace(cache, withheld=self._withheld(cache, members))
                states.append(self._converge(cache, resource, members, now))
            except Blocked as why:
                states.append(status.blocked_status(resource, members, why))
                self._hold_steady(cache, resource, members, now)
            reasons = _reasons(states[0])
            self.ready[key] = reasons["Ready"] in _WELL and reasons["Degraded"] != "UpdateStuck"
            if reasons["Degraded"] == "Healthy":
                self.degraded.pop(key, None)
            else:
                self.degraded[key] = reasons["Degraded"]
            self._report(resource, states[0], now)
            self._report_stops(key, resource, members)
        else:
            self._forget(key)
        made = self._files.get(key)
        for tenant_resource, tenant in zip(declared, tenants, strict=True):
            secret = tenant_resource.get("status", {}).get("connectionSecret")
            states.append(status.tenant_status(cache, tenant, members, secret, made))
            self._report(tenant_resource, states[-1], now)
        return _next_pass(cache, states, made, members) if cache else None

    def _cache_of(self, key: Key, resource: Object, tenants: list[Tenant]) -> DesiredCache:
        try:
            spec = ClusterSpec.model_validate(resource["spec"])
        except ValidationError as error:  # The CRD is of another version than the operator.
            problems = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            raise Blocked("InvalidSpec", "; ".join(problems)) from error
        return DesiredCache(key, resource["metadata"]["uid"], spec, self._settings, tenants)

    def _withheld(self, cache: DesiredCache, members: list[Member]) -> frozenset[str]:
        """The new tenants, for as long as a node that shares all of its memory runs or could be started.

        Such a node would let none in itself, but its peers could hand it their sequences.
        """
        if not (names := frozenset(cache.named_tenants) - {DEFAULT_TENANT}):
            return names
        api, key = self._api, cache.key
        is_open = uses_nixl(cache) or any(shares_all_memory(member.pod) for member in members)
        if cache.node_local and not is_open and (live := api.get("DaemonSet", *key)):
            is_seen = live.get("status", {}).get("observedGeneration") == live["metadata"]["generation"]
            is_open = not is_seen or shares_all_memory(live["spec"]["template"])
        if not is_open:
            return frozenset()
        files = secrets.files_of(api.get("Secret", key.namespace, key.nodes_secret))
        return names.difference(secrets.credentials_in(files))

    def _forget(self, key: Key) -> None:
        """Clean up after a deleted cache. Owner references take the rest."""
        for known in (self.ready, self.degraded, self.hit_rates, self.caches, self.engines):
            known.pop(key, None)
        for remembered in (
            self.inherited_faults,
            self._rule_stores,
            self._files,
            self._stop_reports,
            self._sent,
        ):
            remembered.pop(key, None)
        Connections(self._api, self._settings, key).read().remove()

    def _members(self, cache: DesiredCache) -> list[Member]:
        key, members = cache.key, []
        pods = self._api.each("Pod", key.namespace, key.selector("node"))
        claims = {
            c["metadata"]["name"]: c
            for c in self._api.each("PersistentVolumeClaim", key.namespace, key.selector("node"))
        }
        for pod in pods:
            name = pod["metadata"]["name"]
            if cache.node_local or name.removeprefix(f"{key.name}-").isdigit():  # Not `kubectl debug`'s copy.
                mounted = {v["name"] for v in pod["spec"].get("volumes", []) if "persistentVolumeClaim" in v}
                own = [claims.get(f"{volume}-{name}") for volume in DISK_VOLUMES if volume in mounted]
                first, *others = own or [None]
                members.append(Member(pod, first, extra_claims=list(filter(None, others))))
        return members

    def _converge(
        self, cache: DesiredCache, resource: Object, members: list[Member], now: datetime
    ) -> ClusterStatus:
        api, key, children = self._api, cache.key, Children(self._api, cache)
        try:
            made, warnings = self._keep_access(cache, members, now)
            self.engines[key] = engines_of(members)
            self.hit_rates[key] = hit_rates(member.state for member in members if member.state)
            if made.blocked:
                raise made.blocked
            check_all_is_used(cache)
            check_tenants(cache, made.files)
            live = children.read("DaemonSet" if cache.node_local else "StatefulSet", key.name)
            children.keep_surroundings(made.files)
            if cache.node_local:
                wanted = (live or {}).get("status", {}).get("desiredNumberScheduled", 0)
                needed = self.engine_tolerations.get(key, [])
                step = _rollout(api.apply(nodes.daemon_set(cache, made.files, live, needed), live))
            else:
                wanted = cache.spec.replicas
                step = NodePool(api, Calls(key, made.files), cache, resource, made.files, now).advance(
                    live, members
                )
        except ApiError as error:
            if error.is_refusal:
                raise Blocked("Refused", str(error)) from error
            raise
        if not step.reason and (
            changing := overlap.under_way(made.files, secrets.credentials_in(made.files))
        ):
            step = Step(step.replicas, "Overlapping", f"nodes take both the old and the new for {changing}")
        refusal = self._refusal(live) if live and len(members) < step.replicas else ""
        inherited = self.inherited_faults.get(key)
        warnings += [inherited] if inherited else self.engine_faults.get(key, [])
        return status.cluster_status(cache, members, wanted, step, refusal, warnings, now)

    def _hold_steady(
        self, cache: DesiredCache | None, resource: Object, members: list[Member], now: datetime
    ) -> None:
        if cache and not cache.node_local and (made := self._files.get(cache.key)):
            with contextlib.suppress(Blocked, ApiError):  # The status is to name the first cause.
                if live := Children(self._api, cache).read("StatefulSet", cache.key.name):
                    pool = NodePool(self._api, Calls(cache.key, made.files), cache, resource, made.files, now)
                    pool.hold_steady(live, members)

    def _keep_access(
        self, cache: DesiredCache, members: list[Member], now: datetime
    ) -> tuple[secrets.NodeFiles, list[Cause]]:
        """Who is let in, and what is purged. It comes first, so that no other mistake holds it up."""
        key, children, keeper = cache.key, Children(self._api, cache), self._rule_store(cache)
        live = children.read("Secret", key.nodes_secret)
        if "trusted.crt" in (old := secrets.files_of(live)):
            Calls(key, old).inspect(members)
        states = [member.state for member in members if member.state and member.ready]
        purged, keeper.purged = keeper.purged, set()
        made = self._files[key] = children.keep_nodes_secret(live, now, states, purged)
        for member in members:
            if member.ready:
                hasten(self._api, member.pod, digest(made.files))
        keeper.keep(cache, Calls(key, made.files), members, secrets.leaving(made.files))
        connections = Connections(self._api, self._settings, key).read()
        return made, connections.keep(cache, made.files, self._sent.setdefault(key, {}))

    def _rule_store(self, cache: DesiredCache) -> PurgeRuleStore:
        if cache.key not in self._rule_stores or self._rule_stores[cache.key].uid != cache.uid:
            self._rule_stores[cache.key] = PurgeRuleStore(self._api, cache.uid)
        return self._rule_stores[cache.key]

    def _refusal(self, workload: Object) -> str:
        """Why a pod was not even made, as for a quota or a Pod Security level."""
        metadata = workload["metadata"]
        about = f"involvedObject.uid={metadata['uid']}"
        events = [
            e
            for e in self._api.each("Event", metadata["namespace"], fields=about)
            if e.get("reason", "").endswith("Create")
        ]
        last = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
        return str(last["message"]) if last.get("reason") == "FailedCreate" else ""

    def _report(self, resource: Object, new: Status, now: datetime) -> None:
        content = status.stamped(new, resource, now)
        if content == resource.get("status"):
            return
        self._api.set_status(resource, content)
        for condition in new.conditions or []:
            changed = condition_of(resource, condition.type).get("reason") != condition.reason
            if changed and condition.type != "Progressing" and condition.reason not in _UNREMARKABLE:
                self._api.event(resource, condition.reason, condition.message, condition.reason not in _WELL)

    def _report_stops(self, key: Key, resource: Object, members: list[Member]) -> None:
        heard = {f.incarnation: f for m in members if m.state for f in m.state.balance.stop_reports}
        for incarnation in heard.keys() - self._stop_reports.get(key, set()):
            self._api.event(resource, *status.stop_event(heard[incarnation]), once=incarnation)
        self._stop_reports[key] = set(heard)


def _rollout(daemon_set: Object) -> Step:
    """How far a DaemonSet's update is. Kubernetes itself replaces a DaemonSet's pods, one at a time."""
    seen = daemon_set.get("status", {})
    wanted, updated = seen.get("desiredNumberScheduled", 0), seen.get("updatedNumberScheduled", 0)
    if seen.get("observedGeneration") != daemon_set["metadata"]["generation"] or updated < wanted:
        return Step(wanted, "Updating", f"{updated} of {wanted} nodes are up to date")
    if seen.get("numberReady", 0) < wanted:
        return Step(wanted, "WaitingForNodes", "nodes are starting or stopping")
    return Step(wanted)


def _reasons(state: Status) -> dict[str, str]:
    return {condition.type: condition.reason for condition in state.conditions or []}


def _next_pass(
    cache: DesiredCache, states: list[Status], made: secrets.NodeFiles | None, members: list[Member]
) -> float | None:
    """The seconds until the next pass: soon if the cache or a tenant is in motion.

    For one that is stuck, the resync is soon enough.
    """
    own, *tenants = map(_reasons, states)
    if any(member.stopping and member.state for member in members):
        return _BUSY_SECONDS
    waits = (made and secrets.leaving(made.files)) or any(t["Ready"] == "WaitingForNodes" for t in tenants)
    if waits and any(member.state for member in members):
        return _BUSY_SECONDS
    if own["Progressing"] == "Overlapping":
        return max(_BUSY_SECONDS, min(_OVERLAP_SECONDS, cache.spec.overlap_seconds / 10))
    is_stuck = own["Ready"] not in (*_WELL, "Starting", "NoMachines") or own["Degraded"] == "UpdateStuck"
    return None if is_stuck or own["Progressing"] == "UpToDate" else _BUSY_SECONDS
