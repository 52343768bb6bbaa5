"""Made-up traffic through the real index. Each kind has one thing to be learnt, which LRU cannot."""

import itertools
import json
import random

import pytest

from benchmarks.hits import as_hybrid
from kvcairn_cli.replay.offline import replay
from kvcairn_cli.replay.traces import bytes_a_token, read_trace
from kvcairn_node.config import Eviction

BLOCK = 16


def chats(count, turns, pause=lambda dice: dice.expovariate(1 / 60), shared=2):
    """Mooncake requests: a conversation starts each second. `turns` gives their new blocks and output."""
    dice, ids = random.Random(0), itertools.count(1000)
    for number in range(count):
        time, blocks = number, list(range(shared))
        for new, output in turns(dice):
            blocks = blocks + [next(ids) for _ in range(new)]
            yield {
                "timestamp": 1000 * time,
                "input_length": BLOCK * len(blocks),
                "output_length": output,
                "hash_ids": blocks,
            }
            time += pause(dice)


def few_go_on(dice):
    return [(8, 50)] + [(1, 50)] * (12 if dice.random() < 0.15 else 0)


def trace(tmp_path, requests):
    (tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, requests)))
    return read_trace([tmp_path / "trace.jsonl"], BLOCK)


def outcome(uses, blocks, policy=Eviction.LEARNED):
    return replay(uses, round(blocks * BLOCK * bytes_a_token(uses)), policy)


def gain(uses, blocks):
    return outcome(uses, blocks).hit_rate - outcome(uses, blocks, Eviction.LRU).hit_rate


def test_conversations_that_were_continued_are_kept_before_new_ones(tmp_path):
    assert gain(trace(tmp_path, chats(1000, few_go_on)), 1000) > 0.03


@pytest.mark.parametrize("output_of_those_who_return", [5, 500])
def test_it_learns_either_way_round_which_requests_come_back(tmp_path, output_of_those_who_return):
    def turns(dice):
        output = dice.choice([5, 500])
        return [(8, output), (1, 50)] if output == output_of_those_who_return else [(8, output)]

    assert gain(trace(tmp_path, chats(1000, turns)), 400) > 0.05


def test_where_no_conversation_has_a_third_turn_the_second_goes_first(tmp_path):
    assert gain(trace(tmp_path, chats(1000, lambda _: [(8, 50), (1, 50)])), 600) > 0.05


def test_with_nothing_to_learn_it_is_as_good_as_lru(tmp_path):
    def turns(dice):
        return [(4, 50), *itertools.takewhile(lambda _: dice.random() < 0.5, itertools.repeat((1, 50)))]

    uses = trace(tmp_path, chats(1000, turns))
    assert min(gain(uses, blocks) for blocks in (200, 800, 3200)) > -0.01


def test_a_state_is_kept_for_the_tokens_that_it_saves(tmp_path):
    """Short and long conversations return alike, and their states are as large."""

    def turns(dice):
        return [(dice.choice([1, 24]), 50), *[(1, 50)] * 3]

    uses = as_hybrid(trace(tmp_path, chats(400, turns, shared=0)), 64 * BLOCK)
    assert gain(uses, 8000) > 0.05


def test_the_estimates_count_the_part_of_a_prompt_that_did_not_fit(tmp_path):
    uses = trace(tmp_path, chats(1, lambda _: [(300, 50)] + [(1, 50)] * 9))
    larger = outcome(uses, 400, Eviction.LEARNED).hit_rate
    small = outcome(uses, 100, Eviction.LEARNED)
    assert small.estimates[4] == pytest.approx(larger, abs=0.03) and larger > small.hit_rate + 0.5


@pytest.mark.parametrize("policy", Eviction)
@pytest.mark.long
def test_the_estimates_for_other_capacities_are_within_three_points_of_replay(tmp_path, policy):
    uses = trace(tmp_path, chats(2000, few_go_on, pause=lambda dice: dice.expovariate(1 / 200)))
    rates = {times: outcome(uses, 1600 * times, policy).hit_rate for times in (0.5, 1, 2, 4)}
    assert rates[4] > rates[1] + 0.1 > rates[0.5] + 0.2
    assert outcome(uses, 1600, policy).estimates == pytest.approx(rates, abs=0.03)
