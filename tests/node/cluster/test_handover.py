import contextlib
import itertools
import resource
import threading
import time

import kvcairn
from benchmarks.rig import certificates, free_port
from kvcairn.util.address import parse_address
from kvcairn_cli.common.processes import start_node
from kvcairn_node.cluster import sending
from kvcairn_node.server.requests import parts
from kvcairn_node.storage.export import Export
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, http_get, metric, wait_for
from tests.support.clusters import A, B, cli


def test_a_draining_node_serves_reads_and_takes_writes_only_after_a_cancel(nodes, client):
    cluster, run = nodes(2), Run(100)
    alone = client(cluster.addresses[0])
    run.store(alone, HYBRID, 50)
    assert "1 of 1 sequences saved" in cli("drain", cluster.addresses[0])
    assert run.store(alone, HYBRID) == 0
    assert alone.stats()["stores_dropped_draining"] == 1
    assert run.resumes_at(alone, HYBRID) == 50
    assert http_get(f"{cluster[0].url}/readyz") == "ok\n"
    run.turn(client(cluster.address), HYBRID, 100, expect=50)
    assert metric(cluster[1], "checkpoints") == 2
    cli("drain", cluster.addresses[0], "--cancel")
    wait_for(lambda: run.store(alone, HYBRID) == 100)


def test_tenants_origins_pins_and_objects_move_over_tls_also_from_disk(nodes, client, tenants, tls):
    cluster = nodes(2, "--tenants", tenants, "--host-memory", "1Mi", *certificates.flags(tls), disks=True)
    access = ("--credential-file", tenants.with_name("admin"), "--ca-file", tls / "ca.pem")
    old, new, stranger = (
        client(cluster.addresses[n], credential=c, ca_file=tls / "ca.pem")
        for n, c in [(0, A), (1, A), (1, B)]
    )
    run = Run(2005)  # Four times the host tier.
    run.store(old, HYBRID, 40, run="first")
    run.turn(old, HYBRID, 2005, expect=40)
    assert old.pin(HYBRID, run.tokens[:50], 600) == 40
    assert old.objects("things").put(["key"], [b"value"]) == [True]
    assert cli("drain", cluster.addresses[0], *access, "--json")["moved"] == 3
    with old.match(HYBRID, run.tokens) as before, new.match(HYBRID, run.tokens) as after:
        assert (after.length, after.origins) == (2005, before.origins)
        run.check(after, HYBRID)
    assert new.objects("things").get(["key"]) == [b"value"]
    assert run.resumes_at(stranger, HYBRID) == 0
    state = cli("status", "--cache", cluster.address, *access, "--json")["nodes"][cluster.addresses[1]]
    assert state["tenants"]["a"]["pinned_bytes"] > 2 * PAGE_BYTES


def test_the_most_valuable_sequences_go_first(local_node, node_process, connect, monkeypatch):
    peer = node_process()
    node, runs, order, send = (
        local_node(peers=(parse_address(peer.address),)),
        [Run(n, n) for n in (20, 30, 40, 50)],
        [],
        sending.Sender.send,
    )
    cache = connect(node)
    for run in runs:
        run.store(cache, HYBRID)
    cache.pin(HYBRID, runs[1].tokens, 600)
    runs[0].resumes_at(cache, HYBRID)
    monkeypatch.setattr(
        sending.Sender,
        "send",
        lambda own, export, *rest: order.append(export.length) or send(own, export, *rest),
    )
    node.prepare_to_stop("hand-over", 60)
    assert order == [30, 20, 50, 40]
    assert cache.unpin(HYBRID, runs[1].tokens)


def test_a_peer_that_is_short_of_room_keeps_the_most_recently_used(node_process, client):
    peer = node_process("--host-memory", 24 * PAGE_BYTES)
    leaving, runs = node_process("--peers", peer.address), [Run(64, seed) for seed in range(20)]
    old, new = client(leaving.address), client(peer.address)
    for number, run in enumerate(runs):
        if number == 15:
            time.sleep(1)  # An age is handed over only to within the transfer's latency.
        run.store(new if number in (0, 18) else old, ATTENTION)
    assert "not saved: no other node has room" in cli("drain", leaving.address, fails=True)
    assert [run.resumes_at(new, ATTENTION) for run in runs[-5:]] == [64] * 5


def test_a_pin_goes_to_the_node_that_stays(nodes, client):
    cluster, runs = nodes(2), [Run(40, seed) for seed in range(8)]
    for run in runs:
        run.store(client(cluster.addresses[0]), HYBRID)
    cli("drain", cluster.addresses[0])
    cache = client(cluster.address)
    assert {cache.pin(HYBRID, run.tokens, 600) for run in runs} == {40}
    assert metric(cluster[1], "tenant_pinned_bytes") == metric(cluster[1], "tenant_used_bytes")


def test_an_object_that_is_deleted_on_its_way_stays_deleted(local_node, node_process, client, monkeypatch):
    peer, store = node_process(), sending.store_alone
    node = local_node(peers=(parse_address(peer.address),))
    client(str(node.address)).objects("things").put(["key"], [b"value"])
    at_peer = client(peer.address).objects("things")
    monkeypatch.setattr(
        sending, "store_alone", lambda *given, **more: at_peer.delete(["key"]) and store(*given, **more)
    )
    node.prepare_to_stop("hand-over", 60)
    assert metric(peer, "received_bytes_total") > 0
    assert at_peer.exists(["key"]) == [False]


def test_the_memory_of_a_page_that_was_handed_over_may_be_reused_before_the_peer_reads(
    local_node, client, monkeypatch
):
    space, run, peer = kvcairn.Space("test/large@1", ATTENTION.layout, 128), Run(128), local_node()
    node = local_node(peers=(peer.address,))
    assert run.store(client(str(node.address)), space) == 128
    bytes_of, receive, reused = Export.bytes_of, parts._receive_bytes, threading.Event()

    @contextlib.contextmanager
    def as_from_the_disk(export, position):
        with bytes_of(export, position) as views:
            memory = memoryview(bytearray(b"".join(views)))
        yield [memory]
        memory[:] = bytes(len(memory))
        reused.set()

    monkeypatch.setattr(Export, "bytes_of", as_from_the_disk)
    # Where the socket cannot hold the page, the sender waits for the peer, which then has to go on.
    monkeypatch.setattr(parts, "_receive_bytes", lambda *arguments: (reused.wait(2), receive(*arguments)))
    node.prepare_to_stop("hand-over", 60)
    assert run.resumes_at(client(str(peer.address)), space) == 128


def test_a_peer_that_has_started_since_the_last_ping_takes_the_hand_over(local_node, connect, monkeypatch):
    monkeypatch.setattr("kvcairn.cluster.cluster.PING_SECONDS", 3600)
    address, run = parse_address(f"127.0.0.1:{free_port()}"), Run(40)
    run.store(connect(node := local_node(peers=(address,))), HYBRID)
    peer = local_node(listen=address)
    node.services.handover.start(flush=False), node.services.handover.wait(60)
    assert run.resumes_at(connect(peer), HYBRID) == 40


def test_sigterm_still_flushes_after_a_drain_that_failed(nodes, client):
    cluster, run = nodes(2, "--write-policy", "write-back", disks=True), Run(40)
    cluster[1].kill()
    run.store(client(cluster.address), HYBRID)
    cli("drain", cluster.addresses[0], fails=True)
    cluster[0].stop()
    cluster.restart(0)
    assert run.resumes_at(client(cluster.address), HYBRID) == 40


def test_sigterm_flushes_to_the_disk_what_fits_of_the_most_valuable(nodes, client):
    cluster = nodes(1, "--write-policy", "write-back", "--disk-size", "1Mi", disks=True)
    cache, runs = client(cluster.address), [Run(160, seed) for seed in range(5)]
    for run in runs:
        run.store(cache, ATTENTION)
    runs[0].resumes_at(cache, ATTENTION)
    cluster[0].stop()
    assert "saved 2 of 5 sequences: the disk is full" in "".join(cluster[0].log)
    cluster.restart(0)
    assert [run.resumes_at(cache, ATTENTION) == 160 for run in runs] == [True, False, False, False, True]


def test_the_last_node_leaves_its_sequences_to_redis(nodes, redis, client):
    cluster, run = nodes(1, "--redis", redis.url, "--write-policy", "write-back"), Run(100)
    run.store(client(cluster.address), HYBRID)
    cluster[0].stop()
    cluster.restart(0)
    assert run.resumes_at(client(cluster.address), HYBRID) == 100


def test_a_drain_that_cannot_work_says_so_and_loses_nothing(nodes, node_process, client):
    lone, pair = node_process(), nodes(2)
    assert "has no peers" in cli("drain", lone.address, fails=True)
    assert "several nodes" in cli("drain", pair.address, fails=True)
    runs, cache = [Run(40, seed) for seed in range(3)], client(pair.addresses[0])
    for run in runs:
        run.store(cache, HYBRID)
    pair[1].kill()
    assert "3 not saved: no other node takes writes" in cli("drain", pair.addresses[0], fails=True)
    cli("drain", pair.addresses[0], "--to", lone.address)
    assert {
        run.resumes_at(c, HYBRID) for run, c in itertools.product(runs, [cache, client(lone.address)])
    } == {40}


def test_a_node_whose_disk_fails_hands_over_when_it_is_stopped(nodes, client):
    cluster, runs = nodes(2, disks=True), [Run(70, seed) for seed in range(10)]
    resource.prlimit(cluster[0].process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
    cache = client(cluster.addresses[0])
    assert {run.store(cache, HYBRID) for run in runs} == {cache.pin(HYBRID, runs[0].tokens, 600)} == {70}
    cluster[0].stop()
    cache = client(cluster.addresses[1])
    assert {run.resumes_at(cache, HYBRID) for run in runs} == {70} and cache.unpin(HYBRID, runs[0].tokens)


def test_a_node_whose_peers_are_gone_writes_to_its_disk_when_it_is_stopped(nodes, client):
    cluster, run = nodes(2, "--on-stop", "hand-over", "--write-policy", "write-back", disks=True), Run(70)
    run.store(client(cluster.addresses[0]), HYBRID)
    cluster[1].kill(), cluster[0].stop(), cluster.restart(0)
    assert run.resumes_at(client(cluster.addresses[0]), HYBRID) == 70


def test_a_node_without_tls_hands_over_to_one_that_has_turned_it_on(stack, client, tls):
    secured = stack.enter_context(start_node("--host-memory", "16Mi", *certificates.flags(tls)))
    plain, run = stack.enter_context(start_node("--host-memory", "16Mi", "--peers", secured.address)), Run(70)
    run.store(client(plain.address), HYBRID)
    plain.stop()
    assert run.resumes_at(client(secured.address, ca_file=tls / "ca.pem"), HYBRID) == 70
