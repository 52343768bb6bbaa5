"""Whatever the cache does, the engine gets a miss, a 0 or LoadFailed."""

import contextlib
import fcntl
import gc
import mmap
import os
import signal
import socket
import threading
import time
import weakref

import numpy as np
import pytest

import kvcairn
from benchmarks.rig import freeze
from kvcairn.cluster import cluster
from kvcairn.model.keys import Keys
from kvcairn.protocol import channel
from kvcairn.protocol import messages as wire
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn.transfer import queue
from kvcairn_kernels import crc32c
from kvcairn_node.index.allocation.extents import spans
from kvcairn_node.index.index import Index
from kvcairn_node.index.quotas.shares import scope_of
from kvcairn_node.server import caller, listener
from kvcairn_node.server.requests import loading
from kvcairn_node.storage.transfers import reading
from kvcairn_node.storage.transfers.loans import Loans
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, empty_buffers, metric, same, wait_for


def test_an_absent_node_is_a_miss_until_it_comes(node_process, connect):
    node, run = node_process(), Run(40)
    cache = connect(node)
    run.store(cache, HYBRID)
    with cache.match(HYBRID, run.tokens) as hit:
        node.kill()
        with pytest.raises(kvcairn.LoadFailed):
            hit.load()
    with cache.match(HYBRID, run.tokens) as miss:
        assert (miss.length, miss.reason) == (0, "unreachable")
    assert run.store(cache, HYBRID) == 0
    assert cache.stats()["stores_dropped_unreachable"] == 1

    node_process(listen=node.address)
    with pytest.raises(kvcairn.LoadFailed, match="restarted"):
        cache.load(HYBRID, hit.ticket)
    assert run.store(cache, HYBRID) == 40
    assert run.resumes_at(cache, HYBRID) == 40


@pytest.mark.parametrize("shm", [True, False], ids=["shm", "tcp"])
def test_a_failure_keeps_none_of_the_caller_s_memory_for_the_collector(node_process, connect, stack, shm):
    cache = connect(node := node_process(), shared_memory=shm)

    def turn():
        (run := Run(40)).store(cache, HYBRID)
        with cache.match(HYBRID, run.tokens) as hit:
            node.kill()
            with contextlib.suppress(kvcairn.LoadFailed):
                hit.load()
        assert not run.resumes_at(cache, HYBRID) and not run.store(cache, HYBRID)
        return weakref.ref(run)

    gc.disable()
    stack.callback(gc.enable)
    assert turn()() is None and cache.stats()["loads_failed"] == 1


def test_a_frozen_node_is_a_miss_and_hits_return_by_themselves(node_process, connect):
    node, run = node_process(), Run(40)
    run.store(connect(node), HYBRID)
    cache = connect(node, timeout=1)
    with cache.match(HYBRID, run.tokens) as hit:
        freeze(node.process)
        with pytest.raises(kvcairn.LoadFailed, match="timed out"):
            hit.load()
    assert cache.match(HYBRID, run.tokens).reason == "unreachable"
    assert run.store(cache, HYBRID) == 0
    node.process.send_signal(signal.SIGCONT)
    wait_for(lambda: run.resumes_at(cache, HYBRID) == 40)


@pytest.mark.parametrize("bound", ["bytes", "count"])
def test_stores_wait_in_a_bounded_queue_and_own_their_bytes(node_process, connect, monkeypatch, bound):
    node, runs = node_process(), [Run(32, seed) for seed in range(4)]
    if bound == "count":
        monkeypatch.setattr(queue, "MAX_STORES", 2)
    cache = connect(node, queue_bytes=5 * PAGE_BYTES if bound == "bytes" else 1 << 30)
    freeze(node.process)
    futures = []
    for run in runs:
        scratch, state = run.kv.copy(), run.state(32)
        futures.append(cache.store(HYBRID, run.tokens, scratch, state))
        scratch[:] = state["ssm.0"][:] = 0
    assert [future.done() for future in futures] == [False, False, True, True]
    node.process.send_signal(signal.SIGCONT)
    assert [future.result() for future in futures] == [32, 32, 0, 0]
    assert [run.resumes_at(cache, HYBRID) for run in runs] == [32, 32, 0, 0]
    assert cache.stats()["stores_dropped_queue_full"] == 2


def test_closing_finishes_the_queue_and_later_calls_miss(node, connect):
    run = Run(400)
    with kvcairn.connect(str(node.address), timeout=30) as cache:
        future = cache.store(ATTENTION, run.tokens, run.kv)
    assert future.result(0) == 400
    assert run.store(cache, ATTENTION) == 0
    assert (
        cache.match(ATTENTION, run.tokens).length
        == cache.match_async(ATTENTION, run.tokens).result().length
        == 0
    )


def host_bytes(node, run, space, position):
    with node.storage.locked() as index:
        chain = index.tree.chain(
            index.tree.newest(scope_of("default") + Keys(space.info, run.tokens).chain[-1])
        )
        entry = chain[position]
        (view,) = node.storage.arena.views(spans(index.residency.host_runs[entry], index.tree.size[entry]))
    return view


@pytest.mark.parametrize("offset", [0, 20_000, -1], ids=["first byte", "middle", "checksum"])
def test_a_flipped_bit_fails_the_load_and_shortens_the_next_match(cache, node, offset):
    run = Run(64)
    run.store(cache, ATTENTION)
    host_bytes(node, run, ATTENTION, 2)[offset] ^= 1
    with cache.match(ATTENTION, run.tokens) as hit, cache.match(ATTENTION, run.tokens) as other:
        with pytest.raises(kvcairn.LoadFailed, match="checksum") as failure:
            hit.load()
        with pytest.raises(kvcairn.LoadFailed, match="damaged"):
            other.load()
    assert failure.value.length == 32
    assert run.resumes_at(cache, ATTENTION) == 32
    assert metric(node, "errors_total", kind="checksum") == 1
    assert run.store(cache, ATTENTION) == run.resumes_at(cache, ATTENTION) == 64


def test_an_intact_page_in_the_wrong_place_is_caught(cache, node):
    run = Run(64)
    run.store(cache, ATTENTION)
    host_bytes(node, run, ATTENTION, 1)[:] = host_bytes(node, run, ATTENTION, 2)
    with cache.match(ATTENTION, run.tokens) as hit, pytest.raises(kvcairn.LoadFailed) as failure:
        hit.load()
    assert failure.value.length == 16


def test_a_lease_keeps_its_pages_until_it_is_given_back(local_node, connect):
    node = local_node(4 * PAGE_BYTES)
    cache, held, other = connect(node), Run(64), Run(64, seed=1)
    held.store(cache, ATTENTION)
    first, second = cache.match(ATTENTION, held.tokens), cache.match(ATTENTION, held.tokens)
    first.close()
    first.close()
    assert other.store(cache, ATTENTION) == 0
    assert metric(node, "leases") == 1
    held.check(second, ATTENTION)
    second.close()
    assert other.store(cache, ATTENTION) == 64


@pytest.mark.parametrize("shared_memory", [True, False])
def test_an_expired_lease_frees_its_pages_and_loads_nothing(local_node, connect, shared_memory):
    node = local_node(4 * PAGE_BYTES, lease_seconds=0.2)
    cache, old, new = connect(node, shared_memory=shared_memory), Run(64), Run(64, seed=1)
    old.store(cache, ATTENTION)
    with cache.match(ATTENTION, old.tokens) as hit:
        wait_for(lambda: metric(node, "errors_total", kind="lease_expired"))
        assert new.store(cache, ATTENTION) == 64
        with pytest.raises(kvcairn.LoadFailed, match="expired"):
            hit.load()


@pytest.mark.parametrize("paged", [False, True], ids=["arrays", "buffers"])
@pytest.mark.parametrize("way", ["loan", "shm", "tcp", "sendfile"])
def test_a_reader_that_pauses_until_its_memory_is_reused_gets_its_own_bytes_or_none(
    local_node, connect, monkeypatch, way, paged
):
    monkeypatch.setattr(loading, "_UNCOPIED_BATCH_BYTES", 4096 if way == "sendfile" else 1 << 30)
    monkeypatch.setattr(loading, "_UNCOPIED_SPAN_BYTES", 0)
    if way == "shm":
        monkeypatch.setattr(Loans, "_make", lambda *_: None)
    node, old, new = local_node(2 * PAGE_BYTES, lease_seconds=0.5), Run(16), Run(32, seed=1)
    cache, receive, paused = connect(node, shared_memory=way in ("loan", "shm")), Connection.receive, []
    old.store(cache, ATTENTION)

    def late(connection, *expected, **options):
        message = receive(connection, *expected, **options)
        if isinstance(message, wire.Lent if way == "loan" else wire.Batch):
            paused.append(message)
            wait_for(lambda: metric(node, "leases") == 0 and new.store(cache, ATTENTION) == 32)
        return message

    memory = np.zeros((4, 2, 1, 16, 2, 64), np.float16)
    buffers = cache.register(ATTENTION, [kvcairn.Buffer(layer, "split-kv-first", 16) for layer in memory])
    monkeypatch.setattr(Connection, "receive", late)
    with cache.match(ATTENTION, old.tokens) as hit:
        monkeypatch.setattr(caller, "CLIENT_SECONDS", 0.3)
        with contextlib.nullcontext() if way == "tcp" else pytest.raises(kvcairn.LoadFailed):
            loaded = buffers.load(hit.ticket, [0]).wait() if paged else hit.load()[0]
            assert same(memory[:, :, 0].swapaxes(2, 3) if paged else loaded, old.kv)
    monkeypatch.undo()
    assert len(paused) == 1
    assert new.resumes_at(cache, ATTENTION) == 32  # Its complaint did not cost the new pages.


@pytest.mark.parametrize("paged", [False, True], ids=["arrays", "buffers"])
def test_a_node_that_trickles_its_batches_gets_one_timeout_and_not_one_for_each(
    node, connect, monkeypatch, paged
):
    (run := Run(1600)).store(connect(node), ATTENTION)
    cache, send = connect(node, timeout=1, shared_memory=False), loading._send_batch
    buffers, _ = empty_buffers(cache, 100)
    monkeypatch.setattr(reading, "_MOST_SPANS", 1)
    monkeypatch.setattr(loading, "_send_batch", lambda *arguments: time.sleep(0.05) or send(*arguments))
    with (
        connect(node).match(ATTENTION, run.tokens) as hit,
        pytest.raises(kvcairn.LoadFailed, match="timed out"),
    ):
        buffers.load(hit.ticket, range(100)).wait() if paged else cache.load(ATTENTION, hit.ticket)


def test_a_rank_gets_the_time_of_whole_pages_however_little_it_takes_of_them(node, connect, monkeypatch):
    (run := Run(1600)).store(connect(node), ATTENTION)
    cache, send = connect(node, timeout=1, shared_memory=False), loading._send_batch
    buffers, kv = empty_buffers(cache, 100)
    # The request now takes 4 s. The pages' bytes earn 10 s, and one layer's would earn 2.5.
    monkeypatch.setattr(channel, "SLOWEST_BYTES_PER_SECOND", run.kv.nbytes / 10)
    monkeypatch.setattr(reading, "_MOST_SPANS", 1)
    monkeypatch.setattr(loading, "_send_batch", lambda *arguments: time.sleep(0.04) or send(*arguments))
    with connect(node).match(ATTENTION, run.tokens) as hit:
        buffers.load(hit.ticket, range(100), layers=[0]).wait()
    assert kv[0].tobytes() == run.kv[0].tobytes()


def test_a_load_by_layer_does_not_earn_the_sequence_s_time_for_each_layer(node, connect, monkeypatch):
    (run := Run(1600)).store(connect(node), ATTENTION)
    cache, send = connect(node, timeout=1, shared_memory=False), loading._send_batch
    buffers, _ = empty_buffers(cache, 100)
    # The bytes earn 2 s. Each of four requests is within its 3 s, but together they have 8 s and take 8.8.
    monkeypatch.setattr(channel, "SLOWEST_BYTES_PER_SECOND", run.kv.nbytes / 2)
    monkeypatch.setattr(loading, "_send_batch", lambda *arguments: time.sleep(2.2) or send(*arguments))
    with (
        connect(node).match(ATTENTION, run.tokens) as hit,
        pytest.raises(kvcairn.LoadFailed, match="timed out"),
    ):
        buffers.load(hit.ticket, range(100), by_layer=True).wait()


def test_a_lease_that_names_no_origin_is_a_miss_and_is_released(node, connect, monkeypatch):
    (run := Run(40)).store(cache := connect(node), HYBRID)
    objects = cache.objects("things")
    assert objects.put(["key"], [b"value"]) == [True]
    with monkeypatch.context() as patch:
        patch.setattr(Index, "origins", lambda *arguments: [])
        assert cache.match(HYBRID, run.tokens).length == 0
        assert objects.get(["key"]) == [None]
    wait_for(lambda: not metric(node, "leases"))
    assert run.resumes_at(cache, HYBRID) == 40 and objects.get(["key"]) == [b"value"]


def test_a_client_that_was_idle_for_long_is_served_and_an_old_lease_is_refused_by_name(
    local_node, connect, monkeypatch
):
    monkeypatch.setattr(wire, "IDLE_SECONDS", 0.2)
    monkeypatch.setattr(cluster, "PING_SECONDS", 50)
    node, run = local_node(lease_seconds=0.5), Run(40)
    run.store(cache := connect(node), HYBRID)
    old = cache.match(HYBRID, run.tokens)
    wait_for(lambda: not (metric(node, "leases") or metric(node, "tenant_held", what="connections")))
    monkeypatch.undo()
    with pytest.raises(kvcairn.LoadFailed, match="the lease has expired"):
        old.load()
    assert run.resumes_at(cache, HYBRID) == 40


@pytest.mark.parametrize("end", ["killed", "expired"])
def test_a_client_s_clean_up_that_hangs_holds_up_no_other(node, connect, monkeypatch, stack, end):
    accepted, stuck, over = set(), threading.Event(), threading.Event()
    accept, close = socket.socket.accept, socket.socket.close
    stack.callback(over.set)
    (run := Run(40)).store(other := connect(node), HYBRID)

    def hanging(connection):
        if connection in accepted:
            stuck.set()
            over.wait()
        close(connection)

    monkeypatch.setattr(socket.socket, "close", hanging)
    monkeypatch.setattr(socket.socket, "accept", lambda own: accepted.add((new := accept(own))[0]) or new)
    monkeypatch.setattr(listener, "FIRST_BYTE_SECONDS", 0.3)
    silent = stack.enter_context(socket.create_connection(node.address))
    if end == "killed":
        silent.close()
    assert stuck.wait(30)
    monkeypatch.undo()
    assert run.resumes_at(other, HYBRID) == run.resumes_at(connect(node), HYBRID) == 40


@pytest.mark.parametrize("transport", ["shm", ""], ids=["shm", "tcp"])
def test_a_writer_that_goes_silent_leaves_nothing(node, monkeypatch, transport):
    monkeypatch.setattr(caller, "CLIENT_SECONDS", 0.5)
    keys = Keys(ATTENTION.info, range(32))
    origins = [(32, kvcairn.Origin("", "", "", 0))]
    writer = Connection.open(node.address, "", Dialer(), 30)
    with writer.socket:
        part = wire.Slices(ranges=np.array([0, 1000], np.int64).tobytes()), wire.Slices()
        chain = b"".join(keys.chain)
        request = wire.Prepare(keys.space, chain, 1000, origins, part=part, transports=[transport])
        placed = writer.ask(request, wire.Placed)
        assert (placed.transport, placed.places[0].end) == (transport, 2)
        if not transport:
            writer.socket.sendall(bytes(1500))
        wait_for(lambda: metric(node, "stores_total", outcome="abandoned"))
    assert metric(node, "tier_used_bytes") == metric(node, "pages") == 0


@pytest.fixture
def arena_file(node, stack):
    connection = Connection.open(node.address, "", Dialer(), 30)
    with connection.socket, socket.socket(socket.AF_UNIX) as local:
        local.connect("\0" + connection.welcome.offer.host_socket)
        local.sendall(connection.welcome.offer.arena_token)
        _, (fd,), _, _ = socket.recv_fds(local, 1, 1)
    stack.callback(os.close, fd)
    return fd


def test_a_client_cannot_resize_the_arena_or_seal_it_against_others(node, arena_file):
    size = node.storage.arena.size
    for change in (
        lambda: os.ftruncate(arena_file, 0),
        lambda: os.ftruncate(arena_file, size + 4096),
        lambda: os.pwrite(arena_file, b"x", size),
        lambda: fcntl.fcntl(arena_file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_WRITE),
    ):
        with pytest.raises(PermissionError):
            change()


@pytest.mark.parametrize("with_checksum", [False, True], ids=["bytes", "bytes and their checksum"])
def test_what_a_client_scribbles_in_the_arena_fails_a_reader_s_checksum(cache, arena_file, with_checksum):
    (run := Run(64)).store(cache, ATTENTION)
    first_slice, scribble = run.kv[0, 0, 0, 32:48].tobytes(), bytes(2048)
    with mmap.mmap(arena_file, 0) as arena:
        arena.seek(page := arena.find(first_slice))
        arena.write(scribble)
        if with_checksum:
            arena.seek(page + run.kv[..., :16, :].nbytes)
            assert arena[arena.tell() :][:4] == crc32c(first_slice).to_bytes(4, "little")
            arena.write(crc32c(scribble).to_bytes(4, "little"))
    with cache.match(ATTENTION, run.tokens) as hit, pytest.raises(kvcairn.LoadFailed, match="checksum"):
        hit.load()
    assert run.resumes_at(cache, ATTENTION) == 32


def test_a_dead_node_s_arena_is_unmapped(node_process, connect):
    def mappings():
        with open("/proc/self/maps") as maps:
            return {line.split()[4] for line in maps if "kvcairn-arena" in line}

    node, run, before = node_process(), Run(40), mappings()
    cache = connect(node)
    run.store(cache, HYBRID)
    run.resumes_at(cache, HYBRID)
    (arena,) = mappings() - before
    node.kill()
    wait_for(lambda: arena not in mappings())


def test_protocol_versions_that_differ_are_named_at_the_handshake(node_process, connect, monkeypatch, caplog):
    monkeypatch.setattr(wire, "VERSION", 3)
    assert connect(node_process()).match(HYBRID, [1, 2]).reason == "incompatible"
    assert "the client speaks protocol [3], and this node [2]" in caplog.text


@pytest.mark.parametrize("junk", [b"GET ", b"KVCN\xff\xff\xff\xff", b"KVCN\x01\0\0\0\xc1"])
def test_junk_on_the_port_is_refused_and_harms_nobody(node, connect, junk):
    with socket.create_connection(node.address) as stranger:
        stranger.sendall(junk)
        assert b"Refused" in stranger.makefile("rb").read()
    assert Run(40).store(connect(node), HYBRID) == 40
