"""Tensor and pipeline parallelism."""

import contextlib
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvcairn import Group, Layout, Space
from kvcairn.model import page_format
from kvcairn_node.server.requests import parts
from tests.client.transfer.ranks import SEQUENCE, SPACE, shapes
from tests.client.transfer.reference import Rank, Sequence, Shape, resume, store
from tests.support import metric, wait_for


@contextlib.contextmanager
def rank_processes(node, count, device=None):
    on_gpu = [] if device is None else [str(device)]
    with contextlib.ExitStack() as stack:
        commands = (
            [
                sys.executable,
                "-m",
                "tests.client.transfer.ranks",
                str(node.address),
                str(n),
                str(count),
                *on_gpu,
            ]
            for n in range(count)
        )
        options = {
            "stdin": subprocess.PIPE,
            "stdout": subprocess.PIPE,
            "text": True,
            "cwd": Path(__file__).parents[3],
        }
        yield [stack.enter_context(subprocess.Popen(command, **options)) for command in commands]


def tell(processes, order, ticket):
    for process in processes:
        print(order, ticket.to_bytes().hex(), file=process.stdin, flush=True)
    return [process.stdout.readline().strip() for process in processes]


def is_empty(node):
    return not (metric(node, "tier_used_bytes") or metric(node, "pages") or node.services.writing.open)


def test_four_rank_processes_store_and_one_two_and_eight_load(node, connect):
    cache = connect(node)
    write = cache.prepare(SPACE, SEQUENCE.tokens)
    with rank_processes(node, 4) as writers:
        assert tell(writers[:3], "store", write.ticket.result()) == ["203"] * 3
        assert metric(node, "pages") == 0 and not write.stored.done()
        tell(writers[3:], "store", write.ticket.result())
    assert write.stored.result() == 203
    # What several ranks hold was sent once.
    assert metric(node, "received_bytes_total") == 12 * page_format.page_bytes(
        SPACE
    ) + page_format.checkpoint_bytes(SPACE, 203, 0)
    for count in (1, 2, 8):
        with rank_processes(node, count) as readers, cache.match(SPACE, [*SEQUENCE.tokens, 5]) as hit:
            assert tell(readers, "load", hit.ticket) == ["203"] * count


def test_ranks_may_exit_the_moment_that_their_stores_are_done(node, cache):
    write = cache.prepare(SPACE, SEQUENCE.tokens)
    with rank_processes(node, 2) as writers:  # One has shared memory, and one TCP.
        tell(writers, "last-store", write.ticket.result())
    assert write.stored.result() == 203


def test_a_disk_that_one_rank_wrote_gives_each_of_two_its_own_shard(node_process, disk_flags, connect):
    cache = connect(node := node_process(*disk_flags))
    store(cache, SPACE, [Rank(cache, SPACE, shapes(1), 203).compute(SEQUENCE)], SEQUENCE.tokens)
    node.kill()
    cache = connect(node := node_process(*disk_flags))
    assert resume(cache, SPACE, [Rank(cache, SPACE, shapes(2), 203, n, 2) for n in (0, 1)], SEQUENCE) == 203
    assert metric(node, "hit_tokens_total", tier="disk") == 203


def test_ranks_that_sent_four_pages_and_two_both_resume_at_two(node, connect):
    cache, space = connect(node), Space("m@1", Layout(2, 2, 64, "float16"), 16)
    sequence = Sequence(space.layout, 64)

    def ranks(seed):
        return [Rank(cache, space, [Shape("packed")], 64, n, 2, seed=seed) for n in (0, 1)]

    writers = [rank.compute(sequence) for rank in ranks(1)]
    write = cache.prepare(space, sequence.tokens, after=store(cache, space, writers, sequence.tokens[:32]))
    writers[0].buffers.store(write.ticket.result(), writers[0].ids).wait()
    assert resume(cache, space, ranks(2), sequence) == 32
    write.cancel()


def test_a_rank_that_is_killed_mid_write_leaves_nothing(node, connect):
    cache = connect(node)
    write = cache.prepare(SPACE, SEQUENCE.tokens)
    with rank_processes(node, 4) as ranks:
        tell(ranks[:2], "store", ticket := write.ticket.result())
        assert metric(node, "tier_used_bytes") > 0
        assert tell(ranks[2:3], "die", ticket) == [""]
        assert write.stored.result() == 0
        assert tell(ranks[3:], "store", ticket) == ["203"]  # The one that comes late is not troubled.
    assert is_empty(node) and resume(cache, SPACE, [], SEQUENCE) == 0
    assert metric(node, "stores_total", outcome="abandoned") == 1


def test_an_engine_that_is_killed_in_a_store_or_a_load_costs_only_that_transfer(node, connect, device):
    cache, reader = connect(node), Rank(connect(node), SPACE, shapes(1), 203, seed=5)
    other = Sequence(SPACE.layout, 203, seed=1)
    store(cache, SPACE, [Rank(cache, SPACE, shapes(1), 203).compute(other)], other.tokens)
    used = metric(node, "tier_used_bytes")
    with rank_processes(node, 1, device) as engine:
        assert tell(engine, "die", (write := cache.prepare(SPACE, SEQUENCE.tokens)).ticket.result()) == [""]
    assert (write.stored.result(), metric(node, "tier_used_bytes")) == (0, used)
    with rank_processes(node, 1, device) as engine, cache.match(SPACE, other.tokens) as hit:
        assert tell(engine, "die-in-a-load", hit.ticket) == [""]
    assert resume(cache, SPACE, [reader], other) == 203 and resume(cache, SPACE, [], SEQUENCE) == 0
    assert not metric(node, "errors_total")


def test_the_room_of_a_rank_that_died_is_kept_while_its_gpu_may_write(node, connect, monkeypatch):
    lingering, over = threading.Event(), threading.Event()
    monkeypatch.setattr(
        parts,
        "time",
        SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: lingering.set() or over.wait()),
    )
    write = connect(node).prepare(SPACE, SEQUENCE.tokens)
    with rank_processes(node, 1) as engine:
        tell(engine, "die", write.ticket.result())
    assert lingering.wait(60) and wait_for(lambda: not node.services.writing.open) and not is_empty(node)
    over.set()
    assert write.stored.result() == 0 and is_empty(node)


@pytest.mark.parametrize(
    "fault", ["a rank never comes", "cancelled", "the coordinator leaves", "two ranks are one"]
)
def test_a_write_that_cannot_finish_gives_its_room_back(local_node, connect, fault):
    node = local_node(lease_seconds=2 if "never" in fault else 3000)
    coordinator, cache = connect(node, timeout=2), connect(node)
    rank = Rank(cache, SPACE, shapes(2), 203, 0, 2).compute(SEQUENCE)
    write = coordinator.prepare(SPACE, SEQUENCE.tokens)
    rank.buffers.store(write.ticket.result(), rank.ids).wait()
    if fault == "cancelled":
        write.cancel()
    elif "leaves" in fault:
        coordinator.close()
    elif "two" in fault:
        rank.buffers.store(write.ticket.result(), rank.ids).wait()
        assert cache.stats()["parts_dropped"] == 1
    assert write.stored.result() == 0
    wait_for(lambda: is_empty(node))


def test_pipeline_stages_write_their_own_layers_and_are_read_as_others(cache, device):
    def ranks(stages, count):
        return [
            Rank(cache, SPACE, shapes(count), 203, n, count, stage, device)
            for stage in stages
            for n in range(count)
        ]

    writers = [rank.compute(SEQUENCE) for rank in ranks([range(3), range(3, 7)], 2)]
    assert store(cache, SPACE, writers[::-1], SEQUENCE.tokens).stored.result() == 203
    assert (
        resume(cache, SPACE, ranks([range(1), range(1, 6), range(6, 7)], 4), SEQUENCE, by_layer=True) == 203
    )


def hybrid(shards):
    return Space(
        "hybrid@1", Layout(groups=[Group(1, 4, 64, "float16"), Group.state(3, 4096 // shards, shards)]), 16
    )


def hybrid_ranks(cache, count, length, device=None):
    return [
        Rank(cache, hybrid(count), [Shape("packed"), Shape("state", 1)], length, n, count, device=device)
        for n in range(count)
    ]


def test_recurrent_state_returns_to_its_own_rank_and_is_a_miss_at_another_size(cache, device):
    sequence = Sequence(hybrid(2).layout, 50)
    store(
        cache,
        hybrid(2),
        [rank.compute(sequence) for rank in hybrid_ranks(cache, 2, 50, device)],
        sequence.tokens,
    )
    assert resume(cache, hybrid(2), hybrid_ranks(cache, 2, 50, device), sequence) == 50
    assert resume(cache, hybrid(4), hybrid_ranks(cache, 4, 50, device), sequence) == 0


def test_a_state_that_every_rank_holds_is_sent_once_and_serves_any_size(node, connect):
    cache, space = connect(node), Space("m@1", Layout(groups=[Group.state(3, 500, replicated=True)]), 16)
    sequence = Sequence(space.layout, 10)

    def ranks(count):
        return [Rank(cache, space, [Shape("state", 1)], 10, n, count, seed=count) for n in range(count)]

    store(cache, space, [rank.compute(sequence) for rank in ranks(2)], sequence.tokens)
    assert metric(node, "received_bytes_total") == page_format.checkpoint_bytes(space, 10, 0)
    assert resume(cache, space, ranks(4), sequence) == 10
    with pytest.raises(ValueError, match="one shard"):
        Group.state(1, 500, 2, replicated=True)


def test_a_continuation_sends_only_what_is_new_and_keeps_histories_apart(node, connect):
    cache, space = connect(node), hybrid(2)
    sequence, ranks = Sequence(space.layout, 150), hybrid_ranks(cache, 2, 150)

    def pages_sent(length, source=sequence, **options):
        before = metric(node, "received_bytes_total")
        write = store(
            cache,
            space,
            [rank.compute(source, length) for rank in ranks],
            sequence.tokens[:length],
            **options,
        )
        state = page_format.checkpoint_bytes(space, length, 0) * options.get("checkpoint", True)
        return write, (metric(node, "received_bytes_total") - before - state) / page_format.page_bytes(space)

    chunk, pages = pages_sent(40, checkpoint=False, run="first")
    assert (chunk.stored.result(), pages, resume(cache, space, [], sequence)) == (32, 2, 0)
    assert pages_sent(70, after=chunk, run="first")[1] == 2
    with cache.match(space, sequence.tokens) as hit:
        assert hit.length == 70
    assert pages_sent(100, after=hit, run="second")[1] == 2
    with cache.match(space, sequence.tokens) as hit:
        assert [(end, origin.run) for end, origin in hit.origins][-2:] == [(64, "first"), (100, "second")]
    assert resume(cache, space, hybrid_ranks(cache, 2, 150), sequence) == 100

    recomputed = Sequence(space.layout, 150, seed=1)
    recomputed.tokens = sequence.tokens
    assert pages_sent(150, recomputed)[1] == 9
    assert resume(cache, space, hybrid_ranks(cache, 2, 150), recomputed) == 150


def test_a_sequence_larger_than_the_host_tier_is_written_in_rounds_and_read_by_layer(
    local_node, connect, tmp_path
):
    node = local_node(256 << 10, disk=tmp_path, disk_bytes=32 << 20)
    cache, space = connect(node), hybrid(2)
    sequence = Sequence(space.layout, 700)
    ranks, write, rounds = [rank.compute(sequence) for rank in hybrid_ranks(cache, 2, 700)], None, 0
    while not (write and write.stored.result()):
        write, rounds = store(cache, space, ranks, sequence.tokens, after=write), rounds + 1
        assert rounds < 10
    assert rounds > 1 and resume(cache, space, hybrid_ranks(cache, 2, 700), sequence, by_layer=True) == 700
