"""Discovery, placement and the directory."""

import socket
import threading
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.rig import free_port
from kvcairn.cluster.placement import writable_peers
from kvcairn.protocol import directory_sampling
from tests.support import ATTENTION, HYBRID, Run, metric, wait_for


def wait_until_writable(cache, nodes):
    """A node that is pinged while it starts takes no writes until the next ping."""
    wait_for(lambda: len(writable_peers(cache._cluster.peers())) == nodes)


def requests_for(cache, run, expect):
    before = cache.stats()["lookup_requests"]
    assert run.resumes_at(cache, HYBRID) == expect
    return cache.stats()["lookup_requests"] - before


def test_a_conversation_stays_on_its_node_while_a_shared_prompt_spreads(nodes, client):
    cluster = nodes(3, "--no-rebalance")
    first, second, prompt = client(cluster.address), client(cluster.address), Run(64)
    homes = Counter()
    for seed in range(1, 41):
        run = prompt.branch(64, 200, seed)
        run.turn(first, HYBRID, 100, expect=0)
        home = cluster.holder(second, HYBRID, run)
        run.turn(second, HYBRID, 140, expect=100)
        run.branch(100, 150, seed + 100).store(first, HYBRID)  # The turn, rendered anew.
        run.turn(first, HYBRID, 200, expect=140)
        assert cluster.holder(second, HYBRID, run) == home
        homes[home] += 1
    assert len(homes) == 3
    # The prompt once on each node, and nothing else twice.
    assert cluster.total("pages") == 3 * 4 + 40 * (8 + 3)


def test_a_name_is_followed_as_nodes_come_and_go_and_a_newcomer_moves_nothing(
    node_process, client, monkeypatch
):
    port, hosts, resolve, stuck = (
        free_port(),
        ["127.0.0.1", "127.0.0.2"],
        socket.getaddrinfo,
        threading.Event(),
    )

    def dns(host, *arguments, **options):
        if host != "demo.test":
            return resolve(host, *arguments, **options)
        wait_for(lambda: not stuck.is_set())
        return [entry for address in hosts for entry in resolve(address, *arguments, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", dns)
    old = [node_process(listen=f"{host}:{port}") for host in hosts]
    cache, runs = client(f"demo.test:{port}"), [Run(100, seed) for seed in range(40)]
    for run in runs:
        run.store(cache, HYBRID)
    held = [metric(node, "pages") for node in old]
    newcomer = node_process(listen=f"127.0.0.3:{port}")
    hosts.append("127.0.0.3")
    wait_until_writable(cache, 3)
    assert {run.resumes_at(cache, HYBRID) for run in runs} == {100}
    assert [metric(node, "pages") for node in [*old, newcomer]] == [*held, 0]

    stuck.set()  # A resolver that hangs holds up nothing.
    for seed in range(300):
        assert Run(1, 1000 + seed).store(cache, HYBRID) == 1
    stuck.clear()
    assert 100 < metric(newcomer, "checkpoints") < 200  # More than its share, and less than twice.

    hosts.pop()
    wait_for(lambda: not metric(newcomer, "engines"))


def test_new_conversations_go_to_the_engine_s_zone_and_any_zone_reads_them(node_process, client):
    east, west = node_process("--zone", "east"), node_process("--zone", "west")
    address, runs = f"{east.address},{west.address}", [Run(40, seed) for seed in range(20)]
    writer, reader = client(address, zone="west"), client(address, zone="east")
    for run in runs:
        run.store(writer, HYBRID)
    assert metric(east, "pages") == 0
    assert {run.resumes_at(reader, HYBRID) for run in runs} == {40}
    west.kill()
    assert Run(40, seed=99).store(writer, HYBRID) == 40


@pytest.mark.long
def test_a_lookup_takes_as_many_requests_with_24_nodes_as_with_3(nodes, redis, client):
    counts = {}
    for size in (3, 24):
        cluster = nodes(
            size, "--redis", redis.url, "--no-redis-tier", "--host-memory", "8Mi", "--no-rebalance"
        )
        cache, prompt = client(cluster.address), Run(64, seed=size)
        cluster.settle()
        # Some end within a page of a prompt that all share, and some have no whole page at all.
        runs = {prompt.branch(64, 900, seed): 200 for seed in range(100, 110)}
        runs |= {prompt.branch(64, 90, seed): 70 for seed in range(200, 230)}
        runs |= {Run(20, size * 1000 + seed): 9 for seed in range(30)}
        for run, length in runs.items():
            assert run.store(cache, HYBRID, length) == length
        wait_for(
            lambda cache=cache: all(peer.status and peer.status.listed for peer in cache._cluster.peers())
        )
        counts[size] = [requests_for(cache, run, length) for run, length in runs.items()]
        asked = cluster.total("request_seconds_count", request="match")
        requests_for(cache, next(iter(runs)), 200)
        assert cluster.total("request_seconds_count", request="match") == asked + 1
        for node in cluster:
            node.kill()
    assert counts[24][:10] == counts[3][:10] == [3] * 10  # The directory, the node, and the lease.
    assert max(counts[24]) <= 6


def test_without_its_directory_a_cache_asks_the_nodes_and_then_rebuilds_it(nodes, redis, client):
    cluster = nodes(3, "--redis", redis.url, "--no-redis-tier")
    cache, runs = client(cluster.address), [Run(100, seed) for seed in range(12)]
    cluster.settle()
    for run in runs[:6]:
        run.store(cache, HYBRID)
    redis.client.flushall()
    assert {run.resumes_at(cache, HYBRID) for run in runs[:6]} == {100}
    redis.kill()
    for run in runs[6:]:
        run.store(cache, HYBRID)
    assert min(requests_for(cache, run, 100) for run in runs) >= 4  # All three nodes, and the lease.
    redis.start()
    wait_for(lambda: {requests_for(cache, run, 100) for run in runs} == {3})


def test_a_restarted_node_lists_its_disk_again(nodes, redis, client):
    cluster = nodes(2, "--redis", redis.url, "--no-redis-tier", disks=True)
    cache, run = client(cluster.address), Run(100)
    run.store(cache, ATTENTION)
    cluster.restart(cluster.holder(cache, ATTENTION, run))
    assert run.resumes_at(client(cluster.address), ATTENTION) == 100
    cluster.settle()
    assert run.resumes_at(client(cluster.address), ATTENTION) == 100


@given(st.integers(1, 200_000), st.integers(0, 50_000))
def test_a_lookup_meets_a_listing_within_an_eighth_of_what_is_new(stored, new):
    asked = directory_sampling.pages_to_ask(stored + new)
    assert len(asked) < 256
    assert stored - max(set(asked) & set(directory_sampling.pages_to_list(stored))) <= (new + 32) / 7


def test_a_node_that_returns_empty_gets_at_most_twice_its_share_and_no_store_is_lost(nodes, client):
    cluster, runs = nodes(3, "--host-memory", "4Mi"), (Run(16, seed) for seed in range(1000))
    cache = client(cluster.address)

    def store(count):
        assert [next(runs).store(cache, HYBRID) for _ in range(count)] == [16] * count

    store(200)
    cluster[0].kill()
    store(30)
    cluster.restart(0)
    wait_until_writable(cache, 3)
    store(200)
    assert 200 / 6 < metric(cluster[0], "stores_total", outcome="stored") <= 2 * 200 / 3
