import contextlib
import os
import secrets
import shlex

import pytest

pytest.register_assert_rewrite("tests.system.kubernetes.kube")

from tests.system.kubernetes.kube import CHART, REGISTRY, Namespace, read, resource, run, until  # noqa: E402

SYSTEM = Namespace("kvcairn-system")
OPERATORS = "app.kubernetes.io/component=operator"


@pytest.fixture(autouse=True)
def only_on_a_test_cluster():
    if not REGISTRY:
        pytest.skip("run these with `make test-cluster`, which never uses your own cluster unasked")


@pytest.fixture
def namespaces(request):
    """Each enforces the `restricted` Pod Security level, unless told otherwise."""
    made, failures = [], request.session.testsfailed

    def make(level="restricted"):
        made.append(Namespace(f"kvcairn-test-{secrets.token_hex(3)}"))
        labels = {"pod-security.kubernetes.io/enforce": level}
        made[-1].apply(resource("Namespace", made[-1].name, {}, "v1", labels=labels))
        made[-1].kubectl("wait", "--for=create", "serviceaccount/default")
        return made[-1]

    yield make
    for namespace in made:
        if request.session.testsfailed > failures or os.environ.get("PYTEST_XDIST_WORKER"):
            print(namespace.kubectl("get", "kvcairn,pods,pvc,events", "-o", "wide", check=False).stdout)
            print(namespace.kubectl("get", "kvcairn", "-o", "jsonpath={..conditions}", check=False).stdout)
        # Kubernetes deletes the pods first, and while their cache exists they wait for a surge node.
        everything = "cachecluster/demo", f"namespace/{namespace.name}"
        namespace.kubectl("delete", *everything, "--ignore-not-found", "--wait=false")


@pytest.fixture
def ns(namespaces):
    return namespaces()


def untainted_machines():
    return [node["metadata"]["name"] for node in SYSTEM.get("nodes") if not node["spec"].get("taints")]


@pytest.fixture
def machines():
    """The names of those that take pods. Only a cluster that the tests made may be disturbed."""
    if not os.environ.get("KVCAIRN_TEST_MACHINES"):
        pytest.skip("this cluster's machines are not the tests' own")
    return untainted_machines()


@contextlib.contextmanager
def powered_off(machine):
    command = shlex.split(os.environ["KVCAIRN_TEST_MACHINES"])
    run(*command, "stop", machine)
    try:
        yield
    finally:
        run(*command, "start", machine)


def helm_upgrade(*flags, release="kvcairn", chart=CHART):
    command = ["helm", "upgrade", "--install", release, chart, "--namespace", SYSTEM.name, "--reset-values"]
    run(*command, "--wait", f"--set=image.registry={REGISTRY}", *flags)


def helm_uninstall(release="kvcairn"):
    run("helm", "uninstall", release, "--namespace", SYSTEM.name, "--ignore-not-found")
    until(lambda: not SYSTEM.pods(OPERATORS))


def leader():
    """The pod of the operator that leads, once one does that is not stopping."""

    def find():
        leases = read(f"/apis/coordination.k8s.io/v1/namespaces/{SYSTEM.name}/leases")["items"]
        holders = [lease["spec"].get("holderIdentity") for lease in leases]
        pods = [pod for pod in SYSTEM.pods(OPERATORS) if "deletionTimestamp" not in pod["metadata"]]
        return next((pod for pod in pods if pod["metadata"]["name"] in holders), None)

    return until(find)


def leader_metrics():
    path = f"/api/v1/namespaces/{SYSTEM.name}/pods/{leader()['metadata']['name']}:8080/proxy/metrics"
    return SYSTEM.kubectl("get", "--raw", path, check=False).stdout


@contextlib.contextmanager
def no_operator():
    SYSTEM.kubectl("scale", "deployment/kvcairn-operator", "--replicas=0")
    until(lambda: not SYSTEM.pods(OPERATORS))
    try:
        yield
    finally:
        SYSTEM.kubectl("scale", "deployment/kvcairn-operator", "--replicas=2")
        SYSTEM.kubectl("rollout", "status", "deployment/kvcairn-operator")
