from pathlib import Path

import pytest
import typer
import yaml

from kvcairn_cli.main import make_app
from kvcairn_node.server.tenants import read_tenants
from kvcairn_operator.builders import nodes, pods, redis, secrets
from kvcairn_operator.builders.cache import Blocked, Tenant
from kvcairn_operator.decisions.members import storage_bytes
from kvcairn_operator.resources import crds
from tests.operator.conftest import NOW, cache_with

SEARCH = Tenant("search", "uid-2", "6Gi", ["guests"])


def files_for(cache, old=None, given_redis=None):
    made = secrets.NodeFiles(cache, old or {}, NOW, {"own": given_redis} if given_redis else {})
    if made.blocked:
        raise made.blocked
    return made.files


def pod_of(cache):
    return pods.node_template(cache, files_for(cache))["spec"]


def test_the_committed_crds_are_current_and_describe_every_field():
    assert {
        path.name: path.read_text() for path in (Path(__file__).parents[3] / "crds").iterdir()
    } == crds.files()

    def undescribed(schema):
        for name, field in schema.get("properties", {}).items():
            yield from [] if field.get("description") else [name]
            yield from undescribed(field.get("items", field))

    for text in crds.files().values():
        assert not list(undescribed(yaml.safe_load(text)["spec"]["versions"][0]["schema"]["openAPIV3Schema"]))


def test_the_node_command_takes_every_flag_that_it_is_given():
    disk = {"size": "100Gi", "writePolicy": "WriteThroughSelective", "hitThreshold": 3}
    tiers = {"device": {"size": "20Gi"}, "disk": disk, "redis": {"size": "1Gi", "writePolicy": "WriteBack"}}
    (container,) = pod_of(cache_with(mode="NodeLocal", tiers=tiers))["containers"]
    flags = typer.main.get_command(make_app()).commands["node"].make_context("node", container["args"]).params
    assert (flags["write_policy"], flags["redis_write_policy"]) == ("write-through-selective", "write-back")
    assert (flags["disk_size"], flags["device_memory"], container["image"]) == ("95200Mi", "20Gi", "cuda:1")


@pytest.mark.parametrize(
    ("given", "requests", "limits"),
    [
        ({}, {"cpu": "500m", "memory": "1288Mi"}, {"memory": "1288Mi"}),
        (
            {"limits": {"hugepages-2Mi": "1Gi"}},
            {"cpu": "500m", "memory": "264Mi"},
            {"memory": "264Mi", "hugepages-2Mi": "1Gi"},
        ),
        ({"requests": {"memory": "9Gi"}}, {"cpu": "500m", "memory": "9Gi"}, {"memory": "9Gi"}),
        (
            {"limits": {"memory": "1100Mi", "cpu": "200m"}},
            {"memory": "1100Mi"},
            {"memory": "1100Mi", "cpu": "200m"},
        ),
    ],
)
def test_a_request_is_never_derived_above_its_limit(given, requests, limits):
    pods.check_all_is_used(cache := cache_with(podTemplate={"resources": given}))
    (container,) = pod_of(cache)["containers"]
    assert container["resources"] == {"requests": requests, "limits": limits}


def test_overrides_reach_the_pod_but_cannot_take_it_from_its_selector():
    given = {
        "labels": {"team": "a", "kvcairn.io/cluster": "x"},
        "nodeSelector": {"pool": "b"},
        "imagePullSecrets": [{"name": "c"}],
    }
    cache = cache_with(podTemplate=given, image="pinned:2")
    spec = nodes.stateful_set(cache, files_for(cache), 1)["spec"]
    pod = spec["template"]["spec"]
    assert spec["template"]["metadata"]["labels"] == spec["selector"]["matchLabels"] | {"team": "a"}
    assert (pod["nodeSelector"], pod["imagePullSecrets"]) == ({"pool": "b"}, [{"name": "c"}])
    assert pod["containers"][0]["image"] == "pinned:2"


def test_any_field_of_a_pod_is_passed_on_and_lists_are_added_to():
    passed = {
        "hostNetwork": True,
        "serviceAccountName": "s",
        "schedulerName": "t",
        "resourceClaims": [{"name": "r"}],
    }
    added = {
        "args": ["--policy=lru"],
        "env": [{"name": "KVCAIRN_SURGE", "value": "0"}],
        "volumes": [{"name": "v", "emptyDir": {}}],
        "volumeMounts": [{"name": "v", "mountPath": "/v"}],
        "containers": [{"name": "sidecar", "image": "i"}],
        "resources": {"claims": [{"name": "r"}]},
    }
    plain, pod = pod_of(cache_with()), pod_of(cache_with(podTemplate=passed | added))
    node, sidecar = pod["containers"]
    assert passed.items() <= pod.items() and pod["dnsPolicy"] == "ClusterFirstWithHostNet"
    assert pod["volumes"] == plain["volumes"] + added["volumes"] and [sidecar] == added["containers"]
    for field in ("args", "volumeMounts"):
        assert node[field] == plain["containers"][0][field] + added[field]
    assert [each for each in node["env"] if each["name"] == "KVCAIRN_SURGE"] == added["env"]
    assert node["resources"] == plain["containers"][0]["resources"] | added["resources"]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"resources": {"limits": {"hugepages-2Mi": "512Mi"}}}, "hugepages-2Mi"),
        ({"resources": {"limits": {"hugepages-1Gi": "1Gi"}}}, "hugepages-1Gi"),
        ({"resources": {"limits": {"rdma/ib": 1}}}, "rdma/ib"),
        ({"annotations": {"k8s.v1.cni.cncf.io/networks": "fast"}}, "cni.cncf.io/networks"),
    ],
)
def test_what_a_node_would_not_use_is_refused(given, named):
    with pytest.raises(Blocked, match=named):
        pods.check_all_is_used(cache_with(podTemplate=given))
    if "huge" not in named:
        pods.check_all_is_used(cache_with(podTemplate=given | {"args": ["--nixl"]}))
        pods.check_all_is_used(cache_with(podTemplate=given, nixl=True))


def test_node_local_nodes_tolerate_gpus_and_what_their_engines_once_needed():
    cache, needed = (
        cache_with(mode="NodeLocal"),
        {"key": "team", "operator": "Exists", "effect": "NoSchedule"},
    )
    first = nodes.daemon_set(cache, files_for(cache), None, [needed])
    keys = {toleration["key"] for toleration in first["spec"]["template"]["spec"]["tolerations"]}
    assert {"team", "nvidia.com/gpu"} <= keys and nodes.daemon_set(
        cache, files_for(cache), first, []
    ) == first


def test_of_two_resources_for_one_tenant_the_one_that_is_in_stays():
    newer = Tenant("search", "uid-0", None, [], is_new=True)
    assert cache_with([newer, SEARCH]).tenants[1:] == cache_with([SEARCH, newer]).tenants[1:] == [SEARCH]


def test_a_tenant_gets_a_credential_and_its_quota_and_restarts_nothing(tmp_path):
    before, after = cache_with(replicas=3), cache_with([SEARCH], replicas=3)
    old = files_for(before)
    new = files_for(after, old)
    assert pods.node_template(before, old) == pods.node_template(after, new) and files_for(after, new) == new
    (tmp_path / "tenants.toml").write_text(new["tenants.toml"])
    tenants_file = read_tenants(tmp_path / "tenants.toml")
    assert tenants_file.quotas == {"search": 6 << 30}
    made = secrets.connection_secrets(after, new)
    assert [
        (s["metadata"]["namespace"], tenants_file.identities[secrets.files_of(s)["credential"]]) for s in made
    ] == [
        ("team", ("default", False)),
        ("team", ("search", False)),
        ("guests", ("search", False)),
    ]
    assert ["ownerReferences" in secret["metadata"] for secret in made] == [True, True, False]


def test_what_is_turned_off_is_not_made():
    cache = cache_with(tls={"enabled": False}, networkPolicy={"enabled": False})
    assert files_for(cache)["ca.crt"] == "" and nodes.network_policy(cache) is None
    assert pod_of(cache) == pod_of(cache_with())  # So switching TLS restarts nothing.


def test_a_redis_of_the_users_own_is_named_by_its_secret():
    cache = cache_with(tiers={"redis": {"secretName": "own"}})
    for given, lack in [(None, "does not exist"), ({"password": "x"}, "has no url")]:
        with pytest.raises(Blocked, match=f"own {lack}"):
            files_for(cache, given_redis=given)
    first = files_for(cache, given_redis={"url": "rediss://a", "password": "x", "ca.crt": "theirs"})
    assert redis.objects(cache, first) == {} and first["trusted.crt"].endswith("theirs")
    rotated = files_for(cache, first, {"url": "rediss://a\n", "password": "y"})
    moved = files_for(cache, first, {"url": "rediss://b", "password": "x"})
    assert (
        pods.node_template(cache, rotated)
        == pods.node_template(cache, first)
        != pods.node_template(cache, moved)
    )


def test_a_managed_redis_has_a_placement_of_its_own():
    patient = {"key": "node.kubernetes.io/unreachable", "operator": "Exists"}
    tier = {"size": "1Gi", "nodeSelector": {"pool": "small"}, "tolerations": [patient]}
    tier["podTemplate"] = {"resources": {"requests": {"cpu": 2}}, "priorityClassName": "high"}
    cache = cache_with(tiers={"redis": tier}, podTemplate={"nodeSelector": {"pool": "large"}})
    pod = redis.objects(cache, files_for(cache))["Deployment"]["spec"]["template"]["spec"]
    assert (pod["nodeSelector"], pod_of(cache)["nodeSelector"]) == ({"pool": "small"}, {"pool": "large"})
    assert [each for each in pod["tolerations"] if each["key"] == patient["key"]] == [patient]
    assert (pod["containers"][0]["resources"]["requests"]["cpu"], pod["priorityClassName"]) == (2, "high")
    assert patient not in pod_of(cache)["tolerations"]


@pytest.mark.parametrize(("own", "listen"), [("10.0.0.1", "0.0.0.0"), ("10.0.0.1,fd00::1", "[::]")])
def test_nodes_listen_in_the_clusters_address_family(monkeypatch, own, listen):
    monkeypatch.setenv("POD_IPS", own)
    flags = pod_of(cache_with())["containers"][0]["args"]
    assert {f"--listen={listen}:7480", f"--http={listen}:7481"} <= set(flags)


@pytest.mark.parametrize(
    ("written", "size"),
    [
        ("1536Mi", 3 << 29),
        ("8G", 8 * 10**9),
        ("1181116006400m", 1181116006),  # 1.1Gi
        ("1073849198182400u", 1073849198),  # 1.0001Gi
        ("1e9", 10**9),
        ("1E+9", 10**9),
        ("8Ei", 1 << 63),  # What a volume with no limit may report.
        (4096, 4096),
    ],
)
def test_every_form_of_a_kubernetes_quantity_is_read(written, size):
    assert storage_bytes({"storage": written}) == size


def test_tenants_named_like_keywords_stay_tenants(tmp_path):
    names = ["admin", "credentials", "false", "inf", "nan", "tenants"]
    cache = cache_with([Tenant(name, name, None, []) for name in names])
    files = files_for(cache)
    (tmp_path / "tenants.toml").write_text(files["tenants.toml"])
    identities = read_tenants(tmp_path / "tenants.toml").identities
    credentials = [secrets.files_of(each)["credential"] for each in secrets.connection_secrets(cache, files)]
    assert [identities[each] for each in credentials] == [(name, False) for name in ["default", *names]]
