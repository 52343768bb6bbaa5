"""kubectl, and a namespace with a cache in it."""

import contextlib
import functools
import json
import os
import subprocess
import time
from pathlib import Path

import kubernetes

from kvcairn.util.release import release

CHECKOUT = Path(__file__).parents[3]
CHART = CHECKOUT / "charts/kvcairn"
DRIVER = (Path(__file__).parent / "pods/driver.py").read_text()
REGISTRY = os.environ.get("KVCAIRN_TEST_REGISTRY")
NODES = "kvcairn.io/cluster=demo,app.kubernetes.io/component=node"
RESTRICTED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "runAsNonRoot": True,
    "runAsUser": 65532,
    "seccompProfile": {"type": "RuntimeDefault"},
}
# Little, so that several tests fit on two small machines. The same for nodes and engines, since a request
# is also a weight: on a busy machine, a pod that asks for far less than its neighbours hardly runs.
RESOURCES = {"requests": {"cpu": "20m"}}


def image(target):
    return f"{REGISTRY}/kvcairn-{target}:{release()}"


def run(*command, given=None, check=True):
    done = subprocess.run(list(map(str, command)), input=given, capture_output=True, text=True, timeout=400)
    assert not (check and done.returncode), f"{command[:6]}: {done.stderr}{done.stdout}"
    return done


@functools.cache
def _api():
    return kubernetes.config.new_client_from_config(os.environ["KUBECONFIG"])


def read(path, **query):
    """For what is polled: starting kubectl twice a second takes a good part of a core."""
    request = _api().param_serialize("GET", path, query_params=query, auth_settings=["BearerToken"])
    response = _api().call_api(*request, _request_timeout=60)
    assert response.status == 200, response.read()
    return json.loads(response.read())


def admitted(namespace, pod):
    """The pod as it would be made."""
    request = _api().param_serialize(
        "POST",
        f"/api/v1/namespaces/{namespace}/pods",
        query_params={"dryRun": "All"},
        header_params={"Content-Type": "application/json"},
        body=pod,
        auth_settings=["BearerToken"],
    )
    response = _api().call_api(*request, _request_timeout=60)
    assert response.status == 201, response.read()
    return json.loads(response.read())


def until(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.25)
    return result


def condition(resource, kind):
    """If it is about the current spec."""
    found = [c for c in resource.get("status", {}).get("conditions", []) if c["type"] == kind]
    generation = resource["metadata"].get("generation")
    return next((c for c in found if c.get("observedGeneration", generation) == generation), {})


def container(name="main", target="node", **fields):
    usual = {"name": name, "image": image(target), "securityContext": RESTRICTED, "resources": RESOURCES}
    return usual | fields


def idle_pod(name, labels, **pod):
    spec = {"terminationGracePeriodSeconds": 0, "containers": [container(command=["sleep", "infinity"])]}
    labels = {"kvcairn.io/cache": "demo"} | labels
    # Its image has our package, and it starts sooner with no init containers.
    return resource("Pod", name, spec | pod, "v1", labels=labels, annotations={"kvcairn.io/vllm": "none"})


def resource(kind, name, spec, version="kvcairn.io/v1alpha1", **metadata):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name} | metadata, "spec": spec}


def deployment(name, labels, **pod):
    template = {
        "metadata": {"labels": {"app": name} | labels},
        "spec": {"terminationGracePeriodSeconds": 1} | pod,
    }
    return resource(
        "Deployment", name, {"selector": {"matchLabels": {"app": name}}, "template": template}, "apps/v1"
    )


class Namespace:
    def __init__(self, name):
        self.name = name

    def kubectl(self, *arguments, **options):
        return run("kubectl", "--namespace", self.name, *arguments, **options)

    def plugin(self, *arguments, **options):
        return run("kubectl", "kvcairn", *arguments, "-n", self.name, **options)

    def apply(self, *resources, flags=(), **options):
        given = json.dumps({"apiVersion": "v1", "kind": "List", "items": resources})
        return self.kubectl("apply", "-f", "-", *flags, given=given, **options)

    def get(self, *what):
        found = json.loads(self.kubectl("get", *what, "--ignore-not-found", "-o", "json").stdout or "null")
        listed = len(what) == 1 or what[1].startswith("-")
        return (found or {}).get("items", []) if listed else found

    def _list(self, plural, **selectors):
        return read(f"/api/v1/namespaces/{self.name}/{plural}", **selectors)["items"]

    def pods(self, selector):
        return self._list("pods", labelSelector=selector)

    def _ours(self, kind, name):
        return read(f"/apis/kvcairn.io/v1alpha1/namespaces/{self.name}/{kind}s/{name}")

    def patch(self, spec):
        self.kubectl("patch", "cachecluster", "demo", "--type", "merge", "-p", json.dumps({"spec": spec}))

    def events(self, reason):
        return [event["message"] for event in self._list("events", fieldSelector=f"reason={reason}")]

    def make_cache(self, wait=True, tiers=None, **spec):
        template = {"resources": RESOURCES} | spec.pop("podTemplate", {})
        spec |= {"tiers": {"host": {"size": "64Mi"}} | (tiers or {}), "podTemplate": template}
        self.apply(resource("CacheCluster", "demo", spec))
        return self.settled() if wait else None

    def says(self, kind, reason, what=("cachecluster", "demo")):
        return until(lambda: (c := condition(self._ours(*what), kind)).get("reason") == reason and c)

    def settled(self):
        def status():
            cache = self._ours("cachecluster", "demo")
            reasons = [condition(cache, kind).get("reason") for kind in ("Ready", "Progressing", "Degraded")]
            return reasons == ["Ready", "UpToDate", "Healthy"] and cache["status"]

        return until(status, 300)

    def nodes(self):
        return {pod["metadata"]["name"]: pod for pod in self._list("pods", labelSelector=NODES)}

    def claims(self):
        """Their sizes, by name."""
        return {
            claim["metadata"]["name"]: claim["spec"]["resources"]["requests"]["storage"]
            for claim in self._list("persistentvolumeclaims")
        }

    def uids(self):
        return {pod["metadata"]["uid"] for pod in self.nodes().values()}

    def running_pod(self, app, seconds=180):
        def find():
            pods = [
                p
                for p in self._list("pods", labelSelector=f"app={app}")
                if "deletionTimestamp" not in p["metadata"]
            ]
            return next((pod for pod in pods if condition(pod, "Ready").get("status") == "True"), None)

        return until(find, seconds)

    def client(self, name="client", cache="demo", labels=None, **pod):
        self.apply(idle_pod(name, {"app": name, "kvcairn.io/cache": cache} | (labels or {}), **pod))
        self.running_pod(name)
        return Client(self, name)


class Client:
    def __init__(self, namespace, pod):
        self._command = ["kubectl", "-n", namespace.name, "exec", "-i", pod, "--", "python", "-c", DRIVER]

    def store(self, count, first=0):
        assert json.loads(run(*self._command, "store", first, count, given="").stdout) == {"stored": count}

    def hits(self, count, first=0):
        tally = json.loads(run(*self._command, "check", first, count, given="").stdout)
        assert tally["errors"] == 0
        return tally["hits"]

    @contextlib.contextmanager
    def load(self, count):
        """Yields a tally that is filled in at the end."""
        command, tally = [*self._command, "load", "0", str(count)], {}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            tally["hits_before"] = json.loads(process.stdout.readline())["hits"]
            yield tally
            output, _ = process.communicate(timeout=120)
        assert process.returncode == 0, "the client raised, or loaded a wrong byte"
        tally |= json.loads(output)
