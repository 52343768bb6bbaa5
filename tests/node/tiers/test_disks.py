"""Several disks to a node, large reads and writes, and compression."""

import os
import shutil

import numpy as np
import pytest

import kvcairn
from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.config import StartError
from kvcairn_node.index.allocation import disk_space
from kvcairn_node.storage import export
from kvcairn_node.tiers.disk import gauge, headers
from kvcairn_node.tiers.disk.headers import HEADER_BYTES
from kvcairn_node.tiers.disk.volume import Volume
from tests.node.tiers.test_disk import flip
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, empty_buffers, metric, same, wait_for


@pytest.fixture
def restart(local_node, connect, tmp_path, monkeypatch):
    """Closes the node, if there is one, and starts another on the disks that these letters name."""
    monkeypatch.setattr(disk_space, "TURN_BYTES", 2 * 32 << 10)
    nodes = []

    def start(disks="a", host_bytes=4 << 20, disk_bytes=2 << 20, **settings):
        while nodes:
            assert nodes[0].storage.wait_until(
                lambda index: not (index.leases or index.residency.attached), 30
            )
            nodes.pop().close()
        first, *more = (tmp_path / name for name in disks)
        nodes.append(
            local_node(host_bytes, disk=first, disk_bytes=disk_bytes, extra_disks=tuple(more), **settings)
        )
        return nodes[0], connect(nodes[0])

    return start


@pytest.fixture
def reads(monkeypatch):
    """The file and the size of each read."""
    made, preadv = [], os.preadv
    monkeypatch.setattr(
        os, "preadv", lambda fd, views, at: made.append((fd, sum(map(len, views)))) or preadv(fd, views, at)
    )
    return made


@pytest.fixture
def run_on_two(restart):
    (run := Run(200)).store(restart("ab")[1], HYBRID)
    return run


def test_a_sequence_is_spread_over_all_disks_which_may_come_in_any_order(restart, reads):
    (run := Run(2000)).store(restart("abc")[1], HYBRID)  # More than any two of them hold.
    assert run.resumes_at(restart("cab")[1], HYBRID) == 2000
    sizes = [sum(size for file, size in reads if file == fd) for fd in dict(reads)]
    assert len(sizes) == 3 and max(sizes) - min(sizes) <= 2 * PAGE_BYTES


def test_a_disk_can_be_added_and_moved(restart, tmp_path):
    old, new = Run(700), Run(700, seed=1)
    old.store(restart("a")[1], HYBRID)
    new.store(restart("ba")[1], HYBRID)
    (tmp_path / "a").rename(tmp_path / "c")
    _, cache = restart("bc")
    assert [run.resumes_at(cache, HYBRID) for run in (old, new)] == [700, 700]


@pytest.mark.parametrize(
    ("disks", "why"),
    [
        ("a", "spread over .*/b too"),
        ("b", "spread over .*/a too"),
        ("ax", "spread over .*/b too"),
        ("aba", "one directory twice"),
    ],
)
def test_a_mistyped_flag_is_refused_and_costs_nothing(restart, run_on_two, disks, why):
    with pytest.raises(StartError, match=why):
        restart(disks)
    assert run_on_two.resumes_at(restart("ab")[1], HYBRID) == 200


def test_another_nodes_disk_is_not_taken_by_mistake(restart, run_on_two):
    (other := Run(40, seed=1)).store(restart("c")[1], HYBRID)
    with pytest.raises(StartError, match="two different caches"):
        restart("abc")
    assert other.resumes_at(restart("c")[1], HYBRID) == 40
    _, cache = restart("abc", shrink_disk=True)
    assert [run.resumes_at(cache, HYBRID) for run in (run_on_two, other)] == [200, 0]


@pytest.mark.parametrize(("emptied", "left"), [("a", 0), ("b", 32)])
def test_a_node_starts_on_a_replaced_disk_with_what_is_whole(restart, run_on_two, tmp_path, emptied, left):
    run_on_two.store(restart("cd")[1], ATTENTION)
    restart("ab")
    shutil.rmtree(tmp_path / {"a": "c", "b": "d"}[emptied])
    assert run_on_two.resumes_at(restart("cd")[1], ATTENTION) == left


def test_what_a_disk_holds_does_not_count_once_it_has_been_away(restart):
    _, cache = restart("ab")
    for run in (runs := [Run(32, seed) for seed in range(2)]):  # One on each disk.
        run.store(cache, ATTENTION)
    restart("a", shrink_disk=True)
    _, cache = restart("ab")
    assert [run.resumes_at(cache, ATTENTION) for run in runs] == [32, 0]


@pytest.mark.parametrize(("disks", "shrink_disk"), [("ab", True), ("ab", False), ("ba", False)])
def test_the_disk_with_the_log_is_emptied_too_once_it_has_been_away(restart, disks, shrink_disk):
    (old := Run(32)).store(restart("ab")[1], ATTENTION)
    (new := Run(32, seed=1)).store(restart("b", shrink_disk=True)[1], ATTENTION)
    restart("b")
    for _ in range(2):
        _, cache = restart(disks, shrink_disk=shrink_disk)
        assert [run.resumes_at(cache, ATTENTION) for run in (old, new)] == [0, 32]


def test_a_disk_that_was_not_mounted_for_a_while_brings_nothing_back(restart, tmp_path):
    (run := Run(32)).store(restart("ab")[1], ATTENTION)
    restart("c")
    (tmp_path / "a").rename(tmp_path / "away")
    restart("ab")
    restart("c")
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "away").rename(tmp_path / "a")
    assert run.resumes_at(restart("ab")[1], ATTENTION) == 0
    run.store(restart("ab")[1], ATTENTION)
    assert run.resumes_at(restart("ab")[1], ATTENTION) == 32


def test_disks_that_have_each_gone_on_alone_hold_two_caches(restart):
    restart("ab")
    for disk in "ab":
        restart(disk, shrink_disk=True)
    with pytest.raises(StartError, match="two different caches"):
        restart("ab")


def test_a_disk_that_comes_back_asks_for_no_other_that_left_with_it(restart):
    restart("abc")
    (run := Run(200)).store(restart("a", shrink_disk=True)[1], HYBRID)
    assert run.resumes_at(restart("ab")[1], HYBRID) == 200


def test_a_start_that_fails_for_want_of_room_on_one_disk_costs_the_others_nothing(
    restart, run_on_two, tmp_path, monkeypatch
):
    restart("c")
    (tmp_path / "b").rename(tmp_path / "away")  # Not mounted, so its path is on a small file system.
    with monkeypatch.context() as patch, pytest.raises(StartError, match="/b: no space"):
        patch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=0))
        restart("ab")
    shutil.rmtree(tmp_path / "b")
    (tmp_path / "away").rename(tmp_path / "b")
    assert run_on_two.resumes_at(restart("ab")[1], HYBRID) == 200


def test_a_purge_holds_whichever_disk_comes_first(restart, run_on_two):
    node, _ = restart("ba")
    node.services.purging.drop([rule := Rule(1.0, origin="r", order=9)])
    node.services.purging.save()
    assert rule in restart("ab")[0].storage.purges


def test_neighbouring_entries_are_read_together(restart, reads):
    (run := Run(640)).store(restart()[1], ATTENTION)
    assert run.resumes_at(restart(host_bytes=48 << 20)[1], ATTENTION) == 640
    assert [size for _, size in reads] in (
        [22 * PAGE_BYTES, 18 * PAGE_BYTES],
        [18 * PAGE_BYTES, 22 * PAGE_BYTES],
    )


def test_reading_ahead_reads_nothing_twice_through_a_small_host_tier(restart, reads, monkeypatch):
    monkeypatch.setattr("kvcairn_node.storage.transfers.reading._DISK_BATCH_BYTES", PAGE_BYTES)
    (run := Run(800)).store(restart()[1], ATTENTION)
    assert run.resumes_at(restart(host_bytes=16 * PAGE_BYTES)[1], ATTENTION) == 800
    assert sum(size for _, size in reads) == 50 * PAGE_BYTES


@pytest.mark.parametrize(("host_bytes", "read_bytes"), [(8 << 20, 2 * 65 * 4096), (512 << 10, 2 * 33 * 4096)])
def test_a_rank_s_scattered_heads_bring_whole_pages_if_those_can_stay(restart, reads, host_bytes, read_bytes):
    space = kvcairn.Space("wide@1", kvcairn.Layout(4, 2, 512, "uint16"), 16)
    kv = np.random.default_rng(0).integers(0, 1 << 16, (4, 2, 2, 32, 512), np.uint16)
    restart()[1].store(space, range(32), kv).result()
    cache, memory = restart(host_bytes=host_bytes)[1], np.zeros((4, 2, 2, 16, 1, 512), np.uint16)
    layers = [kvcairn.Buffer(layer, "split-kv-first", 16) for layer in memory]
    with cache.match(space, range(32)) as hit:
        cache.register(space, layers, rank=0, ranks=2).load(hit.ticket, range(2)).wait()
    assert memory.tobytes() == kv[:, :, 0].tobytes()
    assert sum(size for _, size in reads) == read_bytes


# Compression


def compressible(length, seed=0):
    run = Run(length, seed)
    run.kv.view("u2")[...] &= 0x83FF
    return run


@pytest.fixture
def slow_disk(monkeypatch):
    monkeypatch.setattr(gauge.Gauge, "pays", lambda *_: True)


@pytest.mark.usefixtures("slow_disk")
@pytest.mark.parametrize(("settings", "held"), [({}, 9), ({"compression": False}, 6)])
def test_a_compressed_disk_holds_more_and_gives_the_same_bytes(restart, settings, held):
    (_, cache), runs = restart(**settings), [compressible(144, seed) for seed in range(12)]
    for run in runs:
        run.store(cache, ATTENTION)
    _, cache = restart(compression=False)
    assert [run.resumes_at(cache, ATTENTION) for run in runs].count(144) == held


@pytest.mark.usefixtures("slow_disk")
def test_the_room_that_compression_frees_is_spare_but_a_quota_counts_whole_bytes(restart):
    node, cache = restart()
    compressible(160).store(cache, ATTENTION)
    with node.storage.locked() as index:
        assert index.residency.spare() == index.capacity - 10 * 6
    assert metric(node, "tenant_used_bytes") == 10 * PAGE_BYTES


@pytest.mark.usefixtures("slow_disk")
def test_layers_and_exports_come_from_compressed_entries_beside_plain_ones(restart):
    run = compressible(160)
    run.kv[..., 32:64, :] = Run(32, seed=1).kv
    run.store(restart("ab")[1], ATTENTION)
    node, cache = restart("ab")
    with export.exporting(node.storage, export.ends(node.storage)[0]) as leaving:
        assert [bool(record.packed_size) for record in leaving.records[:5]] == [
            True,
            True,
            False,
            False,
            True,
        ]
        with leaving.bytes_of(1) as (page,):
            assert page[: 32 << 10] == run.kv[..., 16:32, :].tobytes()
    buffers, kv = empty_buffers(cache, 10)
    with cache.match(ATTENTION, run.tokens) as hit:
        for layers in ([0], [1, 2, 3]):
            buffers.load(hit.ticket, range(10), layers).wait()
    assert same(kv, run.kv)


@pytest.mark.usefixtures("slow_disk")
def test_a_damaged_compressed_page_costs_itself_and_those_after_it(restart, tmp_path):
    (run := compressible(64)).store(restart()[1], ATTENTION)
    node, cache = restart(host_bytes=48 << 20)
    flip(tmp_path / "a/kvcairn-v1.data", 2 * 6 * 4096 + 500)
    with cache.match(ATTENTION, run.tokens) as hit, pytest.raises(kvcairn.LoadFailed):
        hit.load()
    assert run.resumes_at(cache, ATTENTION) == 32
    assert metric(node, "errors_total", kind="checksum") == 1


@pytest.mark.usefixtures("slow_disk")
def test_a_release_that_knows_no_compression_drops_compressed_entries(restart, tmp_path, monkeypatch):
    (run := compressible(64)).store(restart()[1], ATTENTION)
    monkeypatch.setattr(headers, "EntryRecord", lambda *fields, new=headers.EntryRecord: new(*fields[:-1]))
    assert run.resumes_at(restart()[1], ATTENTION) == 0
    assert (tmp_path / "a/kvcairn-v1.headers").read_bytes() == bytes(4 * HEADER_BYTES)


@pytest.mark.parametrize(("decoding_speed", "packs"), [(1e15, True), (1e3, False)])
def test_a_node_compresses_only_if_its_cores_outrun_its_disk(restart, monkeypatch, decoding_speed, packs):
    settings = {"PROBE_BYTES": 4 * PAGE_BYTES, "PROBE_SECONDS": 0.001}
    for name, value in (settings | {"decoding_speed": lambda _: decoding_speed}).items():
        monkeypatch.setattr(gauge, name, value)
    node, cache = restart()
    compressible(64).store(cache, ATTENTION)
    assert not node.storage._residency.extents_gained  # The disk has not been measured yet.
    compressible(64, seed=1).store(cache, ATTENTION)
    assert bool(node.storage._residency.extents_gained) == packs


def test_a_disk_is_timed_with_reads_as_large_as_a_load_s(restart, monkeypatch, reads):
    for name, value in {"PROBE_BYTES": 4 * PAGE_BYTES, "PROBE_SECONDS": 0.001}.items():
        monkeypatch.setattr(gauge, name, value)
    _, cache = restart()
    for seed in range(2):
        compressible(64, seed).store(cache, ATTENTION)
    assert {size for _, size in reads} == {4 * PAGE_BYTES}


def test_noise_never_makes_a_node_measure_its_disk(restart, monkeypatch, reads):
    monkeypatch.setattr(gauge, "PROBE_BYTES", PAGE_BYTES)
    _, cache = restart()
    for seed in range(2):
        Run(64, seed).store(cache, ATTENTION)
    assert not reads


def test_when_one_disk_fails_a_write_no_entry_of_that_batch_is_left_on_another(restart, monkeypatch):
    (node, cache), run, write = restart("ab"), Run(96), Volume.write

    def failing(volume, *arguments):
        if volume.directory.name == "a":
            raise OSError(5, "Input/output error")
        write(volume, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Volume, "write", failing)
        assert run.store(cache, ATTENTION) == run.resumes_at(cache, ATTENTION) == 96
        wait_for(lambda: metric(node, "errors_total", kind="disk_write"))
        assert not metric(node, "tier_used_bytes", tier="disk")
