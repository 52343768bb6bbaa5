"""Made-up agents through the real index: finish reasons, hints, sessions, and what is learnt from them."""

import itertools
import json
import random

import msgspec
import numpy as np
import pytest

from benchmarks.hits import with_prompts_stored, without_signals
from kvcairn.model.signals import Signals, session_digest, signals_of, stop_after
from kvcairn.protocol.admin_messages import Asked, Ended, Wrote
from kvcairn.protocol.messages import Checkpoint
from kvcairn.util.address import Address
from kvcairn_cli.replay import offline
from kvcairn_cli.replay.optimum import Optimum
from kvcairn_cli.replay.traces import read_trace
from kvcairn_node.config import Config, Eviction
from kvcairn_node.index.allocation.extents import EXTENT_BYTES
from kvcairn_node.index.eviction.hazard import Hazard
from kvcairn_node.index.index import Index
from tests.support import check_invariants

PAGES = 10  # Of a conversation. A page is one token and one extent.


def keys(*ids):
    return b"".join(random.Random(str(ids[:end])).randbytes(16) for end in range(len(ids) + 1))


def pages_of(name, shared=0):
    return keys(*["system"] * shared, *[name] * (PAGES - shared))


def request(time, chain, tenant="", finish=None, session=None, keep_seconds=None):
    shape, length = (time, tenant, chain, 1, False), len(chain) // 16 - 1
    signals = signals_of(finish, session, keep_seconds)
    return [Asked(*shape, length), Wrote(*shape, EXTENT_BYTES, None, b"", length, 50, signals)]


def agents(soon="tool_calls", late="stop", count=12, turns=50, start=0, run_seconds=0):
    """One ending is followed by a pause of seconds, and the other by one of a minute."""
    dice, uses = random.Random(start), []
    for agent in range(count):
        time, chain = start + 10 * dice.random(), pages_of((start, agent))
        for _ in range(turns):
            is_soon = dice.random() < 0.6
            asked, wrote = request(time, chain, finish=soon if is_soon else late)
            wrote.time = time = time + run_seconds
            uses += [asked, wrote]
            time += dice.lognormvariate(0, 0.5) * (5 if is_soon else 60)
    return sorted(uses, key=lambda use: use.time)


def new_index(conversations, policy=Eviction.LEARNED):
    return Index(Config(Address("", 0), None, conversations * PAGES * EXTENT_BYTES, policy=policy))


def play(index, uses, by_ranks=False):
    """Returns the hit rate."""
    hits = []
    for use in uses:
        index.now = use.time
        if isinstance(use, Asked):
            hits.append(offline.look_up(index, use) / use.length)
        else:
            offline.store(index, use, by_ranks)
    check_invariants(index)
    return np.mean(hits)


def held(index, chain, tenant=""):
    scope = index.shares.named(tenant).scope
    return index.match([scope + chain[at : at + 16] for at in range(0, len(chain), 16)], False).pages


@pytest.fixture(scope="module")
def learnt():
    play(index := new_index(3), agents())
    return index.policy.learnt()


@pytest.mark.parametrize(
    ("soon", "late"),
    [("tool_calls", "stop"), ("stop", "tool_calls"), (stop_after([7, 2]), stop_after([13, 2]))],
)
def test_it_learns_what_each_finish_means_and_closes_half_the_distance_to_the_optimum(soon, late):
    uses, capacity = agents(soon, late, turns=40), 2 * PAGES * EXTENT_BYTES
    lru, ours = (
        offline.replay(uses, capacity, policy).hit_rate for policy in (Eviction.LRU, Eviction.LEARNED)
    )
    blind = offline.replay(without_signals(uses), capacity, Eviction.LEARNED).hit_rate
    best = Optimum(uses).hit_rate(capacity)
    assert best > ours > (lru + best) / 2 > blind


def test_a_load_test_does_not_count_against_the_conversations_that_follow_it():
    others, chat, index = agents("stop", "stop", count=8, turns=30), pages_of("chat"), new_index(3)
    flood = [use for n in range(4000) for use in request(n / 20, pages_of(n), finish="length")]
    turns = [use for time in range(210, 400, 5) for use in request(time, chat, finish="length")]
    hits = []
    for use in sorted(others + flood + turns, key=lambda use: use.time):
        index.now = use.time
        if isinstance(use, Wrote):
            offline.store(index, use, False)
        elif offline.look_up(index, use) == PAGES and use.chain == chat:
            hits.append(use.time)
    assert set(hits) >= set(range(270, 400, 5))


def test_light_traffic_after_a_flood_is_learnt_from_within_a_minute_or_two():
    model = Hazard(1)
    for _ in range(20_000):
        model.begin(model.new_row(0), 0, bytes([1]))
    for time in range(100, 220, 10):
        model.begin(row := model.new_row(time), time, bytes([2]))
        model.came_back(row, time + 5)
    assert model.factor(bytes([2])) > 1


def test_of_two_like_turns_the_one_that_is_due_sooner_stays():
    uses = [use for time in range(0, 2000, 10) for use in request(time, pages_of(time % 30), finish="stop")]
    play(index := new_index(1), uses)
    play(index, request(3000, pages_of(0), finish="stop") + request(3010, pages_of(10), finish="stop"))
    play(index, request(3020, pages_of(20), finish="stop"))
    assert [held(index, pages_of(name)) for name in (0, 10, 20)] == [PAGES, 0, 0]


@pytest.mark.parametrize("stores_its_prompt", [False, True])
def test_a_conversation_that_is_running_makes_way_for_one_that_is_waiting(learnt, stores_its_prompt):
    def turn(name, start, end):
        return request(start, pages_of(name))[0], request(end, pages_of(name), finish="tool_calls")[1]

    index = new_index(2)
    index.policy.inherit(learnt)
    play(index, [*turn("running", 0, 20), *turn("running", 25, 45)])
    play(index, [*turn("waiting", 45, 45), *turn("waiting", 50, 50)])
    play(index, request(58, pages_of("running"))[: 1 + stores_its_prompt])
    play(index, request(60, pages_of("new")))
    assert [held(index, pages_of(name)) for name in ("running", "waiting")] == [0, PAGES]


@pytest.mark.parametrize(
    ("says_it_runs", "are_shared", "stays"),
    [(True, False, "waiting"), (False, False, "running"), (True, True, "running")],
)
def test_a_running_prompt_takes_room_only_if_it_may_be_asked_for_meanwhile(says_it_runs, are_shared, stays):
    uses = with_prompts_stored(agents(run_seconds=10))
    asks = [use for use in uses if isinstance(use, Asked)]
    uses += [msgspec.structs.replace(use, time=use.time + 1) for use in asks[::2] if are_shared]
    play(teacher := new_index(3), sorted(uses, key=lambda use: use.time))
    index, chain = new_index(1), pages_of("running")
    index.policy.inherit(teacher.policy.learnt())
    for start in (0, 25):
        play(index, [request(start, chain)[0], request(start + 20, chain, finish="tool_calls")[1]])
    play(index, request(46, pages_of("waiting")) + request(57, pages_of("waiting"), finish="tool_calls")[1:])
    asked, wrote = request(58, chain)
    wrote.signals = Signals(running=says_it_runs)
    play(index, [asked, wrote], by_ranks=True)
    assert [name for name in ("waiting", "running") if held(index, pages_of(name))] == [stays]


def test_the_advice_for_twice_the_capacity_holds_where_running_prompts_are_outranked():
    uses = with_prompts_stored(agents(count=16, turns=30, run_seconds=10))
    small, large = (offline.replay(uses, n * PAGES * EXTENT_BYTES, Eviction.LEARNED, True) for n in (2, 4))
    assert large.hit_rate > small.hit_rate + 0.1
    assert small.estimates[2] == pytest.approx(large.hit_rate, abs=0.03)


def test_the_advice_holds_for_agents_that_take_turns_at_a_steady_pace():
    dice, uses = random.Random(0), []
    for agent in range(12):
        time = 15 * dice.random()
        for talk, turn in itertools.product(range(6), range(1, 9)):
            uses += request(time, keys(*[(agent, talk)] * 5 * turn), finish="tool_calls")
            time += 15 * dice.lognormvariate(0, 0.05)
    uses.sort(key=lambda use: use.time)
    runs = {n: offline.replay(uses, int(n * 100 * EXTENT_BYTES), Eviction.LEARNED) for n in (0.5, 1, 2, 4)}
    assert runs[1].estimates == pytest.approx({n: run.hit_rate for n, run in runs.items()}, abs=0.03)


def test_the_optimum_goes_on_from_the_tail_of_a_much_shorter_turn():
    tail = Checkpoint(b"t" * 16, 6, EXTENT_BYTES, bytes(16))
    wrote = Wrote(0, "", keys(1), 4, False, EXTENT_BYTES, tail, b"", 6, 1, Signals())
    asked = Asked(1, "", keys(1, 2, 3), 4, False, 12, {6: tail.key})
    assert [Optimum([wrote, asked]).hit_rate(n * EXTENT_BYTES) for n in (0, 1, 2)] == [0, 4 / 12, 6 / 12]


@pytest.mark.parametrize("run_seconds", [0, 10])
def test_the_advice_for_other_capacities_holds_where_stores_are_outranked(run_seconds):
    uses = agents(count=16, turns=30, run_seconds=run_seconds)
    runs = {n: offline.replay(uses, int(2 * n * PAGES * EXTENT_BYTES), Eviction.LEARNED) for n in (1, 2, 4)}
    assert runs[4].hit_rate > runs[1].hit_rate + 0.2
    for times, run in runs.items():
        assert runs[1].estimates[times] == pytest.approx(run.hit_rate, abs=0.03)
    assert runs[4].estimates[0.5] == pytest.approx(runs[2].hit_rate, abs=0.03)


def test_the_optimum_is_the_best_of_all_choices():
    dice = random.Random(1)
    for _ in range(10):
        names = dice.choices("abcde", k=14)
        best = {frozenset(): 0}
        for name in names:
            after = {}
            for kept, hits in best.items():
                for choice in map(
                    frozenset, itertools.combinations(kept | {name}, min(2, len(kept | {name})))
                ):
                    after[choice] = max(after.get(choice, 0), hits + (name in kept))
            best = after
        uses = [use for time, name in enumerate(names) for use in request(time, keys(name))]
        assert Optimum(uses).hit_rate(2 * EXTENT_BYTES) == max(best.values()) / len(names)


def test_an_ended_turn_takes_no_room_from_a_tool_call_but_any_other_store_does(learnt):
    index = new_index(1)
    index.policy.inherit(learnt)
    play(index, request(1, pages_of("a"), finish="tool_calls") + request(2, pages_of("b"), finish="stop"))
    assert (held(index, pages_of("a")), held(index, pages_of("b"))) == (PAGES, 0)
    play(index, request(3, pages_of("c")))
    assert held(index, pages_of("c")) == PAGES


def test_a_clock_that_is_set_back_does_not_let_old_turns_outrank_new_ones(learnt):
    index = new_index(1)
    index.policy.inherit(learnt)
    play(index, request(100_000, pages_of("a"), finish="tool_calls"))
    play(index, request(1, pages_of("b"), finish="stop") + request(3600, pages_of("c"), finish="stop"))
    assert held(index, pages_of("c")) == PAGES


@pytest.mark.parametrize("hint", [{}, {"keep_seconds": 3600}])
def test_a_tenants_signals_take_nothing_from_anothers_guarantee(learnt, hint):
    index = new_index(4)
    index.policy.inherit(learnt)
    index.set_quotas({"modest": 2 * PAGES * EXTENT_BYTES})
    play(index, request(1, pages_of("first"), "modest", "stop"))
    for name in range(20):
        play(index, request(2, pages_of(name), "greedy", "tool_calls", f"session {name}", **hint))
    play(index, request(3, pages_of("second"), "modest", "stop"))
    assert [held(index, pages_of(name), "modest") for name in ("first", "second")] == [PAGES, PAGES]
    assert len(index.sessions.by_end) <= 2


def test_a_hint_to_keep_counts_at_once_and_is_discounted_if_it_does_not_come_true():
    def outlives_a_later_store(index, time):
        hinted, plain = pages_of(("hinted", time)), pages_of(("plain", time))
        play(index, request(time, hinted, finish="stop", keep_seconds=600))
        play(index, request(time + 5, plain, finish="stop"))
        play(index, request(time + 10, pages_of(("third", time))))
        return held(index, hinted) > held(index, plain)

    assert outlives_a_later_store(new_index(2), 0)
    uses = []
    for n in range(100):
        uses += request(30 * n, pages_of(("never", n)), finish="stop", keep_seconds=600)
        uses += request(30 * n + 1, pages_of(n), finish="stop") + request(
            30 * n + 20, pages_of(n), finish="length"
        )
    play(index := new_index(2), uses)
    assert not outlives_a_later_store(index, 10_000)


def test_an_ended_session_goes_first_but_not_what_it_shares_nor_another_tenants():
    index, (old, ended, namesake) = new_index(3), (pages_of(name, shared=4) for name in "abc")
    play(index, request(1, old, session="old") + request(2, namesake, "other", session="s"))
    play(index, request(3, ended[:-32], session="s") + request(4, ended, session="s"))
    assert len(index.end_session("", session_digest("s"))) == PAGES - 4
    assert len(index.end_session("", session_digest("s"))) == 0 and held(index, ended) == PAGES
    play(index, request(5, pages_of("new")))
    assert [held(index, old), held(index, ended), held(index, namesake, "other")] == [PAGES, 4, PAGES]


@pytest.mark.parametrize("policy", Eviction)
def test_a_session_can_be_ended_after_it_has_lost_its_tail_and_can_go_on_after_its_end(policy):
    index, chain = new_index(2, policy), pages_of("a")
    play(index, request(1, chain, session="s") + request(2, pages_of("b")) + request(3, keys(1, 2, 3)))
    assert len(index.end_session("", session_digest("s"))) == held(index, chain) == PAGES - 3
    play(index, request(10, chain, session="s") + request(11, keys(4, 5, 6)))
    assert held(index, chain) == PAGES
    assert not any(map(index.policy.is_superseded, index.tree.chain(*index.sessions.by_end)))


@pytest.mark.parametrize("session", [None, "s"])
def test_a_last_turn_goes_first(session):
    index = new_index(2)
    play(index, request(1, pages_of("a")) + request(2, pages_of("last"), session=session, keep_seconds=0))
    play(index, request(3, pages_of("b")))
    assert [held(index, pages_of(name)) for name in ("a", "last")] == [PAGES, 0]


def test_a_last_turn_ends_its_session_even_if_none_of_it_is_stored(learnt):
    index = new_index(1)
    index.policy.inherit(learnt)
    play(index, request(1, pages_of("a"), finish="tool_calls", session="s"))
    play(index, request(2, pages_of("summary"), finish="stop", session="s", keep_seconds=0))
    assert not held(index, pages_of("summary")) and not index.sessions.by_end


def test_what_is_inherited_helps_from_the_first_request_and_damage_is_passed_over(learnt):
    def hit_rate(inherited):
        (index := new_index(4)).policy.inherit(inherited)
        return play(index, agents(turns=5, start=1000))

    anew = hit_rate(b"")
    assert hit_rate(learnt) > anew + 0.03
    lessons = msgspec.msgpack.decode(learnt)
    damaged = [learnt[:-9], b"\xc1", msgspec.msgpack.encode(lessons | {"tails_taken": -1})]
    for change in (lambda old: old[4:], lambda old: b"\xff" * len(old)):
        evidence = {name: change(old) for name, old in lessons["evidence"].items()}
        damaged.append(msgspec.msgpack.encode(lessons | {"evidence": evidence}))
    assert {hit_rate(each) for each in damaged} == {anew}


def test_a_node_keeps_its_own_evidence_if_it_is_offered_less(learnt):
    play(little := new_index(3), agents("stop", "tool_calls", turns=5))
    (index := new_index(3)).policy.inherit(learnt)
    index.policy.inherit(little.policy.learnt())
    assert msgspec.msgpack.decode(index.policy.learnt())["evidence"]["finishes"] in learnt


def test_an_agents_trace_gives_finish_reasons_and_sessions_and_may_store_when_replies_end(tmp_path):
    one = {"t": 1, "in": 2, "hash_ids": [1, 2], "api_time": 7}
    requests = [
        one | {"stop": "tool_use"},
        one | {"stop": ""},
        {"t": 1, "requests": [one | {"api_time": None}]},
    ]
    (file := tmp_path / "agent.json").write_text(json.dumps({"block_size": 1, "requests": requests}))
    first, second, subagent = (use.signals for use in read_trace([file]) if isinstance(use, Wrote))
    assert (first.finish, second.finish, subagent.finish) == ("tool_use", "unknown", "")
    assert first.session == second.session != subagent.session
    assert [use.time for use in read_trace([file], stores_wait=True) if isinstance(use, Wrote)] == [2, 8, 8]


def test_a_replay_follows_the_ends_in_a_trace():
    before = request(1, pages_of("a")) + request(2, pages_of("b"), session="s")
    after = request(4, pages_of("c")) + request(5, pages_of("a"))
    traces = before + after, [*before, Ended(3, "", session_digest("s")), *after]
    runs = [offline.replay(uses, 2 * PAGES * EXTENT_BYTES, Eviction.LEARNED) for uses in traces]
    assert [run.matched_tokens for run in runs] == [0, PAGES]
