"""Changes to a cache, which must leave it warm. No test here has a Redis tier, and none stores twice."""

import json

import pytest

from tests.system.kubernetes.conftest import leader, no_operator, powered_off
from tests.system.kubernetes.kube import until

CONVERSATIONS = 150
DISK = {"disk": {"size": "256Mi"}}


def held(ns):
    return {
        name: node["checkpoints"]
        for name, node in json.loads(ns.plugin("status", "--json").stdout)["nodes"].items()
    }


@pytest.mark.long
def test_scaling_to_zero_keeps_the_disks(ns):
    ns.make_cache(replicas=2, tiers={"disk": {"size": "128Mi", "writePolicy": "WriteBack"}})
    client = ns.client()
    client.store(20)
    ns.patch({"replicas": 0})
    ns.says("Ready", "ScaledToZero")
    until(lambda: not ns.nodes())
    ns.patch({"replicas": 2})
    ns.settled()
    until(lambda: client.hits(20) == 20)


@pytest.mark.long
def test_a_lone_node_stays_warm_as_its_tiers_change_and_its_volume_can_be_retained(ns):
    ns.make_cache()
    client = ns.client()
    client.store(40)
    ns.patch({"tiers": DISK})
    ns.settled()
    until(lambda: ns.claims() == {"disk-demo-0": "256Mi"})
    uids = ns.uids()
    ns.patch({"tiers": {"disk": {"storageClassName": "mistyped"}}})
    assert "storage class mistyped" in ns.says("Degraded", "UpdateStuck")["message"]
    assert uids < ns.uids() and client.hits(40) == 40
    for tiers in (
        {"host": {"size": "96Mi"}, "disk": {"size": "512Mi", "storageClassName": None}},
        {"disk": {"size": "128Mi"}},
    ):
        ns.patch({"tiers": tiers})
        assert ns.settled()["replicas"] == 1
        until(lambda: ns.claims() == {"disk-demo-0": tiers["disk"]["size"]})  # noqa: B023
        assert client.hits(40) == 40

    ns.patch({"volumeRetention": "Retain"})
    ns.settled()
    until(lambda: not ns.get("pvc", "disk-demo-0")["metadata"].get("ownerReferences"))
    ns.kubectl("delete", "cachecluster", "demo")
    until(lambda: not ns.nodes())
    ns.make_cache(tiers={"disk": {"size": "128Mi"}})
    assert ns.client("later").hits(40) == 40


def test_a_disk_comes_and_goes_while_the_cache_shrinks_and_no_volume_is_left(ns):
    ns.make_cache(replicas=4)
    client = ns.client()
    client.store(40)
    for replicas, disk, volumes in [(3, DISK["disk"], 3), (2, None, 0)]:
        ns.patch({"replicas": replicas, "tiers": {"disk": disk}})
        assert ns.settled()["replicas"] == replicas and client.hits(40) == 40
        until(lambda: len(ns.claims()) == volumes)  # noqa: B023


@pytest.mark.alone
def test_a_killed_operator_finishes_its_change_and_caches_do_not_need_it(ns, namespaces):
    doomed, guests = namespaces(), namespaces()
    doomed.make_cache(wait=False, engineNamespaces=[guests.name])
    ns.make_cache(replicas=2, tiers=DISK)
    client = ns.client()
    client.store(40)
    assert guests.get("secrets")

    ns.patch({"tiers": {"disk": {"size": "384Mi"}}})
    until(lambda: ns.events("HandingOver"))
    with no_operator():
        assert ns.claims()["disk-demo-0"] == "256Mi"  # It was indeed in the middle.
        until(lambda: client.hits(40) == 40)
        doomed.kubectl("delete", "cachecluster", "demo", "--timeout=60s")
        until(lambda: not doomed.get("statefulsets,services,secrets,pods"))
    ns.settled()
    assert set(ns.claims().values()) == {"384Mi"} and client.hits(40) == 40
    assert until(lambda: not guests.get("secrets"))


@pytest.mark.alone
def test_a_lost_machine_costs_only_its_own_conversations_and_needs_no_person(ns, machines):
    stays = leader()["spec"]["nodeName"]
    goes = next(machine for machine in machines if machine != stays)
    soon = {
        "key": "node.kubernetes.io/unreachable",
        "operator": "Exists",
        "effect": "NoExecute",
        "tolerationSeconds": 5,
    }
    ns.make_cache(replicas=2, podTemplate={"tolerations": [soon]})
    client = ns.client(nodeName=stays)
    client.store(CONVERSATIONS)

    def places():
        return sorted(pod["spec"].get("nodeName", "") for pod in ns.nodes().values())

    assert places() == sorted([stays, goes])
    (name,) = (name for name, pod in ns.nodes().items() if pod["spec"]["nodeName"] == goes)
    lost = held(ns)[f"{name}:7480"]
    with client.load(CONVERSATIONS) as tally, powered_off(goes):
        until(lambda: places() == [stays, stays], 300)
        assert until(lambda: ns.events("MachineLost")) and ns.settled()["ready"] == "2/2"
    assert tally["hits_before"] == CONVERSATIONS and tally["errors"] == 0
    assert client.hits(CONVERSATIONS) == CONVERSATIONS - lost < CONVERSATIONS

    ns.kubectl("scale", "cachecluster", "demo", "--replicas=3")
    ns.settled()
    assert goes in places()
    client.store(60, first=1000)
    assert client.hits(60, first=1000) == 60 and min(held(ns).values()) > 0
