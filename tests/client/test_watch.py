"""A watch sees stored sequences move and go."""

import threading

import pytest

from kvcairn import watch
from kvcairn.model.keys import Keys
from kvcairn.watch import Whereabouts
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, evict_before_leases, metric, wait_for
from tests.support.clusters import cli

SPACES = pytest.mark.parametrize("space", [ATTENTION, HYBRID], ids=["attention", "hybrid"])


class Watcher:
    def __init__(self, cache):
        self.cache, self.now, self.faults = cache, {}, []
        self.watch = cache.watch(self._on_change)

    def _on_change(self, label, before, now):
        if self.now.get(label, Whereabouts()) != before or before == now:
            self.faults.append((label, before, now))
        self.now = {each: where for each, where in (self.now | {label: now}).items() if where.tokens}

    def store(self, label, run, space, length=None):
        assert run.store(self.cache, space, length)
        self.watch.add(Keys(space.info, run.tokens[:length]), label)

    def sees(self, **expected):
        wait_for(lambda: {label: where[:2] for label, where in self.now.items()} == expected)
        assert not self.faults


@pytest.fixture
def watcher(stack, monkeypatch):
    monkeypatch.setattr(watch, "ROUND_SECONDS", 0.02)

    def start(cache):
        one = Watcher(cache)
        stack.callback(one.watch.close)
        return one

    return start


@SPACES
def test_a_turn_stands_for_the_one_before_and_being_watched_keeps_nothing_from_eviction(
    local_node, connect, watcher, space
):
    node, run = local_node(40 * PAGE_BYTES, policy="lru"), Run(200)
    one = watcher(connect(node))
    one.store("first", run, space, 100)
    one.sees(first=(100, "host"))
    one.store("second", run, space)
    one.sees(second=(200, "host"))
    assert one.now["second"].is_on_this_host
    for seed in range(1, 9):
        Run(200, seed).store(one.cache, space)
    one.sees()
    assert run.resumes_at(one.cache, space) == 0
    assert metric(node, "lookups_total") <= 1


def test_an_eviction_in_the_middle_of_a_lookup_does_not_end_the_watch(node, connect, watcher):
    one = watcher(connect(node))
    evict_before_leases(node, 1)
    one.store("run", Run(16 * 12), ATTENTION)
    one.sees(run=(176, "host"))


def test_what_an_eviction_leaves_is_still_watched(local_node, connect, watcher):
    node, run = local_node(20 * PAGE_BYTES, policy="lru"), Run(16 * 12)
    one = watcher(connect(node, shared_memory=False))
    one.store("run", run, ATTENTION)
    one.sees(run=(192, "host"))
    assert not one.now["run"].is_on_this_host
    Run(16 * 12, 1).store(one.cache, ATTENTION)
    wait_for(lambda: one.now["run"].tokens < 192)
    left = run.resumes_at(one.cache, ATTENTION)
    assert 0 < left < 192
    one.sees(run=(left, "host"))
    cli("purge", "--all", "--cache", node.address)
    one.sees()


@SPACES
def test_a_sequence_goes_with_its_node_and_comes_back_from_the_disk(nodes, client, watcher, space):
    cluster, run = nodes(1, disks=True), Run(100)
    one = watcher(client(cluster.address))
    one.store("run", run, space)
    one.sees(run=(100, "host"))
    cluster[0].stop()
    one.sees()
    cluster.restart(0)
    one.sees(run=(100, "disk"))
    assert run.resumes_at(one.cache, space) == 100
    one.sees(run=(100, "host"))


def test_a_sequence_is_followed_through_a_hand_over(nodes, client, watcher):
    cluster, run = nodes(2, "--no-rebalance"), Run(100)
    one = watcher(client(cluster.address))
    one.store("run", run, HYBRID)
    one.sees(run=(100, "host"))
    home = cluster.holder(one.cache, HYBRID, run)
    cluster[home].stop()
    (watched,) = one.watch._watched.values()
    wait_for(lambda: watched.node and str(watched.node.address) == cluster.addresses[1 - home])
    one.sees(run=(100, "host"))
    cluster[1 - home].stop()
    one.sees()


def test_what_only_redis_has_is_there_until_redis_loses_it(nodes, redis, client, watcher):
    cluster, run = nodes(1, "--redis", redis.url), Run(100)
    one = watcher(client(cluster.address))
    cluster.settle()
    one.store("run", run, HYBRID)
    cluster.settle()
    cluster.restart(0)
    one.sees(run=(100, "redis"))
    redis.client.flushall()
    one.sees()


def test_past_its_limit_a_watch_reports_the_oldest_as_gone(node, connect, watcher, monkeypatch):
    monkeypatch.setattr(watch, "MAX_TOKENS", 250)
    one = watcher(connect(node))
    for seed, label in enumerate("abc"):
        one.store(label, Run(100, seed), ATTENTION)
        wait_for(lambda label=label: label in one.now)
    one.sees(b=(100, "host"), c=(100, "host"))
    one.watch.clear()
    one.sees()
    one.watch.close()
    assert "kvcairn-poll" not in [thread.name for thread in threading.enumerate()]


def test_what_waits_for_a_slow_watch_is_bounded_in_tokens(node, connect, stack, monkeypatch):
    monkeypatch.setattr(watch, "MAX_TOKENS", 250)
    cache, seen, go_on = connect(node), [], threading.Event()
    slow = cache.watch(lambda label, _, now: (now.tokens and seen.append(label), go_on.wait(30)))
    stack.callback(slow.close)

    def add(seed):
        run = Run(100, seed)
        assert run.store(cache, ATTENTION)
        slow.add(Keys(ATTENTION.info, run.tokens), seed)

    add(0)
    wait_for(lambda: seen)
    for seed in range(1, 6):
        add(seed)
    go_on.set()
    wait_for(lambda: 2 in seen)
    add(6)
    wait_for(lambda: 6 in seen)
    assert seen == [0, 1, 2, 6]
