"""Routine changes to a cache that is 90% full, while a client reads every conversation and stores more."""

import contextlib
import json
import re
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.system.kubernetes.kube import NODES, _api, image, resource, run, until

EACH = 79  # Conversations that fill a node to 90%.
MEMORY = {"tiers": {"host": {"size": "8Mi"}}}
DISKS = {
    "tiers": {"host": {"size": "4Mi"}, "disk": {"size": "128Mi"}},
    "podTemplate": {"args": ["--disk-size=8448Ki"]},
}
with_and_without_disks = pytest.mark.parametrize("tiers", [MEMORY, DISKS], ids=["memory", "disks"])


class FullCache:
    def __init__(self, ns, tiers, replicas=2, count=None, tenant="default", **spec):
        self.ns, self.count = ns, count or EACH * replicas
        ns.make_cache(wait=False, replicas=replicas, **tiers, **spec)
        self.client = ns.client(labels={"kvcairn.io/tenant": tenant})
        ns.settled()
        stored = run(*self.client._command, "fill", replicas, self.count, given="")
        assert json.loads(stored.stdout) == {"stored": self.count}
        assert count or 0.88 < min(self.fills()) <= max(self.fills()) < 0.94

    def _metrics(self):
        for name in self.ns.nodes():
            path = f"/api/v1/namespaces/{self.ns.name}/pods/{name}:7481/proxy/metrics"
            response = _api().call_api(*_api().param_serialize("GET", path, auth_settings=["BearerToken"]))
            families = text_string_to_metric_families(response.read().decode())
            yield {(s.name, *s.labels.values()): s.value for family in families for s in family.samples}

    def fills(self):
        def fill(node):
            tier = "disk" if ("kvcairn_tier_used_bytes", "disk") in node else "host"
            return node["kvcairn_tier_used_bytes", tier] / node["kvcairn_tier_capacity_bytes", tier]

        return list(map(fill, self._metrics()))

    def total(self, *series):
        return sum(node.get(series, 0) for node in self._metrics())

    @contextlib.contextmanager
    def traffic(self, stores=4):
        """Yields a tally that is filled in at the end."""
        command, tally = [*self.client._command, "serve", str(stores), str(self.count)], {}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            assert json.loads(process.stdout.readline())["hits"] == self.count
            yield tally
            output, _ = process.communicate(timeout=120)
        assert process.returncode == 0, "the client raised, or loaded a wrong byte"
        tally |= json.loads(output)
        print(tally, *self.ns.events("HandedOver"), *self.ns.events("SequencesLost"), sep="\n")
        assert tally["errors"] == 0 and tally["lookups"] > 0 and tally["stored"] == stores
        self.count += stores

    def counted(self, what, stops):
        """The sum of a figure in the Events of that many nodes' stops."""
        events = until(
            lambda: len(e := self.ns.events("HandedOver") + self.ns.events("SequencesLost")) == stops and e
        )
        return sum(int(number) for event in events for number in re.findall(rf"{what}: (\d+)", event))

    def check_whole(self):
        """Every conversation is there, once, and the nodes are even."""
        until(
            lambda: self.total("kvcairn_checkpoints") <= self.count and max(f := self.fills()) - min(f) < 0.1
        )
        assert self.client.hits(self.count) == self.count

    def restart(self, change):
        old = self.ns.uids()
        with self.traffic():
            change()
            until(lambda: not old & self.ns.uids())
            assert self.ns.settled()["replicas"] == 2
        self.check_whole()
        assert any("with a surge node" in event for event in self.ns.events("Scaling"))
        assert self.counted("lost", 3) == 0 and self.counted("(?:moved|kept on its disk)", 3) >= 2 * EACH


@pytest.mark.long
@with_and_without_disks
def test_after_a_scale_out_the_nodes_even_out(ns, tiers):
    cache = FullCache(ns, tiers)
    with cache.traffic() as tally:
        ns.patch({"replicas": 3})
        assert ns.settled()["replicas"] == 3
        until(lambda: min(cache.fills()) > 0.5)
    cache.check_whole()
    assert tally["hits"] == tally["lookups"]


@pytest.mark.long
@with_and_without_disks
def test_a_scale_in_keeps_what_fits_and_an_event_counts_the_rest(ns, tiers):
    cache = FullCache(ns, tiers, replicas=3)
    with cache.traffic(stores=0):
        ns.patch({"replicas": 2})
        assert ns.settled()["replicas"] == 2
    assert min(cache.fills()) > 0.94 and ns.events("SequencesLost")
    assert cache.client.hits(cache.count) == cache.count - cache.counted("lost", 1) > 2 * EACH


@pytest.mark.long
@with_and_without_disks
def test_a_rolling_restart_keeps_everything(ns, tiers):
    FullCache(ns, tiers).restart(lambda: ns.kubectl("rollout", "restart", "statefulset/demo"))


@pytest.mark.long
@with_and_without_disks
def test_a_new_image_keeps_everything(ns, tiers):
    FullCache(ns, tiers).restart(lambda: ns.patch({"image": image("node-cuda")}))


@pytest.mark.alone
@pytest.mark.parametrize(
    "tiers", [pytest.param(MEMORY, id="memory"), pytest.param(DISKS, id="disks", marks=pytest.mark.long)]
)
def test_a_drain_keeps_everything(ns, tiers, machines):
    cache = FullCache(ns, tiers)
    stays = ns.running_pod("client")["spec"]["nodeName"]
    (goes,) = {pod["spec"]["nodeName"] for pod in ns.nodes().values()} - {stays}
    with cache.traffic():
        try:
            run("kubectl", "drain", goes, f"--pod-selector={NODES}", "--timeout=120s")
            assert cache.counted("lost", 2) == 0 and ns.settled()["replicas"] == 2
        finally:
            run("kubectl", "uncordon", goes)
    assert {pod["spec"]["nodeName"] for pod in ns.nodes().values()} == {stays}
    cache.check_whole()


@pytest.mark.long
def test_a_node_that_is_deleted_while_the_spec_is_wrong_still_gets_a_surge_node(ns):
    cache = FullCache(ns, MEMORY)
    ns.patch({"tls": {"secretName": "absent"}})
    ns.says("Ready", "BadTlsSecret")
    with cache.traffic():
        ns.kubectl("delete", "pod", "demo-0")
        assert cache.counted("lost", 1) == 0
        ns.patch({"tls": {"secretName": None}})
        assert ns.settled()["replicas"] == 2
    cache.check_whole()


def change_with_overlap(cache, change):
    """Returns the connection from before. No node restarts, and no lookup misses."""
    ns = cache.ns
    uids, before = ns.uids(), ns.get("secret", "demo-connection")["data"]
    with cache.traffic() as tally:
        change()
        ns.says("Progressing", "Overlapping")
        ns.settled()
        assert ns.get("secret", "demo-connection")["data"] != before
    assert tally["hits"] == tally["lookups"] and ns.uids() == uids
    cache.check_whole()
    return before


def reason_with(cache, connection):
    return json.loads(run(*cache.client._command, "knock", 0, 0, given=json.dumps(connection)).stdout)


@pytest.mark.long
@with_and_without_disks
def test_turning_tls_on_makes_no_miss(ns, tiers):
    cache = FullCache(ns, tiers, tls={"enabled": False}, overlapSeconds=15)
    plain = change_with_overlap(cache, lambda: ns.patch({"tls": {"enabled": True}}))
    until(lambda: reason_with(cache, plain) == "incompatible")


@pytest.mark.long
@with_and_without_disks
def test_turning_tls_off_makes_no_miss(ns, tiers):
    cache = FullCache(ns, tiers)
    with cache.traffic() as tally:
        ns.patch({"tls": {"enabled": False}})
        ns.settled()
        plain = ns.get("secret", "demo-connection")["data"]
        assert not plain["ca.crt"] and reason_with(cache, plain) == "complete"
        until(
            lambda: (
                not ns.kubectl(
                    "exec", "client", "--", "sh", "-c", "cat $KVCAIRN_CONNECTION_DIR/ca.crt"
                ).stdout
            )
        )
    assert tally["hits"] == tally["lookups"]
    cache.check_whole()


@pytest.mark.long
@with_and_without_disks
def test_a_new_credential_from_the_users_secret_makes_no_miss(ns, tiers):
    def give():
        secret = {"stringData": {"credential": "one-that-the-user-chose\n"}}
        ns.apply({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "own"}} | secret)
        ns.apply(resource("CacheTenant", "default", {"cache": "demo", "credentialSecretName": "own"}))

    cache = FullCache(ns, tiers, overlapSeconds=15)
    old = change_with_overlap(cache, give)
    until(lambda: reason_with(cache, old) == "unauthorized")


@pytest.mark.long
def test_a_tenant_near_its_quota_keeps_everything_through_scaling_and_stays_within_it(ns):
    ns.apply(resource("CacheTenant", "demo-search", {"cache": "demo", "name": "search", "quota": "8Mi"}))
    cache = FullCache(ns, {}, count=EACH, tenant="search")
    for replicas in (4, 1, 3):
        with cache.traffic(stores=1):
            ns.patch({"replicas": replicas})
            assert ns.settled()["replicas"] == replicas
        assert cache.client.hits(cache.count) == cache.count
    cache.client.store(2 * EACH, first=1000)
    until(lambda: 7 << 20 < cache.total("kvcairn_tenant_used_bytes", "search") <= 8 << 20)
