"""Real node processes, killed with SIGKILL."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvcairn
from kvcairn_node.tiers.disk.headers import HEADER_BYTES
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, metric, same, wait_for

POLICIES = ["write-through", "write-through-selective", "write-back"]


@pytest.fixture
def restart(node_process, disk_flags):
    """Kills the node, if there is one, and starts another on its disk and address."""
    nodes = []

    def start(*flags):
        if nodes:
            nodes[-1].kill()
        nodes.append(node_process(*disk_flags, *flags, listen=nodes[-1].address if nodes else "127.0.0.1:0"))
        return nodes[-1]

    return start


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1]))


def test_a_finished_store_survives_a_kill_with_its_origin(restart, connect):
    cache, run = connect(restart(), engine="größe " * 20), Run(100)
    run.store(cache, HYBRID, run="r1")
    with cache.match(HYBRID, run.tokens) as before:
        node = restart()
    with cache.match(HYBRID, run.tokens) as hit:
        assert (hit.length, hit.origins) == (100, before.origins)
        assert metric(node, "disk_bytes_total", direction="read") == 0  # A restart reads headers only.
        run.check(hit, HYBRID)
    # Six pages and the checkpoint, once each and in whole extents.
    assert 0 <= metric(node, "disk_bytes_total", direction="read") - cache.stats()["bytes_sent"] < 7 * 4096


@pytest.mark.parametrize("space", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
def test_after_five_selective_turns_and_a_kill_the_newest_checkpoint_resumes(restart, connect, space):
    selective = ("--write-policy", "write-through-selective")
    cache, run, brief = connect(restart(*selective)), Run(300), Run(100, seed=1)
    for turn in range(5):
        run.turn(cache, space, 37 * (turn + 1), expect=37 * turn)
    for turn in range(2):  # One hit is below the threshold.
        brief.turn(cache, space, 37 * (turn + 1), expect=37 * turn)
    restart(*selective)
    assert brief.resumes_at(cache, space) == 0
    run.turn(cache, space, 222, expect=185)
    restart(*selective)  # The conversation was still known to be hot.
    assert run.resumes_at(cache, space) == 222


def test_selective_writes_at_the_hit_that_reaches_the_threshold(restart, connect):
    node = restart("--write-policy", "write-through-selective", "--hit-threshold", 3)
    cache, run = connect(node), Run(40)
    run.store(cache, HYBRID)
    for _ in range(3):
        assert metric(node, "disk_queue_entries") == metric(node, "tier_used_bytes", tier="disk") == 0
        run.resumes_at(cache, HYBRID)
    wait_for(lambda: metric(node, "disk_queue_entries") == 0)
    restart()
    assert run.resumes_at(cache, HYBRID) == 40


def test_write_back_writes_only_what_is_evicted(restart, connect):
    node = restart("--write-policy", "write-back", "--host-memory", 10 * PAGE_BYTES)
    cache, old, new = connect(node), Run(100), Run(100, seed=1)
    old.store(cache, HYBRID)
    assert [old.resumes_at(cache, HYBRID) for _ in range(3)] == [100] * 3
    assert metric(node, "tier_used_bytes", tier="disk") == 0
    assert new.store(cache, HYBRID) == 100
    restart()
    assert [run.resumes_at(cache, HYBRID) for run in (old, new)] == [100, 0]


@pytest.mark.parametrize("policy", POLICIES)
def test_a_sequence_larger_than_the_host_tier_resumes_also_after_a_kill(restart, connect, policy):
    flags = ("--host-memory", "1Mi", "--write-policy", policy)
    node, run = restart(*flags), Run(4005)  # 8 MiB
    cache = connect(node)
    assert run.store(cache, HYBRID) == 4005
    node = restart(*flags)
    assert run.resumes_at(cache, HYBRID) == run.resumes_at(connect(node, shared_memory=False), HYBRID) == 4005


@pytest.mark.parametrize("policy", ["write-through", "write-back"])
def test_a_checkpoint_stays_findable_while_any_tier_has_it(restart, connect, policy):
    node = restart("--host-memory", "1Mi", "--write-policy", policy)
    cache, runs = connect(node), [Run(150 + seed, seed) for seed in range(20)]
    for run in runs:
        run.store(cache, HYBRID)
    assert [run.resumes_at(cache, HYBRID) for run in runs] == [len(run.tokens) for run in runs]
    assert metric(node, "evictions_total", budget="host") > 100


def test_the_disk_stays_within_its_budget_and_evicted_entries_stay_gone(restart, connect, tmp_path):
    flags = ("--host-memory", "1Mi", "--disk-size", "2Mi")
    cache, runs = connect(restart(*flags)), [Run(150 + seed, seed) for seed in range(20)]
    for run in runs:
        assert run.store(cache, HYBRID) == len(run.tokens)
    assert sum(file.stat().st_size for file in (tmp_path / "disk").iterdir()) <= 2 << 20
    restart(*flags)
    lengths = [run.resumes_at(cache, HYBRID) for run in runs]
    assert lengths == [0] * 15 + [165, 166, 167, 168, 169]


def test_past_every_tier_the_longest_usable_prefix_is_kept(node_process, connect):
    cache, small, large = connect(node_process("--host-memory", 10 * PAGE_BYTES)), Run(20), Run(500, seed=1)
    small.store(cache, HYBRID)
    assert large.store(cache, HYBRID) == 0  # No prefix of it has a state, so it evicts nothing.
    assert small.resumes_at(cache, HYBRID) == 20
    assert large.store(cache, ATTENTION) == large.resumes_at(cache, ATTENTION) == 160
    assert cache.stats()["stores_dropped_too_large"] == cache.stats()["stores_cut_too_large"] == 1


def test_a_sequence_whose_state_cannot_fit_the_disk_leaves_the_disk_alone(restart, connect):
    cache, small, large = connect(restart("--disk-size", "2Mi")), Run(200), Run(3000, seed=1)
    small.store(cache, HYBRID)
    assert large.store(cache, HYBRID) == large.resumes_at(cache, HYBRID) == 3000
    Run(20, seed=2).store(cache, HYBRID)
    restart()
    assert small.resumes_at(cache, HYBRID) == 200


def test_a_large_checkpoint_takes_only_what_it_needs_of_a_fragmented_disk(restart, connect):
    node = restart("--disk-size", "4Mi")
    cache, runs = connect(node), [Run(16, seed) for seed in range(110)]
    for run in runs:
        run.store(cache, ATTENTION)
    for run in runs[::2]:
        run.resumes_at(cache, ATTENTION)
    state = {"large": np.random.default_rng(0).integers(0, 256, 30 * PAGE_BYTES, np.uint8)}
    assert cache.store(HYBRID, [1], runs[0].kv[..., :1, :], state).result() == 1
    assert metric(node, "evictions_total", budget="disk") <= 31
    restart()
    with cache.match(HYBRID, [1]) as hit:
        assert same(hit.load()[1]["large"], state["large"])


def test_the_checkpoint_budget_holds_in_all_tiers(restart, connect):
    cache, runs = connect(restart("--max-checkpoints", 3)), [Run(20, seed) for seed in range(5)]
    for run in runs:
        run.store(cache, HYBRID)
    restart()
    assert [run.resumes_at(cache, HYBRID) for run in runs] == [0, 0, 20, 20, 20]


def test_a_kill_in_the_middle_of_writes_loses_no_finished_store(restart, connect):
    flags = ("--host-memory", "2Mi", "--disk-size", "512Mi")
    node, finished = restart(*flags), []

    def write(cache, seeds):
        for seed in seeds:
            if Run(500, seed).store(cache, HYBRID) != 500:
                return seed
            finished.append(seed)
        return seeds[-1]

    for first in (0, 100, 200):
        with ThreadPoolExecutor(2) as pool:
            goal = len(finished) + 6
            writers = [pool.submit(write, connect(node), range(first + n, first + 100, 2)) for n in (0, 1)]
            wait_for(lambda goal=goal: len(finished) >= goal)
            node.kill()
        node = restart(*flags)
        cache = connect(node)
        assert {Run(500, seed).resumes_at(cache, HYBRID) for seed in finished} == {500}
        assert {Run(500, writer.result()).resumes_at(cache, HYBRID) for writer in writers} <= {0, 500}


@pytest.fixture
def four_pages(restart, connect):
    """A stopped node's client, and the run that is on its disk."""
    node, run = restart(), Run(64)
    cache = connect(node)
    run.store(cache, ATTENTION)
    node.kill()
    return cache, run


def test_a_flipped_bit_on_disk_costs_that_page_and_those_after_it(four_pages, restart, tmp_path):
    cache, run = four_pages
    flip(tmp_path / "disk/kvcairn-v1.data", 2 * PAGE_BYTES + 5)
    node = restart()
    with cache.match(ATTENTION, run.tokens) as hit, pytest.raises(kvcairn.LoadFailed) as failure:
        hit.load()
    assert failure.value.length == run.resumes_at(cache, ATTENTION) == 32
    assert metric(node, "errors_total", kind="checksum") == 1
    Run(16, seed=1).store(cache, ATTENTION)  # Behind the erasures in the disk's queue.
    restart()
    assert run.resumes_at(cache, ATTENTION) == 32


def test_a_damaged_header_is_skipped(four_pages, restart, tmp_path):
    cache, run = four_pages
    flip(tmp_path / "disk/kvcairn-v1.headers", 2 * HEADER_BYTES + 40)
    assert metric(restart(), "errors_total", kind="header") == 1
    assert run.resumes_at(cache, ATTENTION) == 32


@pytest.mark.parametrize(("name", "size"), [("data", 2 * PAGE_BYTES + 9), ("headers", 2 * HEADER_BYTES + 9)])
def test_a_file_that_was_cut_short_keeps_what_is_whole(four_pages, restart, tmp_path, name, size):
    cache, run = four_pages
    with open(tmp_path / f"disk/kvcairn-v1.{name}", "r+b") as file:
        file.truncate(size)
    restart()
    assert run.resumes_at(cache, ATTENTION) == 32


def test_headers_that_outlived_their_extents_lose_to_later_writes(four_pages, restart, tmp_path):
    cache, old = four_pages
    stale = (tmp_path / "disk/kvcairn-v1.headers").read_bytes()
    shutil.rmtree(tmp_path / "disk")
    node, new = restart(), Run(80, seed=1)
    new.store(cache, ATTENTION)
    node.kill()
    with open(tmp_path / "disk/kvcairn-v1.headers", "ab") as table:
        table.write(stale)
    restart()
    assert [run.resumes_at(cache, ATTENTION) for run in (old, new)] == [0, 80]


@pytest.mark.parametrize("size", ["1Mi", "64Mi"])
def test_the_disk_can_be_resized_around_what_it_holds(four_pages, restart, size):
    cache, run = four_pages
    restart("--disk-size", size)
    assert run.resumes_at(cache, ATTENTION) == 64
