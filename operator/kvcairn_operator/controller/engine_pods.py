"""The periodic look at labelled pods: it says why one is not cached, and frees one that we hold up.

The webhook cannot post an Event itself: at admission a pod has no uid, and often no name.
"""

import contextlib
import functools
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from kvcairn.model.identity import as_label
from kvcairn.protocol.messages import EngineInfo
from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.decisions.members import condition_of
from kvcairn_operator.decisions.node_local import needed_tolerations
from kvcairn_operator.inject import package
from kvcairn_operator.inject.containers import command_line, has_accelerator
from kvcairn_operator.inject.pod import (
    PLUG_INS,
    SKIPPED,
    has_connection,
    is_injected,
    target_of,
    why_not_let_in,
)
from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import CACHE_LABEL, Key
from kvcairn_operator.resources.settings import Settings

_STUCK_SECONDS = 45  # By then the kubelet has tried three times.
_SILENT_SECONDS = 180  # A late Secret takes the kubelet a minute or two.
_SILENT_SECONDS_UNPROBED = 1200  # With no probe, a pod is Ready while its model still loads.
_ALONE_SECONDS = 30  # A DaemonSet takes a moment to follow, and to replace a node.
_SURELY_ALONE_SECONDS = 5  # At two looks.
_MOST_NAMED = 5
# An Event's reason, and the cache's for it. The first that any pod has is the one that the status shows.
_FAULTS = {
    "CacheNotInjected": "EnginesNotInjected",
    "CacheSkipped": "EnginesSkipped",
    "CacheUnused": "EnginesUncached",
    "CacheUnavailable": "EnginesNotConnected",
    "CacheNotConnected": "EnginesNotConnected",
    "NoLocalNode": "EnginesWithoutNode",
}
_TIMED = {"EnginesNotConnected": "silent", "EnginesWithoutNode": "alone"}  # The state that must last.
_NOT_STUCK = (None, "PodInitializing", "ContainerCreating")
# The labels that say a pod's place in its group, each with the leader's value.
_LEADERS = {
    "leaderworkerset.sigs.k8s.io/worker-index": "0",
    "ray.io/node-type": "head",
    "stormservice.orchestration.aibrix.ai/pod-group-index": "0",
}
_JOINS_A_GROUP = re.compile(r"--headless\b|\bray\s+start\b[^;&|]*--address")
_OUR_ENGINE = re.compile(r"\bkvcairn(-engine\S*)? serve\b")
_NAMES_A_CONNECTOR = re.compile("Kvcairn(Connector|Storage|Linker)")
_NOT_CONNECTED = (
    "no engine of this pod has connected, so it serves uncached. Its log may say why. The likely causes: "
    "its command replaces PYTHONPATH or clears the environment; "
    "its image has Python before 3.11, an older kvcairn of its own, or no numpy, msgspec or blake3; "
    "the cache is down, or a NetworkPolicy is in the way; "
    "or it runs in another container than {}, which the annotation kvcairn.io/container must then name"
)
_NO_LOCAL_NODE = (
    "the machine {} has no node of the cache, so it uses TCP: "
    "see that podTemplate's nodeSelector, affinity and tolerations admit it, and that it has room"
)


class EnginePod(NamedTuple):
    """A labelled pod, and whether it is connected to its cache."""

    namespace: str
    name: str
    cache: Key
    connected: bool


class _Problem(NamedTuple):
    """Why a pod is not cached."""

    reason: str
    message: str
    cause: str = ""  # Of several with that reason.


@dataclass
class _PodRecord:
    """What is remembered of a pod."""

    reported: set[tuple[str, str]] = field(default_factory=set)
    since: dict[str, float] = field(default_factory=dict)


def _is_worker(pod: Object) -> bool:
    """Whether it is a rank whose scheduler, which is what connects, runs in another pod."""
    labels = pod["metadata"]["labels"]
    if places := [labels[name] != leader for name, leader in _LEADERS.items() if name in labels]:
        return any(places)
    joins = any(_JOINS_A_GROUP.search(command_line(each)) for each in pod["spec"]["containers"])
    return joins and labels.get("apps.kubernetes.io/pod-index") != "0"


def _ray_cluster(pod: Object) -> tuple[str, str | None]:
    return pod["metadata"]["namespace"], pod["metadata"]["labels"].get("ray.io/cluster")


def _expected_to_connect(pod: Object) -> list[Object]:
    """Its containers that look like an engine's. A plain client connects only when it likes."""

    def is_expected(container: Object) -> bool:
        line, own = command_line(container), container.get("env", [])
        variables = [variable["name"] for variable in own if variable not in PLUG_INS]
        words = " ".join([container["name"], container["image"], line, *variables])
        if _OUR_ENGINE.search(f"{container['image']} {line}") or _NAMES_A_CONNECTOR.search(line):
            return has_connection(container)
        vllm, sglang = PLUG_INS
        is_on = (sglang if "sglang" in words.lower() else vllm) in own
        return is_on and (has_accelerator(container) or bool(re.search("vllm|sglang", words.lower())))

    return list(filter(is_expected, pod["spec"]["containers"]))


def _full_name(pod: Object) -> str:
    return f"{pod['metadata']['namespace']}/{pod['metadata']['name']}"


def _faults(problems: list[tuple[Object, _Problem]]) -> list[tuple[str, str]]:
    """One fault for each reason, with the pods that have it and the words of the first."""
    faults = []
    for reason in dict.fromkeys(_FAULTS.values()):
        pods = {
            _full_name(pod): problem.message
            for pod, problem in problems
            if _FAULTS.get(problem.reason) == reason
        }
        if names := sorted(pods):
            more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
            faults.append((reason, f"{', '.join(names[:_MOST_NAMED])}{more}: {pods[names[0]]}"))
    return faults


def _why_held_up(pod: Object) -> str:
    """Why our init container keeps the pod from starting, if it does."""
    for status in pod["status"].get("initContainerStatuses", []):
        waiting, ended = (status["state"].get(state, {}) for state in ("waiting", "terminated"))
        if status["name"] == package.NAME and (
            waiting.get("reason") not in _NOT_STUCK or ended.get("exitCode")
        ):
            state = waiting or ended
            return f"{state.get('reason')}: {state.get('message', status['image'])}"
    return ""


class EnginePods:
    """The periodic look at all labelled pods."""

    def __init__(
        self,
        api: Api,
        settings: Settings,
        reconciler: Reconciler,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.engine_pods: list[EnginePod] = []  # For the metrics.
        self._api, self._settings, self._reconciler, self._clock = api, settings, reconciler, clock
        self._records: dict[str, _PodRecord] = {}  # By uid.
        self._tolerations: dict[Key, dict[tuple[str, str], Object]] = {}  # By taint and effect.

    def check_engine_pods(self) -> None:
        reconciler = self._reconciler
        inherited = {k: f for k, f in reconciler.inherited_faults.copy().items() if k in reconciler.engines}
        pods = [
            pod
            for pod in self._api.each_in(self._settings.namespaces, "Pod", CACHE_LABEL)
            if "deletionTimestamp" not in pod["metadata"]
            and pod["status"].get("phase") not in ("Succeeded", "Failed")
        ]
        uids = [pod["metadata"]["uid"] for pod in pods]
        self._records = {uid: self._records.get(uid) or _PodRecord() for uid in uids}
        # Ray may place the scheduler on any of its machines.
        ray_clusters = {_ray_cluster(pod) for pod in pods if _ray_cluster(pod)[1] and self._engines(pod)}
        found, problems = [], defaultdict[Key, list[tuple[Object, _Problem]]](list)
        machines = functools.cache(self._machines_with_a_node)
        machine = functools.cache(lambda name: self._api.get("Node", "", name) or {})
        for pod in pods:
            metadata = pod["metadata"]
            key, _ = target_of(pod, metadata["namespace"])
            connected = bool(self._engines(pod)) or _ray_cluster(pod) in ray_clusters
            if pod["status"].get("phase") == "Running" and (connected or not _is_worker(pod)):
                cached = connected and all(engine.level != "uncached" for engine in self._engines(pod))
                found.append(EnginePod(metadata["namespace"], metadata["name"], key, cached))
            if key in inherited:
                self._resume(pod, *inherited[key])
            self._free(pod)
            own = list(self._problems(pod, key, connected))
            if self._belongs(pod, key):
                own += self._check_machine(pod, key, machines, machine)
                # A plain client may well wait for its tenant, or outlive it.
                matter = [p for p in own if p.reason != "CacheUnavailable" or _expected_to_connect(pod)]
                problems[key] += [(pod, problem) for problem in matter]
            for problem in own:
                self._report(pod, problem)
        self.engine_pods = found
        reconciler.engine_faults = {
            key: faults for key, each in problems.items() if (faults := _faults(each))
        }
        for key in inherited:
            reconciler.inherited_faults.pop(key, None)
        self._tolerations = {key: each for key, each in self._tolerations.items() if key in reconciler.caches}
        reconciler.engine_tolerations = {
            key: [each[name] for name in sorted(each)] for key, each in self._tolerations.items()
        }

    def _resume(self, pod: Object, reason: str, message: str) -> None:
        """Take over a fault that the last leader found. A pod that it named has had its time."""
        if reason in _TIMED and _full_name(pod) in re.split("[, ]", message.partition(":")[0]):
            self._records[pod["metadata"]["uid"]].since[_TIMED[reason]] = -math.inf

    def _belongs(self, pod: Object, key: Key) -> bool:
        """Whether the pod's namespace may use that cache.

        A label alone must not let any namespace make a cache Degraded, or restart its nodes.
        """
        cache, namespace = self._reconciler.caches.get(key), pod["metadata"]["namespace"]
        return bool(cache and any(namespace in (key.namespace, *each.namespaces) for each in cache.tenants))

    def _machines_with_a_node(self, key: Key) -> set[str]:
        nodes = self._api.each("Pod", key.namespace, key.selector("node"))
        return {node["spec"].get("nodeName") for node in nodes}

    def _check_machine(
        self, pod: Object, key: Key, machines: Callable[[Key], set[str]], machine: Callable[[str], Object]
    ) -> Iterator[_Problem]:
        cache, name = self._reconciler.caches.get(key), pod["spec"].get("nodeName")
        alone = self._seconds(
            pod, "alone", bool(cache and cache.node_local and name and name not in machines(key))
        )
        if alone >= _SURELY_ALONE_SECONDS:
            for toleration in needed_tolerations(pod, machine(name)):
                self._tolerations.setdefault(key, {})[toleration["key"], toleration["effect"]] = toleration
        if alone >= _ALONE_SECONDS:
            yield _Problem("NoLocalNode", _NO_LOCAL_NODE.format(name))

    def _engines(self, pod: Object) -> list[EngineInfo]:
        key, tenant = target_of(pod, pod["metadata"]["namespace"])
        return self._reconciler.engines.get(key, {}).get((tenant, as_label(pod["metadata"]["name"])), [])

    def _report(self, pod: Object, problem: _Problem) -> None:
        reported = self._records[pod["metadata"]["uid"]].reported
        if (problem.reason, problem.cause) not in reported:
            self._api.event(pod, problem.reason, problem.message, warning=True)
            reported.add((problem.reason, problem.cause))

    def _seconds(self, pod: Object, state: str, holds: bool) -> float:
        """For how long the pod has been in that state at every look."""
        since = self._records[pod["metadata"]["uid"]].since
        if not holds:
            since.pop(state, None)
            return 0
        return self._clock() - since.setdefault(state, self._clock())

    def _free(self, pod: Object) -> None:
        why = _why_held_up(pod)
        if self._seconds(pod, "stuck", bool(why)) < _STUCK_SECONDS:
            return
        if change := package.without_our_image(pod):
            with contextlib.suppress(ApiError):  # The next look tries again.
                self._api.patch(pod, change)
                message = f"it starts uncached, since the image with our package did not: {why}"
                self._report(pod, _Problem("CachePackageUnavailable", message))

    def _problems(self, pod: Object, key: Key, connected: bool) -> Iterator[_Problem]:
        ready = condition_of(pod, "Ready").get("status") == "True"
        # Until a cache's first pass, nothing is known of its engines.
        cache = self._reconciler.caches.get(key) if key in self._reconciler.engines else None
        has_nodes = bool(cache and (cache.node_local or cache.spec.replicas))
        silent = self._seconds(pod, "silent", ready and not connected and has_nodes)
        if connected:
            for engine in self._engines(pod):
                if ready and engine.level not in ("exact", "pages"):  # The highest of vLLM and of SGLang.
                    reason = "CacheUnused" if engine.level == "uncached" else "CacheLimited"
                    message = f"{engine.name} serves at the level {engine.level}. {engine.why}"
                    yield _Problem(reason, message, engine.why.partition(":")[0])
        elif problem := self._why_not_connected(pod, key):
            yield problem
        elif (expected := _expected_to_connect(pod)) and not _is_worker(pod):
            probed = any("readinessProbe" in each or "startupProbe" in each for each in expected)
            if silent >= (_SILENT_SECONDS if probed else _SILENT_SECONDS_UNPROBED):
                names = " and ".join(each["name"] for each in expected)
                yield _Problem("CacheNotConnected", _NOT_CONNECTED.format(names))

    def _why_not_connected(self, pod: Object, key: Key) -> _Problem | None:
        metadata, cache = pod["metadata"], self._reconciler.caches.get(key)
        if why := metadata.get("annotations", {}).get(SKIPPED):
            return _Problem("CacheSkipped", why)
        if not is_injected(pod):
            return _Problem(
                "CacheNotInjected", "the webhook was off or down when this pod was made: make it again"
            )
        if not cache and self._settings.serves(key.namespace) and self._api.get("CacheCluster", *key):
            return None  # Its first pass is still to come.
        why = why_not_let_in(pod, metadata["namespace"], cache)
        return _Problem("CacheUnavailable", why) if why else None
