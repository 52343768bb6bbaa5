"""The operator is never away: whatever happens to one replica, no pod is made without the cache."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvcairn_operator.inject.pod import is_injected
from tests.system.kubernetes.conftest import OPERATORS, SYSTEM, helm_upgrade, leader
from tests.system.kubernetes.kube import admitted, container, deployment, idle_pod, resource, until

pytestmark = pytest.mark.alone

# Nothing within a container can send its first process SIGKILL or SIGSTOP.
KILL = """
import glob, os, signal, sys
for path in glob.glob("/proc/[0-9]*/environ"):
    try:
        variables = open(path).read().split("\\0")
    except OSError:
        continue
    if f"POD_NAME={sys.argv[1]}" in variables:
        os.kill(int(path.split("/")[2]), getattr(signal, sys.argv[2]))
        sys.exit()
sys.exit("it is not on this machine")
"""


@contextlib.contextmanager
def traffic(ns):
    """An engine loads, and pods are put to the API server without a pause."""
    ns.make_cache(wait=False)
    engines = deployment("engines", {})
    engines["spec"]["template"] = {
        part: idle_pod("", {"app": "engines"})[part] for part in ("metadata", "spec")
    }
    engines["spec"] |= {"replicas": 3, "strategy": {"rollingUpdate": {"maxSurge": "100%"}}}
    ns.apply(engines)
    client, done = ns.client(), threading.Event()
    client.store(5)

    def make_pods():
        outcomes = []
        while not done.wait(0.05):
            outcomes.append(is_injected(admitted(ns.name, idle_pod("new", {}))))
        return outcomes

    with ThreadPoolExecutor() as threads, client.load(5) as tally:
        making = threads.submit(make_pods)
        try:
            yield
        finally:
            done.set()
    outcomes = making.result()
    print(f"\n{sum(outcomes)} of {len(outcomes)} pods were injected; {tally}")
    assert outcomes and all(outcomes)
    assert tally["errors"] == 0 and tally["hits"] == tally["lookups"] > 0


def check_rollout(ns, old):
    def new():
        return [pod for pod in ns.pods("app=engines") if pod["metadata"]["uid"] not in old]

    until(lambda: len(new()) >= 3)
    assert all(map(is_injected, new()))
    return old | {pod["metadata"]["uid"] for pod in new()}


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_ten_upgrades_at_the_moment_of_an_engine_rollout_miss_no_pod(ns):
    leaders = set()
    with traffic(ns), ThreadPoolExecutor() as threads:
        seen = check_rollout(ns, set())
        for number in range(10, 0, -1):  # The last leaves the values as they were.
            leaders.add(old := leader()["metadata"]["name"])
            flags = [f"--set-string=operator.podAnnotations.left={number}"] * (number > 1)
            upgrade = threads.submit(helm_upgrade, *flags)
            until(lambda: upgrade.done() or old not in running())  # noqa: B023
            ns.kubectl("rollout", "restart", "deployment/engines")
            seen = check_rollout(ns, seen)
            upgrade.result()
            until(lambda: old not in running())
    assert len(leaders) == 10
    assert (
        len(
            {
                pod["spec"]["nodeName"]
                for pod in SYSTEM.pods(OPERATORS)
                if pod["metadata"]["name"] in running()
            }
        )
        == 2
    )
    ns.settled()


def running():
    pods = [pod["metadata"] for pod in SYSTEM.pods(OPERATORS)]
    return {pod["name"]: pod["labels"] for pod in pods if "deletionTimestamp" not in pod}


def check_bursts(ns):
    with ThreadPoolExecutor(16) as threads:
        assert all(threads.map(lambda _: is_injected(admitted(ns.name, idle_pod("new", {}))), range(64)))


def test_killing_the_leader_at_the_moment_of_an_engine_rollout_misses_no_pod(ns, namespaces, machines):
    until(lambda: {labels.get("kvcairn.io/webhook-group") for labels in running().values()} == {"a", "b"})
    victim, host = leader(), namespaces("privileged")
    name, beside = victim["metadata"]["name"], {"hostPID": True, "nodeName": victim["spec"]["nodeName"]}
    beside |= {"terminationGracePeriodSeconds": 0, "containers": [container(command=["sleep", "infinity"])]}
    host.apply(resource("Pod", "killer", beside, "v1", labels={"app": "killer"}))
    with traffic(ns):
        host.running_pod("killer")
        seen = check_rollout(ns, set())
        check_bursts(ns)  # The API server keeps its connections, and now has some to each replica.
        # At first it is mute, as on a machine that has lost power. A kubelet notices an exit at once.
        for signal in ("SIGSTOP", "SIGKILL"):
            host.kubectl("exec", "killer", "--", "python", "-c", KILL, name, signal)
            ns.kubectl("rollout", "restart", "deployment/engines")
            check_bursts(ns)
            seen = check_rollout(ns, seen)
        (status,) = until(
            lambda: SYSTEM.get("pod", name)["status"]["containerStatuses"][0]["lastState"]
        ).values()
        assert status["exitCode"] == 137
        ns.kubectl("delete", "pdb", "demo")
        ns.kubectl("wait", "--for=create", "pdb/demo", "--timeout=120s")  # There is a leader again.
    SYSTEM.kubectl("rollout", "status", "deployment/kvcairn-operator")
