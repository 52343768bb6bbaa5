"""A disk that fails or hangs under a running node."""

import errno
import itertools
import os
import threading
import time

import pytest

import kvcairn
from kvcairn.protocol import messages as wire
from kvcairn_node.config import WritePolicy
from kvcairn_node.index.residency import states
from kvcairn_node.server.requests import loading
from kvcairn_node.storage.movers import disk_reads, disk_writes
from kvcairn_node.tiers.disk.files import IN_FLIGHT
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, empty_buffers, metric, wait_for


@pytest.fixture
def node(local_node, tmp_path, monkeypatch):
    monkeypatch.setattr(disk_writes, "RETRY_SECONDS", 0.01)
    return lambda pages=10, **settings: local_node(
        pages * PAGE_BYTES, disk=tmp_path, disk_bytes=8 << 20, **settings
    )


@pytest.fixture
def hang(monkeypatch):
    """Makes one system call hang until the returned event is set."""
    over = threading.Event()

    def start(name):
        call = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *arguments: over.wait() and call(*arguments))
        return over

    yield start
    over.set()


def fail_with(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


@pytest.mark.parametrize("policy", [WritePolicy.THROUGH, WritePolicy.BACK])
def test_a_disk_that_fills_up_is_reported_once_and_loses_nothing(node, connect, monkeypatch, caplog, policy):
    node = node(write_policy=policy)
    cache, runs = connect(node), [Run(100, seed) for seed in range(8)]
    for run in runs[:2]:
        run.store(cache, HYBRID)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", fail_with(errno.ENOSPC))
        for run in runs[2:5]:
            assert run.store(cache, HYBRID) == run.resumes_at(cache, HYBRID) == 100
        assert runs[0].resumes_at(cache, HYBRID) == 100
        assert metric(node, "disk_healthy") == 0
    (message,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert "No space left on device" in message

    seeds = itertools.count(100)
    wait_for(lambda: Run(100, next(seeds)).store(cache, HYBRID) and metric(node, "disk_healthy"))
    for run in runs[5:]:
        run.store(cache, HYBRID)
    assert runs[5].resumes_at(cache, HYBRID) == 100


def test_a_hanging_write_leaves_the_host_tier_working(node, connect, hang, monkeypatch):
    monkeypatch.setattr(disk_writes, "STALL_SECONDS", 0.1)
    node, over = node(), hang("pwritev")
    cache = connect(node)
    for seed in range(5):
        run = Run(100, seed)
        assert run.store(cache, HYBRID) == run.resumes_at(cache, HYBRID) == 100
    assert metric(node, "disk_healthy") == 0
    over.set()
    wait_for(lambda: metric(node, "disk_healthy") and metric(node, "disk_queue_entries") == 0)


def test_a_disk_that_frees_one_page_at_a_time_cuts_a_store_short(node, connect, monkeypatch):
    cache, run, pwritev = connect(node(write_policy=WritePolicy.BACK)), Run(3200), os.pwritev
    with monkeypatch.context() as patch:
        patch.setattr(wire, "NODE_WAIT_SECONDS", 1)
        patch.setattr(os, "pwritev", lambda *arguments: time.sleep(0.01) or pwritev(*arguments))
        assert 160 <= (stored := run.store(cache, ATTENTION)) < 3200
    assert cache.stats()["stores_cut_no_room"] == 1
    assert run.resumes_at(cache, ATTENTION) == stored


def test_a_hanging_read_fails_its_load_and_no_other(node, connect, hang):
    node = node()
    cache, cold, warm = connect(node), Run(16), Run(160, seed=1)
    cold.store(cache, ATTENTION)
    warm.store(cache, ATTENTION)
    over = hang("preadv")
    with connect(node, timeout=1).match(ATTENTION, cold.tokens) as hit, pytest.raises(kvcairn.LoadFailed):
        hit.load()
    assert warm.branch(64, 70, seed=2).resumes_at(cache, ATTENTION) == 64
    over.set()
    assert cold.resumes_at(cache, ATTENTION) == 16


def test_a_stalled_mount_gives_misses_and_takes_no_more_of_the_host_tier(node, connect, hang, monkeypatch):
    monkeypatch.setattr(disk_reads, "STALL_SECONDS", 0.05)
    node, colds = node(15), [Run(16, seed) for seed in range(30)]
    cache = connect(node)
    for cold in colds:
        cold.store(cache, ATTENTION)
    over = hang("preadv")
    with node.storage.locked() as index:
        for entry in [e for e in index.live(range(100)) if index.residency.state[e] == states.DISK][:12]:
            assert node.storage.load(entry)
    wait_for(lambda: not metric(node, "disk_healthy"))
    assert len(node.storage._residency.attached) == IN_FLIGHT
    assert [cold.resumes_at(cache, ATTENTION) for cold in colds[:8]] == [0] * 8
    assert (warm := Run(96, seed=30)).store(cache, ATTENTION) == warm.resumes_at(cache, ATTENTION) == 96
    over.set()
    wait_for(lambda: metric(node, "disk_healthy"))
    assert [cold.resumes_at(cache, ATTENTION) for cold in colds] == [16] * 30


def test_a_save_that_failed_is_tried_again_when_its_room_is_needed(node, connect, monkeypatch):
    node, run, other = node(), Run(160), Run(32, seed=1)
    cache = connect(node)
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", fail_with(errno.ENOSPC))
        run.store(cache, ATTENTION)
        hit = cache.match(ATTENTION, run.tokens)  # It cannot be dropped now, only saved.
        wait_for(lambda: not metric(node, "disk_queue_entries"))
    with hit:
        wait_for(lambda: other.store(cache, ATTENTION) == 32)
        run.check(hit, ATTENTION)


def test_a_page_that_cannot_be_read_is_not_offered_again(node, connect, monkeypatch):
    node = node()
    cache, run = connect(node), Run(16)
    run.store(cache, ATTENTION)
    Run(160, seed=1).store(cache, ATTENTION)
    monkeypatch.setattr(os, "preadv", fail_with(errno.EIO))
    with cache.match(ATTENTION, run.tokens) as hit, pytest.raises(kvcairn.LoadFailed, match="disk"):
        hit.load()
    assert run.resumes_at(cache, ATTENTION) == 0
    assert metric(node, "errors_total", kind="disk_read") == 1


def test_a_rank_hears_from_the_node_after_a_bounded_number_of_reads(
    local_node, connect, monkeypatch, tmp_path
):
    cache = connect(local_node(disk=tmp_path, disk_bytes=64 << 20), timeout=30)
    for run in (runs := [Run(9600, seed) for seed in (0, 1)]):  # The second pushes the first to the disk.
        assert run.store(cache, ATTENTION) == 9600
    staged, send = [], loading._send_batch

    def noting(client, reading, batch, *rest):
        staged.append(len(batch.staging))
        return send(client, reading, batch, *rest)

    monkeypatch.setattr(loading, "_send_batch", noting)
    buffers, kv = empty_buffers(cache, 600)
    with cache.match(ATTENTION, runs[0].tokens) as hit:
        for layers in ([0], [1, 2, 3]):  # Whole pages would be brought into the host tier instead.
            buffers.load(hit.ticket, range(600), layers).wait()
    assert kv.tobytes() == runs[0].kv.tobytes()
    assert max(staged) == 256
