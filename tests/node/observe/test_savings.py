"""Only what was loaded counts as saved."""

import math

import pytest
from prometheus_client import CollectorRegistry, generate_latest

import kvcairn
from kvcairn.protocol.admin_messages import hit_rates, savings_of
from kvcairn.protocol.savings import WINDOW_MINUTES
from kvcairn.util.prefill_rate import PrefillRate
from kvcairn_node.observe.savings import MAX_MODELS, OTHER_MODELS, SavingsCounter
from kvcairn_node.server.state import node_state
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, empty_buffers, metric, wait_for


def saved(node):
    return savings_of([node_state(node.services)])


def test_a_match_saves_nothing_and_a_load_its_tokens_beyond_the_engines_own_once(node, connect):
    run, cache = Run(100), connect(node)
    run.store(cache, HYBRID, 80)
    for _ in range(5):
        cache.match(HYBRID, run.tokens).close()
    cache.close()
    wait_for(lambda: saved(node).prompt_tokens == 500)
    assert (saved(node).loaded_tokens, metric(node, "hit_tokens_total")) == (0, 400)
    assert set(hit_rates([node_state(node.services)]).values()) == {0}

    with connect(node) as cache, cache.match(HYBRID, run.tokens, own_tokens=30) as hit:
        hit.load()
        hit.load()
        cache.load(HYBRID, hit.ticket)
    wait_for(lambda: metric(node, "loaded_tokens_total", tenant="default", model="test/hybrid"))
    total = saved(node)
    assert (total.prompt_tokens, total.loaded_tokens, total.gpu_seconds) == (600, 50, 0)
    assert (total.first_token_hit, total.first_token_miss) == (None, None)
    assert hit_rates([node_state(node.services)])[1] == pytest.approx(50 / 600, rel=0.05)


def test_a_load_that_fails_saves_nothing(node, connect):
    run, cache = Run(64), connect(node)
    run.store(cache, ATTENTION)
    with cache.match(ATTENTION, run.tokens) as hit:
        ticket = hit.ticket
    wait_for(lambda: metric(node, "leases") == 0 and saved(node).prompt_tokens)
    with pytest.raises(kvcairn.LoadFailed):
        cache.load(ATTENTION, ticket)
    with pytest.raises(kvcairn.LoadFailed):
        empty_buffers(cache, 4)[0].load(ticket, [0, 1, 2, 3]).wait()
    cache.close()
    assert saved(node).loaded_tokens == 0


def test_buffers_count_once_every_rank_has_every_layer_and_not_for_skipped_blocks(node, connect):
    run, coordinator = Run(64), connect(node)
    run.store(coordinator, ATTENTION)

    def load(ticket, rank, layers):
        memory = run.kv[:, :, :1].reshape(4, 2, 4, 16, 1, 64).copy()
        with connect(node, engine="") as cache:
            own = [kvcairn.Buffer(layer, "split-kv-first", 16) for layer in memory]
            cache.register(ATTENTION, own, rank=rank, ranks=2).load(ticket, [-1, 1, 2, 3], layers).wait()
        return saved(node).loaded_tokens

    with coordinator.match(ATTENTION, run.tokens) as hit:
        wait_for(lambda: saved(node).prompt_tokens)
        parts = [(0, None), (0, None), (1, [0, 1, 2]), (1, [3]), (1, None)]
        assert [load(hit.ticket, *part) for part in parts] == [0, 0, 0, 48, 48]


def test_first_tokens_are_apart_by_source_and_bad_reports_are_refused(node, connect):
    with connect(node) as cache:
        cache.match(HYBRID, [1]).close()
        for report in [(0.1, "cache", 2.0), (0.3, "cache", 1.5), (1, "computed"), (0.01, "engine")]:
            cache.report_first_token(HYBRID, *report)
        for bad in [(1, "hit"), (-1, "cache"), (math.nan, "cache"), (1, "cache", math.inf)]:
            with pytest.raises(ValueError, match="must be"):
                cache.report_first_token(HYBRID, *bad)
        with pytest.raises(ValueError, match="own_tokens"):
            cache.match(HYBRID, [1], own_tokens=-1)
    total = saved(node)
    assert (total.first_token_hit, total.first_token_miss, total.gpu_seconds) == (0.2, 1, 3.5)
    assert metric(node, "first_token_seconds_count", source="engine") == 1


def test_misses_have_their_causes_and_neither_a_tail_nor_the_engines_own_hit_is_one(local_node, connect):
    node = local_node(10 * PAGE_BYTES)
    old, new, cache = Run(128, seed=1), Run(165, seed=2), connect(node)
    old.store(cache, ATTENTION)
    new.store(cache, ATTENTION, 160)
    cache.match(ATTENTION, new.tokens).close()
    cache.match(ATTENTION, old.tokens, own_tokens=128).close()
    cache.match(ATTENTION, old.tokens).close()
    cache.match(ATTENTION, Run(50, seed=3).tokens).close()
    wait_for(lambda: saved(node).misses.get("never_stored"))
    assert saved(node).misses == {"evicted": 1, "never_stored": 1}
    assert metric(node, "misses_total", cause="evicted", model="test/attention") == 1


def test_a_miss_past_the_retention_time_is_expired(local_node, connect):
    node, run = local_node(retention_seconds=3600), Run(64)
    run.store(cache := connect(node), ATTENTION)
    node.storage.purges.retention.usual = 1e-3
    wait_for(lambda: metric(node, "pages") == 0)
    cache.match(ATTENTION, run.tokens).close()
    assert wait_for(lambda: saved(node).misses) == {"expired": 1}


def test_the_window_forgets_and_the_counters_do_not():
    now, registry = [0.0], CollectorRegistry()
    counter = SavingsCounter(registry, lambda: now[0])
    counter.count_tokens("a", "m@1", 100, 60)
    now[0] = 60 * (WINDOW_MINUTES - 1)
    counter.count_tokens("a", "m@2", 10, 1)
    assert [(each.model, each.loaded_tokens) for each in counter.recent()] == [("m", 61)]
    now[0] += 60
    assert [each.loaded_tokens for each in counter.recent()] == [1]
    assert registry.get_sample_value("kvcairn_loaded_tokens_total", {"tenant": "a", "model": "m"}) == 61


def test_a_tenants_models_are_bounded_and_an_idle_one_gives_way():
    now, registry = [0.0], CollectorRegistry()
    counter = SavingsCounter(registry, lambda: now[0])
    for number in range(1000):
        counter.count_miss("a", f"model-{number}", "evicted")
    counter.count_miss("b", "theirs", "evicted")
    misses = {each.model: each.misses["evicted"] for each in counter.recent()}
    assert (len(misses), misses[OTHER_MODELS], misses["theirs"]) == (MAX_MODELS + 2, 1000 - MAX_MODELS, 1)
    now[0] = 60 * WINDOW_MINUTES
    counter.count_miss("a", "next", "evicted")
    scrape = generate_latest(registry).decode()
    assert scrape.count("kvcairn_misses_total{") == MAX_MODELS + 2 and 'model="next"' in scrape


def test_a_rate_is_never_invented_nor_taken_from_a_warm_up_or_a_far_shorter_prefill():
    rate = PrefillRate()
    assert rate.seconds_for(5000) == 0
    rate.note(10, 0.02)
    assert (rate.seconds_for(5000), rate.seconds_for(10)) == (0, 0.02)
    rate.note(2000, 30.0)
    rate.note(2000, 0.2)
    for _ in range(100):
        rate.note(10, 0.02)
    assert rate.seconds_for(5000) == pytest.approx(0.5)


@pytest.mark.parametrize(("own_tokens", "gain"), [(0, 1), (128, 0)])
def test_more_room_is_not_advised_for_what_the_engine_has_itself(local_node, connect, own_tokens, gain):
    node, old = local_node(10 * PAGE_BYTES), Run(128, seed=1)
    old.store(cache := connect(node), ATTENTION)
    Run(160, seed=2).store(cache, ATTENTION)
    cache.match(ATTENTION, old.tokens, own_tokens=own_tokens).close()
    rates = wait_for(lambda: hit_rates([node_state(node.services)]))
    assert (rates[1], rates[4]) == pytest.approx((0, gain), abs=0.05)
