import copy
import json

import pytest

from kvcairn_operator.inject import package
from kvcairn_operator.inject.pod import SKIPPED, injected
from tests.operator.conftest import IMAGES, cache_with
from tests.operator.fakes.kubelet import Image, Kubelet

GPU = {"limits": {"nvidia.com/gpu": "1"}}
SETTING = "expandable_segments:True"


def pod_with(annotations=None, label="demo", others=(), spec=None, **container):
    main = {"name": "engine", "image": "vllm/vllm-openai:v0.35.0"} | container
    metadata = {"labels": {"kvcairn.io/cache": label}, "annotations": annotations or {}}
    return {"metadata": metadata, "spec": {"containers": [*others, main]} | (spec or {})}


def inject(pod, namespace="team", **spec):
    return injected(pod, namespace, cache_with(**spec), IMAGES)


def spec_of(**given):
    pod, warning = inject(pod_with(**given))
    assert warning == ""
    return pod["spec"]


def variables(container):
    return {each["name"]: each.get("value") or each.get("valueFrom") for each in container.get("env", [])}


def is_equipped(container):
    mounts = {mount["name"] for mount in container.get("volumeMounts", [])}
    found = variables(container)
    return (
        mounts >= {"kvcairn-package", "kvcairn-connection"}
        and found["PYTHONPATH"].startswith(package.FOLDER)
        and found["KVCAIRN_VLLM"] == found["KVCAIRN_SGLANG"] == "1"
    )


def shell(script):
    return {"command": ["sh", "-c"], "args": [script]}


@pytest.mark.parametrize(
    "given",
    [
        # vLLM refuses any connector under these, which only the engine can know.
        {"args": ["--model", "m"], "env": [{"name": "PYTORCH_CUDA_ALLOC_CONF", "value": SETTING}]},
        {"args": ["m"], "env": [{"name": "PYTORCH_ALLOC_CONF", "value": f"max_split_size_mb:64,{SETTING}"}]},
        {"args": ["m"], "envFrom": [{"configMapRef": {"name": "allocator"}}]},
        shell(f"export PYTORCH_CUDA_ALLOC_CONF={SETTING}\nvllm serve m"),
        {"command": ["env", f"PYTORCH_CUDA_ALLOC_CONF={SETTING}", "vllm", "serve", "m"]},
        {"args": ["m", "--use-replayssm"]},
        # A tag says nothing.
        *(
            {"image": image, "command": ["vllm", "serve", "m"]}
            for image in (
                "vllm/vllm-openai:v0.11.0",
                "mirror.example.com/vllm/vllm-openai:0.11.0",
                "mirror.example.com/team/vllm-openai:kvcache-v0.8.5-20250520",
                "mirror.example.com/ascend/vllm-ascend:v0.11.0rc1-a3",
                "rocm/vllm:rocm6.2_mi300_ubuntu20.04_py3.9_vllm_0.6.4",
                "vllm/vllm-openai:latest",
                f"vllm/vllm-openai@sha256:{'0' * 64}",
            )
        ),
        # Every rank of a group builds the connector.
        shell("bash /w/join.sh leader --size=$(LWS_GROUP_SIZE); vllm serve m -pp 2"),
        shell("bash /w/join.sh worker --address=$(LWS_LEADER_ADDRESS)"),
        shell("ray start --address=head:6379 --block"),
        {"image": "rayproject/ray", "command": ["ray", "start", "--address=head:6379", "--block"]},
        {"image": "own", **shell("ulimit -n 65536; $KUBERAY_GEN_RAY_START_CMD")},
        {"args": ["m", "--headless", "--data-parallel-start-rank", "2"]},
        # And none of these shows vLLM's configuration.
        {"image": "own"},
        {"image": "own", "command": ["/start.sh"]},
        {"args": ["--config", "a.yaml"]},
        {"args": ["m", "--kv-transfer-config", "$(CONFIG)"]},
        shell("eval vllm serve `cat m` $MORE"),
    ],
)
def test_any_engine_is_equipped_and_starts_as_it_did(given):
    (before,), (after,) = pod_with(**given)["spec"]["containers"], spec_of(**given)["containers"]
    assert is_equipped(after)
    assert {field: after[field] for field in after.keys() - {"env", "volumeMounts"}} == {
        field: before[field] for field in before.keys() - {"env"}
    }
    assert variables(before).items() <= variables(after).items()


@pytest.mark.parametrize(
    ("containers", "annotations", "chosen"),
    [
        ({"proxy": {"image": "own/vllm-router"}, "a": {"image": "vllm/vllm-openai"}}, {}, "a"),
        ({"proxy": {}, "a": {"resources": GPU}}, {}, "a"),
        ({"proxy": {}, "a": {"resources": {"limits": {"amd.com/gpu": "8"}}}}, {}, "a"),
        ({"proxy": {}, "a": {"resources": {"claims": [{"name": "gpu"}]}}}, {}, "a"),
        ({"fuse": {"resources": {"limits": {"example.com/fuse": "1"}}}, "a": shell("vllm serve m")}, {}, "a"),
        ({"watch": shell("pgrep -f 'vllm serve'"), "a": {"resources": GPU}}, {}, "a"),
        ({"embedder": {"resources": GPU}, "a": {"resources": GPU, **shell("vllm serve m")}}, {}, "a"),
        ({"a": shell("vllm serve m"), "logs": {}, "b": shell("vllm serve n")}, {}, "a b"),
        ({"router": shell("python -m sglang_router.launch_router"), "a": shell("sglang serve m")}, {}, "a"),
        ({"logs": {}, "a": shell("python3 -m sglang.launch_server --model-path m")}, {}, "a"),
        ({"queue-proxy": {}, "kserve-container": {}}, {}, "kserve-container"),
        ({"a": shell("ray start --head"), "scaler": {"image": "vllm-openai", "command": ["ray"]}}, {}, "a"),
        ({"proxy": {}, "a": {}}, {"kubectl.kubernetes.io/default-container": "a"}, "a"),
        ({"a": {}, "logs": {}}, {}, "a"),
        ({"a": {"resources": GPU}, "b": {}}, {"kvcairn.io/container": "b"}, "b"),
    ],
)
def test_a_sidecar_gets_no_credential(containers, annotations, chosen):
    pod = pod_with(annotations)
    pod["spec"]["containers"] = [{"name": name, "image": "own"} | c for name, c in containers.items()]
    new, _ = inject(pod)
    for before, after in zip(pod["spec"]["containers"], new["spec"]["containers"], strict=True):
        assert is_equipped(after) if after["name"] in chosen.split() else after == before
    assert all("connection" not in str(each["volumeMounts"]) for each in new["spec"]["initContainers"])
    assert inject(new) == (new, "")


def test_the_annotation_leaves_out_the_plug_in_or_the_package_too():
    connection = {"KVCAIRN_CACHE", "KVCAIRN_CONNECTION_DIR", "POD_NAME", "KVCAIRN_ZONE_FILE"}
    only, none = (spec_of(annotations={"kvcairn.io/vllm": value}) for value in ("package", "none"))
    assert variables(only["containers"][0]).keys() == connection | {"PYTHONPATH"}
    assert variables(none["containers"][0]).keys() == connection and "initContainers" not in none


def mounted(path, source, **options):
    mounts = [{"name": "own", "mountPath": path} | options]
    return {"volumeMounts": mounts, "spec": {"volumes": [{"name": "own", source: {}}]}}


@pytest.mark.parametrize(
    ("given", "why"),
    [
        ({"label": "Demo_1"}, "must be NAME"),
        ({"annotations": {"kvcairn.io/container": "other"}}, "no container other"),
        ({"spec": {"os": {"name": "windows"}}}, "for Linux"),
        ({"spec": {"nodeSelector": {"kubernetes.io/os": "windows"}}}, "for Linux"),
        ({"spec": {"nodeSelector": {"kubernetes.io/arch": "s390x"}}}, "amd64 and arm64"),
        ({"spec": {"volumes": [{"name": "kvcairn-package"}]}}, "name kvcairn-package"),
        ({"spec": {"initContainers": [{"name": "kvcairn-path-0"}]}}, "name kvcairn-path-0"),
        ({"name": "kvcairn-package"}, "name kvcairn-package"),
        (mounted("/run/kvcairn/package/", "emptyDir"), "leaves no room"),
        (mounted("/var/run/kvcairn/connection/more", "emptyDir"), "leaves no room"),
        (mounted("/var/run/kvcairn", "secret"), "leaves no room"),
        (mounted("/run", "hostPath", readOnly=True), "leaves no room"),
    ],
)
def test_a_pod_that_our_additions_would_stop_is_left_whole_and_told_why(given, why):
    pod = pod_with(**given)
    new, warning = inject(pod)
    assert new["spec"] == pod["spec"] and why in warning == new["metadata"]["annotations"][SKIPPED]


@pytest.mark.parametrize(
    "given",
    [
        mounted("/run", "emptyDir"),
        mounted("/opt", "configMap"),
        {"spec": {"nodeSelector": {"kubernetes.io/arch": "arm64", "kubernetes.io/os": "linux"}}},
    ],
)
def test_a_near_miss_is_equipped(given):
    assert is_equipped(spec_of(**given)["containers"][0])


@pytest.mark.parametrize(
    ("resources", "ours"),
    [
        ({}, {}),
        (
            {"requests": {"cpu": "2", "memory": "8Gi"}, "limits": {"memory": "9Gi", "nvidia.com/gpu": "1"}},
            {"requests": {"cpu": "2", "memory": "8Gi"}, "limits": {"memory": "9Gi"}},
        ),
        (  # Still Guaranteed, and with no core of its own.
            {kind: {"cpu": "8", "memory": "8Gi"} for kind in ("requests", "limits")},
            {kind: {"cpu": "7999m", "memory": "8Gi"} for kind in ("requests", "limits")},
        ),
    ],
)
def test_the_init_containers_ask_for_no_more_than_the_engine_and_have_no_privilege(resources, ours):
    identity = {"runAsUser": 1000740000, "seccompProfile": {"type": "Localhost", "localhostProfile": "a"}}
    own = identity | {"privileged": True, "capabilities": {"add": ["IPC_LOCK"]}}
    theirs = [{"name": "sidecar", "restartPolicy": "Always"}]
    spec = spec_of(resources=copy.deepcopy(resources), securityContext=own, spec={"initContainers": theirs})
    assert spec["containers"][0]["resources"] == resources and spec["initContainers"][2:] == theirs
    for container in spec["initContainers"][:2]:
        assert container["resources"] == ours
        assert container["securityContext"] == identity | {
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        }


def test_a_pod_is_connected_before_its_cache_exists_or_lets_it_in():
    pod = pod_with(image="own", label="demo.team")
    early, warning = injected(pod, "guests", None, IMAGES)
    assert "no CacheCluster team/demo" in warning
    assert "not among the engineNamespaces" in inject(pod, "guests")[1]
    assert inject(pod, "guests", engineNamespaces=["guests"]) == (early, "")
    assert early["spec"]["volumes"][0]["secret"] == {"secretName": "demo.team-connection", "optional": True}


def test_shared_memory_can_be_declined_by_the_pod_or_its_namespace():
    def has_host_path(annotations, **options):
        pod, _ = injected(pod_with(annotations), "team", cache_with(mode="NodeLocal"), IMAGES, **options)
        assert "KVCAIRN_ZONE" in variables(pod["spec"]["containers"][0])
        return any("hostPath" in volume for volume in pod["spec"]["volumes"])

    assert has_host_path({}) and not has_host_path({"kvcairn.io/shared-memory": "false"})
    assert not has_host_path({}, host_paths=False)


def test_a_second_label_names_a_namespace_that_would_not_fit_in_the_first():
    pod, far = pod_with(), "n" * 63
    pod["metadata"]["labels"]["kvcairn.io/cache-namespace"] = far
    spec = inject(pod)[0]["spec"]
    assert variables(spec["containers"][0])["KVCAIRN_CACHE"] == f"demo.{far}.svc:7480"
    assert spec["volumes"][0]["secret"]["secretName"] == f"demo.{far}-connection"
    pod["metadata"]["labels"]["kvcairn.io/cache"] = "demo.other"
    assert "different namespaces" in inject(pod)[1]


def test_connector_settings_reach_the_engine_as_they_were_written(tmp_path):
    given = {"timeout": "2.5", "revision": "$(POD_NAME)$$", "mistyped": "x"}
    pod, _ = inject(pod_with({f"connector.kvcairn.io/{name}": text for name, text in given.items()}))
    pod["metadata"]["name"] = "engine-0"
    (engine,) = pod["spec"]["containers"]
    _, seen = Kubelet(pod, tmp_path, {engine["image"]: Image()}).process(engine)
    assert json.loads(seen["KVCAIRN_VLLM_SETTINGS"]) == json.loads(seen["KVCAIRN_SGLANG_SETTINGS"]) == given


def test_the_autoscaler_may_evict_for_our_volumes_and_for_no_more_of_the_pods_own():
    safe = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
    pod = pod_with({safe: "shm"}, **mounted("/data", "emptyDir"))
    new, _ = inject(pod, mode="NodeLocal")
    assert new["metadata"]["annotations"][safe] == "shm,kvcairn-sockets,kvcairn-package"
    assert safe not in inject(pod_with({"kvcairn.io/vllm": "none"}))[0]["metadata"]["annotations"]


@pytest.mark.parametrize(
    ("given", "source", "user"),
    [
        ({}, "ephemeral", 0),
        ({"spec": {"securityContext": {"fsGroup": 5, "runAsNonRoot": True}}}, "ephemeral", None),
        # These could not write to a new file system.
        ({"spec": {"securityContext": {"runAsNonRoot": True}}}, "emptyDir", None),
        ({"securityContext": {"runAsUser": 5}}, "emptyDir", 5),
        (mounted("/dev/shm", "emptyDir"), "emptyDir", None),
    ],
)
def test_with_a_storage_class_a_pod_gets_no_first_empty_dir_if_it_can_do_without(given, source, user):
    spec = injected(pod_with(**given), "team", cache_with(), IMAGES, storage_class="local")[0]["spec"]
    assert spec["volumes"][-1].keys() == {"name", source}
    assert [each["securityContext"].get("runAsUser") for each in spec["initContainers"]] == [user] * 2


def test_what_a_later_webhook_adds_or_replaces_is_seen_to_and_nothing_is_added_twice():
    pod, _ = inject(pod_with())
    first = pod["spec"]["containers"][0]
    first["env"].append({"name": "PYTHONPATH", "value": "/tracing"})
    pod["spec"]["containers"] += [{"name": "proxy", "image": "own"}, {"name": "b", "image": "vllm-openai"}]
    again, warning = inject(pod)
    first, proxy, second = again["spec"]["containers"]
    assert is_equipped(first) and is_equipped(second) and proxy == pod["spec"]["containers"][1]
    assert variables(first)["PYTHONPATH"] == f"{package.FOLDER}:/tracing"
    assert again["spec"]["volumes"] == pod["spec"]["volumes"] and not warning
    names = [each["name"] for each in again["spec"]["initContainers"]]
    assert names[0] == package.NAME and sorted(names[1:]) == ["kvcairn-path-0", "kvcairn-path-2"]
    assert inject(again) == (again, "")


def test_a_pod_is_no_longer_skipped_once_a_later_webhook_has_added_its_container():
    pod, _ = inject(pod_with({"kvcairn.io/container": "late"}))
    pod["spec"]["containers"].append({"name": "late", "image": "own"})
    again, warning = inject(pod)
    assert is_equipped(again["spec"]["containers"][1])
    assert not warning and SKIPPED not in again["metadata"]["annotations"]
