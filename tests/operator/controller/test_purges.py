"""The operator's passes beside a real node and Redis, with this test as their kubelet."""

import threading
from types import SimpleNamespace

import pytest

from benchmarks.rig import Redis
from kvcairn.cluster.purging import purge_cluster
from kvcairn_operator.builders.secrets import files_of
from kvcairn_operator.controller import calls, purge_rules
from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.resources.names import CREDENTIAL_REVISION, Key
from kvcairn_operator.resources.settings import Settings
from tests.operator.conftest import IMAGES, NOW
from tests.support import ATTENTION, HYBRID, Run, metric, wait_for
from tests.support.clusters import replace

KEY = Key("team", "demo")


@pytest.fixture
def cluster(api, client, local_node, connect, stack, tmp_path, monkeypatch):
    it = SimpleNamespace(node=None, redis=stack.enter_context(Redis(tmp_path / "redis")))

    def files(name):
        return files_of(api.objects.get(("secrets", "team", name)))

    def new_operator():
        it.operator = Reconciler(client, Settings(namespace="system", images=IMAGES))

    def one_pass():
        it.operator.reconcile(KEY)
        given = files("demo-nodes")
        for name in ("tenants.toml", "tls.crt", "tls.key", "allow-plain"):
            if name not in given:
                (tmp_path / name).unlink(missing_ok=True)
            elif not (tmp_path / name).exists() or (tmp_path / name).read_text() != given[name]:
                replace(tmp_path / name, given[name])

    def new_node():
        if it.node:
            wait_for(lambda: not metric(it.node, "leases"))
            it.node.close()
        it.node = local_node(
            tenants=tmp_path / "tenants.toml",
            redis=it.redis.url,
            kept_purges=True,
            tls_cert=tmp_path / "tls.crt",
            tls_key=tmp_path / "tls.key",
            allow_plain_file=tmp_path / "allow-plain",
        )
        monkeypatch.setattr(calls, "DEFAULT_PORT", it.node.address.port)

    def declare(**annotations):
        metadata = {"namespace": "team", "name": "search", "annotations": annotations}
        head = {"apiVersion": "kvcairn.io/v1alpha1", "kind": "CacheTenant"}
        api.put("cachetenants", head | {"metadata": metadata, "spec": {"cache": "demo"}})

    def engine(secret="demo-connection"):
        wait_for(lambda: one_pass() or it.node.services.tenants.identity(files(secret)["credential"]))
        return connect(it.node, credential=files(secret)["credential"])

    def purge_while_it_runs(**selectors):
        outcomes = []
        job = threading.Thread(
            target=lambda: outcomes.append(purge_cluster(it.node.services.cluster, **selectors))
        )
        job.start()
        wait_for(lambda: one_pass() or outcomes)
        assert not outcomes[0].warnings

    vars(it).update(new_operator=new_operator, one_pass=one_pass, new_node=new_node, declare=declare)
    vars(it).update(files=files, engine=engine, purge=purge_while_it_runs)
    api.add_cache("demo", tls={"enabled": False}, volumeRetention="Retain")
    new_operator(), one_pass(), new_node()
    ready = {"type": "Ready", "status": "True", "lastTransitionTime": NOW.isoformat()}
    labels = KEY.labels("node") | {"controller-revision-hash": "1"}
    pod = {"spec": {"containers": [{}]}, "status": {"podIP": "127.0.0.1", "conditions": [ready]}}
    api.put("pods", pod | {"metadata": {"namespace": "team", "name": "demo-0", "labels": labels}})
    return it


def test_a_purge_outlasts_the_node_the_operator_and_a_redis_that_goes_back(cluster):
    purged, kept, cache = Run(40), Run(40, seed=1), cluster.engine()
    purged.store(cache, HYBRID), kept.store(cache, ATTENTION)
    wait_for(lambda: not metric(cluster.node, "redis_queue_sequences"))
    cluster.redis.client.save()
    cluster.purge(model="test/hybrid")
    cluster.redis.kill(), cluster.new_node(), cluster.redis.start(), cluster.new_operator()
    cache = cluster.engine()
    wait_for(lambda: kept.resumes_at(cache, ATTENTION))
    assert purged.resumes_at(cache, HYBRID) == 0


def test_a_tenant_that_is_made_again_starts_empty_and_a_new_credential_keeps_its_data(cluster, api):
    run = Run(40)
    cluster.declare()
    run.store(old := cluster.engine("demo-connection.search"), HYBRID)
    first = cluster.files("demo-connection.search")
    cluster.declare(**{CREDENTIAL_REVISION: "2"})
    wait_for(lambda: cluster.one_pass() or cluster.files("demo-connection.search") != first)
    assert cluster.node.services.tenants.identity(cluster.files("demo-connection.search")["credential"])
    assert (
        run.resumes_at(cluster.engine("demo-connection.search"), HYBRID) == run.resumes_at(old, HYBRID) == 40
    )
    api.add_cache("demo", tls={"enabled": False}, volumeRetention="Retain", overlapSeconds=0)
    wait_for(lambda: cluster.one_pass() or old.match(HYBRID, [1]).reason == "unauthorized")
    del api.objects["cachetenants", "team", "search"]
    cluster.declare(), cluster.new_operator()  # It never sees the name absent.
    new = cluster.engine("demo-connection.search")
    assert (run.resumes_at(new, HYBRID), run.store(new, HYBRID), run.resumes_at(new, HYBRID)) == (0, 40, 40)


def test_a_deleted_tenant_is_purged_from_the_node_and_from_redis(cluster, api):
    cluster.declare()
    Run(40).store(cluster.engine("demo-connection.search"), HYBRID)
    wait_for(lambda: cluster.redis.client.keys("kvcairn:1:c:*"))
    del api.objects["cachetenants", "team", "search"]
    wait_for(lambda: cluster.one_pass() or not metric(cluster.node, "pages"))
    wait_for(lambda: not cluster.redis.client.keys("kvcairn:1:c:*"))


@pytest.mark.parametrize(
    "mistake", [{"tls": {"secretName": "absent"}}, {"tiers": {"redis": {"secretName": "absent"}}}]
)
def test_a_mistake_in_the_spec_holds_up_neither_a_revocation_nor_a_purge(cluster, api, mistake):
    cluster.declare()
    Run(40).store(engine := cluster.engine("demo-connection.search"), HYBRID)
    cache = api.objects["cacheclusters", "team", "demo"]
    cache["spec"] |= {name: cache["spec"][name] | part for name, part in mistake.items()}
    del api.objects["cachetenants", "team", "search"]
    wait_for(lambda: cluster.one_pass() or not metric(cluster.node, "pages"))
    assert engine.match(HYBRID, [1]).reason == "unauthorized" and not cluster.files("demo-connection.search")
    conditions = api.objects["cacheclusters", "team", "demo"]["status"]["conditions"]
    assert [each["status"] for each in conditions] == ["False", "True", "True"] and "Bad" in api.readiness(
        "demo"
    )


def test_the_secrets_are_merged_and_a_pass_with_no_news_writes_nothing(cluster, api, monkeypatch):
    monkeypatch.setattr(purge_rules, "_SPARE_SECRETS", 2)
    for number in range(6):
        cluster.purge(origin=f"run-{number}")
    assert 1 <= sum(name.startswith("demo-purges.") for *_, name in api.objects) <= 2
    cluster.new_node(), cluster.new_operator()
    for _ in range(3):
        cluster.one_pass()
    assert metric(cluster.node, "rules", kind="purge") == 6
    api.writes.clear()
    cluster.one_pass()
    assert not [path for _, path in api.writes if "secrets" in path]


@pytest.mark.parametrize("is_the_same", [True, False])
def test_in_a_cache_that_is_made_again_only_the_same_tenant_finds_its_data_in_redis(
    cluster, api, is_the_same
):
    run = Run(40)
    cluster.declare()
    run.store(cluster.engine("demo-connection.search"), HYBRID)
    wait_for(lambda: not metric(cluster.node, "redis_queue_sequences"))
    cluster.one_pass()
    for key in [key for key in api.objects if key[0] in ("secrets", "" if is_the_same else "cachetenants")]:
        del api.objects[key]
    cluster.declare(), cluster.new_operator(), cluster.one_pass(), cluster.new_node()
    cache = cluster.engine("demo-connection.search")
    wait_for(lambda: cluster.one_pass() or cluster.node.services.shared_tier)
    assert run.resumes_at(cache, HYBRID) == 40 * is_the_same
