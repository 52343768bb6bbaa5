"""Changes that take several passes, with this test as the workloads' controllers."""

import pytest

from kvcairn_operator.builders.secrets import files_of
from kvcairn_operator.controller.reconcile import Reconciler
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings
from tests.operator.conftest import IMAGES

KEY = Key("team", "demo")


@pytest.fixture
def operator(client):
    return Reconciler(client, Settings(namespace="system", images=IMAGES))


def put_pod(api, name, spec):
    metadata = {"namespace": "team", "name": name, "labels": KEY.labels("node")}
    api.put("pods", {"metadata": metadata, "spec": spec, "status": {}})


def test_a_tenant_is_let_into_a_node_local_cache_only_once_no_node_shares_its_memory(api, operator):
    def after_a_pass():
        """Whether new nodes share their memory, and whether the tenant is let in."""
        operator.reconcile(KEY)
        tenants = files_of(api.objects["secrets", "team", "demo-nodes"])["credentials.json"]
        return "--shared-memory" in template()["containers"][0]["args"], "search" in tenants

    def template():
        return api.objects["daemonsets", "team", "demo"]["spec"]["template"]["spec"]

    def take_up_the_template():
        live = api.objects["daemonsets", "team", "demo"]
        api.put("daemonsets", live | {"status": {"observedGeneration": live["metadata"]["generation"]}})

    api.add_cache("demo", mode="NodeLocal")
    assert after_a_pass() == (True, False)
    take_up_the_template()
    old = template()
    head = {"apiVersion": "kvcairn.io/v1alpha1", "kind": "CacheTenant", "spec": {"cache": "demo"}}
    api.put("cachetenants", head | {"metadata": {"namespace": "team", "name": "search"}})
    assert after_a_pass() == after_a_pass() == (False, False)  # A node could yet be made from the old one.
    take_up_the_template()
    put_pod(api, "demo-a", old)
    put_pod(api, "demo-b", template())
    assert after_a_pass() == (False, False)
    assert (
        api.objects["cachetenants", "team", "search"]["status"]["conditions"][0]["reason"] == "MemoryShared"
    )
    put_pod(api, "demo-a", template())
    assert after_a_pass() == (False, True)
    del api.objects["cachetenants", "team", "search"]
    assert after_a_pass() == after_a_pass() == (False, False)  # No node has purged its data yet.


def test_all_of_a_nodes_volumes_are_seen(api, operator):
    api.add_cache("demo")
    mounted = [{"name": name, "persistentVolumeClaim": {}} for name in ("disk2", "disk")]
    put_pod(api, "demo-0", {"volumes": mounted})
    for volume in ("disk", "disk2", "disk3"):  # The last is made for its next pod.
        metadata = {"namespace": "team", "name": f"{volume}-demo-0", "labels": KEY.labels("node")}
        api.put("persistentvolumeclaims", {"metadata": metadata})
    (member,) = operator._members(operator._cache_of(KEY, api.objects["cacheclusters", "team", "demo"], []))
    assert [claim["metadata"]["name"] for claim in member.claims] == ["disk-demo-0", "disk2-demo-0"]
