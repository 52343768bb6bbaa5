"""An API server that keeps objects and can be made to misbehave. It runs no controllers."""

import itertools
import json
import re
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import yaml

_PATH = re.compile(r"/(?:api/v1|apis/[^/]+/[^/]+)(?:/namespaces/([^/]+))?/([^/]+)(?:/([^/]+))?(/status)?")
_GROUP = {
    "name": "kvcairn.io",
    "versions": [{"version": "v1alpha1"}],
    "preferredVersion": {"version": "v1alpha1"},
}
_RESOURCES = [
    {
        "name": f"{kind.lower()}s",
        "singularName": "",
        "kind": kind,
        "namespaced": True,
        "verbs": ["list", "watch", "patch"],
    }
    for kind in ("CacheCluster", "CacheTenant")
]
_DISCOVERY = {
    "/api": {"versions": ["v1"]},
    "/api/v1": {
        "resources": [_RESOURCES[0] | {"name": "namespaces", "kind": "Namespace", "namespaced": False}]
    },
    "/apis": {"groups": [_GROUP]},
    "/apis/kvcairn.io/v1alpha1": {"resources": _RESOURCES},
}


def _selected(selector, labels):
    terms = [term.partition("=") for term in selector.split(",") if term]
    return all(label in labels and (not equals or labels[label] == value) for label, equals, value in terms)


class FakeApi(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.token = "first-dummy-token"
        self.objects = {}  # By plural, namespace and name.
        self.writes = []  # Every request that is no GET, but for a Lease's.
        self.changes = []  # For watches.
        self.watches = 0
        self.mute_watches = 0  # So many of the first watches say nothing more, and never end.
        self.stuck = ""  # Requests about a name that starts so are not answered.
        self.holding = threading.Event()  # There has been such a request.
        self.fault = lambda method, path, query: None  # Or an answer to give instead: code, body, headers.
        self.reads = 0
        self.changed = threading.Condition()
        self.closing = threading.Event()
        self._versions, self._renewals = itertools.count(1), itertools.count(1)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self):
        self.closing.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        pass  # A killed operator breaks its connections.

    def put(self, plural, new):
        with self.changed:
            key = plural, new["metadata"].get("namespace"), new["metadata"].get("name") or str(uuid.uuid4())
            old = self.objects.get(key)
            metadata = (
                {"uid": str(uuid.uuid4()), "generation": 1}
                | (old["metadata"] if old else {})
                | new["metadata"]
            )
            new = (old or {}) | new | {"metadata": metadata}
            if new != old:
                metadata["generation"] += bool(old and old.get("spec") != new.get("spec"))
                # For what is watched, a version is also a place in `changes`.
                metadata["resourceVersion"] = str(
                    next(self._renewals if plural == "leases" else self._versions)
                )
                if plural == "statefulsets":
                    new["status"] = {"observedGeneration": metadata["generation"], "updateRevision": "1"}
                self.objects[key] = new
                if plural != "leases":
                    self.changes.append((plural, {"type": "MODIFIED" if old else "ADDED", "object": new}))
                self.changed.notify_all()
            return self.objects[key]

    def add_cache(self, name, **spec):
        spec["tiers"] = {"host": {"size": "1Gi"}}
        head = {"apiVersion": "kvcairn.io/v1alpha1", "kind": "CacheCluster"}
        self.put("cacheclusters", head | {"metadata": {"namespace": "team", "name": name}, "spec": spec})

    def readiness(self, name):
        """The reason of its Ready condition."""
        conditions = self.objects["cacheclusters", "team", name].get("status", {}).get("conditions", [])
        return next((each["reason"] for each in conditions if each["type"] == "Ready"), None)

    def replicas(self, name):
        return self.objects.get(("statefulsets", "team", name), {}).get("spec", {}).get("replicas")

    def answer(self, method, path, query, body):
        if path in _DISCOVERY:
            return 200, _DISCOVERY[path]
        namespace, plural, name, _ = _PATH.fullmatch(path).groups()
        if self.stuck and (name or "").startswith(self.stuck):
            self.holding.set()
            self.closing.wait()
        with self.changed:
            old = self.objects.get((plural, namespace, name or body.get("metadata", {}).get("name")))
            if method == "GET" and name:
                self.reads += plural == "cacheclusters"
                return (200, old) if old else (404, {})
            if method == "GET":
                return 200, self._page(plural, namespace, query)
            self.writes += [(method, path)] * (plural != "leases")
            if method == "DELETE":
                return (200, self.objects.pop((plural, namespace, name))) if old else (404, {})
            version = body["metadata"].get("resourceVersion")
            if old and (method == "POST" or version not in (None, old["metadata"]["resourceVersion"])):
                return 409, {}
            if method == "PATCH" and plural == "pods":  # Only these get a merge patch of their spec.
                body = old | {field: old[field] | part for field, part in body.items()}
            return 200, self.put(plural, body)

    def _page(self, plural, namespace, query):
        items = [
            each
            for (kind, where, _), each in self.objects.items()
            if kind == plural and namespace in (None, where)
            if _selected(query.get("labelSelector", ""), each["metadata"].get("labels", {}))
        ]
        start = int(query.get("continue", 0))
        end = start + min(40, int(query["limit"])) if "limit" in query else len(items)
        more = {"continue": str(end)} if end < len(items) else {}
        return {"items": items[start:end], "metadata": {"resourceVersion": str(len(self.changes))} | more}


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        url, api = urlsplit(self.path), self.server
        query = dict(parse_qsl(url.query))
        content = self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}"
        is_yaml = "yaml" in self.headers.get("Content-Type", "")
        body = yaml.load(content, yaml.CSafeLoader) if is_yaml else json.loads(content)
        if self.headers.get("Authorization", "").partition(" ")[2] != api.token:
            self._send(401, {"kind": "Status", "code": 401, "message": "Unauthorized"})
        elif fault := api.fault(self.command, url.path, query):
            self._send(*fault)
        elif query.get("watch"):
            namespace, plural, *_ = _PATH.fullmatch(url.path).groups()
            self._watch(namespace, plural, int(query["resourceVersion"]), int(query["timeoutSeconds"]))
        else:
            self._send(*api.answer(self.command, url.path, query, body))

    do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = _serve

    def _send(self, code, body, headers=()):
        self.send_response(code)
        for header in headers:
            self.send_header(*header)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        if body is not None:
            self.wfile.write(body if isinstance(body, bytes) else json.dumps(body).encode())

    def _watch(self, namespace, plural, seen, seconds):
        api = self.server
        self._send(200, None)
        with api.changed:
            number = api.watches = api.watches + 1
        while True:
            with api.changed:
                news = api.changed.wait_for(lambda: api.changes[seen:], seconds)  # noqa: B023
            if number <= api.mute_watches:
                api.closing.wait()
            if not news or api.closing.is_set():
                return
            seen += len(news)
            for kind, event in news:
                if kind == plural and namespace in (None, event["object"]["metadata"]["namespace"]):
                    self.wfile.write(json.dumps(event).encode() + b"\n")

    def log_message(self, *arguments):
        pass
