"""What format 1 left on a disk, in Redis and in files opens in this release, whole."""

import gzip
import json

import pytest

import kvcairn
from benchmarks.rig import Redis
from kvcairn.cluster.purging import purge_cluster
from kvcairn.model.keys import Keys
from kvcairn.transfer.arrays import ArrayStore
from kvcairn_cli.common.options import Failure
from kvcairn_cli.replay.offline import replay
from kvcairn_cli.replay.traces import read_trace
from kvcairn_node.config import Eviction
from tests.compatibility import golden, samples
from tests.compatibility.golden import FORMAT_1
from tests.compatibility.record import PURGE
from tests.support import metric, wait_for


@pytest.fixture
def start(local_node, connect, tmp_path):
    (tenants := tmp_path / "tenants.toml").write_text(samples.TENANTS)

    def started(**settings):
        node = local_node(tenants=tenants, **settings)
        return node, connect(node, credential=samples.CREDENTIAL)

    return started


@pytest.fixture
def redis(stack, tmp_path):
    return stack.enter_context(Redis(tmp_path / "redis"))


def check_purge_holds(node, cache):
    """Against an engine that goes on from a hit of that time. What is computed now is cached."""
    assert PURGE in node.storage.purges
    kv, keys = samples.SEQUENCES["attention"][2], Keys(samples.PURGED.info, samples.TOKENS)
    old = ArrayStore(
        samples.PURGED, keys, kv, None, [], [(keys.length, kvcairn.Origin("", "", "", 1.7e9))], True
    )
    assert not cache._queue.submit(old).result()
    assert cache.stats()["stores_dropped_purged"] == 1
    assert cache.store(samples.PURGED, samples.TOKENS, kv).result() == len(samples.TOKENS)


def test_keys_and_proofs_are_derived_as_they_were():
    assert list(golden.digests()) == golden.read(FORMAT_1 / "digests.jsonl")


def test_a_disk_opens_with_its_sequences_objects_pins_and_purges(start, tmp_path):
    (disk := tmp_path / "disk").mkdir()
    for file in FORMAT_1.glob("kvcairn-v1.*.gz"):
        (disk / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    node, cache = start(disk=disk, disk_bytes=1 << 20)
    samples.check_all(cache)
    samples.check(cache, *samples.SCATTERED)
    check_purge_holds(node, cache)
    assert cache.unpin(samples.SEQUENCES["attention"][0], samples.TOKENS)
    assert not metric(node, "errors_total")


def test_redis_opens_with_its_sequences_objects_directory_and_purges(start, redis):
    for name, value in golden.read(FORMAT_1 / "redis.jsonl"):
        redis.client.set(name, value) if isinstance(value, bytes) else redis.client.hset(
            name, mapping=dict(value)
        )
    node, cache = start(redis=redis.url)
    samples.check_all(cache)
    check_purge_holds(node, cache)
    assert not metric(node, "errors_total")


def test_a_newer_format_in_redis_is_named_and_left_alone(start, redis, caplog):
    newer = {b"kvcairn:format": b"2", b"kvcairn:2:h:{%b}" % (b"0" * 48): b"something new"}
    redis.client.mset(newer)
    node, cache = start(redis=redis.url)
    samples.store_all(cache)
    wait_for(lambda: not metric(node, "redis_queue_sequences"))
    assert purge_cluster(node.services.cluster).redis_entries
    assert "also holds format '2', which this release leaves alone" in caplog.text
    assert redis.client.mget(newer) == [*newer.values()]


def test_a_recorded_trace_replays_and_a_newer_one_is_named(tmp_path):
    outcome = replay(read_trace([FORMAT_1 / "trace.jsonl"]), 1 << 20, Eviction.LRU)
    assert (outcome.requests, outcome.input_tokens, outcome.matched_tokens) == (4, 48, 44)
    line = json.loads((FORMAT_1 / "trace.jsonl").read_text().splitlines()[0])
    (tmp_path / "newer").write_text(json.dumps(line | {"format": 2}))
    with pytest.raises(Failure, match=r"line 1: .*format 2.*upgrade"):
        read_trace([tmp_path / "newer"])


def test_a_ticket_is_read():
    ticket = kvcairn.Ticket.from_bytes((FORMAT_1 / "ticket").read_bytes())
    assert (ticket.length, ticket.space) == (len(samples.TOKENS), samples.SEQUENCES["attention"][0].digest)
