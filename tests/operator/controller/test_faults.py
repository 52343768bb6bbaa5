"""The real operator process, against an API server that misbehaves."""

import os
import subprocess
import sys
import urllib.error

import pytest

from benchmarks.rig import free_port
from kvcairn_operator.resources.settings import Settings
from tests.operator.conftest import IMAGES
from tests.support import http_get, wait_for

NEVER = 3600  # With this resync, only a watch can bring news.


@pytest.fixture
def operator(stack, tmp_path, write_kubeconfig):
    def start(**chosen):
        settings = Settings(
            namespace="system", images=IMAGES, host="127.0.0.1", http_port=free_port(), **chosen
        )
        # Without these variables it cannot take this machine's own cluster for the fake.
        environment = {name: value for name, value in os.environ.items() if not name.startswith("KUBE")}
        environment |= {
            "KUBECONFIG": str(tmp_path / "kubeconfig"),
            "KVCAIRN_OPERATOR": settings.model_dump_json(),
        }
        process = stack.enter_context(
            subprocess.Popen([sys.executable, "-m", "kvcairn_operator"], env=environment)
        )
        stack.callback(process.kill)
        process.health = f"http://127.0.0.1:{settings.http_port}/healthz"
        return process

    return start


def wait_for_passes(api, count):
    reads = api.reads
    wait_for(lambda: api.reads >= reads + count)


def test_a_second_pass_writes_nothing_and_nothing_gets_a_finalizer(api, operator):
    api.add_cache("demo")
    operator(resync_seconds=0.2)
    wait_for(lambda: "status" in api.objects["cacheclusters", "team", "demo"])
    wait_for_passes(api, 2)
    api.writes.clear()
    wait_for_passes(api, 5)
    assert api.writes == []
    assert api.objects["cacheclusters", "team", "demo"]["metadata"].keys() == {
        "name",
        "namespace",
        "uid",
        "generation",
        "resourceVersion",
    }


def test_a_watch_that_goes_mute_is_replaced(api, operator):
    operator(resync_seconds=NEVER, watch_seconds=1, request_seconds=2)
    wait_for(lambda: api.watches >= 2)
    api.add_cache("demo", tls={"secretName": "absent"})  # Being blocked, it gets no pass unasked.
    wait_for(lambda: api.readiness("demo") == "BadTlsSecret")
    api.mute_watches = api.watches + 2  # Also the two that may be starting just now.
    api.add_cache("demo", replicas=3)
    wait_for(lambda: api.replicas("demo") == 3)


def test_a_watched_namespace_that_is_gone_stops_neither_the_others_nor_the_process(api, operator):
    refused_watches = []

    def fault(method, path, query):
        if "/namespaces/gone/" in path:
            refused_watches.extend([] if "limit" in query else [path])
            return 403, {"kind": "Status", "code": 403, "message": "forbidden"}
        return None

    api.fault = fault
    process = operator(namespaces=["gone", "team"], resync_seconds=NEVER, retry_seconds=0.05)
    wait_for(lambda: len(refused_watches) > 50)  # Left to itself, kopf exits after 9 for each kind.
    api.add_cache("demo")
    wait_for(lambda: api.readiness("demo") == "Starting")
    assert process.poll() is None


def test_watches_and_writes_go_on_when_the_token_is_rotated(api, operator, write_kubeconfig):
    process = operator(resync_seconds=NEVER, watch_seconds=1)
    wait_for(lambda: api.watches >= 2)
    write_kubeconfig("second-dummy-token")
    api.token, watches = "second-dummy-token", api.watches
    wait_for(lambda: api.watches >= watches + 2)
    api.add_cache("demo")
    wait_for(lambda: api.replicas("demo") == 1)
    assert process.poll() is None


def test_liveness_fails_when_no_progress_is_made(api, operator):
    process = operator(resync_seconds=0.1)
    wait_for(lambda: api.watches >= 2 and http_get(process.health) == "ok")
    api.token = "one that the operator never gets"

    def is_dead():
        try:
            return not http_get(process.health)
        except urllib.error.HTTPError as error:
            return b"has not answered" in error.read()

    wait_for(is_dead)


def test_49_caches_converge_and_health_answers_while_one_of_two_workers_is_stuck(api, operator):
    api.stuck = "stuck"
    api.add_cache("stuck")
    process = operator(workers=2, request_seconds=NEVER)
    wait_for(api.holding.is_set)
    for n in range(49):
        api.add_cache(f"cache-{n}")
    wait_for(lambda: all(api.replicas(f"cache-{n}") for n in range(49)), 120)
    assert api.replicas("stuck") is None and http_get(process.health) == "ok"


def test_a_hundred_caches_that_are_there_at_start_are_all_reconciled(api, operator):
    for n in range(100):
        api.add_cache(f"cache-{n}")
    operator(workers=2)
    wait_for(lambda: all(api.replicas(f"cache-{n}") and api.readiness(f"cache-{n}") for n in range(100)), 120)


def test_two_operators_agree_and_one_goes_on_alone(api, operator):
    first, _ = operator(resync_seconds=0.2), operator(resync_seconds=0.2)
    wait_for(lambda: api.watches >= 4)
    names = [f"cache-{n}" for n in range(5)]
    for name in names:
        api.add_cache(name)
    wait_for(lambda: all("status" in api.objects["cacheclusters", "team", name] for name in names))
    wait_for_passes(api, 40)
    for name in names:  # The secrets were chosen once, and nothing flapped.
        seen = [
            event["object"]
            for _, event in api.changes
            if event["object"]["metadata"].get("name") == f"{name}-nodes"
        ]
        assert [bool(secret["data"]) for secret in seen] == [False, True]
    changes = len(api.changes)
    wait_for_passes(api, 40)
    assert len(api.changes) == changes
    first.kill()
    first.wait()
    api.add_cache("cache-0", replicas=3)
    wait_for(lambda: api.replicas("cache-0") == 3)
