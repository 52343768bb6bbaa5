"""When and where an engine's pod is made, and what becomes of it when its machine is drained."""

import contextlib
import secrets

import pytest

from tests.system.kubernetes.conftest import OPERATORS, SYSTEM, helm_upgrade, leader, no_operator
from tests.system.kubernetes.kube import container, deployment, idle_pod, run, until


@contextlib.contextmanager
def marked(machine, verb, mark):
    run("kubectl", verb, "node", machine, mark, "--overwrite")
    try:
        yield
    finally:
        run("kubectl", verb, "node", machine, f"{mark.partition('=')[0]}-")


@pytest.mark.alone
def test_a_pod_that_missed_the_webhook_makes_the_cache_degraded_until_it_is_made_again(ns):
    ns.make_cache(wait=False)
    client = ns.client()
    client.store(5)
    with client.load(5) as tally:
        with no_operator():
            ns.apply(idle_pod("unseen", {}))
        assert f"{ns.name}/unseen: " in ns.says("Degraded", "EnginesNotInjected")["message"]
        ns.kubectl("delete", "pod", "unseen")
        ns.apply(idle_pod("unseen", {}))
        ns.settled()
    assert tally["hits"] == tally["lookups"] > 0


@pytest.mark.alone
def test_node_local_follows_an_engine_to_a_tainted_machine(namespaces, machines):
    ns, (plain, tainted, *_) = namespaces("privileged"), machines
    with marked(tainted, "taint", "example.com/team=ml:NoSchedule"):
        ns.make_cache(wait=False, mode="NodeLocal")
        ns.says("Ready", "Ready")
        assert tainted not in {node["spec"]["nodeName"] for node in ns.nodes().values()}
        ns.client(nodeName=tainted, tolerations=[{"key": "example.com/team", "value": "ml"}]).store(5)
        until(lambda: {plain, tainted} <= {node["spec"].get("nodeName") for node in ns.nodes().values()})


@pytest.mark.long
def test_an_engine_on_a_machine_that_node_local_leaves_out_makes_it_degraded(namespaces, machines):
    ns = namespaces("privileged")
    ns.make_cache(mode="NodeLocal", podTemplate={"nodeSelector": {"kubernetes.io/hostname": machines[0]}})
    client = ns.client(nodeName=machines[1])
    client.store(5)
    message = ns.says("Degraded", "EnginesWithoutNode")["message"]
    assert f"{ns.name}/client: the machine {machines[1]}" in message and client.hits(5) == 5


@pytest.mark.alone
def test_an_engine_and_a_pools_node_learn_their_zone(ns, machines):
    with marked(machines[0], "label", "topology.kubernetes.io/zone=east-1"):
        ns.make_cache(wait=False, podTemplate={"nodeSelector": {"topology.kubernetes.io/zone": "east-1"}})
        ns.client(nodeName=machines[0]).store(1)
        until(
            lambda: ns.nodes()["demo-0"]["metadata"].get("annotations", {}).get("kvcairn.io/zone") == "east-1"
        )
        until(
            lambda: (
                ns.kubectl("exec", "client", "--", "sh", "-c", 'cat "$KVCAIRN_ZONE_FILE"').stdout == "east-1"
            )
        )


def test_the_operator_and_a_node_answer_in_each_of_the_clusters_ip_families(ns):
    ns.make_cache(wait=False)
    client = ns.client()
    client.store(5)
    node, operator = ns.nodes()["demo-0"], leader()
    families = len(node["status"]["podIPs"])
    ours = [*SYSTEM.get("services"), ns.get("service", "demo")]
    assert {len(service["spec"]["ipFamilies"]) for service in ours} == {families} and client.hits(5) == 5
    ports = [(node, 7480), (node, 7481), (operator, 8080), (operator, 9443)]
    places = [(each["ip"], port) for pod, port in ports for each in pod["status"]["podIPs"]]
    connect = f"import socket\nfor place in {places}: socket.create_connection(place, 30).close()"
    ns.kubectl("exec", "client", "--", "python", "-c", connect)


def test_a_cache_in_a_namespace_with_the_longest_name_is_named_by_a_second_label(ns):
    far = type(ns)(f"kvcairn-test-{secrets.token_hex(25)}")
    run("kubectl", "create", "namespace", far.name)
    try:
        far.make_cache(engineNamespaces=[ns.name])
        client = ns.client(labels={"kvcairn.io/cache-namespace": far.name})
        client.store(5)
        assert client.hits(5) == 5
    finally:
        run("kubectl", "delete", "namespace", far.name, "--wait=false")


@pytest.mark.alone
@pytest.mark.long
def test_with_a_storage_class_for_the_package_a_plain_drain_takes_an_engine(namespaces, machines):
    ns = namespaces("baseline")
    engine = container(target="vllm", command=["sleep", "infinity"], securityContext={})

    def drain(app):
        machine = ns.running_pod(app)["spec"]["nodeName"]
        try:
            return run("kubectl", "drain", machine, f"--pod-selector=app={app}", check=False)
        finally:
            run("kubectl", "uncordon", machine)

    ns.apply(deployment("in-empty-dir", {"kvcairn.io/cache": "demo"}, containers=[engine]))
    assert "local storage" in drain("in-empty-dir").stderr  # The control.
    try:
        helm_upgrade("--set=webhook.packageStorageClass=standard")
        until(lambda: all('packageStorageClass":"standard' in str(p) for p in SYSTEM.pods(OPERATORS)))
        ns.apply(deployment("in-claim", {"kvcairn.io/cache": "demo"}, containers=[engine]))
        name = ns.running_pod("in-claim")["metadata"]["name"]
        find = "import importlib.util as u; print(u.find_spec('kvcairn').origin)"
        assert "/kvcairn/package/" in ns.kubectl("exec", name, "--", "python", "-c", find).stdout
        assert f"pod/{name} evicted" in drain("in-claim").stdout
    finally:
        helm_upgrade()
