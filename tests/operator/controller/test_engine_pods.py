"""The Events that labelled pods get, and what their caches are told."""

import pytest

from kvcairn.protocol.messages import EngineInfo
from kvcairn_operator.controller.engine_pods import EnginePods
from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.decisions.members import condition_of
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings
from tests.operator.conftest import IMAGES, cache_with
from tests.operator.inject.test_inject import GPU, inject, pod_with, shell

KEY = Key("team", "demo")
PROBE = {"readinessProbe": {"httpGet": {"port": 8000}}}
READY = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
LWS = "leaderworkerset.sigs.k8s.io/worker-index"


class Operator:
    def __init__(self, api, client):
        settings = Settings(namespace="system", images=IMAGES)
        self.api, self.now, self.reconciler = api, 0, Reconciler(client, settings)
        self.reconciler.caches[KEY], self.reconciler.engines[KEY] = cache_with(), {}
        self.pods = EnginePods(client, settings, self.reconciler, lambda: self.now)

    def add(self, name, labels=None, status=None, namespace="team", **given):
        pod = pod_with(**given)
        pod["metadata"] |= {"name": name, "namespace": namespace}
        pod["metadata"]["labels"] |= labels or {}
        self.api.put("pods", inject(pod, namespace)[0] | {"status": status or READY})

    def announce(self, pod, level="exact", why="", tenant="default"):
        self.reconciler.engines[KEY][tenant, pod] = [EngineInfo("id", "vllm", pod, "1", level, why, [], 1)]

    def look(self, *moments):
        """The Events so far."""
        for self.now in moments:
            self.pods.check_engine_pods()
        events = [event for (plural, *_), event in self.api.objects.items() if plural == "events"]
        assert all(event["type"] == "Warning" for event in events)
        return [(event["involvedObject"]["name"], event["reason"], event["message"]) for event in events]


@pytest.fixture
def operator(api, client):
    return Operator(api, client)


def test_an_engines_own_reason_is_told_once_for_each_cause(operator):
    for name in ("a", "b", "c"):
        operator.add(name)
        operator.announce(name)
    operator.announce("c", "uncached", "version: of another tenant's pod", tenant="other")
    operator.announce("a", "uncached", "allocator: it is set")
    operator.announce("b", "blocks", "drafts: they are on")
    first = [
        ("a", "CacheUnused", "vllm serves at the level uncached. allocator: it is set"),
        ("b", "CacheLimited", "vllm serves at the level blocks. drafts: they are on"),
    ]
    assert operator.look(0, 10) == first
    operator.reconciler.engines[KEY] = {}  # A node restarts.
    assert operator.look(20) == first
    operator.announce("a", "uncached", "allocator: in other words")
    operator.announce("b", "uncached", "weights: they have changed")
    assert [event[:2] for event in operator.look(30, 40)[2:]] == [("b", "CacheUnused")]


def test_a_ready_engine_that_never_connects_is_told_the_likely_causes(operator):
    operator.add("probed", **PROBE)
    operator.add("unprobed", image="own", resources=GPU)
    operator.add("loading", status={"phase": "Running"}, **PROBE)
    operator.add("client", image="python:3.13", command=["python", "batch.py"], **PROBE)
    operator.add("lmcache", annotations={"kvcairn.io/vllm": "package"}, **PROBE)
    assert operator.look(0, 170) == []
    ((name, reason, message),) = operator.look(180, 190)
    assert (name, reason) == ("probed", "CacheNotConnected") and "PYTHONPATH" in message
    assert [event[:2] for event in operator.look(1200, 9000)[1:]] == [("unprobed", "CacheNotConnected")]


def test_sglang_is_expected_to_connect_and_is_well_at_the_level_pages(operator):
    for name in ("well", "silent"):
        operator.add(name, image="own", command=["sglang", "serve"], **PROBE)
    operator.add(
        "off",
        image="own",
        command=["sglang", "serve"],
        env=[{"name": "KVCAIRN_SGLANG", "value": "0"}],
        **PROBE,
    )
    operator.announce("well", "pages")
    assert [event[:2] for event in operator.look(0, 180, 190)] == [("silent", "CacheNotConnected")]


def test_a_short_gap_or_a_new_operator_is_no_alarm(operator):
    operator.add("a", **PROBE)
    del operator.reconciler.engines[KEY]
    assert operator.look(0, 1000) == []
    for start in (1010, 2000):
        operator.reconciler.engines[KEY] = {}
        operator.look(start, start + 100)
        operator.announce("a")
        assert operator.look(start + 110) == []


@pytest.mark.parametrize(
    ("mode", "given", "reason"),
    [
        ("Pool", PROBE, "EnginesNotConnected"),
        ("NodeLocal", {"spec": {"nodeName": "bare"}}, "EnginesWithoutNode"),
    ],
)
def test_a_new_leader_keeps_the_cache_degraded_until_the_pod_is_gone(api, client, mode, given, reason):
    def degraded(operator):
        operator.reconciler.reconcile(KEY)
        found = condition_of(api.objects["cacheclusters", *KEY], "Degraded")
        return found["reason"], found["message"].partition(":")[0]

    api.add_cache("demo", mode=mode)
    old, new = Operator(api, client), Operator(api, client)
    old.add("ab", **given)
    assert degraded(old) == ("Healthy", "")
    old.look(0, 200)
    assert degraded(old) == (reason, "team/ab")

    new.reconciler.caches.clear(), new.reconciler.engines.clear()
    new.add("a", **given)  # It has yet to have its time.
    new.look(0)
    assert degraded(new) == (reason, "team/ab")
    new.look(10)
    assert degraded(new) == (reason, "team/ab")
    del api.objects["pods", "team", "ab"]
    new.look(20)
    assert degraded(new) == ("Healthy", "")


def test_a_cache_that_is_scaled_to_zero_expects_no_engine(operator):
    operator.reconciler.caches[KEY] = cache_with(replicas=0)
    operator.add("a", **PROBE)
    assert operator.look(0, 1000) == []


def test_of_a_group_only_the_leader_is_expected_to_connect(operator):
    either = shell('[ "$RANK" = 0 ] && vllm serve m || vllm serve m --headless')
    operator.add("leader", {LWS: "0"}, **either)
    operator.add("worker", {LWS: "1"})
    for index in "01":
        operator.add(f"set-{index}", {"apps.kubernetes.io/pod-index": index}, **either)
    operator.add("joiner", **shell("ray start --block --address=head:6379"))
    for cluster in ("silent", "serving"):
        for role in ("head", "worker"):
            operator.add(f"{cluster}-{role}", {"ray.io/cluster": cluster, "ray.io/node-type": role})
    operator.announce("serving-worker")
    silent = {"leader", "set-0", "silent-head"}
    assert {name for name, *_ in operator.look(0, 9000)} == silent
    assert {pod.name for pod in operator.pods.engine_pods if not pod.connected} == silent


@pytest.mark.parametrize(
    ("state", "is_stuck"),
    [
        ({"waiting": {"reason": "ImagePullBackOff", "message": "no such image"}}, True),
        ({"waiting": {"reason": "ErrImageNeverPull"}}, True),
        ({"terminated": {"reason": "Error", "exitCode": 255}}, True),
        ({"waiting": {"reason": "PodInitializing"}}, False),
        ({"terminated": {"reason": "Completed", "exitCode": 0}}, False),
    ],
)
def test_a_pod_that_our_image_holds_up_starts_without_it(operator, state, is_stuck):
    ours = {"name": "kvcairn-package", "image": IMAGES.client, "state": state}
    operator.add("a", status={"phase": "Pending", "initContainerStatuses": [ours]}, image="own")
    assert operator.look(0, 30) == []
    assert [event[1] for event in operator.look(60, 70)] == ["CachePackageUnavailable"] * is_stuck
    image = operator.api.objects["pods", "team", "a"]["spec"]["initContainers"][0]["image"]
    assert image == ("own" if is_stuck else IMAGES.client)


def test_a_look_that_finds_nothing_new_only_lists_the_pods(operator):
    for number in range(100):
        operator.add(f"p{number}")
        operator.announce(f"p{number}", "uncached", "version: too old")
    assert len(operator.look(0)) == 100
    requests = []
    operator.api.fault = lambda method, path, query: requests.append((method, path))
    operator.look(10)
    assert requests == [("GET", "/api/v1/pods")] * 3


def test_the_cache_is_told_which_pods_it_does_not_serve_and_why_until_they_are_gone(operator):
    for number in range(7):
        missed = pod_with()
        missed["metadata"] |= {"name": f"missed-{number}", "namespace": "team"}
        operator.api.put("pods", missed | {"status": READY})
    operator.add("skipped", annotations={"kvcairn.io/container": "other"})
    for name, level in [("gated", "uncached"), ("limited", "blocks"), ("well", "exact")]:
        operator.add(name)
        operator.announce(name, level, "allocator: it is set")
    operator.add("silent", **PROBE)
    operator.add("ours", image="registry/kvcairn-engine:1", args=["serve", "m"], **PROBE)
    operator.add("tenantless", {"kvcairn.io/tenant": "gone"})
    operator.add("plain-client", {"kvcairn.io/tenant": "gone"}, image="python")
    operator.add(
        "stranger", label="demo.team", namespace="elsewhere", annotations={"kvcairn.io/container": "x"}
    )
    operator.look(0, 200)
    faults = [(reason, *message.split(": ", 1)) for reason, message in operator.reconciler.engine_faults[KEY]]
    assert [fault[:2] for fault in faults] == [
        ("EnginesNotInjected", ", ".join(f"team/missed-{number}" for number in range(5)) + " and 2 more"),
        ("EnginesSkipped", "team/skipped"),
        ("EnginesUncached", "team/gated"),
        ("EnginesNotConnected", "team/ours, team/silent, team/tenantless"),
    ]
    assert "allocator: it is set" in faults[2][2]
    assert {pod.name for pod in operator.pods.engine_pods if pod.connected} == {"limited", "well"}
    for place in [place for place in operator.api.objects if place[0] == "pods" and place[2] != "well"]:
        del operator.api.objects[place]
    operator.look(210)
    assert operator.reconciler.engine_faults == {}


def test_a_node_local_cache_is_given_the_tolerations_that_it_lacks_and_told_of_a_machine_it_misses(operator):
    def add_node(machine):
        metadata = {"namespace": "team", "name": f"demo-{machine}", "labels": KEY.labels("node")}
        operator.api.put("pods", {"metadata": metadata, "spec": {"nodeName": machine}})

    operator.reconciler.caches[KEY] = cache_with(mode="NodeLocal")
    for machine, keys in {"served": ["x"], "bare": ["team", "node.kubernetes.io/unschedulable"]}.items():
        taints = [{"key": key, "value": "ml", "effect": "NoSchedule"} for key in keys]
        operator.api.put("nodes", {"metadata": {"name": machine}, "spec": {"taints": taints}})
        operator.add(machine, spec={"nodeName": machine, "tolerations": [{"operator": "Exists"}]})
    add_node("served")
    assert operator.look(0, 10) == [] and operator.reconciler.engine_faults == {}
    needed = {KEY: [{"key": "team", "operator": "Exists", "effect": "NoSchedule"}]}
    assert operator.reconciler.engine_tolerations == needed
    assert [event[:2] for event in operator.look(30)] == [("bare", "NoLocalNode")]
    ((reason, message),) = operator.reconciler.engine_faults[KEY]
    assert reason == "EnginesWithoutNode" and message.startswith("team/bare: the machine bare")
    add_node("bare")
    operator.look(40)
    assert operator.reconciler.engine_faults == {} and operator.reconciler.engine_tolerations == needed
