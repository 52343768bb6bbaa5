"""S3, several disks, a second network and NIXL."""

import json

import pytest
import typer

from kvcairn_cli.main import make_app
from kvcairn_operator.builders import nodes, pods, secrets
from kvcairn_operator.builders.cache import Blocked
from kvcairn_operator.builders.networks import NETWORKS
from kvcairn_operator.inject.pod import injected
from tests.operator.builders.test_builders import SEARCH, files_for, pod_of
from tests.operator.conftest import IMAGES, NOW, cache_with
from tests.operator.inject.test_inject import pod_with

S3 = {"url": "s3://bucket/a", "size": "1Ti", "endpoint": "https://s3.storage.svc", "region": "eu"}
KEYS = {"AWS_ACCESS_KEY_ID": "id\n", "AWS_SECRET_ACCESS_KEY": "key"}


@pytest.fixture
def flags_of(monkeypatch):
    """What `kvcairn node` makes of a pod's flags and variables."""

    def parse(pod):
        container = pod["containers"][0]
        for variable in container["env"]:
            monkeypatch.setenv(variable["name"], variable.get("value", ""))
        command = typer.main.get_command(make_app()).commands["node"]
        return command.make_context("node", list(container["args"])).params

    return parse


def test_s3_with_a_secret_restarts_the_nodes_when_a_key_changes(flags_of):
    cache = cache_with(tiers={"s3": S3 | {"secretName": "own", "writePolicy": "WriteBack"}})
    for given, lack in [
        (None, "does not exist"),
        ({"AWS_ACCESS_KEY_ID": "a"}, "has no AWS_SECRET_ACCESS_KEY"),
    ]:
        with pytest.raises(Blocked, match=f"own {lack}"):
            files_for(cache, None, given)
    files = files_for(cache, None, KEYS | {"ca.crt": "theirs"})
    template = pods.node_template(cache, files)
    flags, (container,) = flags_of(template["spec"]), template["spec"]["containers"]
    assert [flags[name] for name in ("s3", "s3_size", "s3_endpoint", "s3_region")] == list(S3.values())
    assert flags["redis_write_policy"] == "write-back"
    variables = {each["name"]: each for each in container["env"]}
    assert [files[variables[name]["valueFrom"]["secretKeyRef"]["key"]] for name in KEYS] == ["id", "key"]
    assert files[variables["AWS_CA_BUNDLE"]["value"].removeprefix("/etc/kvcairn/")] == "theirs"
    assert container["resources"]["limits"]["memory"] == f"{1288 + 384 + 1024}Mi"
    rotated = files_for(cache, files, KEYS | {"AWS_SECRET_ACCESS_KEY": "new", "ca.crt": "theirs"})
    assert pods.node_template(cache, rotated) != template
    assert secrets.NodeFiles(cache, files, NOW).files == files  # A Secret that has gone stops no node.


def test_s3_with_the_pods_own_identity_gets_no_keys_and_may_reach_out():
    before = files_for(cache_with(tiers={"s3": S3 | {"secretName": "own"}}), None, KEYS | {"ca.crt": "a"})
    cache = cache_with(tiers={"s3": S3 | {"serviceAccountName": "nodes"}})
    pod = pods.node_template(cache, files_for(cache, before))["spec"]
    assert pod["serviceAccountName"] == "nodes"
    assert not [each for each in pod["containers"][0]["env"] if each["name"].startswith("AWS_")]
    assert nodes.network_policy(cache)["spec"]["policyTypes"] == ["Ingress"]


@pytest.mark.parametrize(
    ("mode", "more"), [("Pool", {"count": 3}), ("NodeLocal", {"extraPaths": ["/mnt/b", "/mnt/c"]})]
)
def test_each_disk_has_a_volume_a_flag_and_memory_for_its_index(flags_of, mode, more):
    pod = pod_of(cache := cache_with(mode=mode, tiers={"disk": {"size": "128Gi"} | more}))
    flags, (container,) = flags_of(pod), pod["containers"]
    mounts = {mount["mountPath"]: mount["name"] for mount in container["volumeMounts"]}
    names = [mounts[str(path)] for path in (flags["disk"], *flags["extra_disk"])]
    assert container["resources"]["limits"]["memory"] == f"{1288 + 3 * 1024}Mi"
    if mode == "Pool":
        assert names == [each["metadata"]["name"] for each in nodes.claim_templates(cache)]
    else:
        paths = {each["name"]: each["hostPath"]["path"] for each in pod["volumes"] if "hostPath" in each}
        homes = ["/var/lib", *more["extraPaths"]]
        assert [paths[name] for name in names] == [f"{home}/kvcairn/team/demo" for home in homes]
        assert set(map(str, flags["extra_disk"])) < set(pod["initContainers"][0]["command"])
    assert len(set(names)) == 3


def test_nodes_join_the_transfer_network_beside_their_others(flags_of):
    cache = cache_with(transferNetwork="fast", podTemplate={"annotations": {NETWORKS: "other"}})
    pods.check_all_is_used(cache)
    template = pods.node_template(cache, files_for(cache))
    interface = flags_of(template["spec"])["transfer_interface"]
    assert template["metadata"]["annotations"][NETWORKS] == f"other,team/fast@{interface}"
    with pytest.raises(Blocked, match="hostNetwork"):
        pods.check_all_is_used(cache_with(transferNetwork="fast", podTemplate={"hostNetwork": True}))
    with pytest.raises(Blocked, match=NETWORKS):
        pod_of(cache_with(transferNetwork="fast", podTemplate={"annotations": {NETWORKS: "[{"}}))


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({}, "net/fast@kvcairn0"),
        ({NETWORKS: "a, b@eth7"}, "a, b@eth7,net/fast@kvcairn0"),
        ({NETWORKS: "a, net/fast@eth7"}, "a, net/fast@eth7"),
        ({NETWORKS: "fast"}, "fast,net/fast@kvcairn0"),
        (
            {NETWORKS: '[{"name": "a"}]'},
            json.dumps([{"name": "a"}, {"namespace": "net", "name": "fast", "interface": "kvcairn0"}]),
        ),
        ({NETWORKS: "[{"}, "[{"),
        ({"kvcairn.io/transfer-network": "false"}, None),
    ],
)
def test_a_labelled_pod_joins_the_transfer_network_once(own, expected):
    cache = cache_with(transferNetwork="net/fast")
    pod, warning = injected(pod_with(own), "team", cache, IMAGES)
    assert (pod["metadata"]["annotations"].get(NETWORKS), warning) == (expected, "")
    assert injected(pod, "team", cache, IMAGES)[0] == pod
    stranger, _ = injected(pod_with(label="demo.team"), "guests", cache, IMAGES)
    assert NETWORKS not in stranger["metadata"]["annotations"]


def test_nixl_opens_its_ports_to_engines_only_and_rules_out_tenants(flags_of):
    cache = cache_with(nixl=True)
    assert flags_of(pod_of(cache))["nixl"]
    data, _, any_port = nodes.network_policy(cache)["spec"]["ingress"]
    assert any_port == {"from": data["from"][:1]}
    pods.check_tenants(cache, files_for(cache))
    with pytest.raises(Blocked, match="every tenant's KV"):
        pods.check_tenants(cache := cache_with([SEARCH], nixl=True), files_for(cache))
