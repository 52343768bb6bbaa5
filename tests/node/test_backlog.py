"""A node answers a lookup first, and tells its eviction policy afterwards."""

import pytest

from kvcairn import _protocol as wire
from kvcairn._admin import Rule
from kvcairn_node.config import Eviction
from kvcairn_node.server import session
from kvcairn_node.storage.storage import Storage
from tests.support import ATTENTION, PAGE_BYTES, PAGE_TOKENS, Run, wait_for


@pytest.fixture
def index(node):
    return node.storage._index


@pytest.fixture
def only_for_stores(monkeypatch):
    """Neither a ping, a release nor the clock works the backlog off."""
    monkeypatch.setattr(Storage, "keep_time", lambda _: None)
    for kind in (wire.Ping, wire.Release):
        monkeypatch.setitem(session._MAY_PASS, kind, session._MAY_PASS[wire.Match])


def test_a_store_evicts_by_every_hit_before_it(only_for_stores, local_node, connect):
    node = local_node(8 * PAGE_BYTES, policy=Eviction.LRU)
    cache, runs = connect(node), [Run(3 * PAGE_TOKENS, seed) for seed in range(3)]
    for run in runs[:2]:
        run.store(cache, ATTENTION)
    assert runs[0].resumes_at(cache, ATTENTION) == 3 * PAGE_TOKENS
    assert len(node.storage._index.backlog) == 2  # The lookup and its hit, which the load has passed.
    runs[2].store(cache, ATTENTION)
    assert [run.resumes_at(cache, ATTENTION) // PAGE_TOKENS for run in runs] == [3, 2, 3]


def test_lookups_alone_keep_it_bounded(only_for_stores, node, index, connect):
    cache, run = connect(node), Run(PAGE_TOKENS)
    run.store(cache, ATTENTION)
    for _ in range(100):
        assert run.resumes_at(cache, ATTENTION) == PAGE_TOKENS
    assert 30 <= len(index.backlog) <= 34


def test_a_hit_that_was_purged_meanwhile_counts_for_nothing(only_for_stores, node, index, connect):
    cache, run = connect(node), Run(PAGE_TOKENS)
    run.store(cache, ATTENTION)
    run.resumes_at(cache, ATTENTION)
    (entry,) = index.live(range(1024))
    assert node.storage.purge([Rule(index.now + 1)]) == 1
    node.storage.catch_up()
    assert not index.backlog and index.conversations.hits(entry) == 0


def test_an_open_hit_is_counted_with_no_further_request(node, index, connect):
    cache, run = connect(node), Run(PAGE_TOKENS)
    run.store(cache, ATTENTION)
    (entry,) = index.live(range(1024))
    with cache.match(ATTENTION, run.tokens):
        wait_for(lambda: index.conversations.hits(entry) == 1)
