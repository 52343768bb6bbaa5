from concurrent.futures import ThreadPoolExecutor

import msgspec
import numpy as np
import pytest

import kvcairn
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.tiers.redis.entries import CHUNK_BYTES
from kvcairn_node.tiers.redis.link import RedisLink
from kvcairn_node.tiers.redis.packing import ChunkPacker
from kvcairn_node.tiers.redis.tier import MAX_VERSIONS, RedisTier
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, metric, same, wait_for
from tests.support.clusters import cli, replace, settle
from tests.support.redis_servers import sharded


def chunks(redis):
    return redis.client.keys("kvcairn:1:c:*")


@pytest.fixture
def only_in_redis(nodes, redis, client):
    """Stores runs, and then starts their node again, empty."""

    def store(*stores, flags=()):
        cluster = nodes(1, "--redis", redis.url, *flags)
        cache = client(cluster.address)
        for run, space, length in stores:
            assert run.store(cache, space, length) == length
        cluster.settle()
        cluster.restart(0)
        cluster.settle()
        return cluster, client(cluster.address)

    return store


@pytest.mark.parametrize("space", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
def test_any_length_resumes_from_redis_and_its_next_turn_comes_home(only_in_redis, space):
    runs = {Run(700, seed=length): length for length in (5, 31, 32, 33, 150)}
    cluster, cache = only_in_redis(*((run, space, length) for run, length in runs.items()))
    for run, length in runs.items():
        assert run.resumes_at(cache, space) == length
    assert cluster.total("pages") == 0
    with cache.match(space, run.tokens) as before:
        run.turn(cache, space, 700, expect=150)
    with cache.match(space, run.tokens) as after:
        assert after.origins[0] == (144, before.origins[0][1])
    wait_for(lambda: cluster.total("hit_tokens_total", tier="host") == 700)


def test_no_value_is_large_however_large_a_state_is(nodes, redis, client):
    cluster, run = nodes(1, "--redis", redis.url), Run(20)
    cache, state = client(cluster.address), {"large": Run(3000).kv}
    cache.store(HYBRID, run.tokens, run.kv, state).result()
    cluster.settle()
    assert max(map(redis.client.strlen, chunks(redis))) == CHUNK_BYTES < state["large"].nbytes / 20
    cluster.restart(0)
    with client(cluster.address).match(HYBRID, run.tokens) as hit:
        assert same(hit.load()[1]["large"], state["large"])


@pytest.mark.parametrize("space", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
def test_whichever_key_redis_evicts_a_hit_is_exact_and_only_shorter(only_in_redis, redis, space):
    run, lengths = Run(100), set()
    _, cache = only_in_redis((run, space, 37), (run, space, 85))
    for key in set(redis.client.keys()) - {b"kvcairn:1:epoch"}:
        saved = redis.client.dump(key)
        redis.client.delete(key)
        lengths.add(run.resumes_at(cache, space))
        redis.client.restore(key, 0, saved, replace=True)
    assert lengths == ({0, 37, 85} if space is HYBRID else {0, 16, 37, 48, 64, 80, 85})
    redis.client.delete("kvcairn:1:epoch")
    assert run.resumes_at(cache, space) == 85


@pytest.mark.parametrize("harm", ["evict", "flip", "cut"])
def test_a_chunk_that_goes_bad_after_the_match_fails_the_load_once(only_in_redis, redis, harm):
    run = Run(16)
    _, cache = only_in_redis((run, ATTENTION, 16))
    (chunk,) = chunks(redis)
    with cache.match(ATTENTION, run.tokens) as hit:
        value = redis.client.getdel(chunk)
        if harm != "evict":
            redis.client.set(chunk, value[:-1] if harm == "cut" else bytes([value[0] ^ 1]) + value[1:])
        with pytest.raises(kvcairn.LoadFailed):
            hit.load()
    assert run.resumes_at(cache, ATTENTION) == 0


def test_an_entry_of_the_wrong_size_is_dropped_and_not_waited_for(only_in_redis, redis):
    run = Run(16)
    _, cache = only_in_redis((run, ATTENTION, 16))
    (link := RedisLink.open(redis.url, None, None, metrics := NodeMetrics())).keep_connected()
    tier = RedisTier(link, Purges(), metrics)
    (page,) = tier._versions([bytes.fromhex(chunks(redis)[0].decode().partition("{")[2][:48])])
    tier._write_headers([page._replace(header=msgspec.structs.replace(page.header, size=100))])
    with cache.match(ATTENTION, run.tokens) as hit, pytest.raises(kvcairn.LoadFailed, match="has 100 bytes"):
        hit.load()
    assert run.resumes_at(cache, ATTENTION) == 0


def test_a_later_turn_writes_again_the_ancestors_that_redis_lost(nodes, redis, client):
    cluster, run = nodes(1, "--redis", redis.url), Run(200)
    cache = client(cluster.address)
    run.store(cache, HYBRID, 100)
    cluster.settle()
    redis.client.delete(*chunks(redis)[:3])
    run.turn(cache, HYBRID, 200, expect=100)
    cluster.settle()
    cluster.restart(0)
    assert run.resumes_at(client(cluster.address), HYBRID) == 200


def test_a_hit_puts_a_sequence_back_into_an_emptied_redis(nodes, redis, client):
    cluster, run = nodes(1, "--redis", redis.url), Run(40)
    cache = client(cluster.address)
    run.store(cache, HYBRID)
    cluster.settle()
    redis.client.flushall()
    wait_for(lambda: run.resumes_at(cache, HYBRID) and len(chunks(redis)) == 3)


def test_histories_stay_apart_in_redis_and_their_number_is_bounded(only_in_redis, redis):
    tokens = Run(80).tokens
    runs = [Run(80, seed, tokens) for seed in range(MAX_VERSIONS + 5)]
    _, cache = only_in_redis(*((run, HYBRID, 40 + number) for number, run in enumerate(runs)))
    for length in (50, 60):
        with cache.match(HYBRID, tokens[:length]) as hit:
            assert hit.length == length
            runs[length - 40].check(hit, HYBRID)
    versions = [
        [f for f in redis.client.hkeys(key) if not f.startswith(b"length")]
        for key in redis.client.keys("*:h:*")
    ]
    assert max(map(len, versions)) == MAX_VERSIONS


@pytest.mark.parametrize(
    ("policy", "expected"), [("write-through-selective", [111, 0, 0]), ("write-back", [111, 37, 0])]
)
def test_redis_follows_the_write_policy(nodes, redis, client, policy, expected):
    cluster = nodes(1, "--redis", redis.url, "--write-policy", policy, "--host-memory", 12 * PAGE_BYTES)
    cache, hot, cold, last = client(cluster.address), Run(111), Run(37, seed=1), Run(170, seed=2)
    cluster.settle()
    for turn in range(3):
        hot.turn(cache, HYBRID, 37 * (turn + 1), expect=37 * turn)
    cluster.settle()
    assert bool(chunks(redis)) == (policy != "write-back")
    assert [run.store(cache, HYBRID) for run in (cold, last)] == [37, 170]
    cluster.settle()
    cluster.restart(0)
    assert [run.resumes_at(client(cluster.address), HYBRID) for run in (hot, cold, last)] == expected


def test_what_is_stored_while_redis_is_down_follows_when_it_returns_also_from_disk(nodes, redis, client):
    cluster, run = nodes(1, "--redis", redis.url, "--host-memory", "1Mi", disks=True), Run(2000)
    redis.kill()
    assert run.store(client(cluster.address), HYBRID) == 2000
    redis.start()
    cluster.settle()
    other = nodes(1, "--redis", redis.url, "--host-memory", "1Mi")
    assert run.resumes_at(client(other.address), HYBRID) == 2000


def test_a_full_redis_that_will_not_evict_harms_no_store(nodes, redis, client):
    cluster = nodes(1, "--redis", redis.url)
    redis.client.config_set("maxmemory-policy", "noeviction", "maxmemory", "3mb")
    cache, runs = client(cluster.address), [Run(400, seed) for seed in range(8)]
    assert (
        {run.store(cache, HYBRID) for run in runs} == {run.resumes_at(cache, HYBRID) for run in runs} == {400}
    )
    wait_for(
        lambda: cluster.total("errors_total", kind="redis") and not cluster.total("redis_queue_sequences")
    )


def test_a_redis_cluster_with_tls_and_a_password_that_rotates(nodes, client, stack, tls, tmp_path):
    shards, password = sharded(stack, tmp_path, password="one", tls=tls), tmp_path / "password"
    password.write_text("one\n")
    cluster = nodes(
        2, "--redis", shards[0].url, "--redis-password-file", password, "--ca-file", tls / "ca.pem"
    )
    cluster.settle()
    cache, before, after = client(cluster.address), Run(300), Run(300, seed=1)
    before.store(cache, HYBRID)
    cluster.settle()
    for shard in shards:
        shard.client.config_set("requirepass", "two")
        shard.client.client_kill_filter(_type="normal", skipme=True)
    replace(password, "two")
    after.store(cache, HYBRID)
    cluster.settle()
    assert all(map(chunks, shards))
    for number in range(2):
        cluster.restart(number)
    assert [run.resumes_at(client(cluster.address), HYBRID) for run in (before, after)] == [300, 300]
    assert cli("purge", "--all", "--cache", cluster.address, "--json")["redis_entries"] == 2 * 19
    assert not any(map(chunks, shards))
    assert metric(cluster[0], "redis_up")


def test_a_burst_of_lookups_is_no_outage_of_redis(redis, monkeypatch):
    def burst():
        link = RedisLink.open(redis.url, None, None, NodeMetrics())
        link.keep_connected()
        with ThreadPoolExecutor(120) as threads:
            calls = [threads.submit(link.run, [("BLPOP", "gate", 0)]) for _ in range(120)]
            wait_for(lambda: redis.client.info()["blocked_clients"] + sum(c.done() for c in calls) == 120)
            redis.client.rpush("gate", *range(120))
        redis.client.delete("gate")
        return sum(bool(call.exception()) for call in calls), link.up

    monkeypatch.setattr(
        RedisLink, "_connect", lambda link, kind, _, real=RedisLink._connect: real(link, kind, 60)
    )
    assert burst() == (0, True)
    monkeypatch.setattr("kvcairn_node.tiers.redis.clients.MAX_CONNECTIONS", 110)
    assert burst() == (10, True)


@pytest.mark.parametrize(("is_slow", "compression"), [(True, True), (True, False), (False, True)])
def test_objects_are_compressed_only_on_a_slow_link_and_any_node_reads_them(
    local_node, connect, redis, monkeypatch, is_slow, compression
):
    monkeypatch.setattr(f"{ChunkPacker.__module__}.SLOW_BYTES_PER_SECOND", 1e15 if is_slow else 1)
    writer, reader = local_node(redis=redis.url, compression=compression), local_node(redis=redis.url)
    random = np.random.default_rng(0)
    numbers = (random.standard_normal(300_001, np.float32).view(np.uint32) >> 16).astype(np.uint16)
    values = {"first": random.bytes(1 << 21), "mixed": numbers.tobytes() + random.bytes(CHUNK_BYTES * 2)}
    for key, value in values.items():
        assert connect(writer).objects("things").put([key], [value]) == [True]
        settle(writer)
    sizes = {name: redis.client.strlen(name) for name in chunks(redis)}
    assert (sum(sizes.values()) < sum(map(len, values.values())) - 150_000) == (is_slow and compression)
    objects = connect(reader).objects("things")
    assert objects.get(list(values)) == list(values.values())
    for name in (name for name in sizes if name.endswith(b":0")):
        redis.client.set(name, redis.client.get(name)[:-1])
    assert objects.get(list(values)) == [None, None] and not chunks(redis)
