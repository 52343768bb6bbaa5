"""One replica leads at a time."""

import signal

import pytest

from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.kube.leader import Election
from kvcairn_operator.kube.replicas import Replicas
from kvcairn_operator.resources.settings import Settings
from tests.operator.conftest import IMAGES
from tests.operator.controller.test_faults import operator  # noqa: F401
from tests.support import http_get, wait_for

LEASE = "leases", "system", "kvcairn-operator"


class Rivals:
    def __init__(self, client):
        self.now, self._client = 0, client
        self.a, self.b = self.replica("a"), self.replica("b")

    def replica(self, pod):
        settings = Settings(namespace="system", images=IMAGES, pod=pod)
        return Election(self._client, settings, Replicas(self._client, settings).may_lead, lambda: self.now)

    def leaders_at(self, now, *campaigning):
        self.now = now
        for each in campaigning:
            each.campaign()
        return "a" * self.a.is_leading() + "b" * self.b.is_leading()


@pytest.fixture
def rivals(client):
    return Rivals(client)


def test_a_leader_that_cannot_renew_stops_before_the_next_starts_and_never_leads_again(rivals):
    a, b = rivals.a, rivals.b
    assert [rivals.leaders_at(now, a, b) for now in range(0, 101, 10)] == ["a"] * 11
    assert [rivals.leaders_at(now, b) for now in (114, 116, 119, 121)] == ["a", "", "", "b"]
    b.resign()
    b.release()
    assert rivals.leaders_at(122, a, b) == ""


def test_a_lease_that_is_given_up_or_is_this_pods_own_is_taken_at_once(rivals):
    assert rivals.leaders_at(0, rivals.a, rivals.b) == "a"
    rivals.a = rivals.replica("a")  # Its container has restarted.
    assert rivals.leaders_at(1, rivals.b, rivals.a) == "a"
    rivals.a.resign()
    rivals.a.release()
    assert rivals.leaders_at(2, rivals.a, rivals.b) == "b"


def test_deleting_the_lease_makes_no_second_leader(api, rivals):
    rivals.leaders_at(0, rivals.a, rivals.b)
    del api.objects[LEASE]
    assert rivals.leaders_at(1, rivals.b, rivals.a, rivals.b) == "a"


def test_of_two_that_find_the_lease_free_one_is_refused(api, rivals):
    def other_is_quicker(method, path, query):
        if method == "POST":
            api.fault = lambda *_: None
            rivals.b.campaign()

    api.fault = other_is_quicker
    with pytest.raises(ApiError):
        rivals.a.campaign()
    assert rivals.leaders_at(0) == "b"


def add_replica(api, name, **metadata):
    labels = {"app.kubernetes.io/component": "operator"}
    metadata |= {"namespace": "system", "name": name, "labels": labels, "creationTimestamp": name}
    api.put("pods", {"metadata": metadata, "status": {"phase": "Running"}})


def test_nobody_leads_while_an_operator_runs_that_knows_of_no_lease(api, rivals):
    add_replica(api, "released")
    add_replica(api, "a", annotations={"kvcairn.io/lease": "kvcairn-operator"})
    assert rivals.leaders_at(0, rivals.a) == ""
    del api.objects["pods", "system", "released"]
    assert rivals.leaders_at(1, rivals.a) == "a"


def test_the_replicas_that_stay_are_put_in_two_groups(api, client):
    add_replica(api, "0", deletionTimestamp="now")
    for name in "123":
        add_replica(api, name)
    Replicas(client, Settings(namespace="system", images=IMAGES)).keep_webhook_groups()
    labels = [api.objects["pods", "system", name]["metadata"]["labels"] for name in "0123"]
    assert [each.get("kvcairn.io/webhook-group") for each in labels] == [None, "a", "b", "a"]


def test_one_that_does_not_lead_reads_and_writes_nothing(api, client):
    api.add_cache("demo")
    follower = Api(30, lambda: False)
    cache = follower.get("CacheCluster", "team", "demo")
    with pytest.raises(ApiError, match="does not lead"):
        follower.set_status(cache, {})
    follower.event(cache, "Scaling", "from 1 to 2 nodes")
    assert api.writes == []


def metrics_of(process):
    return http_get(process.health.replace("healthz", "metrics"))


def test_only_the_leader_reports_caches_and_at_sigterm_the_other_takes_over(api, operator):  # noqa: F811
    api.add_cache("demo")
    first = operator(pod="first", linger_seconds=0, lease_seconds=8)
    wait_for(lambda: api.readiness("demo"))
    second = operator(pod="second", lease_seconds=8)
    wait_for(lambda: api.watches >= 4)
    assert "kvcairn_operator_leader 1" in metrics_of(first) and 'cache="demo"' in metrics_of(first)
    assert "kvcairn_operator_leader 0" in metrics_of(second) and "kvcairn_cache_" not in metrics_of(second)
    first.send_signal(signal.SIGTERM)
    assert first.wait() == 0 and api.objects[LEASE]["spec"]["holderIdentity"] != "first"
    api.add_cache("demo", replicas=3)
    wait_for(lambda: api.replicas("demo") == 3 and 'cache="demo"' in metrics_of(second))

    api.put("leases", api.objects[LEASE] | {"spec": {"holderIdentity": "third", "leaseDurationSeconds": 99}})
    assert second.wait() == 1


@pytest.mark.parametrize(
    ("addresses", "host"), [("10.0.0.2", "0.0.0.0"), ("10.0.0.2,fd00::2", "::"), ("fd00::2", "::")]
)
def test_a_cluster_with_ipv6_as_either_family_is_listened_to_on_both(monkeypatch, addresses, host):
    monkeypatch.setenv("POD_IPS", addresses)
    assert Settings(namespace="system", images=IMAGES).host == host
