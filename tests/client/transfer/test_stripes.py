"""Large transfers over several connections, and with tenants through a ring on the node's host."""

import contextlib
import errno
import math
import mmap
import os
import socket

import numpy as np
import pytest

from benchmarks.rig import certificates
from kvcairn import LoadFailed
from kvcairn.cluster import link_speed, widening
from kvcairn.cluster import peer as peers
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn.transfer import transports
from kvcairn.transfer.transports import striped
from kvcairn.util.address import Address
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.stripe import Stripe
from kvcairn_node.config import StartError
from tests.client.transfer.conftest import only_on_the_test_device
from tests.client.transfer.reference import Sequence, resume, store
from tests.client.transfer.test_transfers import SEQUENCE, SPACE, fill, rank_of
from tests.support import HYBRID, Run, metric, wait_for
from tests.support.clusters import A, B

SIZE = 200 * 4 * 2 * 4 * 256


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """A sequence of 1.6 MB then goes round each ring many times, and chunks cut its slices."""
    monkeypatch.setattr(widening, "LEAST_BYTES", 100_000)
    monkeypatch.setattr(widening, "CHUNK_BYTES", 3 * 4096)
    monkeypatch.setattr(striped, "_CPU_RING_BYTES", 4096)
    monkeypatch.setattr(striped, "_GPU_RING_BYTES", 64 * 4096)
    monkeypatch.setattr(GpuMover, "SLOT_BYTES", 64 << 10)


@pytest.fixture
def moves(monkeypatch):
    """The stripe of each of the client's moves."""
    seen, move = [], Stripe.move
    monkeypatch.setattr(Stripe, "move", lambda own, *rest: seen.append(own) or move(own, *rest))
    return seen


@pytest.fixture
def start(local_node, connect, tenants, tmp_path):
    def start(way, streams=3, **options):
        settings = {} if way == "plain" else {"tenants": tenants}
        options |= {} if way == "plain" else {"credential": A}
        if way == "tls":
            folder = certificates.issue(tmp_path / "tls")
            settings |= {"tls_cert": folder / "cert.pem", "tls_key": folder / "key.pem"}
            options["ca_file"] = folder / "ca.pem"
        node = local_node(**settings)
        return node, connect(node, shared_memory=way == "ring", streams=streams, **options)

    return start


@pytest.mark.parametrize("way", ["plain", "tls", "ring"])
def test_ranks_store_and_load_through_one_stripe(way, start, device, moves):
    node, cache = start(way)
    ranks = [rank_of(cache, device=device, rank=n, ranks=2, seed=n).compute(SEQUENCE) for n in range(2)]
    assert store(cache, SPACE, ranks, SEQUENCE.tokens).stored.result() == 200
    stores, rank = len(moves), rank_of(cache, device=device, seed=5)
    assert resume(cache, SPACE, [rank], SEQUENCE) == 200
    with cache.match(SPACE, SEQUENCE.tokens) as hit:
        check = (rank := rank_of(cache, device=device, seed=6)).expect(SEQUENCE, 200)
        rank.buffers.load(hit.ticket, rank.ids, by_layer=True).wait()
        for layer in range(4):
            check(layer)
    assert stores == 2 and len(moves) >= stores + 5 and len(set(moves)) <= 2
    assert {(each.lanes, each.is_shared) for each in moves} == {(3, way == "ring")}
    name, stats = "ring" if way == "ring" else "tcp", cache.stats()
    assert stats[f"bytes_loaded_{name}"] == metric(node, "loaded_bytes_total", transport=name) > 2 * SIZE
    assert stats[f"bytes_stored_{name}"] > SIZE and not stats["stripes_failed"]


@pytest.mark.parametrize(("way", "streams"), [("plain", 8), ("ring", 1), ("ring", 5)])
def test_arrays_and_objects_of_odd_sizes_take_turns_on_a_stripe(way, streams, start, moves):
    _, cache = start(way, streams)
    for seed, length in enumerate([333, 70, 1001]):
        run, value = Run(length, seed), os.urandom(123_457 * (seed + 1))
        assert run.store(cache, HYBRID) == run.resumes_at(cache, HYBRID) == length
        assert cache.objects("things").put(["key"], [value]) == [True]
        assert cache.objects("things").get(["key"]) == [value]
    assert len(moves) >= 12 and len(set(moves)) == 1 and not cache.stats()["stripes_failed"]


def test_a_batch_that_is_sent_from_the_arena_s_file_arrives_whole(start, moves, monkeypatch):
    monkeypatch.setattr("kvcairn_node.server.requests.loading._UNCOPIED_SPAN_BYTES", 4096)
    files, copy = [], Stripe.copy
    monkeypatch.setattr(Stripe, "copy", lambda own, *rest: files.extend(rest[3:4]) or copy(own, *rest))
    (node, cache), run = start("plain"), Run(2000)
    assert run.store(cache, HYBRID) == run.resumes_at(cache, HYBRID) == 2000
    assert node.storage.arena.file in files


@only_on_the_test_device
def test_a_ring_that_cuda_will_not_register_is_copied_by_the_cpu(start, gpu, driver):
    driver.refuses_registration, (_, cache) = 1, start("ring")
    store(cache, SPACE, [rank_of(cache, device=gpu).compute(SEQUENCE)], SEQUENCE.tokens)
    assert resume(cache, SPACE, [rank_of(cache, device=gpu, seed=3)], SEQUENCE) == 200
    assert cache.stats()["registrations_refused"] and cache.stats()["bytes_loaded_ring"] > SIZE


@pytest.mark.parametrize(("way", "streams"), [("plain", 1), ("tls", 3)])
def test_after_a_slow_load_the_next_is_compressed(way, streams, start, device, monkeypatch):
    monkeypatch.setattr("kvcairn.transfer.transports.compressed.is_within_host", lambda _: False)
    monkeypatch.setattr("kvcairn.transfer.transports.compressed.BLOCK_BYTES", 300_001)
    monkeypatch.setattr(link_speed, "LEAST_TIMED_BYTES", 100_000)
    monkeypatch.setattr(link_speed, "SLOW_BYTES_PER_SECOND", math.inf)
    (_, cache), sequence = start(way, streams), Sequence(SPACE.layout, 200)
    for layer in sequence.layers[:3]:  # The last stays noise.
        for part in layer:
            part.view(np.uint8)[..., 1::2] &= 7
    store(cache, SPACE, [rank_of(cache).compute(sequence)], sequence.tokens)
    for is_compressed in (False, True):
        assert resume(cache, SPACE, [rank_of(cache, device=device, seed=3)], sequence) == 200
        assert (cache.stats()["bytes_saved_by_compression"] > SIZE / 8) == is_compressed


def test_compression_is_used_only_while_it_beats_a_slow_link():
    def gains(*samples):
        speed = link_speed.LinkSpeed()
        for megabytes_a_second, compressed in samples:
            speed.note(100e6, 100 / megabytes_a_second, compressed)
        return speed.gains_by_compression

    assert gains((100, False)) and gains((100, False), (130, True))
    assert not (gains() or gains((100, False), (900, False)) or gains((100, False), (90, True)))


def before_next_move(monkeypatch, harm):
    move = Stripe.move

    def harmed(stripe, *rest):
        monkeypatch.setattr(Stripe, "move", move)
        harm(stripe)
        move(stripe, *rest)

    monkeypatch.setattr(Stripe, "move", harmed)


def replace_lane(stack, stripe, ends):
    """One lane then hears nothing more: it hangs, or it `ends`."""
    near, far = map(stack.enter_context, socket.socketpair())
    near.setblocking(False)
    stack.enter_context(stripe.sockets[1].dup())  # The node does not notice.
    os.dup2(near.fileno(), stripe.sockets[1].fileno())
    if ends:
        far.close()


def test_a_load_whose_lane_breaks_is_finished_on_one_connection(start, device, stack, monkeypatch, moves):
    monkeypatch.setattr(widening, "_PAUSE_SECONDS", 60)
    _, cache = start("plain")
    rank = rank_of(fill(cache), device=device)
    before_next_move(monkeypatch, lambda stripe: replace_lane(stack, stripe, ends=True))
    assert resume(cache, SPACE, [rank], SEQUENCE) == 200 and cache.stats()["stripes_failed"] == 1
    cache._cluster.peers()[0].widener._resume_at, before = 0, set(moves)
    assert (
        resume(cache, SPACE, [rank_of(cache, device=device, seed=4)], SEQUENCE) == 200
        and moves[-1] not in before
    )


def test_a_lane_that_hangs_costs_at_most_that_load(start, connect, stack, monkeypatch):
    node, patient = start("plain")
    fill(patient)
    rank = rank_of(cache := connect(node, shared_memory=False, streams=3, timeout=1.5))
    before_next_move(monkeypatch, lambda stripe: replace_lane(stack, stripe, ends=False))
    sizes, connected = [], transports.connected
    monkeypatch.setattr(transports, "connected", lambda *given: sizes.append(given[2]) or connected(*given))
    with patient.match(SPACE, SEQUENCE.tokens) as hit, contextlib.suppress(LoadFailed):
        rank.buffers.load(hit.ticket, rank.ids).wait()
    assert cache.stats()["stripes_failed"] == 1
    assert len(sizes) == 1  # Its time is over, and a frozen node would keep another connection waiting.
    monkeypatch.setattr(transports, "connected", connected)
    assert resume(cache, SPACE, [rank_of(cache, seed=4)], SEQUENCE) == 200


def test_a_store_whose_lane_breaks_leaves_nothing_and_the_next_is_whole(start, monkeypatch):
    node, cache = start("plain")
    before_next_move(monkeypatch, lambda stripe: stripe.sockets[1].shutdown(socket.SHUT_RDWR))
    assert store(cache, SPACE, [rank_of(cache).compute(SEQUENCE)], SEQUENCE.tokens).stored.result() == 0
    assert metric(node, "pages") == 0
    assert resume(fill(cache), SPACE, [rank_of(cache, seed=4)], SEQUENCE) == 200


def test_a_ring_holds_only_its_own_tenant_s_bytes(start, connect, moves):
    (node, a), secret, own = start("ring"), Run(300, 1), Run(300, 2)
    b = connect(node, credential=B, streams=3)
    for cache, run in ((a, secret), (b, own), (a, secret)):
        assert run.store(cache, HYBRID) == run.resumes_at(cache, HYBRID) == 300
    of_a, of_b = (stripe._memory.tobytes() for stripe in dict.fromkeys(moves))
    last = {run: run.kv[3, 1, 1, -1].tobytes() for run in (secret, own)}
    assert last[secret] in of_a and last[own] in of_b and last[secret] not in of_b
    assert not (a.stats()["bytes_loaded_shm"] or b.stats()["bytes_loaded_shm"])


@pytest.fixture
def raw(stack):
    def dial(node, credential=A):
        connection = Connection.open(node.address, "", Dialer("", lambda: credential), 30)
        return stack.enter_context(contextlib.closing(connection))

    return dial


def fetch(connection, token):
    with socket.socket(socket.AF_UNIX) as local:
        local.connect("\0" + connection.welcome.offer.host_socket)
        local.sendall(token)
        return socket.recv_fds(local, 1, 2)[1]


@pytest.mark.parametrize("is_backed", [True, False])
def test_a_client_cannot_make_the_node_pay_for_its_ring(is_backed, start, raw, stack):
    connection = raw(start("ring")[0])
    token = connection.ask(wire.Widen(1, 4096, 1 << 20), wire.Widening).token
    assert fetch(connection, bytes(16)) == []
    (fd,) = fetch(connection, token)
    stack.callback(os.close, fd)
    memory = stack.enter_context(mmap.mmap(fd, 0))
    if not is_backed:
        with pytest.raises(ProtocolError, match="not backed"):
            connection.ask(wire.Widened(True), wire.Done)
        assert connection.ask(wire.Ping(), wire.Pong)
        return
    os.posix_fallocate(fd, 0, len(memory))
    connection.ask(wire.Widened(True), wire.Done)
    for take_away in (lambda: os.ftruncate(fd, 0), lambda: memory.madvise(mmap.MADV_REMOVE)):
        with pytest.raises(OSError) as refusal:
            take_away()
        assert refusal.value.errno == errno.EPERM
    assert fetch(connection, token) == []


def test_only_its_own_tenant_joins_a_connection(start, raw):
    node, _ = start("ring")
    first = raw(node)
    token = first.ask(wire.Widen(2, 4096), wire.Widening).token
    raw(node).ask(wire.Join(token, 0), wire.Done)
    for credential, join in ((B, (token, 1)), (A, (bytes(16), 1)), (A, (token, 0)), (A, (token, 2))):
        with pytest.raises(ProtocolError):
            raw(node, credential).ask(wire.Join(*join), wire.Done)
    with pytest.raises(ProtocolError, match="have not joined"):
        first.ask(wire.Widened(True), wire.Done)
    assert first.ask(wire.Ping(), wire.Pong) and not node.services.sharing.joining


def test_a_node_that_is_short_of_connections_gives_no_lanes_and_still_serves(start, moves):
    node, cache = start("plain", streams=8)
    node.storage.shares.connections.total = 15
    assert resume(fill(cache), SPACE, [rank_of(cache)], SEQUENCE) == 200 and not moves


def test_an_idle_stripe_is_kept_by_pings_and_in_the_end_given_back(start, moves, monkeypatch):
    node, cache = start("plain", streams=8)
    fill(cache)
    (peer,), connections = cache._cluster.peers(), node.storage.shares.connections
    (wide,) = wait_for(lambda: peer._idle.get(4096))
    wide.last_used = aged = wide.last_used - wire.IDLE_SECONDS / 3
    wait_for(lambda: wide.last_used > aged and wide in peer._idle[4096])
    assert connections.taken > 8
    monkeypatch.setattr(peers, "KEEP_STRIPE_SECONDS", 0)
    wide.last_used -= wire.IDLE_SECONDS / 3
    wait_for(lambda: connections.taken < 8)


def test_lanes_go_to_the_second_nic_and_back_to_the_first_if_that_fails(start, moves, monkeypatch):
    monkeypatch.setattr(widening, "_PAUSE_SECONDS", 1e-9)
    node, cache = start("plain")
    node.services.sharing.transfer_host = "127.0.0.2"  # The node does not listen there.
    for seed in range(3):
        assert Run(300, seed).store(cache, HYBRID) == 300
    assert {lane.getpeername()[0] for lane in moves[-1].sockets} == {"127.0.0.1"}


def test_a_second_nic_is_named_by_its_interface(local_node, connect, tenants, moves):
    anywhere = {"listen": Address("0.0.0.0", 0), "tenants": tenants}
    with pytest.raises(StartError, match="no such interface here, only lo"):
        local_node(transfer_interface="net9", **anywhere)
    with pytest.raises(StartError, match=r"needs --listen on 0\.0\.0\.0"):
        local_node(transfer_interface="lo")
    node = local_node(transfer_interface="lo", **anywhere)
    node.address = node.address._replace(host="127.0.0.2")
    assert Run(300).store(connect(node, credential=A, shared_memory=False, streams=2), HYBRID) == 300
    assert {lane.getpeername()[0] for lane in moves[0].sockets} == {"127.0.0.1"}


@pytest.mark.parametrize("streams", [0, 33, "many", 2.5])
def test_a_number_of_streams_that_cannot_be_is_named(streams, node, connect, monkeypatch):
    with pytest.raises(ValueError, match="streams must be a number from 1 to 32"):
        connect(node, streams=streams)
    monkeypatch.setenv("KVCAIRN_STREAMS", str(streams))
    with pytest.raises(ValueError, match="KVCAIRN_STREAMS must be"):
        connect(node)
