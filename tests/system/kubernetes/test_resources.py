"""What the API server takes, and what the operator makes of it."""

import json

from kvcairn_operator.builders.certificates import issue
from kvcairn_operator.resources.models import ClusterStatus, Condition, Saved, Sizing, TenantStatus
from tests.operator.conftest import NOW
from tests.system.kubernetes.kube import condition, resource, until

HOST = {"host": {"size": "1Gi"}}
BLOCKED = {"tiers": HOST, "tls": {"secretName": "absent"}}  # No pod is made for it.
BAD_SPECS = [
    ({}, "tiers"),
    *(
        ({"tiers": {"host": {"size": size}}}, "a unit, with no space and no B")
        for size in ("8GiB", "8 gb", "8 gigs", "8m", "8", 8)
    ),
    ({"tiers": HOST, "podTemplate": {"resources": {"limits": {"memory": "9GiB"}}}}, "no space and no B"),
    (
        {"tiers": HOST | {"redis": {"secretName": "own", "nodeSelector": {"a": "b"}}}},
        "that the operator runs",
    ),
    ({"tiers": {"host": {"size": "1Ki"}}}, "must be from 1Mi to 15Ti"),
    ({"tiers": HOST | {"disk": {"size": "1Gi", "hitThreshold": 3}}}, "goes with writePolicy"),
    ({"tiers": HOST | {"disk": {"size": "1Gi", "writePolicy": "never"}}}, "supported values"),
    ({"tiers": HOST | {"redis": {"size": "1Gi", "secretName": "own"}}}, "and not both"),
    ({"tiers": HOST | {"hots": {}}}, "unknown field"),
    ({"tiers": HOST, "podTemplate": {"resources": {"requests": {"cpu": "1core"}}}}, "should match"),
    (
        {"tiers": HOST | {"disk": {"size": "1Gi"}, "device": {"size": "1Gi", "writePolicy": "WriteBack"}}},
        "copies only",
    ),
    ({"tiers": HOST | {"disk": {"size": "1Gi", "extraPaths": ["/mnt/b"]}}}, "count in Pool mode"),
    ({"tiers": HOST | {"s3": {"url": "https://bucket", "size": "1Gi"}}}, "should match"),
    ({"tiers": HOST, "replicas": 17}, "add tiers.redis"),
    ({"tiers": HOST, "replicas": -1}, "greater than or equal to 0"),
    *(({"tiers": HOST, "retention": time}, "as in 90m, 12h or 7d") for time in (7, "7 days", "1000d")),
    ({"tiers": HOST, "mode": "NodeLocal", "replicas": 2}, "drop replicas"),
    ({"tiers": HOST, "tls": {"enabled": False, "secretName": "own"}}, "needs enabled: true"),
    (
        {"tiers": HOST, "podTemplate": {"resources": {"limits": {"memory": "1G"}}}},
        "above tiers.host.size",
    ),
]


def test_a_bad_spec_is_refused_with_its_cause(ns):
    for spec, cause in BAD_SPECS:
        assert cause in ns.apply(resource("CacheCluster", "demo", spec), check=False).stderr
    assert "at most 40" in ns.apply(resource("CacheCluster", "a.b", {"tiers": HOST}), check=False).stderr
    assert not ns.get("cacheclusters")
    assert "reserved at start" in ns.kubectl("explain", "cachecluster.spec.tiers.host.size").stdout


def test_sizes_and_text_reach_the_pod_as_they_were_typed(ns):
    note = {"note": "caf\u00e9 \U0001f680 $(MACHINE) #1: {x}"}
    template = {"resources": {"requests": {"cpu": 0.1, "ephemeral-storage": "1G"}}, "annotations": note}
    template |= {
        "serviceAccountName": "default",
        "env": [{"name": "A", "value": "b"}],
        "args": ["--zone=own"],
    }
    template |= {
        "volumes": [{"name": "v", "emptyDir": {}}],
        "volumeMounts": [{"name": "v", "mountPath": "/v"}],
    }
    redis = {"size": "0.1G", "nodeSelector": {"kubernetes.io/os": "linux"}, "tolerations": [{"key": "a"}]}
    tiers = {"host": {"size": "0.0625Gi"}, "disk": {"size": "0.2501Gi"}, "redis": redis}
    ns.make_cache(tiers=tiers, podTemplate=template)
    pod = ns.nodes()["demo-0"]
    requests = pod["spec"]["containers"][0]["resources"]["requests"]
    assert requests == {"cpu": "100m", "memory": "609Mi", "ephemeral-storage": "1G"}
    assert ns.kubectl("exec", "demo-0", "--", "sh", "-c", "touch /v/$A && ls /v").stdout == "b\n"
    assert (
        pod["spec"]["serviceAccountName"] == "default"
        and "--zone=own" in pod["spec"]["containers"][0]["args"]
    )
    assert note.items() <= pod["metadata"]["annotations"].items()
    (pod,) = ns.get("pods", "--selector=app.kubernetes.io/component=redis")
    assert pod["spec"]["nodeSelector"] == redis["nodeSelector"] and {"key": "a"} in pod["spec"]["tolerations"]


def test_every_status_field_is_read_back_as_it_was_written(ns):
    def filled(model, **values):
        """Any field that is not given is text."""
        return model(**{name: f"some {name}" for name in model.model_fields} | values)

    ready = filled(
        Condition, status="True", observed_generation=1, last_transition_time="2026-01-01T00:00:00Z"
    )
    common = {"observed_generation": 1, "conditions": [ready]}
    counts = {"replicas": 3, "ready_replicas": 2, "engines": 1}
    for kind, spec, status in [
        (
            "CacheCluster",
            BLOCKED,
            filled(ClusterStatus, sizing=filled(Sizing), saved=filled(Saved), **common, **counts),
        ),
        ("CacheTenant", {"cache": "absent"}, filled(TenantStatus, **common)),
    ]:
        ns.apply(resource(kind, "demo", spec))
        change = json.dumps([{"op": "add", "path": "/status", "value": status.dump()}])
        # The answer is what was stored. A later read could find the operator's own status again.
        stored = ns.kubectl(
            "patch", kind, "demo", "--subresource=status", "--type=json", "-p", change, "-ojson"
        )
        assert json.loads(stored.stdout)["status"] == status.dump()


def test_all_tiers_work_drift_is_repaired_and_deletion_takes_everything(ns):
    disk = {"size": "256Mi", "writePolicy": "WriteThroughSelective", "hitThreshold": 2}
    ns.make_cache(tiers={"disk": disk, "redis": {"size": "32Mi", "writePolicy": "WriteThrough"}})
    client = ns.client()
    client.store(10)
    assert client.hits(20) == 10
    (node,) = json.loads(ns.plugin("status", "--json").stdout)["nodes"].values()
    assert node["redis"]["up"] and node["redis"]["url"].startswith("rediss://") and node["tls"]

    cache = until(
        lambda: (
            (c := ns.get("cachecluster", "demo"))["status"].get("saved", {}).get("tokens") == "1,045" and c
        )
    )
    assert cache["status"]["sizing"]["current"] == cache["status"]["sizing"]["double"] != "0%"
    # The schema prunes none of them.
    assert cache["status"].keys() == {field.alias for field in ClusterStatus.model_fields.values()}
    assert not cache["metadata"].get("finalizers")
    columns = " ".join(ns.kubectl("get", "cachecluster").stdout.split())
    heading = "NAME TOKENS SAVED GPU TIME SAVED TTFT HIT/MISS HIT RATE READY USED HEALTH STATUS AGE"
    assert columns.startswith(f"{heading} demo 1,045 ") and " 1/1 " in columns
    assert ns.nodes()["demo-0"]["spec"]["containers"][0]["resources"]["requests"]["memory"] == "609Mi"
    assert (
        "mode cannot be changed"
        in ns.kubectl(
            "patch",
            "cachecluster",
            "demo",
            "--type=merge",
            "-p",
            '{"spec": {"mode": "NodeLocal"}}',
            check=False,
        ).stderr
    )

    credential, uids = ns.get("secret", "demo-connection")["data"], ns.uids()
    ns.kubectl("delete", "secret/demo-connection", "service/demo", "networkpolicy/demo")
    ns.kubectl("patch", "pdb", "demo", "--type=merge", "-p", '{"spec": {"maxUnavailable": 5}}')
    until(lambda: ns.get("pdb", "demo")["spec"]["maxUnavailable"] == 1 and ns.get("networkpolicy", "demo"))
    assert ns.get("secret", "demo-connection")["data"] == credential
    until(lambda: client.hits(10) == 10)
    assert ns.uids() == uids

    ns.kubectl("delete", "cachecluster", "demo")
    until(lambda: not ns.get("statefulsets,deployments,services,secrets,networkpolicies,pdb,pvc"))


def test_what_is_someone_elses_is_left_alone_and_a_refusal_is_reported(ns):
    ns.kubectl("create", "service", "clusterip", "demo", "--tcp=80")
    theirs = ns.get("service", "demo")
    ns.make_cache(wait=False, podTemplate={"tolerations": [{"operator": "Sometimes"}]})
    assert "Service demo" in ns.says("Ready", "NameTaken")["message"]
    assert ns.get("service", "demo") == theirs
    ns.kubectl("delete", "service", "demo")
    ns.patch({"handOverSeconds": 30})
    assert "Sometimes" in ns.says("Ready", "Refused")["message"]
    assert ns.kubectl(
        "wait", "cachecluster/demo", "--for=condition=Progressing=false", "--timeout=1s", check=False
    ).returncode
    assert "Sometimes" in ns.says("Degraded", "UpdateStuck")["message"]
    ns.patch({"podTemplate": {"tolerations": [{"opperator": "Exists"}]}})
    assert "opperator" in ns.says("Ready", "Refused")["message"]
    ns.patch({"podTemplate": {"tolerations": None, "securityContext": {"runAsUser": 0}}})
    assert "PodSecurity" in ns.says("Ready", "PodRefused")["message"]
    assert ns.events("NameTaken") and ns.events("Refused")


def test_tenants_and_other_namespaces_get_their_own_secrets(ns, namespaces):
    theirs = namespaces()
    ns.make_cache(wait=False, replicas=2, engineNamespaces=["no-such-namespace"])
    ns.apply(
        resource(
            "CacheTenant", "search", {"cache": "demo", "quota": "8Mi", "engineNamespaces": [theirs.name]}
        )
    )
    ns.says("Ready", "Ready")
    ns.says("Ready", "Ready", ("cachetenant", "search"))
    assert "no-such-namespace" in ns.says("Degraded", "NamespaceNotServed")["message"]
    assert "NamespaceNotServed" in ns.plugin("doctor", check=False).stdout
    assert ns.get("cachetenant", "search")["status"]["used"] == "0B/8Mi"
    (allowed, _) = ns.get("networkpolicy", "demo")["spec"]["ingress"][0]["from"]
    assert theirs.name in allowed["namespaceSelector"]["matchExpressions"][0]["values"]

    search = theirs.client(cache=f"demo.{ns.name}", labels={"kvcairn.io/tenant": "search"})
    theirs.client("uninvited", cache=f"demo.{ns.name}")
    search.store(5)
    assert (search.hits(5), ns.client().hits(5)) == (5, 0)
    assert "not among the engineNamespaces" in until(lambda: theirs.events("CacheUnavailable"))[0]
    assert [secret["metadata"]["name"] for secret in theirs.get("secrets")] == [
        f"demo.{ns.name}-connection.search"
    ]

    ns.kubectl("delete", "cachetenant", "search")
    until(lambda: not theirs.get("secrets") and not ns.get("secret", "demo-connection.search"))
    until(lambda: "tenant=search" in ns.plugin("purge", "--list").stdout)
    assert "search" not in json.loads(ns.plugin("status", "--json").stdout)["tenants"]

    ns.plugin("purge", "--model", "org/other", "--force")
    ns.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=node", "--now")
    until(lambda: "model=org/other" in ns.plugin("purge", "--list", check=False).stdout)


def test_a_bad_image_stops_the_update_and_says_so_and_kv_expires(ns):
    ns.make_cache(replicas=2)
    client = ns.client()
    client.store(10)
    ns.patch({"image": "localhost/mistyped:1"})
    assert "cannot pull localhost/mistyped:1" in ns.says("Degraded", "UpdateStuck")["message"]
    assert client.hits(10) == 10
    ns.patch({"retention": "5s"})
    until(lambda: client.hits(10) == 0)


def test_a_given_certificate_is_checked_served_and_replaced(ns):
    def give(host):
        files = issue(host, NOW)
        ns.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own"}, "stringData": files})
        return ns.get("secret", "own")["data"]["ca.crt"]

    give("elsewhere.example")
    ns.make_cache(wait=False, tls={"secretName": "own"}, overlapSeconds=2)
    assert f"not for demo.{ns.name}.svc" in ns.says("Ready", "BadTlsSecret")["message"]
    for _ in range(2):
        authority = give(f"demo.{ns.name}.svc")
        until(lambda: (ns.get("secret", "demo-connection") or {}).get("data", {}).get("ca.crt") == authority)  # noqa: B023
        until(lambda: ns.plugin("doctor", check=False).returncode == 0)
    assert ns.nodes()["demo-0"]["status"]["containerStatuses"][0]["restartCount"] == 0


def test_gpu_nodes_land_only_where_there_is_one_and_say_when_it_does_not_work(ns, machines):
    def advertise(count):
        change = json.dumps(
            {"status": {field: {"nvidia.com/gpu": count} for field in ("capacity", "allocatable")}}
        )
        ns.kubectl("patch", "node", machines[-1], "--subresource=status", "--type=merge", "-p", change)

    ns.make_cache(wait=False, replicas=2, tiers={"device": {"size": "1Gi"}})
    assert "Insufficient nvidia.com/gpu" in ns.says("Ready", "NoGpuAvailable")["message"]
    advertise("2")
    try:
        assert "no working CUDA device: " in ns.says("Ready", "NoWorkingGpu")["message"]
        until(lambda: all(condition(pod, "PodScheduled")["status"] == "True" for pod in ns.nodes().values()))
        assert [pod["spec"]["nodeName"] for pod in ns.nodes().values()] == machines[-1:] * 2
        for pod in ns.nodes().values():
            (node,) = pod["spec"]["containers"]
            assert node["resources"]["limits"]["nvidia.com/gpu"] == "1" and "node-cuda" in node["image"]
    finally:
        advertise(None)
