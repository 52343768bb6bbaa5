import asyncio
import base64
import json
from types import SimpleNamespace

import jsonpatch

from kvcairn_operator.inject.pod import injected
from kvcairn_operator.kube.catalog import Catalog
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings
from kvcairn_operator.webhook.server import CONFINED_PATH, PATH, Webhook
from tests.operator.conftest import IMAGES

SETTINGS = Settings(namespace="system", images=IMAGES)


def review(pod, cache_at=lambda key: None, path=PATH):
    async def body():
        return {"request": {"uid": "request-1", "namespace": "team", "object": pod}}

    http = SimpleNamespace(json=body, path=path)
    answer = json.loads(asyncio.run(Webhook(SETTINGS, cache_at).review(http)).text)
    assert (answer["apiVersion"], answer["kind"]) == ("admission.k8s.io/v1", "AdmissionReview")
    assert (answer["response"]["uid"], answer["response"]["allowed"]) == ("request-1", True)
    return answer["response"]


def test_a_pod_that_has_no_name_or_namespace_yet_gets_a_patch_and_a_warning():
    pod = {
        "metadata": {"generateName": "vllm-", "labels": {"kvcairn.io/cache": "demo"}},
        "spec": {"containers": [{"name": "vllm", "image": "vllm/vllm-openai", "args": ["org/model"]}]},
    }
    response = review(pod)
    patched = jsonpatch.apply_patch(pod, json.loads(base64.b64decode(response["patch"])))
    assert response["patchType"] == "JSONPatch" and patched == injected(pod, "team", None, IMAGES)[0] != pod
    assert "no CacheCluster team/demo" in response["warnings"][0]


def test_a_pod_that_is_not_even_valid_is_left_for_kubernetes_to_refuse():
    pod = {"metadata": {"labels": {"kvcairn.io/cache": "demo"}}, "spec": {"containers": None}}
    assert review(pod).keys() == {"uid", "allowed"}


def test_a_replica_that_makes_no_pass_knows_the_caches(api, client):
    api.add_cache("demo", mode="NodeLocal")
    catalog = Catalog(client, SETTINGS)
    catalog.list_caches()
    pod = {"metadata": {"labels": {"kvcairn.io/cache": "demo"}}, "spec": {"containers": [{"name": "main"}]}}
    response = review(pod, catalog.get)
    assert response["warnings"] == [] and b"/run/kvcairn/team/demo" in base64.b64decode(response["patch"])
    assert b"hostPath" not in base64.b64decode(review(pod, catalog.get, CONFINED_PATH)["patch"])


def test_a_slow_listing_does_not_undo_what_a_watch_has_said_since(api, client):
    api.add_cache("gone")
    gone, catalog = api.objects["cacheclusters", "team", "gone"], Catalog(client, SETTINGS)
    new = gone | {"metadata": gone["metadata"] | {"name": "new"}}

    def meanwhile(method, path, query):
        if path.endswith("cachetenants"):
            catalog.note(gone, exists=False)
            catalog.note(new, exists=True)

    api.fault = meanwhile
    catalog.list_caches()
    assert catalog.cache_keys() == {Key("team", "new")} and not catalog.get(Key("team", "gone"))
    api.fault = lambda *_: None
    catalog.list_caches()
    assert catalog.cache_keys() == {Key("team", "gone")}
