import json

import pytest
import yaml

from tests.system.kubernetes.conftest import (
    OPERATORS,
    SYSTEM,
    helm_uninstall,
    helm_upgrade,
    leader,
    leader_metrics,
)
from tests.system.kubernetes.kube import CHART, REGISTRY, admitted, idle_pod, image, run, until

EVERYTHING = [f"--set=monitoring.{part}.enabled=true" for part in ("serviceMonitor", "alerts", "dashboard")]


def render(*flags):
    return run("helm", "template", "kvcairn", CHART, *flags).stdout


def test_the_output_is_always_the_same_and_bad_values_are_refused():
    run("helm", "lint", "--strict", CHART, *EVERYTHING)
    assert render(*EVERYTHING) == render(*EVERYTHING)
    by_kind = {each["kind"]: each for each in yaml.safe_load_all(render(*EVERYTHING)) if each}
    assert by_kind["PrometheusRule"]["spec"] == yaml.safe_load((CHART / "files/alerts.yaml").read_text())
    assert json.loads(by_kind["ConfigMap"]["data"]["kvcairn.json"])["uid"] == "kvcairn"
    for flag, cause in [
        ("webhok.enabled=false", "webhok"),
        ("operator.logLevel=loud", "logLevel"),
        ("fullnameOverride=No_Name", "fullnameOverride"),
        ("image.pullPolicy=Sometimes", "pullPolicy"),
        *((f"operator.resources.limits.memory={size}", "limits/memory") for size in ("1GiB", "1 gb", 512)),
    ]:
        assert cause in run("helm", "template", CHART, "--set", flag, check=False).stderr.replace(".", "/")
    assert "name: r1-a-kvcairn-operator\n" in run("helm", "template", "1.a", CHART).stdout
    assert '{"cpu":0.1,"memory":"0.5Gi"}' in render(
        '--set-json=operator.resources.requests={"cpu":0.1,"memory":"0.5Gi"}'
    )


def test_helm_test_passes():
    assert "Succeeded" in run("helm", "test", "kvcairn", "--namespace", SYSTEM.name).stdout


def test_the_usual_roles_of_a_namespace_reach_its_caches(ns):
    def may(role, verb, *what):
        return ns.kubectl("auth", "can-i", verb, *what, f"--as={role}", check=False).returncode == 0

    for role in ("view", "edit", "admin"):
        ns.kubectl("create", "rolebinding", role, f"--clusterrole={role}", f"--user={role}")
        until(lambda: may(role, "list", "cacheclusters"))  # noqa: B023
        assert may(role, "create", "cachetenants") == (role != "view")
        assert may(role, "patch", "cacheclusters", "--subresource=scale") == (role != "view")
    assert not may("admin", "update", "cacheclusters", "--subresource=status")


@pytest.mark.alone
@pytest.mark.long
def test_it_can_be_applied_without_helm_and_installed_again_under_another_name(ns):
    ns.make_cache(wait=False)
    client = ns.client()
    client.store(5)
    values = ["fullnameOverride=kv", "commonLabels.team=ml", "operator.replicas=1", "operator.logLevel=debug"]
    values += ["operator.env[0].name=TZ", "operator.env[0].value=UTC", f"image.registry={REGISTRY}"]
    plain = render(f"--namespace={SYSTEM.name}", *(f"--set={value}" for value in values))
    made = [each for each in yaml.safe_load_all(plain) if each and each["kind"] != "CustomResourceDefinition"]
    assert {each["metadata"]["labels"]["team"] for each in made} == {"ml"}
    assert not {"Pod", "CacheCluster"} & {each["kind"] for each in made}

    def is_served():
        ns.kubectl("delete", "pdb", "demo")
        ns.kubectl("wait", "--for=create", "pdb/demo", "--timeout=120s")
        return "volumes" in admitted(ns.name, idle_pod("new", {}, automountServiceAccountToken=False))["spec"]

    with client.load(5) as tally:
        helm_uninstall()
        try:
            run("kubectl", "apply", "-f", "-", given=plain)
            SYSTEM.kubectl("rollout", "status", "deployment/kv-operator")
            (container,) = leader()["spec"]["containers"]
            assert is_served() and {"name": "TZ", "value": "UTC"} in container["env"]
            assert " DEBUG " in SYSTEM.kubectl("logs", "deployment/kv-operator").stdout
            run("kubectl", "delete", "-f", "-", given=yaml.safe_dump_all(made))
            helm_upgrade("--set=operator.replicas=1", release="other")
            assert leader()["metadata"]["name"].startswith("other-kvcairn-operator") and is_served()
        finally:
            run("kubectl", "delete", "--ignore-not-found", "-f", "-", given=yaml.safe_dump_all(made))
            helm_uninstall("other")
            helm_upgrade()
    assert tally["hits"] == tally["lookups"] > 0


def versions(ns):
    kinds = "cacheclusters,statefulsets,services,secrets,networkpolicies,pdb,pods"
    return {
        (each["kind"], each["metadata"]["name"]): each["metadata"]["resourceVersion"]
        for each in ns.get(kinds)
    }


@pytest.mark.alone
def test_an_upgrade_with_pinned_images_changes_no_cache_and_listed_namespaces_bound_the_rights(
    ns, namespaces
):
    other = namespaces()
    ns.make_cache()
    until(lambda: "kvcairn.io/secrets" in ns.nodes()["demo-0"]["metadata"].get("annotations", {}))
    before = versions(ns)
    pins = [
        "--set=image.tag=next",
        f"--set=images.operator={image('operator')}",
        f"--set=images.node={image('node')}",
    ]
    try:
        helm_upgrade(*pins, f"--set=watchNamespaces={{{ns.name}}}")
        until(lambda: all("next" in str(pod["spec"]) for pod in SYSTEM.pods(OPERATORS)))
        until(lambda: f'cache_namespace="{ns.name}"}} 1.0' in leader_metrics())
        assert versions(ns) == before

        def may(where, *what):
            operator = f"--as=system:serviceaccount:{SYSTEM.name}:kvcairn-operator"
            return where.kubectl("auth", "can-i", *what, operator, check=False).returncode == 0

        assert may(ns, "get", "secrets")
        assert not (
            may(other, "get", "secrets") or may(SYSTEM, "list", "secrets") or may(ns, "create", "pods")
        )
        ns.client().store(1)
        ns.kubectl("scale", "cachecluster", "demo", "--replicas=2")
        assert ns.settled()["ready"] == "2/2"
        assert "ERROR" not in SYSTEM.kubectl("logs", leader()["metadata"]["name"]).stdout
    finally:
        helm_upgrade()
