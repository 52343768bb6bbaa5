"""The examples for Argo CD and KEDA. Neither runs here, so each is given to what it would hand them to."""

import pytest
import yaml
from lupa.lua51 import LuaRuntime

from tests.system.kubernetes.kube import CHECKOUT, idle_pod, resource, until


def example(name):
    return yaml.safe_load((CHECKOUT / "examples" / name).read_text())


def health(of):
    """As in Argo CD: Lua 5.1, without the libraries that it leaves closed."""
    lua = LuaRuntime()
    lua.execute("string, math, io = nil, nil, nil")
    lua.globals().obj = lua.table_from(of, recursive=True)
    found = lua.execute(
        example("argocd-health.yaml")["data"][f"resource.customizations.health.kvcairn.io_{of['kind']}"]
    )
    return found.status, found.message


@pytest.mark.long
def test_argo_cd_sees_a_cache_and_a_tenant_through_their_states(ns):
    tenant = "cachetenant", "search"
    ns.apply(resource("CacheTenant", "search", {"cache": "demo"}))
    ns.says("Ready", "NoSuchCache", tenant)
    assert health(ns.get(*tenant))[0] == "Progressing"
    ns.make_cache(wait=False, podTemplate={"nodeSelector": {"no": "machine"}})
    ns.says("Ready", "Unschedulable")
    assert health(ns.get("cachecluster", "demo"))[0] == "Progressing"
    ns.patch({"podTemplate": {"nodeSelector": None}})
    ns.settled()
    ns.says("Ready", "Ready", tenant)
    cache = ns.get("cachecluster", "demo")
    for each in (cache, ns.get(*tenant)):
        assert health(each)[0] == "Healthy"
        assert health(each | {"metadata": {"generation": 99}})[0] == "Progressing"
        assert health({part: each[part] for part in each.keys() - {"status"}})[0] == "Progressing"

    ns.apply(idle_pod("skipped", {"kvcairn.io/tenant": "No_Name"}))
    ns.says("Degraded", "EnginesSkipped")
    status, message = health(ns.get("cachecluster", "demo"))
    assert status == "Degraded" and "skipped" in message
    ns.kubectl("delete", "pod", "skipped")
    ns.patch({"tls": {"secretName": "nope"}})
    ns.says("Ready", "BadTlsSecret")
    assert health(ns.get("cachecluster", "demo"))[0] == "Degraded"
    ns.patch({"tls": {"secretName": None}, "replicas": 0})
    until(lambda: health(ns.get("cachecluster", "demo"))[0] == "Suspended")


@pytest.mark.long
def test_the_autoscaler_that_keda_would_make_scales_a_cache(ns):
    given = example("keda.yaml")["spec"]
    target = {"type": "AverageValue", "averageValue": given["triggers"][0]["metadata"]["value"]}
    spec = {
        "scaleTargetRef": given["scaleTargetRef"],
        "minReplicas": given["minReplicaCount"],
        "maxReplicas": given["maxReplicaCount"],
        "metrics": [{"type": "External", "external": {"metric": {"name": "workload"}, "target": target}}],
    } | given["advanced"]["horizontalPodAutoscalerConfig"]
    ns.make_cache(wait=False, replicas=1)
    ns.apply(resource("HorizontalPodAutoscaler", "demo", spec, "autoscaling/v2"))
    until(lambda: len(ns.nodes()) == 2)
    assert ns.settled()["ready"] == "2/2"
