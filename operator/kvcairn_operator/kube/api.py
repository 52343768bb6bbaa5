"""The Kubernetes API, with plain dicts. Every request has a deadline."""

import contextlib
import json
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from typing import Any

import kubernetes
import urllib3

from kvcairn_operator.builders.cache import API_VERSIONS, digest
from kvcairn_operator.resources.models import Object

log = logging.getLogger("kvcairn.operator")

_MANAGER = "kvcairn-operator"
_APPLY = "application/apply-patch+yaml"
_VERSIONS = API_VERSIONS | {"Lease": "coordination.k8s.io/v1", "Node": "v1"}
_PAGE = 250
_MOST_REMEMBERED = 65536
_ATTEMPTS = 5
# Server-side apply answers an unknown field or a malformed value with a 500.
_MALFORMED = re.compile("failed to (create typed patch|convert new) object")


class ApiError(Exception):
    """A request to the API server has failed. `code` is 0 if there was no answer."""

    def __init__(self, code: int, message: str) -> None:
        super().__init__(message)
        self.code = code

    @property
    def is_refusal(self) -> bool:
        """Whether the same request would get the same answer."""
        return self.code in (400, 403, 413, 422) or bool(_MALFORMED.search(str(self)))


def _path(kind: str, namespace: str, name: str = "") -> str:
    version = _VERSIONS[kind]
    plural = f"{kind.lower()}s".replace("policys", "policies")
    parts = [
        "/apis" if "/" in version else "/api",
        version,
        namespace and f"namespaces/{namespace}",
        plural,
        name,
    ]
    return "/".join(filter(None, parts))


def _place(resource: Object) -> str:
    metadata = resource["metadata"]
    return _path(resource["kind"], metadata.get("namespace", ""), metadata["name"])


def _as_yaml(resource: Object) -> bytes:
    """The resource for a server-side apply.

    JSON is YAML, except for the surrogate pairs that it escapes an emoji with.
    """
    text = json.dumps(resource, ensure_ascii=False)
    return re.sub("[\x7f-\uffff]", lambda found: f"\\u{ord(found[0]):04x}", text).encode()


def _complaint(body: bytes) -> str:
    """The API server's rate limiter and proxies answer in plain text."""
    try:
        return str(json.loads(body)["message"])
    except (ValueError, KeyError, TypeError):
        return body[:200].decode(errors="replace").strip()


class Api:
    """A client of the Kubernetes API."""

    def __init__(self, seconds: float, may_write: Callable[[], bool] = lambda: True) -> None:
        self._seconds, self._may_write = seconds, may_write
        self._writes, self._written = 0, threading.Condition()  # Those that are on their way.
        self._applied: dict[str, tuple[str, str]] = {}  # What was last applied, and the version that it gave.
        self._log_in()

    def _log_in(self) -> None:
        configuration = kubernetes.client.Configuration()
        try:
            kubernetes.config.load_incluster_config(configuration)
        except kubernetes.config.ConfigException:
            kubernetes.config.load_kube_config(client_configuration=configuration)
        configuration.retries = False  # The queue tries again.
        self._client = kubernetes.client.ApiClient(configuration)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with self._written:
            if not self._may_write():
                raise ApiError(409, "this replica does not lead")
            self._writes += 1
        try:
            yield
        finally:
            with self._written:
                self._writes -= 1
                self._written.notify_all()

    def wait_for_writes(self, seconds: float) -> bool:
        """Whether all that were on their way have ended."""
        with self._written:
            return self._written.wait_for(lambda: not self._writes, seconds)

    def _call(
        self, method: str, path: str, body: Any = None, kind: str = "application/json", **query: Any
    ) -> Object:
        def send() -> Any:
            request = self._client.param_serialize(
                method,
                path,
                query_params=[item for item in query.items() if item[1]],
                header_params={"Accept": "application/json", "Content-Type": kind},
                body=body,
                auth_settings=["BearerToken"],
            )
            with contextlib.nullcontext() if method == "GET" else self._writing():
                response = self._client.call_api(*request, _request_timeout=self._seconds)
                response.read()
            return response

        try:
            response = send()
            if response.status == 401:  # The token has been rotated.
                self._log_in()
                response = send()
            for _ in range(_ATTEMPTS - 1):
                pause = response.headers.get("Retry-After", "")
                if not (response.status == 429 and pause.isdecimal()):
                    break
                time.sleep(min(int(pause), self._seconds))
                response = send()
            log.debug("%s %s: %s", method, path, response.status)
            if response.status >= 300:
                raise ApiError(
                    response.status, _complaint(response.data) or f"{method} {path}: {response.status}"
                )
            answer: Object = json.loads(response.data)
        except (urllib3.exceptions.HTTPError, kubernetes.client.ApiException, ValueError) as error:
            raise ApiError(0, f"{method} {path}: {error}") from error
        return answer

    def _unless(self, codes: tuple[int, ...], *request: Any, **query: Any) -> Object | None:
        try:
            return self._call(*request, **query)
        except ApiError as error:
            if error.code in codes:
                return None
            raise

    def get(self, kind: str, namespace: str, name: str) -> Object | None:
        return self._unless((404,), "GET", _path(kind, namespace, name))

    def each(self, kind: str, namespace: str, labels: str = "", fields: str = "") -> list[Object]:
        """List the objects of a kind, in all namespaces if `namespace` is empty."""
        path = _path(kind, namespace)
        selectors: Object = {"labelSelector": labels, "fieldSelector": fields}
        page = self._call("GET", path, limit=_PAGE, **selectors)
        items = page["items"]
        while more := page["metadata"].get("continue"):
            if following := self._unless((410,), "GET", path, limit=_PAGE, **selectors, **{"continue": more}):
                page = following
                items += page["items"]
            else:  # The token has expired, which cannot happen to a list in one piece.
                page = self._call("GET", path, **selectors)
                items = page["items"]
        return [item | {"kind": kind, "apiVersion": _VERSIONS[kind]} for item in items]

    def each_in(self, namespaces: list[str], kind: str, labels: str = "") -> list[Object]:
        """List the objects in these namespaces, or with none in all.

        One that is deleted takes our Role along, and must not stop the rest.
        """
        items, refused = [], 0
        for namespace in namespaces or [""]:
            try:
                items += self.each(kind, namespace, labels)
            except ApiError as error:
                refused += 1
                if error.code != 403 or refused >= len(namespaces):
                    raise
        return items

    def create(self, resource: Object) -> Object:
        path = _path(resource["kind"], resource["metadata"]["namespace"])
        return self._call("POST", path, resource, fieldManager=_MANAGER)

    def replace(self, resource: Object) -> Object:
        """Replace an object. That is refused if it has changed since it was read."""
        return self._call("PUT", _place(resource), resource, fieldManager=_MANAGER)

    def apply(self, wanted: Object, live: Object | None, only_if_unchanged: bool = False) -> Object:
        """Apply an object on the server.

        Sends nothing if neither `wanted` nor the live object has changed since the last time.
        """
        path, content = _place(wanted), digest(wanted)
        if live and self._applied.get(path) == (content, live["metadata"]["resourceVersion"]):
            return live
        if live and only_if_unchanged:
            wanted = wanted | {
                "metadata": wanted["metadata"] | {"resourceVersion": live["metadata"]["resourceVersion"]}
            }
        applied = self._call("PATCH", path, _as_yaml(wanted), _APPLY, fieldManager=_MANAGER, force="true")
        if len(self._applied) > _MOST_REMEMBERED:
            self._applied.clear()
        self._applied[path] = content, applied["metadata"]["resourceVersion"]
        return applied

    def set_status(self, resource: Object, status: Object) -> None:
        """Write an object's status. That is refused if it has changed since it was read."""
        self._call("PUT", f"{_place(resource)}/status", resource | {"status": status}, fieldManager=_MANAGER)

    def patch(self, resource: Object, change: Object) -> Object:
        change = change | {"metadata": change.get("metadata", {}) | {"uid": resource["metadata"]["uid"]}}
        return self._call(
            "PATCH", _place(resource), change, "application/merge-patch+json", fieldManager=_MANAGER
        )

    def delete(self, resource: Object, **options: object) -> None:
        """This very object, and not a successor with its name."""
        body = {
            "preconditions": {"uid": resource["metadata"]["uid"]},
            "propagationPolicy": "Background",
        } | options
        self._unless((404, 409), "DELETE", _place(resource), body)

    def event(self, about: Object, reason: str, message: str, warning: bool = False, once: str = "") -> None:
        """Post an Event. Of those with the same `once`, only the first is posted."""
        metadata, now = about["metadata"], datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {
                "name" if once else "generateName": f"{metadata['name']}.{once}",
                "namespace": metadata["namespace"],
            },
            "involvedObject": {field: about[field] for field in ("apiVersion", "kind")}
            | {field: metadata[field] for field in ("namespace", "name", "uid")},
            "type": "Warning" if warning else "Normal",
            "reason": reason,
            "message": message,
            "source": {"component": _MANAGER},
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        log.info("%s %s/%s: %s: %s", about["kind"], metadata["namespace"], metadata["name"], reason, message)
        try:
            self.create(event)
        except ApiError as error:  # As in a namespace that is being deleted. The work itself goes on.
            log.info("that Event was not posted: %s", error)
