"""The Events that labelled pods get."""

import pytest

from kvcairn._protocol import EngineInfo
from kvcairn_operator.engine_pods import EnginePods
from kvcairn_operator.names import Key
from kvcairn_operator.reconcile import Reconciler
from kvcairn_operator.settings import Settings
from tests.operator.conftest import IMAGES, cache_with
from tests.operator.test_inject import GPU, inject, pod_with, shell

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

    def add(self, name, labels=None, status=None, **given):
        pod = pod_with(**given)
        pod["metadata"] |= {"name": name, "namespace": "team"}
        pod["metadata"]["labels"] |= labels or {}
        self.api.put("pods", inject(pod)[0] | {"status": status or READY})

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


def test_a_short_gap_or_a_new_operator_is_no_alarm(operator):
    operator.add("a", **PROBE)
    del operator.reconciler.engines[KEY]
    assert operator.look(0, 1000) == []
    for start in (1010, 2000):
        operator.reconciler.engines[KEY] = {}
        operator.look(start, start + 100)
        operator.announce("a")
        assert operator.look(start + 110) == []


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
