"""Finish reasons and sessions through real nodes: ending, recording, restarts and hand-overs."""

import json
import urllib.error
import urllib.request

import msgspec
import pytest

from kvcairn.model.signals import Signals, session_digest
from kvcairn.protocol.admin_messages import Ended
from kvcairn.util.address import Address
from kvcairn_cli.replay.traces import read_trace
from kvcairn_node.config import Config, OnStop
from kvcairn_node.node import Node
from kvcairn_node.storage.export import ends, exporting
from kvcairn_node.storage.learning import FILE_NAME
from tests.client.transfer.reference import Rank, Sequence, Shape, resume, store
from tests.node.index.test_signals import learnt as learnt
from tests.node.observe.test_savings import saved
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, metric, wait_for


def teach(node, learnt):
    with node.storage.locked() as index:
        index.policy.inherit(learnt)


def knows(node, learnt):
    with node.storage.locked() as index:
        return msgspec.msgpack.decode(index.policy.learnt())["evidence"]["finishes"] in learnt


def post_end(node, body):
    request = urllib.request.Request(f"{node.url}/v1/end", json.dumps(body).encode())
    with urllib.request.urlopen(request, timeout=30) as response:
        return json.load(response)


@pytest.mark.parametrize("space", [ATTENTION, HYBRID])
def test_an_ended_session_is_evicted_before_an_older_one(local_node, connect, space):
    cache, (old, ended, new) = connect(local_node(24 * PAGE_BYTES)), (Run(165, seed) for seed in range(3))
    old.store(cache, space, session="old")
    ended.store(cache, space, 100, session="ended", finish="tool_calls")
    ended.store(cache, space, session="ended", finish="stop")
    assert cache.end_session("ended").result() == 165 + 4  # The first turn has a tail of its own.
    assert new.store(cache, space) == old.resumes_at(cache, space) == 165 > ended.resumes_at(cache, space)


def test_a_session_too_large_to_end_at_once_is_ended_whole(node, connect, monkeypatch):
    monkeypatch.setattr("kvcairn_node.index.eviction.sessions._ENDED_AT_ONCE", 1)
    cache = connect(node)
    for seed in range(3):
        Run(32, seed).store(cache, ATTENTION, session="s")
    assert [cache.end_session("s").result() for _ in range(2)] == [96, 0]


def test_a_gateway_ends_a_session_through_any_node(local_node, connect):
    holder = local_node()
    other = local_node(peers=(holder.address,))
    Run(64).store(connect(holder), ATTENTION, session="chat 1")
    wait_for(other.services.neighbours.answering)
    assert [post_end(other, {"session": name})["tokens"] for name in ("chat 2", "chat 1")] == [0, 64]
    for body in ({}, {"session": ""}, {"session": 7}, {"session_id": "chat 1"}):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            post_end(other, body)
        with refusal.value as answer:
            assert answer.code == 400 and b'{"session": "..."}' in answer.read()


def test_bad_signals_are_refused_by_name_and_an_absent_cache_ends_nothing(client):
    cache, run = client("127.0.0.1:1"), Run(16)
    bad = {"finish": [7, "x" * 65], "session": [7, b"s"], "keep_seconds": [-1, float("nan"), "60", True]}
    for name, values in bad.items():
        for value in values:
            with pytest.raises(ValueError, match=name):
                run.store(cache, ATTENTION, **{name: value})
            with pytest.raises(ValueError, match=name):
                cache.prepare(ATTENTION, run.tokens, **{name: value})
    with pytest.raises(ValueError, match="running has no finish"):
        cache.prepare(ATTENTION, run.tokens, finish="stop", running=True)
    with pytest.raises(ValueError, match="session"):
        cache.end_session("")
    assert cache.end_session("s").result() == 0


def test_an_outranked_store_is_counted_and_its_miss_is_put_down_to_eviction(local_node, connect, learnt):
    node, busy, idle = local_node(12 * PAGE_BYTES), Run(160, 0), Run(160, 1)
    teach(node, learnt)
    cache = connect(node)
    assert busy.store(cache, ATTENTION, finish="tool_calls") == 160
    assert idle.store(cache, ATTENTION, finish="stop") == 32
    assert busy.resumes_at(cache, ATTENTION) == 160
    assert cache.stats()["stores_cut_outranked"] == metric(node, "stores_total", outcome="outranked") == 1
    assert idle.resumes_at(cache, ATTENTION) == 32
    assert wait_for(lambda: saved(node).misses) == {"evicted": 1}


def test_ranks_are_asked_for_only_what_fits_the_free_room_when_outranked(local_node, connect, learnt):
    node = local_node(12 * PAGE_BYTES)
    teach(node, learnt)
    cache = connect(node)
    ranks = [Rank(cache, ATTENTION, [Shape("split", 16)], 80, rank, 2) for rank in range(2)]
    sequences = [Sequence(ATTENTION.layout, 80, seed) for seed in range(3)]
    writes = []
    for sequence, finish in zip(sequences, ("tool_calls", "tool_calls", "stop"), strict=True):
        for rank in ranks:
            rank.compute(sequence)
        writes.append(store(cache, ATTENTION, ranks, sequence.tokens, finish=finish))
    assert [write.is_outranked for write in writes] == [False, False, True]
    assert [resume(cache, ATTENTION, ranks, sequence) for sequence in sequences] == [80, 80, 32]


def test_a_recording_has_the_signals_and_no_sessions_id(node, connect, tmp_path):
    cache, recorder = connect(node), node.services.recorder
    recorder.fetch("test")
    Run(20).resumes_at(cache, ATTENTION)
    Run(20).store(cache, ATTENTION, finish="tool_calls", session="alice's chat", keep_seconds=60)
    cache.end_session("alice's chat").result()
    (file := tmp_path / "trace.jsonl").write_bytes(
        msgspec.json.Encoder().encode_lines(recorder.fetch("test").uses)
    )
    *_, wrote, ended = read_trace([file])
    assert wrote.signals == Signals("tool_calls", session_digest("alice's chat"), 60)
    assert isinstance(ended, Ended) and ended.session == wrote.signals.session
    assert b"alice" not in file.read_bytes()


def test_what_was_learnt_survives_a_restart_and_a_damaged_file_costs_only_that(
    tmp_path, connect, learnt, caplog
):
    config, run = Config(Address("127.0.0.1", 0), None, 1 << 20, disk=tmp_path, disk_bytes=8 << 20), Run(50)
    with Node(config).start() as node:
        assert not knows(node, learnt)
        teach(node, learnt)
    with Node(config).start() as node:
        assert knows(node, learnt)
        run.store(connect(node), HYBRID)
        node.prepare_to_stop(OnStop.FLUSH, 30)
    (tmp_path / FILE_NAME).write_bytes((tmp_path / FILE_NAME).read_bytes()[:-1])
    with Node(config).start() as node:
        assert not knows(node, learnt) and "learns anew" in caplog.text
        assert run.resumes_at(connect(node), HYBRID) == 50


def test_a_hand_over_brings_what_was_learnt_and_what_is_known_of_each_conversation(
    local_node, connect, learnt
):
    def by_worth(node):
        known = []
        for end in ends(node.storage):
            with exporting(node.storage, end) as export:
                known.append((export.length, export.standing, export.signals))
        return known

    peer = local_node()
    leaving = local_node(peers=(peer.address,))
    wait_for(leaving.services.neighbours.others)
    teach(leaving, learnt)
    cache, busy, idle = connect(leaving), Run(64, 0), Run(80, 1)
    for length in (48, 64):
        busy.resumes_at(cache, ATTENTION)
        busy.store(cache, ATTENTION, length, finish="tool_calls", session="busy")
    idle.store(cache, ATTENTION, finish="stop", session="idle")
    before = by_worth(leaving)
    assert [(length, standing.turns) for length, standing, _ in before] == [(64, 1), (80, 0)]

    leaving.services.handover.start(flush=False)
    wait_for(lambda: leaving.services.handover.progress.state == "drained")
    assert by_worth(peer) == before
    assert connect(peer).end_session("idle").result() == 80
    with leaving.storage.locked() as index:
        taught = index.policy.learnt()
    assert knows(peer, taught)

    replacement = local_node(peers=(peer.address,))
    wait_for(lambda: knows(replacement, taught))
