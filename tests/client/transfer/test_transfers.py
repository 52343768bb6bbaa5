"""Layers one by one, the transports that bytes take, and what happens when those fail."""

import dataclasses
import errno
import fcntl
import os
import socket
import threading
import time

import numpy as np
import pytest

from benchmarks.rig import certificates
from kvcairn import Group, Layout, LoadFailed, Space
from kvcairn.interfaces.engine import first_pages
from kvcairn.model import page_format
from kvcairn.transfer import load
from kvcairn.transfer.transports import nixl_agent
from kvcairn.transfer.transports.mapped import Mapped
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.mover import Mover
from kvcairn_node.index.allocation.extents import spans
from kvcairn_node.server.requests import parts
from tests.client.transfer.conftest import needs_nixl
from tests.client.transfer.reference import Rank, Sequence, Shape, resume, store
from tests.client.transfer.test_forms import leave_only_on_disk
from tests.support import metric, wait_for

SPACE = Space("layers@1", Layout(4, 4, 128, "float16"), 32)
PAGE = page_format.page_bytes(SPACE)
SEQUENCE = Sequence(SPACE.layout, 200)
BY_TWO_RANKS = 200 * 4 * 2 * 4 * 256 + 2 * (7 * 32 + 1) * 4  # Each reads all the checksums.


def rank_of(cache, **options):
    return Rank(cache, SPACE, [Shape("packed")], SEQUENCE.length, **{"seed": 2} | options)


def fill(cache):
    assert (
        store(cache, SPACE, [rank_of(cache, seed=1).compute(SEQUENCE)], SEQUENCE.tokens).stored.result()
        == 200
    )
    return cache


def test_a_layer_can_be_used_while_the_next_is_still_to_come(cache, device, monkeypatch):
    rank, turns, begin = rank_of(fill(cache), device=device), threading.Semaphore(0), load.Load.begin_pass
    monkeypatch.setattr(load.Load, "begin_pass", lambda own: turns.acquire() and begin(own))
    with cache.match(SPACE, SEQUENCE.tokens) as hit:
        check = rank.expect(SEQUENCE, 200)
        transfer = rank.buffers.load(hit.ticket, rank.ids, [2, 0, 1, 3], by_layer=True)
        for layer, future in transfer.layers.items():
            assert not (future.done() or transfer.done())
            turns.release()
            future.result()
            check(layer)
    assert list(transfer.layers) == [2, 0, 1, 3] and transfer.done()


def test_layers_can_be_stored_as_they_are_computed(cache, device):
    rank, write = rank_of(cache, device=device).compute(SEQUENCE), cache.prepare(SPACE, SEQUENCE.tokens)
    for layer in range(4):
        assert resume(cache, SPACE, [], SEQUENCE) == 0
        rank.buffers.store(write.ticket.result(), rank.ids, [layer]).wait()
    assert write.stored.result() == resume(cache, SPACE, [rank_of(cache, seed=3)], SEQUENCE) == 200
    assert cache.prepare(SPACE, SEQUENCE.tokens).ticket.result() is None


def test_the_first_pages_of_a_hit_can_be_loaded_alone(cache, device):
    rank = rank_of(fill(cache), device=device)
    with cache.match(SPACE, SEQUENCE.tokens) as hit:
        for pages in (2, 6):
            rank.check_load(first_pages(hit, pages), SEQUENCE)
        with pytest.raises(ValueError, match="no first 7 pages"):
            first_pages(hit, 7)


def test_blocks_that_the_engine_holds_are_neither_sent_nor_touched(node, connect, device):
    rank = rank_of(cache := fill(connect(node)), device=device)
    rank.ids[0][:5] = [-1] * 5  # Two pages and a half.
    assert resume(cache, SPACE, [rank], SEQUENCE) == 200
    # The node hears of a load from shared memory only afterwards.
    assert 4 * PAGE < wait_for(lambda: metric(node, "loaded_bytes_total")) < 4.5 * PAGE


@pytest.mark.parametrize("staging_bytes", [1, 4099, 20_000])
def test_slices_pass_through_staging_that_is_smaller_than_they_are(node, connect, monkeypatch, staging_bytes):
    monkeypatch.setattr(Mover, "STAGING_BYTES", staging_bytes)
    cache, space = connect(node, shared_memory=False), Space("odd@1", Layout(1, 2, 100, "float32"), 32)
    sequence, shapes = Sequence(space.layout, 70), [Shape("packed", order=(0, 1, 3, 2))]
    store(cache, space, [Rank(cache, space, shapes, 70).compute(sequence)], sequence.tokens)
    assert resume(cache, space, [Rank(cache, space, shapes, 70, seed=3)], sequence) == 70


def test_a_sequence_passes_through_a_gpu_s_slots_many_times(cache, gpu, monkeypatch):
    monkeypatch.setattr(GpuMover, "SLOT_BYTES", 40_000)
    monkeypatch.setattr(GpuMover, "LEAST_COPY_BYTES", 4096)
    rank = rank_of(cache, device=gpu).compute(SEQUENCE)
    wait_for(lambda: not cache._cluster.peers()[0]._shared_memory or cache.stats()["bytes_registered"])
    store(cache, SPACE, [rank], SEQUENCE.tokens)
    assert resume(cache, SPACE, [rank_of(cache, seed=3), rank_of(cache, device=gpu, seed=4)], SEQUENCE) == 200


def test_a_store_on_the_node_s_host_does_not_use_the_socket(node, connect, device):
    cache = connect(node)
    store(cache, SPACE, [rank_of(cache, device=device).compute(SEQUENCE)], SEQUENCE.tokens)
    assert cache.objects("things").put(["key"], [bytes(5000)]) == [True]
    stats = cache.stats()
    assert stats["bytes_stored_shm"] == stats["bytes_sent"] == metric(node, "received_bytes_total")
    assert resume(cache, SPACE, [rank_of(connect(node, shared_memory=False))], SEQUENCE) == 200


def test_small_transfers_of_one_step_move_as_one_batch_and_fail_one_by_one(node, connect, step):
    cache, sequences = connect(node), [Sequence(SPACE.layout, 40, seed) for seed in range(5)]
    source, target = (Rank(cache, SPACE, [Shape("packed")], 240, seed=n) for n in (1, 2))
    blocks = {rank: [rank.ids[0][3 * n : 3 * n + 3] for n in range(5)] for rank in (source, target)}
    for sequence, own in zip(sequences, blocks[source], strict=True):
        source.ids[0] = own
        source.compute(sequence)
    writes = [cache.prepare(SPACE, sequence.tokens) for sequence in sequences]
    tickets = [write.ticket.result() for write in writes]
    writes[4].cancel()
    wait_for(lambda: len(node.services.writing.open) == 4)
    with step():
        for ticket, own in zip(tickets, blocks[source], strict=True):
            source.buffers.store(ticket, own)
    assert [write.stored.result() for write in writes] == [40, 40, 40, 40, 0]
    assert wait_for(lambda: metric(node, "request_seconds_count", request="parts")) == 1
    assert cache.stats()["parts_dropped"] == 1

    hits = [cache.match(SPACE, sequence.tokens) for sequence in sequences[:4]]
    with node.storage.locked() as index:
        entry = index.renew(None, hits[1].ticket.lease, time.monotonic())[0]
        node.storage.arena.views(spans(index.residency.host_runs[entry], PAGE))[0][7] ^= 1
    with step():
        loads = [target.buffers.load(hit.ticket, own) for hit, own in zip(hits, blocks[target], strict=False)]
    assert [bool(each.layers[0].exception()) for each in loads] == [False, True, False, False]
    assert wait_for(lambda: metric(node, "request_seconds_count", request="read")) == 1
    for number, layer in target.layers.items():
        expected = layer.memory.copy()
        for good in (0, 2, 3):
            layer.write(expected, sequences[good].layers[number], blocks[target][good], 40)
        assert (layer.memory == expected).all()
    for hit in hits:
        hit.close()


def test_small_loads_that_are_not_lent_are_spread_over_both_threads(node, connect, step, monkeypatch):
    cache, both, read = fill(connect(node, shared_memory=False)), threading.Barrier(2), load._read_pass
    rank = rank_of(cache)
    monkeypatch.setattr(load, "_read_pass", lambda *arguments: (both.wait(10), read(*arguments)))
    with cache.match(SPACE, SEQUENCE.tokens) as hit:
        check = rank.expect(SEQUENCE, 200)
        with step():
            loads = [rank.buffers.load(hit.ticket, rank.ids, [layer]) for layer in range(4)]
        for each in loads:
            each.wait()
    check()


@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("length", [192, 200])
def test_buffers_load_the_kv_of_a_checkpoint_that_has_named_state_and_leave_it_whole(
    node, connect, device, shared_memory, length
):
    cache, space = connect(node, shared_memory=shared_memory), Space("named@1", SPACE.layout, 32)
    sequence, state = Sequence(SPACE.layout, length), {"logits": np.arange(5.0)}
    kv = np.array(sequence.layers).view(np.float16)
    assert cache.store(space, sequence.tokens, kv, state).result() == length
    rank = Rank(cache, space, [Shape("packed")], length, device=device)
    assert resume(cache, space, [rank], sequence) == length
    with cache.match(space, sequence.tokens) as hit:
        assert hit.load()[1]["logits"].tolist() == [0, 1, 2, 3, 4]


def test_a_store_whose_connection_has_ended_writes_nothing_to_the_arena(node, connect, device, monkeypatch):
    cache, write_to_arena = connect(node), Mapped.store
    rank = rank_of(cache, device=device).compute(SEQUENCE)

    def cut_off(transport, *arguments):
        transport.link.connection.socket.shutdown(socket.SHUT_RDWR)
        write_to_arena(transport, *arguments)

    monkeypatch.setattr(Mapped, "store", cut_off)
    assert store(cache, SPACE, [rank], SEQUENCE.tokens).stored.result() == 0
    assert not any(node.storage.arena.views([(0, 8 * PAGE)])[0])


def test_a_store_gives_its_blocks_back_before_the_node_has_answered(cache, device, monkeypatch):
    rank, go_on = rank_of(cache, device=device).compute(SEQUENCE), threading.Event()
    receive = parts._receive_sums
    monkeypatch.setattr(parts, "_receive_sums", lambda *arguments: go_on.wait() and receive(*arguments))
    write = cache.prepare(SPACE, SEQUENCE.tokens)
    rank.buffers.store(write.ticket.result(), rank.ids).wait()
    rank.compute(Sequence(SPACE.layout, 200, seed=9))
    assert not write.stored.done()
    go_on.set()
    assert write.stored.result() == resume(cache, SPACE, [rank], SEQUENCE) == 200


def test_pages_that_lie_in_many_pieces_of_the_arena(local_node, connect, device):
    node = local_node(8 << 20)
    with node.storage.locked() as index:
        rooms = [index.room.borrow(3 * 4096, index.shares.named("default")) for _ in range(682)]
        for room in rooms[::2]:
            index.room.give_back(room)
    cache = fill(connect(node))
    assert resume(cache, SPACE, [rank_of(cache, device=device)], SEQUENCE) == 200
    with node.storage.locked() as index:
        for room in rooms[1::2]:
            index.room.give_back(room)


@pytest.mark.parametrize("offset", [PAGE * 5 // 8, PAGE - 1], ids=["in layer 2", "in the checksums"])
@pytest.mark.parametrize(
    ("device", "helped"), [("cpu", False), ("gpu", False), ("gpu", True)], indirect=["device"]
)
def test_a_flipped_bit_fails_the_layers_from_its_own_on_and_costs_that_page(
    node, connect, device, offset, helped, monkeypatch
):
    monkeypatch.setattr("kvcairn.transfer.load._HELPED_SUM_BYTES", 0 if helped else 1 << 30)
    rank = rank_of(cache := fill(connect(node)), device=device)
    with cache.match(SPACE, SEQUENCE.tokens) as hit:
        with node.storage.locked() as index:
            entry = index.renew(None, hit.ticket.lease, time.monotonic())[3]
            (page,) = node.storage.arena.views(spans(index.residency.host_runs[entry], PAGE))
            page[offset] ^= 1
        transfer = rank.buffers.load(hit.ticket, rank.ids, by_layer=True)
        with pytest.raises(LoadFailed, match="checksum"):
            transfer.wait()
    assert [not future.exception() for future in transfer.layers.values()] == [offset < PAGE - 1] * 2 + [
        False
    ] * 2
    assert resume(cache, SPACE, [rank], SEQUENCE) == 96


def test_a_node_that_is_gone_fails_a_load_and_no_store(node_process, connect):
    node = node_process()
    rank = rank_of(cache := fill(connect(node)))
    hit, write = cache.match(SPACE, SEQUENCE.tokens), cache.prepare(SPACE, range(50))
    ticket = write.ticket.result()
    node.kill()
    with pytest.raises(LoadFailed):
        rank.buffers.load(hit.ticket, rank.ids).wait()
    rank.buffers.store(ticket, rank.ids).wait()
    later = cache.prepare(SPACE, range(50))
    assert (write.stored.result(), later.ticket.result(), later.stored.result()) == (0, None, 0)


def test_under_tls_no_other_tenant_can_add_to_a_write(node_process, connect, tmp_path):
    (tmp_path / "t").write_text(
        "".join(f'[tenants.{name}]\ncredentials = ["{name * 16}"]\n' for name in "ab")
    )
    tls = certificates.issue(tmp_path / "tls")
    node = node_process("--tenants", tmp_path / "t", *certificates.flags(tls))
    a, b = (connect(node, credential=name * 16, ca_file=tls / "ca.pem") for name in "ab")
    write, intruder, owner = a.prepare(SPACE, SEQUENCE.tokens), rank_of(b), rank_of(a).compute(SEQUENCE)
    for rank in (intruder, owner):
        rank.buffers.store(write.ticket.result(), rank.ids).wait()
    assert (b.stats()["parts_dropped"], write.stored.result()) == (1, 200)
    assert resume(a, SPACE, [rank_of(a, seed=3)], SEQUENCE) == 200


@pytest.fixture
def on_disk(local_node, connect, tmp_path):
    def start(**settings):
        node = local_node(disk=tmp_path, disk_bytes=32 << 20, **settings)
        fill(connect(node))
        leave_only_on_disk(node)
        return node

    return start


def test_the_disk_gives_a_rank_only_its_shard_of_a_layer_until_the_sequence_is_popular(on_disk, connect):
    node = on_disk()
    cache = connect(node)
    assert resume(cache, SPACE, [rank_of(cache, rank=1, ranks=2)], SEQUENCE, layers=[2]) == 200
    wait_for(lambda: not metric(node, "leases"))
    assert 6 * PAGE / 8 < metric(node, "disk_bytes_total", direction="read") < 7 * PAGE / 8 + 7 * 4096
    assert metric(node, "tier_used_bytes", tier="host") == 0
    assert resume(cache, SPACE, [rank_of(cache)], SEQUENCE, by_layer=True) == 200
    wait_for(lambda: metric(node, "tier_used_bytes", tier="host") > 6 * PAGE)


@pytest.mark.parametrize("refused", [None, "open", "pwritev", "preadv"])
def test_the_disk_uses_direct_io_where_the_file_system_has_it(
    on_disk, connect, monkeypatch, tmp_path, refused
):
    try:
        os.close(os.open(tmp_path / "trial", os.O_CREAT | os.O_DIRECT))
    except OSError:
        pytest.skip("this file system has no direct I/O to refuse")
    direct = set()

    def watched(name, call):
        def run(first, second, *rest, **options):
            flags = second if name == "open" else fcntl.fcntl(first, fcntl.F_GETFL)
            if flags & os.O_DIRECT and name == refused:
                raise OSError(errno.EINVAL, "Invalid argument")
            result = call(first, second, *rest, **options)
            direct.update([name] if flags & os.O_DIRECT else [])
            return result

        return run

    names = ["open", "pwritev", "preadv"]
    for name in names:
        monkeypatch.setattr(os, name, watched(name, getattr(os, name)))
    node = on_disk()
    cache = connect(node)
    assert resume(cache, SPACE, [rank_of(cache)], SEQUENCE, by_layer=True) == 200
    assert direct == set(names[: names.index(refused)] if refused else names) and not metric(
        node, "errors_total"
    )


def test_a_hanging_read_of_a_layer_is_a_failed_load_and_leaks_nothing(on_disk, connect, monkeypatch):
    node, over, read = on_disk(), threading.Event(), os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: over.wait() and read(*arguments))
    cache = connect(node, timeout=1)
    with pytest.raises(LoadFailed):
        resume(cache, SPACE, [rank_of(cache)], SEQUENCE, by_layer=True)
    over.set()
    cache = connect(node)
    assert resume(cache, SPACE, [rank_of(cache)], SEQUENCE, by_layer=True) == 200


@needs_nixl
def test_nixl_carries_each_ranks_shard_over_its_tcp_back_end(node_process, connect, device):
    node = node_process("--nixl")
    cache = fill(connect(node, shared_memory=False))
    ranks = [rank_of(cache, rank=number, ranks=2, device=device) for number in range(2)]
    assert resume(cache, SPACE, ranks, SEQUENCE, by_layer=True) == 200
    wait_for(lambda: metric(node, "loaded_bytes_total", transport="nixl") == BY_TWO_RANKS)


@pytest.mark.parametrize("fault", ["_bindings", "NixlAgent._read"])
@needs_nixl
def test_where_nixl_does_not_work_tcp_does_with_one_log_line(
    node_process, connect, monkeypatch, caplog, fault
):
    def fail(*arguments):
        raise nixl_agent.NixlError("for the test")

    monkeypatch.setattr(f"{nixl_agent.__name__}.{fault}", fail)
    cache = fill(connect(node_process("--nixl"), shared_memory=False))
    for _ in range(2):
        assert resume(cache, SPACE, [rank_of(cache)], SEQUENCE) == 200
    assert caplog.text.count("so TCP is used") == 1 and not cache.stats()["loads_failed"]


@needs_nixl
def test_each_rank_reads_its_own_shard_from_the_nodes_disk_through_nixl(on_disk, connect, device, caplog):
    node = on_disk(nixl=True, hit_threshold=9)
    cache = connect(node)
    ranks = [rank_of(cache, rank=number, ranks=2, device=device) for number in range(2)]
    assert resume(cache, SPACE, ranks, SEQUENCE, by_layer=True) == 200
    if device is not None and "so shared memory is used" in caplog.text:  # GPUDirect Storage is not here.
        assert cache.stats()["bytes_loaded_shm"] >= 200 * 4 * 2 * 4 * 256
    else:
        wait_for(lambda: metric(node, "loaded_bytes_total", transport="file") == BY_TWO_RANKS)
        assert metric(node, "disk_bytes_total", direction="read") == 0


def test_buffers_serve_every_adapter_and_salt_but_no_other_model(cache):
    variant = dataclasses.replace(SPACE, adapter="lora@1", salt="a")
    assert store(cache, variant, [rank_of(cache).compute(SEQUENCE)], SEQUENCE.tokens).stored.result() == 200
    assert resume(cache, variant, [rank_of(cache, seed=3)], SEQUENCE) == 200
    assert resume(cache, SPACE, [], SEQUENCE) == 0
    write, rank = cache.prepare(dataclasses.replace(SPACE, model="other@1"), SEQUENCE.tokens), rank_of(cache)
    with pytest.raises(ValueError, match="another space"):
        rank.buffers.store(write.ticket.result(), rank.ids)
    write.cancel()


def test_a_rank_with_nothing_to_send_drops_nothing(cache):
    space = Space("mla@1", Layout(groups=[Group(1, 1, 64, "float16", value_size=0, kind="mla")]), 32)
    sequence = Sequence(space.layout, 70)
    ranks = [Rank(cache, space, [Shape("latent")], 70, n, 2).compute(sequence) for n in range(2)]
    write = store(cache, space, ranks[:1], sequence.tokens)
    ranks[1].buffers.store(write.ticket.result(), ranks[1].ids).wait()
    assert (write.stored.result(), cache.stats()["parts_dropped"]) == (70, 0)


def test_mistaken_transfers_are_refused(cache, monkeypatch):
    rank = rank_of(fill(cache))
    with cache.match(SPACE, SEQUENCE.tokens) as hit:
        with pytest.raises(ValueError, match="repeat"):
            rank.buffers.load(hit.ticket, [1] * len(rank.ids[0]))
        with pytest.raises(TypeError, match="list of block ids"):
            rank.buffers.load(hit.ticket, None)
        with monkeypatch.context() as forked, pytest.raises(RuntimeError, match="fork"):
            forked.setattr(cache._cluster, "_process", 0)
            rank.buffers.load(hit.ticket, rank.ids)
