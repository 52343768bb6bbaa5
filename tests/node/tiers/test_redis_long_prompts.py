"""A lookup in Redis costs each page once, and a slow one harms no other."""

import threading

import numpy as np
import pytest

import kvcairn
from kvcairn_node.tiers.redis.primary import Primary
from tests.support import metric
from tests.support.clusters import settle

pytestmark = pytest.mark.usefixtures("quick_maintenance")

SPACE = kvcairn.Space("test/tiny@1", kvcairn.Layout(1, 1, 1, "float16"), page_tokens=2)
LONG, SHORT = np.arange(4001), np.arange(20) + 5000


def store(cache, tokens):
    assert cache.store(SPACE, tokens, np.zeros((1, 2, 1, len(tokens), 1), "float16")).result() == len(tokens)


def match(cache, tokens):
    with cache.match(SPACE, tokens) as hit:
        return hit.length, hit.reason


@pytest.fixture
def node(redis, local_node, connect):
    """It has SHORT, and only Redis has LONG."""
    store(connect(first := local_node(redis=redis.url)), LONG)
    settle(first)
    first.close()
    store(connect(node := local_node(redis=redis.url)), SHORT)
    settle(node)
    return node


def test_a_hit_asks_for_each_page_once_and_for_many_at_a_time(node, connect, redis):
    cache = connect(node)
    redis.client.config_resetstat()
    assert match(cache, LONG) == (4001, "complete")
    calls = {name: each["calls"] for name, each in redis.client.info("commandstats").items()}
    assert calls["cmdstat_hgetall"] == 2002 and calls["cmdstat_touch"] < 10


def test_a_lookup_that_runs_out_of_time_hits_as_far_as_it_came(node, connect, monkeypatch):
    tier = node.services.shared.tier
    monkeypatch.setattr(tier, "match", lambda *asked, real=tier.match: real(*asked[:2], deadline=0))
    length, reason = match(connect(node), LONG)
    assert 0 < length < 4000 and reason == "timeout"


@pytest.mark.parametrize("stalled", ["MGET", "HGETALL"])
def test_a_stall_of_redis_costs_one_lookup_and_is_no_outage(node, connect, monkeypatch, stalled):
    def stalling(primary, commands, seconds=None, real=Primary.exchange):
        stall = [("BLPOP", "never", 0)] * any(command[0] == stalled for command in commands)
        return real(primary, [*stall, *commands], seconds)

    cache = connect(node)
    with monkeypatch.context() as patch:
        patch.setattr(Primary, "exchange", stalling)
        patch.setattr(node.services.redis.link, "_reconnect", lambda: None)
        assert match(cache, LONG) == (0, "timeout")
        assert node.services.redis.link.up
    assert [match(cache, tokens) for tokens in (SHORT, LONG)] == [(20, "complete"), (4001, "complete")]
    assert metric(node, "lookups_total", reason="timeout") == 1


def test_a_late_answer_is_not_held_against_the_node(node, connect, monkeypatch, caplog):
    cache, gate, tier = connect(node, timeout=1), threading.Event(), node.services.shared.tier
    monkeypatch.setattr(tier, "match", lambda *asked, real=tier.match: gate.wait() and real(*asked))
    try:
        assert [match(cache, tokens) for tokens in (LONG, SHORT)] == [(0, "timeout"), (20, "complete")]
    finally:
        gate.set()
    assert f"{node.address} is unusable" not in caplog.text
