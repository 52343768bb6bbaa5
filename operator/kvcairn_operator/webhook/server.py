"""The admission webhook. It asks nobody anything, and it never refuses a pod."""

import base64
import json
import logging
from collections.abc import Callable

import jsonpatch
from aiohttp import web

from kvcairn_operator.builders.cache import DesiredCache
from kvcairn_operator.inject.pod import injected, target_of
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.names import Key
from kvcairn_operator.resources.settings import Settings

log = logging.getLogger("kvcairn.operator")

# The chart has the API server call the second for namespaces whose Pod Security level refuses a hostPath.
PATH, CONFINED_PATH = "/pods", "/confined-pods"


class Webhook:
    """Answers the API server's admission reviews."""

    def __init__(self, settings: Settings, cache_at: Callable[[Key], DesiredCache | None]) -> None:
        self._settings, self._cache_at = settings, cache_at

    def _answer(self, request: Object, host_paths: bool) -> Object:
        pod, namespace = request["object"], request["namespace"]
        cache = self._cache_at(target_of(pod, namespace)[0])
        new, warning = injected(
            pod, namespace, cache, self._settings.images, host_paths, self._settings.package_storage_class
        )
        patch = base64.b64encode(json.dumps(jsonpatch.make_patch(pod, new).patch).encode()).decode()
        return {
            "patchType": "JSONPatch",
            "patch": patch,
            "warnings": [f"kvcairn: {warning}"] if warning else [],
        }

    async def review(self, http: web.Request) -> web.Response:
        request = (await http.json())["request"]
        try:
            answer = self._answer(request, host_paths=http.path != CONFINED_PATH)
        except Exception:  # Such as a pod that Kubernetes is about to refuse anyway.
            log.exception("leaving a pod in %s as it is", request.get("namespace"))
            answer = {}
        response = {"uid": request["uid"], "allowed": True} | answer
        return web.json_response(
            {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
        )
