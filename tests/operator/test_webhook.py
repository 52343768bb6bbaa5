import asyncio
import base64
import json
from types import SimpleNamespace

import jsonpatch

from kvcairn_operator.inject.pod import injected
from kvcairn_operator.queue import Queue
from kvcairn_operator.reconcile import Reconciler
from kvcairn_operator.resync import Resync
from kvcairn_operator.settings import Settings
from kvcairn_operator.webhook import CONFINED_PATH, PATH, Webhook
from tests.operator.conftest import IMAGES


def review(pod, caches=None, path=PATH):
    async def body():
        return {"request": {"uid": "request-1", "namespace": "team", "object": pod}}

    http = SimpleNamespace(json=body, path=path)
    answer = json.loads(asyncio.run(Webhook(IMAGES, caches or {}).review(http)).text)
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


def test_after_a_restart_a_cache_is_known_before_its_first_pass(api, client):
    api.add_cache("demo", mode="NodeLocal")
    settings = Settings(namespace="system", images=IMAGES)
    reconciler = Reconciler(client, settings)
    Resync(client, settings, reconciler, Queue(reconciler.reconcile, workers=0)).list_caches()
    pod = {"metadata": {"labels": {"kvcairn.io/cache": "demo"}}, "spec": {"containers": [{"name": "main"}]}}
    response = review(pod, reconciler.caches)
    assert response["warnings"] == [] and b"/run/kvcairn/team/demo" in base64.b64decode(response["patch"])
    assert b"hostPath" not in base64.b64decode(review(pod, reconciler.caches, CONFINED_PATH)["patch"])
