"""A node answers a lookup first, and tells its eviction policy afterwards."""

import pytest

from kvcairn.cluster import cluster
from kvcairn.model.keys import Keys
from kvcairn.protocol import messages as wire
from kvcairn.util.address import Address
from kvcairn_node.config import Config, Eviction, WritePolicy
from kvcairn_node.index.index import Index
from kvcairn_node.index.residency import states
from kvcairn_node.node import Node
from kvcairn_node.server.requests import storing
from kvcairn_node.storage.storage import MAX_BACKLOG, Storage
from tests.support import ATTENTION, PAGE_BYTES, PAGE_TOKENS, Run, wait_for


@pytest.fixture
def quiet(monkeypatch):
    """Neither the clock nor a ping works the backlog off."""
    monkeypatch.setattr(Storage, "keep_time", lambda _: None)
    monkeypatch.setattr(cluster, "PING_SECONDS", 600)


@pytest.fixture
def disk(tmp_path):
    return {"disk": tmp_path, "disk_bytes": 32 << 20}


def stored(cache, pages, seed=0):
    run = Run(pages * PAGE_TOKENS, seed)
    assert run.store(cache, ATTENTION) == len(run.tokens)
    return run.tokens


def test_lookups_pass_it_up_to_a_bound_and_are_all_counted(quiet, node, connect):
    tokens = stored(cache := connect(node), 1)
    hits = [cache.match(ATTENTION, tokens) for _ in range(50)]
    assert MAX_BACKLOG <= len(node.storage._index.backlog) <= MAX_BACKLOG + 1
    with node.storage.locked() as index:
        assert [index.conversations.hits(entry) for entry in index.live(range(1024))] == [50]
    for hit in hits:
        hit.close()


def test_an_open_hit_is_counted_with_no_further_request(node, connect):
    tokens, index = stored(cache := connect(node), 1), node.storage._index
    with cache.match(ATTENTION, tokens):
        wait_for(lambda: index.conversations.hits(*index.live(range(1024))) == 1)


def test_a_store_under_way_evicts_by_a_hit_that_came_meanwhile(quiet, local_node, connect, disk, monkeypatch):
    node = local_node(16 * PAGE_BYTES, policy=Eviction.LRU, **disk)
    oldest, hits, receive = stored(cache := connect(node), 6), [], storing._receive_batch
    entries = node.storage._index.live(range(1024))
    stored(cache, 6, seed=1)

    def after_a_hit(client, write):
        if write.next and not hits:
            hits.append(cache.match(ATTENTION, oldest))
        receive(client, write)

    monkeypatch.setattr(storing, "_receive_batch", after_a_hit)
    stored(cache, 8, seed=2)
    with hits[0], node.storage.locked() as index:
        assert index.residency.evictions["host"] == 4
        assert [index.residency.state[entry] for entry in entries] == [states.BOTH] * 6


def test_a_last_hit_takes_its_sequence_to_the_disk_as_the_node_stops(quiet, local_node, connect, disk):
    anywhere = Address("127.0.0.1", 0)
    config = Config(anywhere, None, 16 << 20, write_policy=WritePolicy.SELECTIVE, hit_threshold=1, **disk)
    with Node(config).start() as node:
        tokens = stored(cache := connect(node), 2)
        assert cache.match(ATTENTION, tokens).length == len(tokens)
    assert Run(len(tokens)).resumes_at(connect(local_node(**disk)), ATTENTION) == len(tokens)


def test_a_hit_that_was_dropped_meanwhile_counts_for_nothing(quiet, node, connect):
    tokens = stored(cache := connect(node), 1)
    with cache.match(ATTENTION, tokens), node.storage.locked(urgent=True) as index:
        (entry,) = index.live(range(1024))
        index.residency.remove(entry, "damaged")
        index.catch_up()
        assert index.conversations.hits(entry) == 0


def test_a_lookup_that_cannot_be_counted_fails_no_other_client(quiet, node, connect, monkeypatch, caplog):
    monkeypatch.setattr(Index, "_learn_from_lookup", lambda *_: 1 / 0)
    connect(node).match(ATTENTION, [1] * PAGE_TOKENS)
    stored(connect(node), 1)
    assert "a lookup was not counted" in caplog.text


def test_a_lookup_may_repeat_keys_that_have_been_evicted(quiet, local_node, connect):
    node = local_node(8 * PAGE_BYTES, policy=Eviction.LRU)
    cache = connect(node)
    chains = [Keys(ATTENTION.info, stored(cache, 2, seed)).chain for seed in range(10)]
    for chain in chains:
        cache._cluster.peers()[0].ask(wire.Match(b"".join(chain + chain[1:]), False, is_use=True), wire.Found)
    with node.storage.locked(urgent=True) as index:
        assert len(index.backlog) == 10
        index.catch_up()
