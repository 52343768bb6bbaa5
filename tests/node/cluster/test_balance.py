"""Nodes that come and go while the cache is full."""

import threading

import pytest

from benchmarks.rig import certificates, free_port
from kvcairn.util.address import parse_address
from kvcairn_node.cluster import balancing, quotas, sending
from kvcairn_node.config import Eviction, OnStop, WritePolicy
from kvcairn_node.observe import probes
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, check_invariants, metric, wait_for
from tests.support.clusters import A, B, replace, tenants_file

MIB = 1 << 20
pytestmark = pytest.mark.usefixtures("quick_maintenance")


class Cluster(dict):
    """Nodes in this process, by number. Each has room for about 4Mi."""

    def __init__(self, local_node, connect, folder, disks, **config):
        self._local_node, self._connect, self._folder, self._disks = local_node, connect, folder, disks
        self._addresses = tuple(parse_address(f"127.0.0.1:{free_port()}") for _ in range(4))
        self._config = config

    def start(self, *numbers):
        for number in numbers:
            disk = {"disk": self._folder / f"disk{number}", "disk_bytes": 4 * MIB} if self._disks else {}
            self[number] = self._local_node(
                listen=self._addresses[number],
                peers=self._addresses,
                **{"host_bytes": (2 if disk else 4) * MIB} | disk | self._config,
            )
        wait_for(
            lambda: all(len(node.services.neighbours.others()) == len(self) - 1 for node in self.values())
        )
        return self

    def stop(self, number):
        """Returns what its peers have heard."""
        node = self.pop(number)
        node.prepare_to_stop(OnStop.BOTH, 60)
        node.close()
        heard = next(iter(self.values())).services.neighbours.stop_reports()
        return next(each for each in heard if each.incarnation == node.services.incarnation)

    def client(self, *numbers, **options):
        addresses = ",".join(str(self._addresses[number]) for number in numbers or range(4))
        return self._connect(addresses, **options)

    def fills(self):
        return [node.services.neighbours.own().fill for node in self.values()]

    def fill_up(self, level=0.9, space=HYBRID):
        runs = []
        for number, node in self.items():
            cache = self.client(number)
            while node.services.neighbours.own().fill < level:
                runs.append(Run(40, seed=len(runs)))
                assert runs[-1].store(cache, space) == 40
        return runs

    def kept(self, runs, space=HYBRID, **options):
        cache = self.client(**options)
        return [run.resumes_at(cache, space) == 40 for run in runs]

    def settle(self, sequences):
        """Until each is stored once, and the nodes are even."""

        def is_settled():
            fills, stored = self.fills(), sum(metric(node, "checkpoints") for node in self.values())
            return stored == sequences and max(fills) - min(fills) < balancing.UNEVEN

        wait_for(is_settled)
        for node in self.values():
            with node.storage.locked() as index:
                check_invariants(index)


@pytest.fixture
def cluster(local_node, client, tmp_path, monkeypatch):
    monkeypatch.setattr("kvcairn.cluster.cluster.PING_SECONDS", 0.1)
    monkeypatch.setattr("kvcairn_node.node.PING_SECONDS", 0.1)
    monkeypatch.setattr(balancing, "STEADY_SECONDS", 0.3)
    monkeypatch.setattr(balancing, "LINGER_SECONDS", 0.2)
    monkeypatch.setattr(quotas, "OVER_SECONDS", 0.5)
    return lambda disks=False, **config: Cluster(local_node, client, tmp_path, disks, **config)


def hand_over(nodes, number):
    nodes[number].services.handover.start(flush=False)
    nodes[number].services.handover.wait(60)
    return nodes.stop(number)


@pytest.mark.parametrize("disks", [False, True])
def test_a_rolling_restart_with_a_surge_node_keeps_all_once_and_evenly(cluster, disks):
    nodes = cluster(disks, rebalance=False).start(0, 1)
    runs = nodes.fill_up()
    nodes._config["rebalance"] = True
    nodes.start(2)
    for number in (1, 0):
        assert nodes.stop(number).lost == 0
        nodes.start(number)
    assert hand_over(nodes, 2).lost == 0
    nodes.settle(len(runs))
    assert all(nodes.kept(runs))


def test_copies_for_a_restart_evict_no_only_copy_and_go_when_the_node_is_back(cluster):
    nodes = cluster(disks=True, rebalance=False).start(0, 1)
    runs = nodes.fill_up(0.85)
    stop_report = nodes.stop(1)
    assert 0 < stop_report.copied < stop_report.on_disk == len(runs) // 2 and not stop_report.lost
    assert sum(nodes.kept(runs)) == len(runs) // 2 + stop_report.copied
    # New conversations take the copies' room, though those have just been hit.
    newer, cache = [Run(40, seed=1000 + n) for n in range(stop_report.copied - 1)], nodes.client(0)
    assert {run.store(cache, HYBRID) for run in newer} == {40}
    nodes.start(1)
    wait_for(lambda: sum(metric(node, "checkpoints") for node in nodes.values()) == len(runs + newer))
    assert all(nodes.kept(runs + newer))


def test_a_copy_whose_original_never_comes_back_counts_as_lost_and_an_old_turn_does_not(cluster):
    nodes = cluster(disks=True, rebalance=False).start(0, 1)
    runs, cache = [Run(40, seed) for seed in range(3)], nodes.client(1)
    for run in runs:
        run.store(cache, HYBRID, 12)
        for length in range(16, 44, 4):
            run.turn(cache, HYBRID, length, expect=length - 4)
    copied = nodes.stop(1).copied
    with nodes[0].storage.locked() as index:
        old_turns = sum(map(index.copies.is_old_turn, index.copies.ends))
    handover = nodes[0].services.handover
    handover.start(flush=False), handover.wait(60)
    assert len(runs) <= handover.progress.failed == handover.progress.sequences == copied - old_turns < copied


@pytest.mark.parametrize("space", [HYBRID, ATTENTION], ids=["hybrid", "attention"])
@pytest.mark.parametrize("disks", [False, True])
def test_a_scale_in_that_cannot_keep_all_keeps_the_latest_and_counts_the_rest(cluster, disks, space):
    nodes = cluster(disks, rebalance=False).start(0, 1)
    runs = nodes.fill_up(space=space)
    stop_report, kept = hand_over(nodes, 1), nodes.kept(runs, space)
    assert kept.count(False) == stop_report.lost and min(nodes.fills()) > 0.95
    assert not any(kept[:20]) and all(kept[-20:])  # An age is handed over only to within the latency.


def test_a_readiness_probe_evicts_nothing_from_a_node_that_a_hand_over_has_filled(cluster):
    nodes = cluster(rebalance=False, host_bytes=8 * PAGE_BYTES).start(0, 1)
    runs = [Run(ATTENTION.page_tokens, seed) for seed in range(12)]
    for number, run in enumerate(runs):
        run.store(nodes.client(number % 2), ATTENTION)
    lost, cache = hand_over(nodes, 1).lost, nodes.client(0)
    probes.check_ready(cache._cluster.peers(5)[0])
    assert sum(not run.resumes_at(cache, ATTENTION) for run in runs) == lost > 0


@pytest.mark.parametrize("policy", [WritePolicy.BACK, WritePolicy.SELECTIVE])
def test_a_restart_keeps_what_is_only_in_memory_beside_a_full_disk(cluster, policy):
    nodes, runs = cluster(disks=True, rebalance=False, write_policy=policy, hit_threshold=1).start(0, 1), []
    for number in nodes:
        cache = nodes.client(number)
        for count in range(58):
            runs.append(run := Run(40, seed=len(runs)))
            run.store(cache, HYBRID)
            assert count >= 42 or run.resumes_at(cache, HYBRID)
    stored = sum(metric(node, "checkpoints") for node in nodes.values())
    assert stored * 23 * 4096 > 9 * MIB  # More than the disks hold.
    nodes.start(2)
    for number in (1, 0):
        assert nodes.stop(number).lost == 0
        nodes.start(number)
    assert hand_over(nodes, 2).lost == 0
    wait_for(lambda: sum(metric(node, "checkpoints") for node in nodes.values()) == stored)


def test_old_turns_take_no_conversations_place(cluster):
    nodes = cluster(rebalance=False).start(0, 1)
    runs, cache = [Run(40, seed) for seed in range(25)], nodes.client(0)
    for run in runs:
        run.store(cache, HYBRID)
    cache = nodes.client(1)
    for run in (later := [Run(40, 100 + seed) for seed in range(12)]):
        run.store(cache, HYBRID, 12)
        for length in range(16, 44, 4):
            run.turn(cache, HYBRID, length, expect=length - 4)
    assert sum(nodes.fills()) > 1
    assert hand_over(nodes, 1).lost == 0 and all(nodes.kept(runs + later))


def test_a_node_that_is_evicted_waits_for_the_surge_node(cluster):
    nodes = cluster(surge=True, rebalance=False).start(0, 1)
    runs, leaving = nodes.fill_up(), nodes[1]
    (stopping := threading.Thread(target=nodes.stop, args=[1])).start()
    wait_for(lambda: leaving.services.handover.progress.lacks_room)
    runs += (newer := [Run(40, seed) for seed in (1000, 1001)])  # The peer has kept its room for these.
    assert {run.store(nodes.client(0), HYBRID) for run in newer} == {40}
    nodes[2] = nodes._local_node(listen=nodes._addresses[2], peers=nodes._addresses, host_bytes=4 * MIB)
    wait_for(lambda: leaving.services.handover.progress.moved)
    leaving.services.handover.expect_room(False)
    stopping.join()
    assert all(nodes.kept(runs))


def test_when_the_grace_runs_out_a_load_that_has_begun_ends_and_no_other_begins(cluster, monkeypatch):
    nodes, run = cluster(rebalance=False).start(0, 1), Run(40)
    run.store(cache := nodes.client(1), HYBRID)
    handover, over, waits = nodes[1].services.handover, threading.Event(), []

    def time_out(seconds):
        waits.append(seconds)
        wait_for(lambda: handover.progress.sequences)

    monkeypatch.setattr(sending.Sender, "place", lambda *_, **__: over.wait(60) and "it hung")
    monkeypatch.setattr(handover, "wait", time_out)
    stopping = threading.Thread(target=nodes[1].prepare_to_stop, args=[OnStop.BOTH, 60])
    with cache.match(HYBRID, run.tokens) as hit:
        stopping.start()
        wait_for(lambda: run.resumes_at(cache, HYBRID) == 0)
        run.check(hit, HYBRID)
    stopping.join(), over.set()
    (stop_report,) = nodes[0].services.neighbours.stop_reports()
    assert (stop_report.lost, stop_report.why) == (1, "the grace period ended")
    assert waits[0] <= 55  # The rest is for those loads.


def test_new_nodes_get_their_part_while_engines_read_and_a_conversation_stays_together(cluster):
    nodes = cluster().start(0)
    runs, cache = [Run(40, seed) for seed in range(28)], nodes.client()
    for run in runs:
        run.store(cache, HYBRID, 20), run.turn(cache, HYBRID, 40, expect=20)
    pages = metric(nodes[0], "pages")
    nodes.start(1, 2)
    cache = nodes.client()
    while max(nodes.fills()) - min(nodes.fills()) > balancing.UNEVEN:
        assert {run.resumes_at(cache, HYBRID) for run in runs} == {40}
    nodes.settle(2 * len(runs))
    assert sum(metric(node, "pages") for node in nodes.values()) == pages and all(nodes.kept(runs))


def test_nothing_moves_to_a_new_node_before_the_nodes_have_been_steady(cluster, monkeypatch):
    nodes = cluster(rebalance=False).start(0, 1)
    for seed in range(20):
        Run(40, seed).store(nodes.client(0), HYBRID)
    wait_for(lambda: nodes[0].services.neighbours.others())
    balancer = balancing.Balancer(nodes[0].storage, nodes[0].services.neighbours, evens_out=True)
    with monkeypatch.context() as patch:  # It has heard the peer's usage, but no ping says so yet.
        patch.setattr(balancer, "_writable_now", frozenset)
        balancer.keep_balanced(lambda: False)
    assert metric(nodes[1], "checkpoints") == 0
    wait_for(lambda: balancer.keep_balanced(lambda: False) or metric(nodes[1], "checkpoints"))


def test_what_lingers_after_a_move_leaves_its_room_to_a_hand_over(cluster, monkeypatch):
    monkeypatch.setattr(balancing, "LINGER_SECONDS", 3600)
    nodes = cluster().start(0)
    runs = nodes.fill_up()
    nodes._config["rebalance"] = False
    nodes.start(1)
    wait_for(lambda: min(nodes.fills()) > 0.4)
    nodes.start(2)
    runs += (more := [Run(40, 1000 + seed) for seed in range(40)])
    assert {run.store(nodes.client(2), HYBRID) for run in more} == {40}
    assert hand_over(nodes, 2).lost == 0 and all(nodes.kept(runs))


def test_after_a_drain_is_cancelled_each_sequence_is_stored_once(cluster):
    nodes = cluster().start(0, 1)
    runs, handover = nodes.fill_up(0.4), nodes[1].services.handover
    handover.start(flush=False), handover.wait(60)
    assert metric(nodes[0], "checkpoints") == len(runs)
    handover.cancel()
    nodes.settle(len(runs))
    assert all(nodes.kept(runs))


def test_two_nodes_that_give_each_other_a_sequence_do_not_both_drop_it(cluster):
    nodes, run = cluster(rebalance=False).start(0, 1), Run(40)
    for number in nodes:
        run.store(nodes.client(number), HYBRID)
    for node in nodes.values():
        with node.storage.locked() as index:
            (end,) = filter(index.tree.is_end, index.live(range(100)))
            index.copies.add(end, 1)
    nodes.start(2)  # Both now look for another holder.
    wait_for(lambda: not any(node.storage._index.copies.ends for node in nodes.values()))
    assert nodes.kept([run]) == [True]


def used(nodes, tenant="a"):
    return sum(metric(node, "tenant_used_bytes", tenant=tenant) for node in nodes.values())


def test_a_quota_holds_for_the_cache_however_many_nodes_it_has(cluster, tenants):
    replace(tenants, tenants_file(a_quota="3Mi"))
    nodes = cluster(tenants=tenants, cache_wide_quotas=True, rebalance=False).start(0, 1)
    runs, cache = [], nodes.client(0, credential=A)  # All on one node, far past its equal part.
    wait_for(lambda: nodes[0].storage.shares.named("a").whole_quota)
    while used(nodes) < 2.7 * MIB:
        runs.append(Run(40, seed=len(runs)))
        assert runs[-1].store(cache, HYBRID) == 40
    nodes.start(2, 3)
    wait_for(lambda: nodes[0].storage.shares.named("a").quota < MIB // 4096)
    crowd = nodes.client(0, credential=B)
    for seed in range(60):
        Run(40, seed).store(crowd, HYBRID)
    assert all(nodes.kept(runs, credential=A))
    assert nodes.stop(0).moved >= len(runs) and all(nodes.kept(runs, credential=A))

    cache = nodes.client(credential=A)
    for seed in range(100):
        assert Run(40, 1000 + seed).store(cache, HYBRID) == 40
    wait_for(lambda: used(nodes) <= 3 * MIB)
    assert (before := used(nodes)) > 2.5 * MIB
    replace(tenants, tenants_file(a_quota="64Ki"))  # A mistake.
    wait_for(lambda: all(node.storage.shares.named("a").whole_quota == 16 for node in nodes.values()))
    threading.Event().wait(2 * quotas.OVER_SECONDS)
    assert used(nodes) == before


def test_an_idle_tenant_keeps_its_quota_when_the_peers_are_full_of_anothers_newer_data(cluster, tenants):
    replace(tenants, tenants_file(a_quota="3Mi"))
    nodes = cluster(tenants=tenants, cache_wide_quotas=True, rebalance=False).start(0, 1)
    wait_for(lambda: all(node.storage.shares.named("a").whole_quota for node in nodes.values()))
    runs, cache, busy = (
        [Run(40, seed) for seed in range(30)],
        nodes.client(1, credential=A),
        nodes.client(0, credential=B),
    )
    assert (
        {run.store(cache, HYBRID) for run in runs}
        == {Run(40, n).store(busy, HYBRID) for n in range(50)}
        == {40}
    )
    assert hand_over(nodes, 1).moved == 30 and all(nodes.kept(runs, credential=A))


def test_engines_that_are_all_in_one_zone_use_the_other_zones_too(cluster):
    nodes = cluster(policy=Eviction.LRU)
    for number, zone in enumerate(["east", "west", "north"]):
        nodes._config["zone"] = zone
        nodes.start(number)
    runs, cache = [Run(40, seed) for seed in range(300)], nodes.client(zone="east")
    for run in runs:
        run.store(cache, HYBRID)
        for peer in cache._cluster.peers()[:3]:  # As if the stores were slower than the pings.
            peer.ping(None)
    assert all(nodes.kept(runs[-70:]))  # One node holds 44.


def test_copies_of_a_shared_prefix_do_not_take_a_tenant_past_its_quota(cluster, tenants, monkeypatch):
    replace(tenants, tenants_file(a_quota="3Mi"))
    nodes, prompt = cluster(tenants=tenants, cache_wide_quotas=True).start(0), Run(320)
    runs, cache = [prompt.branch(320, 352, seed) for seed in range(1, 26)], nodes.client(credential=A)
    wait_for(lambda: nodes[0].storage.shares.named("a").whole_quota)
    assert {run.store(cache, ATTENTION) for run in runs} == {352}
    passes, even_out = [], balancing.Balancer._even_out
    monkeypatch.setattr(balancing.Balancer, "_even_out", lambda *given: passes.append(even_out(*given)))
    nodes.start(1, 2, 3)
    wait_for(lambda: passes)
    assert nodes.stop(0).lost == 0 and used(nodes) < 3 * MIB
    assert {run.resumes_at(cache, ATTENTION) for run in runs} == {352}


def test_tls_is_switched_on_and_off_under_a_client_that_never_misses(
    local_node, client, tls, tenants, monkeypatch
):
    (folder := tls / "connection").mkdir()
    (folder / "credential").write_text(A), (folder / "ca.crt").write_text("")
    monkeypatch.setenv("KVCAIRN_CONNECTION_DIR", str(folder))
    (plain := tls / "allow-plain").touch()
    cert, key = certificates.flags(tls)[1:4:2]
    node = local_node(tenants=tenants, tls_cert=cert, tls_key=key, allow_plain_file=plain)
    cache, stale, run = client(str(node.address)), client(str(node.address), credential=A), Run(40)
    run.store(cache, HYBRID)

    def hits_until(condition):
        def look():
            assert run.resumes_at(cache, HYBRID) == 40
            return condition()

        wait_for(look)

    assert run.resumes_at(stale, HYBRID) == 40
    replace(folder / "ca.crt", (tls / "ca.pem").read_text())
    hits_until(cache._cluster._dialer.tls)
    plain.unlink()
    hits_until(lambda: stale.match(HYBRID, [1]).reason == "incompatible")
    plain.touch()
    hits_until(lambda: run.resumes_at(stale, HYBRID))


def test_a_zone_is_read_from_a_file_as_it_comes(local_node, client, tmp_path, monkeypatch):
    monkeypatch.setenv("KVCAIRN_ZONE_FILE", str(zone := tmp_path / "zone"))
    far, near = local_node(zone="east"), local_node(zone_file=zone)
    cache = client(f"{far.address},{near.address}")
    replace(zone, "west\n")
    wait_for(
        lambda: (
            cache._cluster.zone
            in {peer.status and peer.status.zone for peer in cache._cluster.peers()} - {""}
        )
    )
    assert {Run(40, seed).store(cache, HYBRID) for seed in range(20)} == {40} and not metric(far, "pages")
