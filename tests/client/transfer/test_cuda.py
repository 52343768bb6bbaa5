"""The CUDA path's own promises. The other tests here run on the device too."""

import ctypes
import gc
import os
import threading
from unittest import mock

import numpy as np
import pytest

from kvcairn import Group, Layout, LoadFailed, Space
from kvcairn_kernels import cuda
from kvcairn_kernels.gpu_mover import GpuMover
from kvcairn_kernels.mover import Packed, Reach, piece_of, span_of
from tests.client.transfer.conftest import only_on_the_test_device
from tests.client.transfer.reference import Rank, Sequence, Shape, resume, store
from tests.client.transfer.test_transfers import SEQUENCE, SPACE, fill, rank_of
from tests.support import metric, wait_for

# A page is 2 MiB, of which a rank of eight has eight spans of 32 KiB.
LARGE = Space("large@1", Layout(4, 8, 128, "float16"), 128)
LONG = Sequence(LARGE.layout, 300)


def registered(cache, node_bytes=16 << 20):
    wait_for(lambda: cache.stats()["bytes_registered"] >= node_bytes)
    return cache


def large_ranks(cache, gpu, count=1, seed=1):
    return [Rank(cache, LARGE, [Shape("packed")], 300, n, count, device=gpu, seed=seed) for n in range(count)]


def arenas():
    with open("/proc/self/maps") as maps:
        return {line.split()[4] for line in maps if "kvcairn-arena" in line}


@pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90", "sm_100"])
def test_nvrtc_compiles_the_kernel_without_a_warning(architecture):
    code, log = cuda.compile_kernel(architecture)
    assert (code[:4], log) == (b"\x7fELF", "")


def test_a_gpu_that_nvrtc_does_not_know_is_named():
    with pytest.raises(cuda.DeviceError, match="cannot compile for sm_11"):
        cuda.compile_kernel("sm_11")


@only_on_the_test_device
def test_the_test_device_refuses_the_wrong_device_and_memory_that_is_not_pinned(driver):
    first, plain = cuda.gpu(0), np.zeros(64, np.uint8)
    memory, other = first.allocate(64), cuda.gpu(1).allocate(64)
    pinned, stream = first.allocate_pinned(64), cuda.Stream(first)
    stream.copy(pinned.ctypes.data, memory.value, 64, to_device=True)
    stream.wait()
    for host, target in [(pinned, other), (plain, memory)]:
        with pytest.raises(cuda.DeviceError, match="INVALID_VALUE"):
            stream.copy(host.ctypes.data, target.value, 64, to_device=True)
    with pytest.raises(cuda.DeviceError, match="INVALID_CONTEXT"):
        cuda.Event(cuda.gpu(1), stream.value)
    unregistered = Packed(30, 0, span_of(plain), Reach.REGISTERED)
    with pytest.raises(cuda.DeviceError, match="ILLEGAL_ADDRESS"):
        GpuMover(first).move([piece_of(memory.value, 64)], unregistered, gather=False)
    driver.faults = 0


@pytest.mark.parametrize("ranks", [1, 8], ids=["long spans", "short spans"])
def test_a_registered_arena_is_reached_with_no_cpu_copy(node, connect, driver, gpu, ranks):
    cache = connect(node)
    writers, readers = (large_ranks(cache, gpu, ranks, seed) for seed in (1, 2))
    before = registered(cache) and driver and driver.copied_bytes
    store(cache, LARGE, [rank.compute(LONG) for rank in writers], LONG.tokens)
    assert resume(cache, LARGE, readers, LONG) == 300
    assert not cache.stats()["bytes_staged"] and not cache.stats()["bytes_loaded_tcp"]
    if driver:  # The copy engine takes long spans, and the kernel short ones.
        assert round((driver.copied_bytes - before) / (300 * 16 << 10)) == (2 if ranks == 1 else 0)
        assert driver.most_blocks == (20 if ranks == 1 else GpuMover.BUS_BLOCKS)  # It has 40.
    assert resume(cache, LARGE, large_ranks(cache, None), LONG) == 300


def test_pages_may_lie_across_the_pieces_in_which_the_arena_is_registered(local_node, connect, gpu):
    node = local_node(80 << 20)
    cache = connect(node)
    (writer,), (reader,) = (large_ranks(cache, gpu, seed=seed) for seed in (1, 2))
    registered(cache, 80 << 20)
    for seed in range(15):
        sequence = Sequence(LARGE.layout, 300, seed)
        store(cache, LARGE, [writer.compute(sequence)], sequence.tokens)
        assert resume(cache, LARGE, [reader], sequence) == 300
    assert metric(node, "tier_used_bytes") > 66 << 20 and not cache.stats()["bytes_staged"]


@only_on_the_test_device
def test_one_copy_loads_neighbouring_pages_and_none_stores_over_their_checksums(node, connect, driver, gpu):
    cache, sequence = connect(node), Sequence(LARGE.layout, 256)
    (writer,), (reader,) = (large_ranks(cache, gpu, seed=seed) for seed in (1, 2))
    counts = [registered(cache) and driver.copies]
    store(cache, LARGE, [writer.compute(sequence)], sequence.tokens)
    counts.append(driver.copies)
    assert resume(cache, LARGE, [reader], sequence) == 256
    _, arena = cache._cluster.peers()[0]._arena
    more = len(list(cuda.registered_pieces(arena.address, int(metric(node, "tier_used_bytes"))))) - 1
    # One of each is the kernel's order. Where the arena is mapped decides whether a page spans two pieces.
    assert np.diff([*counts, driver.copies]).tolist() in ([3, 2], [3 + more, 2 + more])


@only_on_the_test_device
@pytest.mark.parametrize(
    ("gap", "second", "copies", "launches"),
    [(64 << 10, 512 << 10, 1, 1), ((64 << 10) + 1, 512 << 10, 2, 1), (64 << 10, 1 << 20, 2, 2)],
    ids=["short", "long", "it fills the slot"],
)
def test_a_short_gap_is_copied_along_and_takes_room(driver, gpu, monkeypatch, gap, second, copies, launches):
    monkeypatch.setattr(GpuMover, "SLOT_BYTES", 2 << 20)
    device, first = cuda.gpu(gpu), 1 << 20
    mover, host, target = (
        GpuMover(device),
        device.allocate_pinned(3 << 20),
        device.allocate_pinned(first + second),
    )
    host[:] = np.frombuffer(np.random.default_rng(0).bytes(host.size), np.uint8)
    spans, before = np.array([[0, first], [first + gap, second]]), (driver.copies, driver.launches)
    packed = Packed(30, host.ctypes.data, spans, Reach.REGISTERED)
    mover.move([piece_of(target.ctypes.data, target.size)], packed, gather=False)
    assert target.tobytes() == host[:first].tobytes() + host[first + gap :][:second].tobytes()
    assert (driver.copies - before[0], driver.launches - before[1]) == (copies + launches, launches)


@only_on_the_test_device
def test_the_loads_of_one_step_are_one_launch(node, connect, driver, gpu, step):
    rank = rank_of(cache := fill(connect(node)), device=gpu)
    with registered(cache).match(SPACE, SEQUENCE.tokens) as hit:
        check, before = rank.expect(SEQUENCE, 200), driver.launches
        with step():
            loads = [rank.buffers.load(hit.ticket, rank.ids, [layer]) for layer in range(4)]
            cuda.Event(cuda.gpu(gpu), 0).wait()
        for each in loads:
            each.wait()
    check()
    assert (driver.launches, driver.most_blocks) == (before + 1, GpuMover.BUS_BLOCKS)


@only_on_the_test_device
def test_an_engine_serves_while_the_arena_is_being_registered(node, connect, driver, gpu):
    driver.holds_registration = driver.capturing = 1
    cache = connect(node)
    store(cache, SPACE, [(rank := rank_of(cache, device=gpu)).compute(SEQUENCE)], SEQUENCE.tokens)
    assert resume(cache, SPACE, [rank_of(cache, device=gpu, seed=3)], SEQUENCE) == 200
    assert (staged := cache.stats()["bytes_staged"]) == 2 * 200 * 4 * 2 * 4 * 256
    driver.holds_registration = 0
    assert resume(registered(cache), SPACE, [rank], SEQUENCE) == 200
    assert (cache.stats()["bytes_staged"], driver.spoilt_captures) == (staged, 0)


def test_where_registration_is_refused_a_staged_path_serves_and_a_counter_says_so(
    node, connect, driver, gpu, monkeypatch, caplog
):
    if driver:
        driver.refuses_registration = True
    else:  # The real driver refuses memory that is not there.
        register = cuda.Gpu.register
        monkeypatch.setattr(cuda.Gpu, "register", lambda device, _, size: register(device, 4096, size))
    cache = connect(node)
    writers, readers = (large_ranks(cache, gpu, seed=seed) for seed in (1, 2))
    wait_for(lambda: "so the CPU copies its bytes" in caplog.text)
    store(cache, LARGE, [writers[0].compute(LONG)], LONG.tokens)
    assert resume(cache, LARGE, readers, LONG) == 300
    stats = cache.stats()
    assert (stats["registrations_refused"], stats["bytes_staged"]) == (1, 2 * 300 * 16 << 10)


def killed_in_the_next_move(node, cache):
    move = GpuMover.move

    def killing(*arguments, **options):
        node.kill()
        wait_for(lambda: not cache._cluster.all_peers()[0]._arena[1]._is_open)
        move(*arguments, **options)

    return mock.patch.object(GpuMover, "move", killing)


@pytest.mark.parametrize("during", ["load", "store"])
def test_a_node_that_is_killed_while_registered_costs_only_that_transfer_and_is_let_go(
    node_process, connect, driver, gpu, during
):
    others, node = arenas(), node_process()
    rank = rank_of(cache := fill(connect(node)), device=gpu)
    (arena,) = registered(cache) and arenas() - others
    pinned = driver and driver.registered_bytes
    with killed_in_the_next_move(node, cache):
        if during == "load":  # Its bytes are still there, and are verified as ever.
            assert resume(cache, SPACE, [rank], SEQUENCE) == 200
        else:
            assert store(cache, SPACE, [rank], range(200)).stored.result() == 0
    wait_for(lambda: arena not in arenas())
    assert not driver or driver.registered_bytes <= pinned - (16 << 20)

    node_process(listen=node.address)
    registered(cache, 32 << 20)
    assert resume(fill(cache), SPACE, [rank], SEQUENCE) == 200 and not cache.stats()["bytes_staged"]


def test_a_store_waits_for_the_engines_stream_without_holding_up_its_caller(cache, gpu):
    rank, computed = rank_of(cache, device=gpu).compute(SEQUENCE), threading.Event()
    engine, pinned = cuda.Stream(device := cuda.gpu(gpu)), []
    wait = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: computed.wait(60))
    for layer in rank.layers.values():  # The engine's stream has yet to write them.
        pinned.append(device.allocate_pinned(layer.memory.nbytes))
        pinned[-1][:] = layer.memory.view(np.uint8)
        layer.memory[:] = 0
        layer.upload()
    wait_for(lambda: not cache._cluster.peers()[0]._shared_memory or cache.stats()["bytes_registered"])
    gc.collect()  # Freeing a GPU's memory waits for all its streams, and this one will wait for us.
    device.call("cuLaunchHostFunc", engine.value, ctypes.cast(wait, ctypes.c_void_p).value, 0)
    try:
        for layer, source in zip(rank.layers.values(), pinned, strict=True):
            engine.copy(source.ctypes.data, layer._on_gpu.value, source.size, to_device=True)
        write = cache.prepare(SPACE, SEQUENCE.tokens)
        transfer = rank.buffers.store(write.ticket.result(), rank.ids, stream=engine.value)
        with pytest.raises(TimeoutError):
            transfer.layers[0].result(0.5)
    finally:
        computed.set()
    assert write.stored.result() == resume(cache, SPACE, [rank_of(cache, seed=3)], SEQUENCE) == 200


def test_a_state_is_moved_in_many_tasks_and_has_one_checksum(cache, gpu):
    space = Space("state@1", Layout(groups=[Group.state(2, (1 << 20) + 7)]), 16)
    sequence = Sequence(space.layout, 3)
    for devices in [(gpu, None), (None, gpu)]:
        sequence.tokens[0] += 1
        writer, reader = (
            Rank(cache, space, [Shape("state", 1)], 3, device=each, seed=n) for n, each in enumerate(devices)
        )
        store(cache, space, [writer.compute(sequence)], sequence.tokens)
        assert resume(cache, space, [reader], sequence) == 3


@only_on_the_test_device
def test_a_failing_device_fails_the_load_and_costs_the_cache_nothing(cache, driver, gpu):
    rank = rank_of(fill(cache), device=gpu)
    driver.broken = True
    with pytest.raises(LoadFailed, match="ECC"):
        resume(cache, SPACE, [rank], SEQUENCE)
    driver.broken = False
    assert resume(cache, SPACE, [rank], SEQUENCE) == 200


@only_on_the_test_device
def test_transfers_take_no_gpu_memory(cache, driver, gpu):
    writer, reader = rank_of(cache, device=gpu).compute(SEQUENCE), rank_of(cache, device=gpu, seed=3)
    before = driver.allocations
    store(cache, SPACE, [writer], SEQUENCE.tokens)
    assert (resume(cache, SPACE, [reader], SEQUENCE), driver.allocations) == (200, before)


@only_on_the_test_device
def test_buffers_that_are_dropped_give_their_gpu_memory_back_at_once(cache, driver, gpu):
    def allocated():
        return sum("memfd:device" in os.path.realpath(each) for each in os.scandir("/proc/self/fd"))

    rank, before = rank_of(cache, device=gpu), allocated()
    cache.register(SPACE, {number: layer.buffer for number, layer in rank.layers.items()})
    assert allocated() <= before


def test_buffers_on_two_devices_are_refused(cache, gpu):
    layers = {0: rank_of(cache).layers[0], 1: rank_of(cache, device=gpu).layers[1]}
    with pytest.raises(ValueError, match="one device"):
        cache.register(SPACE, {number: layer.buffer for number, layer in layers.items()})


def test_an_engine_on_the_nodes_machine_reads_its_device_tier_through_ipc(node_process, connect, driver):
    others, node = arenas(), node_process("--device-memory", "8Mi", "--write-policy", "write-back")
    cache = fill(connect(node))
    wait_for(lambda: metric(node, "tier_used_bytes", tier="host") == 0)
    ranks = [rank_of(cache, rank=number, ranks=2, device=0) for number in range(2)]
    assert resume(cache, SPACE, ranks, SEQUENCE, by_layer=True) == 200
    wait_for(
        lambda: metric(node, "loaded_bytes_total", transport="ipc") == metric(node, "loaded_bytes_total") > 0
    )
    assert metric(node, "device_bytes_total", direction="read") == 0
    assert not driver or driver.imports == 1

    node.kill()  # A mapping would keep the memory from the node's successor.
    wait_for(lambda: arenas() <= others)
    assert not driver or driver.imports == 0


def test_a_node_that_is_killed_in_a_load_from_its_device_tier_causes_no_cuda_error(
    node_process, connect, driver
):
    others, node = arenas(), node_process("--device-memory", "8Mi", "--write-policy", "write-back")
    rank = rank_of(cache := fill(connect(node)), device=0)
    wait_for(lambda: metric(node, "tier_used_bytes", tier="host") == 0)
    with killed_in_the_next_move(node, cache):
        assert resume(cache, SPACE, [rank], SEQUENCE) == 200
    assert cache.stats()["bytes_loaded_ipc"] and not cache.stats()["bytes_loaded_shm"]
    wait_for(lambda: arenas() <= others)

    node_process(listen=node.address)
    registered(cache, 32 << 20)
    assert resume(fill(cache), SPACE, [rank], SEQUENCE) == 200


def test_a_node_with_tenants_exports_no_device_memory(node_process, connect, driver, tmp_path):
    (tmp_path / "t").write_text(f'[tenants.a]\ncredentials = ["{"a" * 16}"]\n')
    node = node_process("--device-memory", "8Mi", "--tenants", tmp_path / "t")
    cache = fill(connect(node, credential="a" * 16))
    wait_for(lambda: metric(node, "tier_used_bytes", tier="device"))
    assert resume(cache, SPACE, [rank_of(cache, device=0)], SEQUENCE) == 200
    assert metric(node, "loaded_bytes_total", transport="tcp") == metric(node, "loaded_bytes_total")
    (peer,) = cache._cluster.peers()
    with peer.connection() as connection:
        assert "ipc" not in connection.welcome.offer.transports
