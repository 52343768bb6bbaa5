"""Pods that join a cache by its label."""

import functools
import json
import shutil

import pytest
import yaml

from tests.connectors.vllm.serving.savings import check_savings
from tests.system.kubernetes.conftest import leader_metrics, untainted_machines
from tests.system.kubernetes.kube import (
    CHECKOUT,
    RESOURCES,
    container,
    deployment,
    idle_pod,
    image,
    resource,
    until,
)

LABEL = {"kvcairn.io/cache": "demo"}
SEED_A_HYBRID = (
    (CHECKOUT / "tests/engine/models.py").read_text()
    + """
save("qwen3_5_text", "/tmp/model")
from kvcairn_cli.main import main
main()
"""
)
GATED = """
import os, time, kvcairn
cache = kvcairn.connect(os.environ["KVCAIRN_CACHE"], engine="gated")
cache.announce(level="uncached", why="trial: it says so")
time.sleep(3600)
"""


def complete(ns, pod, prompt, **options):
    body = {
        "model": "/tmp/model",
        "prompt": prompt,
        "max_tokens": 16,
        "temperature": 0,
        "return_token_ids": True,
    } | options
    post = (
        "import sys, urllib.request as u; print(u.urlopen(u.Request('http://127.0.0.1:8000/v1/completions', "
        "sys.stdin.buffer.read(), {'Content-Type': 'application/json'})).read().decode())"
    )
    name = pod["metadata"]["name"]
    answer = json.loads(
        ns.kubectl("exec", "-i", name, "--", "python", "-c", post, given=json.dumps(body)).stdout
    )
    return (
        answer["id"],
        answer["choices"][0]["token_ids"],
        (answer["usage"].get("prompt_tokens_details") or {}).get("cached_tokens", 0),
    )


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_replaced_engine_resumes_at_the_exact_token_and_outlives_its_cache(ns):
    example = yaml.safe_load((CHECKOUT / "examples/cachecluster.yaml").read_text())
    ns.make_cache(wait=False, **example["spec"])
    workload, _ = yaml.safe_load_all((CHECKOUT / "examples/cpu-engine.yaml").read_text())
    # The example, with a seeded model in place of one that would have to be downloaded.
    (engine,) = workload["spec"]["template"]["spec"]["containers"]
    engine |= {"image": image("engine"), "command": ["python", "-c", SEED_A_HYBRID], "resources": RESOURCES}
    engine["args"][1] = "/tmp/model"
    # A busy machine takes minutes to unpack the engine's image, so only one does, and only for the first pod.
    workload["spec"]["template"]["spec"]["nodeName"] = untainted_machines()[0]
    ns.apply(workload)
    ns.settled()
    first = ns.running_pod("engine", 600)
    until(lambda: first["metadata"]["name"] in ns.plugin("status").stdout)

    prompt = list(range(1, 151))
    _, reply, cached = complete(ns, first, prompt)
    assert (len(reply), cached) == (16, 0)
    turn = [*prompt, *reply, 7, 8, 9]
    tokens = ",".join(map(str, turn))
    until(lambda: "165 of 169" in ns.plugin("explain", "--tokens", tokens, check=False).stdout)
    ns.kubectl("delete", "pod", first["metadata"]["name"])

    second = ns.running_pod("engine")
    request, resumed, cached = complete(ns, second, turn)
    assert cached == 150 + 16 - 1
    assert first["metadata"]["name"] in ns.plugin("explain", request).stdout
    again = complete(ns, second, turn)[2]  # The example's engine keeps nothing itself.
    until(
        lambda: ns.get("cachecluster", "demo")["status"].get("saved", {}).get("tokens") == str(cached + again)
    )

    ns.kubectl("delete", "cachecluster", "demo")
    until(lambda: not ns.get("secrets"))
    ns.kubectl("delete", "pod", second["metadata"]["name"])
    assert complete(ns, ns.running_pod("engine"), turn)[1:] == (resumed, 0)


@pytest.mark.timeout(1200)
def test_a_second_vllm_pod_resumes_the_firsts_conversation_at_the_exact_token(namespaces, machines):
    (libraries,) = CHECKOUT.glob(".venv-vllm/lib/python3.*/site-packages")
    if libraries.parent.name != "python3.11":
        pytest.skip("vLLM's environment is mounted in an image with Python 3.11: make it with that")
    ns = namespaces("privileged")
    ns.make_cache()
    mounts = {"site-packages": libraries, "checkout/tests": CHECKOUT / "tests"}
    flags = "--dtype=float32 --enforce-eager --max-model-len=1024 --kv-cache-memory-bytes=32M"
    engine = container(
        "engine",
        "vllm",
        args=[*flags.split(), "--enable-prompt-tokens-details"],
        readinessProbe={"httpGet": {"path": "/health", "port": 8000}, "periodSeconds": 1},
        volumeMounts=[
            {"name": path.name, "mountPath": f"/engine/{at}", "readOnly": True} for at, path in mounts.items()
        ],
    )
    volumes = [{"name": path.name, "hostPath": {"path": str(path)}} for path in mounts.values()]
    for name, machine in zip(("first", "second"), machines, strict=False):
        ns.apply(deployment(name, LABEL, containers=[engine], volumes=volumes, nodeName=machine))
    first, second = ns.running_pod("first", 600), ns.running_pod("second", 600)

    def levels():
        return [
            e["level"] for e in json.loads(ns.plugin("status", "--json").stdout)["engines"] if e["spaces"]
        ]

    until(lambda: levels() == ["exact"] * 2)
    check_savings(
        *(functools.partial(complete, ns, pod, ignore_eos=True) for pod in (first, second)),
        lambda *command: json.loads(ns.plugin(*command, "--json").stdout),
    )
    for start in range(5, 10):  # A lookup has a second, which a busy machine can miss.
        prompt = list(range(start, start + 301))
        _, reply, cached = complete(ns, first, prompt)
        assert (len(reply), cached) == (16, 0)
        turn = [*prompt, *reply, 7, 8, 9]
        explain = "explain", "--tokens", ",".join(map(str, turn))
        until(lambda: "316 of 320" in ns.plugin(*explain, check=False).stdout)  # noqa: B023
        _, resumed, cached = complete(ns, second, turn)
        if cached:
            break
    assert cached == 301 + 16 - 1
    assert complete(ns, second, turn, cache_salt="cold")[1:] == (resumed, 0)


def test_a_strict_namespace_takes_a_labelled_pod_which_starts_even_without_our_image(ns):
    ns.make_cache()
    least = {"cpu": "20m", "memory": "128Mi"}
    only = {"type": "Container", "min": least, "max": least}
    ns.apply(
        resource("LimitRange", "range", {"limits": [only]}, "v1"),
        resource("ResourceQuota", "quota", {"hard": {"limits.memory": "1Ti"}}, "v1"),
    )
    until(lambda: ns.get("resourcequota", "quota").get("status"))
    main = container(target="vllm", command=["sleep", "infinity"], resources={})
    pod = resource("Pod", "freed", {"containers": [main]}, "v1", labels=LABEL | {"app": "freed"})
    pod = json.loads(ns.apply(pod, flags=["--dry-run=server", "-o", "json"]).stdout)
    pod["spec"]["initContainers"][0]["image"] = image("missing")
    pod["spec"]["terminationGracePeriodSeconds"] = 0
    ns.apply(pod)

    ns.running_pod("freed")
    assert image("missing") in ns.events("CachePackageUnavailable")[0]
    path = ns.kubectl("exec", "freed", "--", "python", "-c", "import sys; print(sys.path)").stdout
    assert "'/engine/site-packages', '/engine/checkout'" in path


def test_without_the_webhook_the_patch_connects_a_pod_and_its_engines_reason_reaches_the_status(ns, tmp_path):
    ns.make_cache(wait=False)
    shutil.copytree(CHECKOUT / "examples/no-webhook", tmp_path / "patch")
    patch = tmp_path / "patch/kustomization.yaml"
    patch.write_text(
        patch.read_text()
        .replace("my-namespace", ns.name)
        .replace("localhost/kvcairn-client", image("client").rpartition(":")[0])
    )
    check = "import kvcairn; assert kvcairn.__file__.startswith('/var/run/kvcairn/package/')"
    plain = deployment("vllm", {}, containers=[container("vllm", command=["python", "-c", check + GATED])])
    (tmp_path / "vllm.yaml").write_text(json.dumps(plain))
    (tmp_path / "kustomization.yaml").write_text("resources: [vllm.yaml]\ncomponents: [patch]\n")
    ns.settled()
    ns.apply(yaml.safe_load(ns.kubectl("kustomize", tmp_path).stdout))
    skipped = ns.apply(idle_pod("skipped", {"kvcairn.io/tenant": "No_Name"}))

    assert len(ns.running_pod("vllm")["spec"]["initContainers"]) == 1  # The webhook had no part in it.
    assert until(lambda: ns.events("CacheUnused")) == [
        "gated serves at the level uncached. trial: it says so"
    ]
    assert "a tenant's name" in skipped.stderr
    assert "a tenant's name" in until(lambda: ns.events("CacheSkipped"))[0]

    assert f"{ns.name}/skipped: " in ns.says("Degraded", "EnginesSkipped")["message"]
    ns.kubectl("delete", "pod", "skipped")
    name, message = (
        ns.running_pod("vllm")["metadata"]["name"],
        ns.says("Degraded", "EnginesUncached")["message"],
    )
    assert name in message and "trial: it says so" in message
    metrics = leader_metrics()
    assert f'cache_namespace="{ns.name}",reason="EnginesUncached"}} 1.0' in metrics
    assert f'engine_pod="{name}"}} 0.0' in metrics


def test_node_local_engines_read_through_shared_memory(namespaces, machines):
    ns = namespaces("privileged")
    status = ns.make_cache(mode="NodeLocal", tiers={"disk": {"size": "128Mi"}})
    assert status["ready"] == f"{len(machines)}/{len(machines)}"
    client = ns.client(nodeName=machines[0])
    client.store(20)
    assert client.hits(20) == 20
    for name, pod in ns.nodes().items():
        metrics = ns.kubectl(
            "get", "--raw", f"/api/v1/namespaces/{ns.name}/pods/{name}:7481/proxy/metrics"
        ).stdout
        assert 'kvcairn_loaded_bytes_total{transport="tcp"} 0.0' in metrics
        is_local = pod["spec"]["nodeName"] == machines[0]
        assert ('kvcairn_loaded_bytes_total{transport="shm"} 0.0' not in metrics) == is_local
    assert ns.client("remote", nodeName=machines[1]).hits(20) == 20

    confined = namespaces("baseline")  # Which would refuse a pod with a hostPath.
    pod = idle_pod("confined", {"kvcairn.io/cache": f"demo.{ns.name}"})
    assert "KVCAIRN_ZONE" in confined.apply(pod, flags=["--dry-run=server", "-o", "json"]).stdout
