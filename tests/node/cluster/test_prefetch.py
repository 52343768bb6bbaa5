"""Fetching ahead, from each place where a sequence can be."""

import json
import threading
import urllib.request
from urllib.error import HTTPError

import pytest

from benchmarks.rig import free_port
from kvcairn.cluster import prefetch
from kvcairn.cluster.purging import purge_cluster
from kvcairn.util.address import Address
from tests.client.transfer.test_forms import leave_only_on_disk
from tests.support import ATTENTION, HYBRID, Run, metric, wait_for
from tests.support.clusters import A, B, settle

SPACES = pytest.mark.parametrize("space", [ATTENTION, HYBRID], ids=["attention", "hybrid"])


@pytest.fixture
def machines(local_node, client, monkeypatch, quick_maintenance):
    """Two nodes, each in a zone of its own, and a client in each zone."""
    monkeypatch.setattr("kvcairn_node.cluster.balancing.LINGER_SECONDS", 0)

    def start(credential=None, **settings):
        both = tuple(Address("127.0.0.1", free_port()) for _ in "ab")
        nodes = [
            local_node(listen=at, peers=both, zone=z, **settings) for at, z in zip(both, "ab", strict=True)
        ]
        wait_for(lambda: all(len(node.services.neighbours.answering()) == 1 for node in nodes))
        return nodes, [client(",".join(map(str, both)), zone=z, credential=credential) for z in "ab"]

    return start


def post(node, body):
    request = urllib.request.Request(f"{node.url}/v1/prefetch", json.dumps(body).encode())
    with urllib.request.urlopen(request) as response:
        return response.status, json.load(response)


def loads_from(cache, space, run):
    with cache.match(space, run.tokens) as hit:
        run.check(hit, space)
        return hit.length, hit.ticket.node


@SPACES
def test_from_the_disk_and_that_counts_as_no_lookup(space, local_node, connect, tmp_path):
    node, run = local_node(disk=tmp_path, disk_bytes=32 << 20), Run(100)
    run.store(cache := connect(node), space)
    leave_only_on_disk(node)
    assert cache.prefetch(space, [*run.tokens, 1, 2]).result() == 100
    read = metric(node, "disk_bytes_total", direction="read")
    assert read and not metric(node, "lookups_total")
    assert run.resumes_at(cache, space) == 100 and metric(node, "disk_bytes_total", direction="read") == read
    assert cache.prefetch(space, Run(50, seed=9).tokens).result() == 0
    assert (cache.stats()["prefetches"], cache.stats()["tokens_prefetched"]) == (2, 100)


def test_it_takes_no_more_than_half_of_the_host_tier(local_node, connect, tmp_path):
    node, run = local_node(1 << 20, disk=tmp_path, disk_bytes=32 << 20), Run(640)
    run.store(cache := connect(node), ATTENTION)
    leave_only_on_disk(node)
    assert cache.prefetch(ATTENTION, run.tokens).result() == 15 * 16
    assert run.resumes_at(cache, ATTENTION) == 640


@SPACES
def test_from_another_machine_and_the_next_turn_is_then_local(space, machines, tenants):
    (first, second), (far, near) = machines(A, tenants=tenants)
    run = Run(200)
    assert run.store(far, space, 100) == 100
    assert loads_from(near, space, run) == (100, str(first.address))
    assert near.prefetch(space, run.tokens).result() == 100
    assert loads_from(near, space, run) == (100, str(second.address))
    wait_for(lambda: not metric(first, "pages"))
    run.turn(near, space, 200, expect=100)
    assert loads_from(far, space, run) == (200, str(second.address))


def test_a_prefix_that_others_go_on_from_stays_where_it_is_too(machines):
    (first, second), (far, near) = machines()
    run = Run(160)
    run.store(far, ATTENTION)
    assert near.prefetch(ATTENTION, run.branch(96, 120, seed=2).tokens).result() == 96
    assert (metric(first, "pages"), metric(second, "pages")) == (10, 6)
    with first.storage.locked() as index:
        assert not index.copies.ends


def test_another_tenant_fetches_nothing(machines, client, tenants):
    (first, second), (far, _) = machines(A, tenants=tenants)
    (run := Run(100)).store(far, HYBRID)
    other = client(f"{first.address},{second.address}", zone="b", credential=B)
    assert other.prefetch(HYBRID, run.tokens).result() == 0 == metric(second, "pages")


@SPACES
def test_from_redis_and_a_purge_still_covers_it(space, local_node, connect, redis):
    writer, run = local_node(redis=redis.url), Run(100)
    run.store(connect(writer, engine="faulty"), space)
    settle(writer)
    cache = connect(node := local_node(redis=redis.url))
    assert wait_for(lambda: cache.prefetch(space, run.tokens).result()) == 100
    read = metric(node, "redis_bytes_total", direction="read")
    assert run.resumes_at(cache, space) == 100 and metric(node, "redis_bytes_total", direction="read") == read
    purge_cluster(node.services.cluster, origin="faulty")
    assert run.resumes_at(cache, space) == 0


def test_a_router_names_the_engine_s_zone(machines):
    (first, second), (far, near) = machines()
    (run := Run(100)).store(far, HYBRID)
    order = {"model": "test/hybrid", "tokens": run.tokens}
    assert post(first, order) == (202, {"tokens": 100, "tier": "host", "to": str(first.address)})
    assert post(first, order | {"zone": "b"})[1]["to"] == str(second.address)
    wait_for(lambda: loads_from(near, HYBRID, run) == (100, str(second.address)))
    assert post(first, order | {"tokens": [1]})[1] == {"tokens": 0, "tier": None, "to": None}
    with pytest.raises(HTTPError, match="400"):
        post(first, order | {"zones": "b"})


def test_past_its_limit_and_with_no_cache_it_gives_0(client, monkeypatch):
    monkeypatch.setattr(prefetch, "MAX_WAITING", 3)
    cache, go = client(f"127.0.0.1:{free_port()}", timeout=1), threading.Event()
    monkeypatch.setattr("kvcairn.cache.plan", lambda *given: go.wait() and prefetch.plan(*given))
    *taken, last, refused = (cache.prefetch(HYBRID, [1]) for _ in range(4))
    assert refused.result(0) == 0 and last.cancel() and not cache.prefetch(HYBRID, [1]).done()
    go.set()
    assert [future.result() for future in taken] == [0, 0] and cache.stats()["prefetches_dropped"] == 1


def test_a_fetch_that_hangs_holds_up_neither_close_nor_the_exit(client, monkeypatch):
    cache, go, threads = client(f"127.0.0.1:{free_port()}"), threading.Event(), []
    monkeypatch.setattr(
        "kvcairn.cache.plan", lambda *_: threads.append(threading.current_thread()) or (go.wait(20) and None)
    )
    futures = [cache.prefetch(HYBRID, [1]) for _ in range(3)]
    wait_for(lambda: len(threads) == 2)
    cache.close()
    assert [future.result(0) for future in futures] == [0, 0, 0] and all(each.daemon for each in threads)
    go.set()
    for each in threads:
        each.join()
    assert len(threads) == 2
