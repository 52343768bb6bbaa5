"""The S3 tier, on a real server. It is one file, so that the server starts once for each worker."""

import gc
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvcairn
from kvcairn.cluster.purging import purge_cluster
from kvcairn.protocol.admin_messages import Rule
from kvcairn_cli.common.options import Failure
from kvcairn_cli.servers.s3_options import s3_config
from kvcairn_node.config import OnStop, S3Config, WritePolicy
from kvcairn_node.server.state import node_state
from kvcairn_node.tiers.s3 import segments
from kvcairn_node.tiers.s3.tier import S3Tier
from tests.support import ATTENTION, HYBRID, Run, empty_buffers, metric, same, wait_for
from tests.support.clusters import ADMIN, A, B, cli, replace, settle, tenants_file
from tests.support.s3_servers import BUCKET, ENVIRONMENT, REGION, FaultyS3, running_s3

S3 = "kvcairn_node.tiers.s3"
long = pytest.mark.long


@pytest.fixture(scope="session")
def s3_client(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        with running_s3(tmp_path_factory.mktemp("s3")) as client:
            yield client


@pytest.fixture
def s3(s3_client, monkeypatch, quick_maintenance):
    monkeypatch.setattr(f"{S3}.bucket.PAUSE_SECONDS", 0.3)
    monkeypatch.setattr(f"{S3}.reading.PART_SECONDS", 30)
    monkeypatch.setattr(f"{S3}.upkeep.WHOLE_SECONDS", 3600)  # So that no sweep comes before a purge's own.
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with FaultyS3(s3_client) as relay:
        yield relay


@pytest.fixture
def s3_node(s3, local_node):
    """A new node, which has nothing but what is in the bucket."""

    def start(size=64 << 20, **settings):
        node = local_node(s3=s3.config(size), **settings)
        wait_for(lambda: tier_of(node).is_writable and node.services.shared_tier)
        return node

    return start


def tier_of(node):
    return S3Tier.within(node.services.shared.tier)


def copied(node):
    wait_for(lambda: not node_state(node.services).s3.queued)


def count(s3, kind):
    return sum(own == kind and "segments" in path for own, path in s3.requests)


def falls_back(run, cache, space):
    """Whether an engine is left to compute it all, by a miss or by a load that fails."""
    try:
        return run.resumes_at(cache, space) == 0
    except kvcairn.LoadFailed:
        return True


@pytest.mark.parametrize("space", [ATTENTION, HYBRID])
def test_each_turn_is_one_object_and_a_lookup_asks_s3_nothing(s3, s3_node, connect, space):
    run, writer, reader = Run(301), s3_node(), s3_node()
    cache = connect(writer)
    for length, before in ((101, 0), (301, 101)):
        run.turn(cache, space, length, expect=before)
        copied(writer)
    assert len(s3.objects()) == count(s3, "put") == 2
    wait_for(lambda: tier_of(reader).catalog.used == sum(s3.objects().values()))
    gets = count(s3, "get")
    with connect(reader).match(space, run.tokens) as hit:
        assert (hit.length, count(s3, "get")) == (301, gets)
        run.check(hit, space)
    assert count(s3, "get") - gets == 3  # The pages of each turn, and the checkpoint.
    wait_for(lambda: metric(reader, "hit_tokens_total", tier="s3") == 301)
    assert all(len(entry.header.content_hash) == 16 for entry in tier_of(reader).scan())


def test_a_long_sequence_is_cut_into_segments_and_read_with_several_gets_in_flight(
    s3, s3_node, connect, monkeypatch
):
    monkeypatch.setattr(f"{S3}.segments.SEGMENT_BYTES", 200_000)
    monkeypatch.setattr(f"{S3}.reading.PART_BYTES", 20_000)  # Less than a page.
    run, writer = Run(320), s3_node()
    run.store(connect(writer), ATTENTION)
    copied(writer)
    assert len(s3.objects()) == 4
    cache, together = connect(s3_node()), threading.Barrier(4)

    def four_at_a_time(kind, path):
        if kind == "get" and "segments" in path:
            together.wait(20)

    s3.fault = four_at_a_time
    buffers, memory = empty_buffers(cache, 20)
    with cache.match(ATTENTION, run.tokens) as hit:
        buffers.load(hit.ticket, range(20)).wait()
    assert same(memory, run.kv)


@pytest.mark.parametrize("compression", [True, False])
def test_real_numbers_take_less_room_and_come_back_the_same(s3, s3_node, connect, compression):
    run, writer = Run(160), s3_node(compression=compression)
    numbers = np.random.default_rng(0).standard_normal(run.kv.shape, np.float32)
    run.kv = (numbers.view(np.uint32) >> 16).astype(np.uint16).view(np.float16)  # As bfloat16.
    run.store(connect(writer), ATTENTION)
    copied(writer)
    assert (sum(s3.objects().values()) < 0.8 * run.kv.nbytes) == compression
    assert run.resumes_at(connect(s3_node(compression=not compression)), ATTENTION) == 160


@pytest.mark.parametrize("where", ["table", "page", "compressed", "end", "all"])
def test_a_damaged_or_lost_segment_is_a_miss_and_is_removed(s3, s3_node, connect, where):
    run, writer = Run(101), s3_node()
    if where == "compressed":
        run.kv[...] = np.arange(64)
    run.store(connect(writer), HYBRID)
    copied(writer)
    (key,) = s3.objects()
    reader = s3_node() if where == "all" else None
    data, table = bytearray(s3.get(key)), int(key.rpartition("-")[2])
    data[50 if where == "table" else table + 100] ^= where != "end"
    s3.delete(key) if where == "all" else s3.put(key, data[:-1] if where == "end" else data)
    cache = connect(reader or s3_node())
    assert falls_back(run, cache, HYBRID)
    wait_for(lambda: not s3.objects())
    wait_for(lambda: run.resumes_at(cache, HYBRID) == 0)


def test_readers_take_turns_once_their_entries_fill_the_room(s3, s3_node, connect, monkeypatch):
    run, writer = Run(64), s3_node()
    run.store(connect(writer), ATTENTION)
    copied(writer)
    cache, begun, go = connect(s3_node(), timeout=30), threading.Event(), threading.Event()
    monkeypatch.setattr(f"{S3}.reading.ROOM_BYTES", 200_000)
    s3.fault = lambda kind, _: kind == "get" and not begun.is_set() and (begun.set() or go.wait(20))
    with ThreadPoolExecutor(1) as thread, monkeypatch.context() as impatient:
        first = thread.submit(run.resumes_at, cache, ATTENTION)
        begun.wait(20)
        impatient.setattr("kvcairn.protocol.messages.NODE_WAIT_SECONDS", 0.05)
        try:
            with pytest.raises(kvcairn.LoadFailed, match="busy with other reads"):
                run.resumes_at(cache, ATTENTION)
        finally:
            go.set()
    assert first.result() == run.resumes_at(cache, ATTENTION) == 64


def test_a_purge_holds_with_new_nodes_no_disk_and_no_redis_and_a_restored_bucket(
    s3, s3_node, local_node, connect
):
    run, kept, node = Run(301), Run(101, seed=1), s3_node()
    bad, good = connect(node, engine="bad"), connect(node, engine="good")
    for cache, length, before in ((good, 96, 0), (bad, 200, 96), (good, 301, 200)):
        run.turn(cache, ATTENTION, length, expect=before)
        copied(node)
    kept.store(good, HYBRID)
    copied(node)
    backup = {key: s3.get(key) for key in s3.objects()}
    outcome = purge_cluster(good._cluster, origin="bad")
    assert (outcome.warnings, outcome.redis_entries, len(s3.objects())) == ({}, 14, 2)
    node.close()
    for key, data in backup.items():
        s3.put(key, data)
    s3.fail("deny", "delete")  # So that only the rule keeps it from being served.
    later = local_node(s3=s3.config())
    wait_for(lambda: tier_of(later).upkeep.is_complete)
    cache = connect(later)
    assert (run.resumes_at(cache, ATTENTION), kept.resumes_at(cache, HYBRID)) == (96, 101)
    s3.heal()
    wait_for(lambda: len(s3.objects()) == 2)


def test_a_purge_counts_what_another_node_has_deleted_first(s3, s3_node, connect):
    Run(101).store(cache := connect(node := s3_node()), HYBRID)
    copied(node)
    for key in s3.objects():
        s3.delete(key)
    assert purge_cluster(cache._cluster).redis_entries == 7


def test_a_purge_while_s3_is_gone_says_so_and_is_finished_later(s3, s3_node, connect):
    run, node = Run(101), s3_node()
    run.store(cache := connect(node), HYBRID)
    copied(node)
    s3.fail("gone")
    assert "S3 will be swept when it answers again" in "".join(
        purge_cluster(cache._cluster).warnings.values()
    )
    s3.heal()
    wait_for(lambda: s3.objects("rules") and not s3.objects())
    again = Run(101, seed=1, tokens=run.tokens)  # What is computed after the purge is not covered by it.
    again.store(cache, HYBRID)
    wait_for(s3.objects)
    assert again.resumes_at(connect(s3_node()), HYBRID) == 101


def test_rules_are_merged_and_written_again_and_a_damaged_one_stops_all_reading(
    s3, s3_node, connect, monkeypatch
):
    monkeypatch.setattr(f"{S3}.rules.MOST_OBJECTS", 3)
    node, rules = s3_node(), [Rule(1.0, model=f"model-{n}", order=n + 2) for n in range(7)]
    for rule in rules:
        node.services.purging.drop([rule])
        tier_of(node).share_rules()
    assert len(s3.objects("rules")) <= 3
    for key in s3.objects("rules"):
        s3.delete(key)
    tier_of(node).share_rules()
    assert set(s3_node().storage.purges.all()) == set(rules)
    s3.put(f"{s3.prefix}/1/rules/damaged", b"1234[]")
    wait_for(lambda: "rules/damaged is damaged" in tier_of(node).error and not tier_of(node).is_up)


@pytest.mark.parametrize("is_gone_at_start", [False, True])
def test_a_new_tenant_with_an_old_name_gets_nothing_from_s3(
    s3, s3_node, local_node, connect, tenants, monkeypatch, is_gone_at_start
):
    monkeypatch.setattr(f"{S3}.upkeep.WHOLE_SECONDS", 0.2)
    run, node = Run(101), s3_node(tenants=tenants)
    run.store(connect(node, credential=A), HYBRID)
    copied(node)
    tier_of(node).share_rules()
    node.close()
    node = s3_node(tenants=tenants)
    assert [run.resumes_at(connect(node, credential=own), HYBRID) for own in (A, B)] == [101, 0]
    node.close()
    replace(tenants, f'[admin]\ncredentials = ["{ADMIN}"]\n')
    s3.fail("gone" if is_gone_at_start else None)
    node = local_node(s3=s3.config(), tenants=tenants)
    s3.heal()
    wait_for(lambda: node.storage.purges.latest("departure", "a"))
    tier_of(node).share_rules()
    node.close()
    replace(tenants, tenants_file(a=[other := "credential-of-another-a"]))
    assert run.resumes_at(connect(s3_node(tenants=tenants), credential=other), HYBRID) == 0
    wait_for(lambda: not s3.objects())


def test_what_is_past_its_retention_is_not_found_and_is_deleted(s3, s3_node, connect, monkeypatch):
    monkeypatch.setattr(f"{S3}.upkeep.WHOLE_SECONDS", 0.1)
    run, writer = Run(101), s3_node()
    run.store(connect(writer), HYBRID)
    copied(writer)
    cache = connect(reader := s3_node(retention_seconds=3600))
    assert run.resumes_at(cache, HYBRID) == 101
    s3.fail("deny", "delete")
    reader.storage.purges.retention._clock = lambda: time.time() + 3601
    assert run.resumes_at(cache, HYBRID) == 0
    s3.heal()
    wait_for(lambda: not s3.objects())


def test_it_keeps_to_its_size_and_spares_a_live_conversation_and_a_smaller_tenant(
    s3, s3_node, connect, tenants
):
    size, small, live, huge = 1500_000, Run(64, seed=1), Run(200, seed=2), Run(1000, seed=3)
    node, others = s3_node(size, tenants=tenants), [Run(96, seed=10 + n) for n in range(10)]
    a, b = (connect(node, credential=own) for own in (A, B))
    small.store(b, ATTENTION)
    for turn, other in enumerate(others):
        other.store(a, ATTENTION)
        live.turn(a, ATTENTION, 16 * (turn + 1), expect=16 * turn)
        copied(node)
        assert sum(s3.objects().values()) <= size
    later = s3_node(size, tenants=tenants)
    found = [run.resumes_at(connect(later, credential=A), ATTENTION) for run in (live, others[0], others[-1])]
    assert found == [160, 0, 96]
    huge.store(a, ATTENTION)
    copied(node)
    assert sum(s3.objects().values()) <= size
    assert small.resumes_at(connect(s3_node(size, tenants=tenants), credential=B), ATTENTION) == 64


def test_listings_in_pages_are_read_to_their_end(s3, s3_node, connect):
    runs, writer = [Run(20, seed) for seed in range(5)], s3_node()
    for run in runs:
        run.store(cache := connect(writer), HYBRID)
    copied(writer)
    s3.page_size = 2
    cache = connect(s3_node())
    assert [run.resumes_at(cache, HYBRID) for run in runs] == [20] * 5
    assert any("continuation-token" in path for _, path in s3.requests)
    purge_cluster(cache._cluster)
    assert not s3.objects()


def test_a_segment_that_a_wrong_clock_has_misnamed_is_found(s3, s3_node, connect, monkeypatch):
    monkeypatch.setattr(f"{S3}.upkeep.WHOLE_SECONDS", 0.2)
    new_name = segments.new_name
    monkeypatch.setattr(segments, "new_name", lambda seconds: new_name(seconds - 86400))
    run, cache = Run(101), connect(s3_node())
    run.store(connect(s3_node()), HYBRID)
    wait_for(lambda: run.resumes_at(cache, HYBRID) == 101)


@pytest.mark.parametrize(
    "fault", ["hang", "throttle", "gone", *(pytest.param(f, marks=long) for f in ("deny", "nonsense", "cut"))]
)
def test_a_sick_s3_makes_misses_and_nothing_worse(s3, s3_node, connect, monkeypatch, caplog, fault):
    old, new, writer = Run(101), Run(101, seed=1), s3_node()
    old.store(connect(writer), HYBRID)
    copied(writer)
    cache = connect(node := s3_node())
    with monkeypatch.context() as patch:
        patch.setattr(f"{S3}.reading.PART_SECONDS", 0.2)
        patch.setattr(f"{S3}.bucket.PAUSE_SECONDS", 3600)
        s3.fail(fault, "get")
        assert falls_back(old, cache, HYBRID)
        assert old.resumes_at(cache, HYBRID) == 0  # The next engine does not wait for it.
        s3.fail(fault)
        assert new.store(cache, HYBRID) == new.resumes_at(cache, HYBRID) == 101
    if fault != "nonsense":  # That looks like one object of the wrong size.
        assert metric(node, "errors_total", kind="s3") and not metric(node, "s3_up")
        assert node_state(node.services).s3.error.startswith("cannot ")
    s3.heal()
    s3.released.set()
    tier = tier_of(node)
    tier._reading._until = tier._writing._until = tier._following._until = 0
    if fault != "nonsense":  # There it was told that its write had worked.
        wait_for(lambda: len(s3.objects()) == 2)
        wait_for(lambda: old.resumes_at(cache, HYBRID) == 101)
    assert "Traceback" not in caplog.text


def test_a_node_starts_and_serves_while_s3_hangs(s3, local_node, connect, monkeypatch):
    monkeypatch.setattr("kvcairn_node.maintenance.S3_START_SECONDS", 0.1)
    s3.fail("hang")
    run, node = Run(101), local_node(s3=s3.config())
    assert run.store(cache := connect(node), HYBRID) == run.resumes_at(cache, HYBRID) == 101
    assert node_state(node.services).s3.error == "it has not answered lately"
    s3.heal()
    s3.released.set()
    wait_for(s3.objects)


def test_a_bucket_that_takes_no_writes_is_still_read_and_gets_them_later(s3, s3_node, connect):
    old, new, writer = Run(101), Run(101, seed=1), s3_node()
    old.store(connect(writer), HYBRID)
    copied(writer)
    cache = connect(node := s3_node())
    s3.fail("throttle", "put")
    new.store(cache, HYBRID)
    wait_for(lambda: "SlowDown" in tier_of(node).error)
    assert old.resumes_at(cache, HYBRID) == 101
    s3.heal()
    wait_for(lambda: len(s3.objects()) == 2)


def test_beside_redis_each_covers_for_the_other_and_a_purge_empties_both(s3, s3_node, connect, redis):
    run, writer, reader = Run(101), s3_node(redis=redis.url), s3_node(redis=redis.url)
    run.store(connect(writer), HYBRID)
    settle(writer)
    wait_for(lambda: tier_of(reader).catalog.used)
    cache = connect(reader)

    def is_read_from(tier):
        with cache.match(HYBRID, run.tokens, request_id=tier) as hit:
            run.check(hit, HYBRID)
            return hit.length == 101 and metric(reader, "hit_tokens_total", tier=tier)

    s3.fail("gone")
    wait_for(lambda: is_read_from("redis"))
    s3.heal()
    wait_for(lambda: tier_of(reader).is_up)
    redis.client.delete(sorted(redis.client.keys("kvcairn:1:c:*"))[3])  # One entry must now come from S3.
    read = metric(reader, "redis_bytes_total", direction="read")
    wait_for(lambda: is_read_from("s3"))
    assert metric(reader, "redis_bytes_total", direction="read") > read
    assert purge_cluster(cache._cluster).redis_entries == 14
    assert not s3.objects() and not redis.client.keys("kvcairn:1:c:*")
    redis.kill()
    wait_for(lambda: not (writer.services.redis.link.up or reader.services.redis.link.up))
    wait_for(writer.storage.purges.all)
    run.store(connect(writer), HYBRID)
    wait_for(lambda: run.resumes_at(cache, HYBRID) == 101)


def test_plain_objects_stay_out_of_s3_and_a_stopping_node_saves_its_sequences_there(s3, s3_node, connect):
    run, node = Run(101), s3_node(redis_write_policy=WritePolicy.BACK)
    run.store(cache := connect(node), HYBRID)
    assert cache.objects("things").put(["key"], [b"value"]) == [True]
    assert not s3.objects()
    node.prepare_to_stop(OnStop.AUTO, 30)
    assert len(s3.objects()) == 1
    assert run.resumes_at(connect(s3_node()), HYBRID) == 101


def test_a_fetch_ahead_brings_a_sequence_from_s3_into_a_node(s3, s3_node, connect, stack):
    run, writer = Run(101), s3_node()
    run.store(connect(writer), HYBRID)
    copied(writer)
    cache = connect(node := s3_node())
    gc.disable()  # A read that is left open keeps its buffers, and its share of reading ahead.
    stack.callback(gc.enable)
    assert cache.prefetch(HYBRID, run.tokens).result() == 101
    assert not tier_of(node)._reader._reads
    s3.fail("gone")
    assert run.resumes_at(cache, HYBRID) == 101


@long
def test_the_commands_name_the_tier(s3, s3_node, node_process, connect):
    run, writer = Run(101), s3_node()
    run.store(connect(writer), HYBRID)
    copied(writer)
    flags = "--s3", (url := s3.config().url), "--s3-size", "1Gi", "--s3-endpoint", s3.endpoint
    node = node_process(*flags, "--s3-region", REGION)
    wait_for(lambda: metric(node, "s3_used_bytes"))
    connect(node).match(HYBRID, run.tokens, request_id="id").close()
    there = "--cache", node.address
    assert f"S3 tier {url}: " in cli("status", *there)
    assert "from the s3 tier" in cli("explain", "id", *there)
    assert "7 from S3" in cli("purge", "--all", "--dry-run", *there)
    assert "7 from S3" in cli("purge", "--all", *there)
    s3.fail("deny")
    wait_for(lambda: not metric(node, "s3_up"))
    assert "AccessDenied" in cli("doctor", *there, fails=True)


def test_a_wrong_key_or_bucket_is_named(s3, local_node, monkeypatch):
    node = local_node(s3=S3Config("another", "", 1 << 20, s3.endpoint, REGION))
    wait_for(lambda: "NoSuchBucket" in tier_of(node).error)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    node = local_node(s3=s3.config())
    wait_for(lambda: "SignatureDoesNotMatch" in tier_of(node).error)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        ((None, "1Gi", "", ""), "need --s3 "),
        (("https://cache/a", "1Gi", "", ""), "write s3://BUCKET"),
        (("s3://key:secret@cache", "1Gi", "", ""), "write s3://BUCKET"),
        (("s3://cache/../a", "1Gi", "", ""), "write s3://BUCKET"),
        (("s3://cache", None, "", ""), "needs --s3-size"),
        (("s3://cache", "lots", "", ""), "--s3-size"),
        (("s3://cache", "1Gi", "http://key:secret@127.0.0.1", ""), "no user or key"),
        (("s3://cache", "1Gi", "", "eu west"), "--s3-region"),
    ],
)
def test_a_bad_flag_is_named_and_no_key_is_repeated(flags, why):
    with pytest.raises(Failure, match=why) as failure:
        s3_config(*flags)
    assert "secret" not in str(failure.value)


def test_only_a_node_with_s3_imports_botocore():
    assert s3_config(f"s3://{BUCKET}/a/b/", "1Mi", "", "") == S3Config(BUCKET, "a/b", 1 << 20)
    code = "import sys, kvcairn_cli.servers.node; sys.exit('botocore' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
