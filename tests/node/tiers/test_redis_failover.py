"""Redis stops taking writes, fails over, or goes back in time."""

import itertools
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvcairn
from benchmarks.rig import Redis, free_port
from kvcairn_node.tiers.redis.link import PREFIX
from kvcairn_node.tiers.redis.primary import Term
from kvcairn_node.tiers.shared import TierFailed
from tests.node.tiers.test_redis_connecting import linked, rights_for
from tests.support import HYBRID, Run, metric, wait_for
from tests.support.clusters import settle
from tests.support.redis_servers import (
    HAS_VALKEY,
    SERVICE,
    catch_up,
    follow,
    promote,
    replicated,
    sentinels,
    sharded,
)

pytestmark = pytest.mark.usefixtures("quick_maintenance")

KEY = PREFIX + b"test"
USERS = {"with INFO": "default", "without INFO": "app"}
APP = ("--user", "app", "on", ">pw", "~*", "+@all", "-@dangerous")


def url_of(server, user):
    return server.url if user == "default" else f"redis://app:pw@127.0.0.1:{server.port}"


def complaints(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.parametrize(
    ("harm", "cure"),
    [
        ("REPLICAOF 127.0.0.1 {port}", "REPLICAOF NO ONE"),
        ("CONFIG SET min-replicas-to-write 1", "CONFIG SET min-replicas-to-write 0"),
        ("ACL SETUSER default -eval", "ACL SETUSER default +eval"),
    ],
)
def test_a_redis_that_takes_no_writes_is_steadily_down_with_one_line(redis, caplog, harm, cure):
    link = linked(redis.url)
    redis.client.execute_command(*harm.format(port=free_port()).split())
    for _ in range(5):
        link.keep_connected()
        assert not link.up
    redis.client.execute_command(*cure.split())
    link.keep_connected()
    assert link.up and not link.error and len(complaints(caplog)) == 1


def test_an_outage_of_redis_is_not_held_against_the_node(redis, local_node, connect, caplog):
    objects = connect(node := local_node(redis=redis.url)).objects("things")
    redis.kill()
    assert objects.put(["a"], [b"1"]) == [True] and objects.get(["a"]) == [b"1"]
    assert not objects.delete(["a"])
    assert f"{node.address} is unusable" not in caplog.text


def test_a_refused_command_is_one_line_without_its_data_and_no_outage(redis, caplog):
    link = linked(redis.url)
    redis.client.execute_command("ACL SETUSER default -hset")
    for _ in range(5):
        with pytest.raises(TierFailed, match="hset"):
            link.run([("HSET", KEY, "field", "a tenant's bytes")])
        assert link.up
        link.keep_connected()
    assert len(complaints(caplog)) == 1 and link.error and "tenant's" not in caplog.text


@pytest.fixture
def fail_over_under_load(local_node, connect, caplog):
    def check(url, primary, replica, **settings):
        old, first = Run(100), local_node(redis=url, **settings)
        assert old.store(connect(first), HYBRID)
        settle(first)
        first.close()
        catch_up(replica, primary)
        node, stop = local_node(redis=url, **settings), threading.Event()
        cache, link = connect(node), node.services.redis.link

        def engine():
            for seed in itertools.count(1):
                assert (
                    (run := Run(20, seed % 50 + 1)).store(cache, HYBRID)
                    == run.resumes_at(cache, HYBRID)
                    == 20
                )
                try:
                    assert old.resumes_at(cache, HYBRID) in (0, 100)
                except kvcairn.LoadFailed:
                    assert metric(node, "errors_total", kind="redis")
                if stop.wait(0.01):
                    return

        with ThreadPoolExecutor() as threads:
            load = threads.submit(engine)
            try:
                wait_for(lambda: metric(node, "redis_bytes_total", direction="read"))
                primary.kill()
                wait_for(lambda: not link.up)
                assert (during := Run(100, seed=99)).store(cache, HYBRID)
                wait_for(lambda: link.up)
            finally:
                stop.set()
            load.result()
        settle(node)
        assert len([line for line in complaints(caplog) if "Redis at" in line]) == 1
        settle(empty := local_node(redis=url, **settings))
        assert [run.resumes_at(connect(empty), HYBRID) for run in (old, during)] == [100, 100]

    return check


def test_a_sentinel_failover_under_load_costs_one_line(stack, tmp_path, tls, fail_over_under_load):
    primary, replica = replicated(stack, tmp_path, password="one", tls=tls)
    (sentinel,) = sentinels(stack, tmp_path, primary, 1, password="two", primary_password="one", tls=tls)
    url = f"rediss-sentinel://:one@127.0.0.1:{free_port()},127.0.0.1:{sentinel.port}/{SERVICE}"
    fail_over_under_load(f"{url}?sentinel_password=two", primary, replica, ca_file=tls / "ca.pem")


def test_a_cluster_failover_under_load_costs_one_line(stack, tmp_path, fail_over_under_load):
    primary, other, _, replica = sharded(stack, tmp_path, replicas=1)
    through_the_lost = linked(primary.url)
    fail_over_under_load(other.url, primary, replica)
    wait_for(lambda: through_the_lost.keep_connected() or through_the_lost.up)
    through_the_lost.keep_connected()
    assert through_the_lost.run([("SET", b"%b%d" % (KEY, n), n) for n in range(20)]) == [True] * 20


def test_a_primary_that_sentinels_have_deposed_is_left_while_it_still_takes_writes(stack, tmp_path):
    primary, replica = replicated(stack, tmp_path)
    (sentinel,) = sentinels(stack, tmp_path, primary, 1)
    link = linked(f"redis-sentinel://127.0.0.1:{sentinel.port}/{SERVICE}")
    promote(replica)
    sentinel.client.sentinel_remove(SERVICE)
    sentinel.client.sentinel_monitor(SERVICE, "127.0.0.1", replica.port, 1)
    link.keep_connected()
    link.run([("SET", KEY, 1)])
    assert (primary.client.exists(KEY), replica.client.exists(KEY)) == (0, 1)


@pytest.mark.parametrize("user", USERS.values(), ids=USERS)
def test_no_object_returns_from_a_snapshot_and_pages_do(stack, tmp_path, local_node, connect, user):
    redis, run = stack.enter_context(Redis(tmp_path, *APP)), Run(40)
    cache = connect(node := local_node(redis=url_of(redis, user)))
    objects = cache.objects("things")
    assert run.store(cache, HYBRID) and all(objects.put(["deleted", "replaced"], [b"1", b"2"]))
    settle(node)
    redis.client.save()
    assert objects.delete(["deleted"]) and all(objects.put(["replaced"], [b"22"]))
    node.close()
    redis.kill()
    redis.start()
    cache = connect(local_node(redis=url_of(redis, user)))
    assert cache.objects("things").get(["deleted", "replaced"]) == [None, None]
    assert run.resumes_at(cache, HYBRID) == 40


@pytest.mark.parametrize("user", USERS.values(), ids=USERS)
def test_no_term_outlasts_a_failover_or_comes_back_with_its_server(stack, tmp_path, user):
    def stamp_holds(server):
        link = linked(url_of(server, user))
        return link.run_in_terms([("GET", KEY)], 2.0)[0][1].covers(stamp)

    first, second = replicated(stack, tmp_path, *APP)
    unaware, earlier = (linked(url_of(first, user)) for _ in range(2))
    stamp = unaware.term_of(KEY).marker
    assert stamp_holds(first)
    catch_up(second, first)
    promote(second)
    follow(first, second)
    with pytest.raises(TierFailed):
        unaware.run_in_terms([("GET", KEY)], 2.0)
    assert not stamp_holds(second)
    catch_up(first, second)
    promote(first)
    with pytest.raises(TierFailed):
        earlier.run_in_terms([("GET", KEY)], 2.0)
    assert not stamp_holds(first)


@pytest.mark.parametrize(("rights", "version"), [("-info -script", b"7.0.0"), ("-info", b"6.2.0")])
def test_a_redis_that_cannot_show_its_term_gets_no_objects(
    redis, local_node, connect, monkeypatch, rights, version
):
    monkeypatch.setattr("kvcairn_node.tiers.redis.primary.hello", lambda server: {b"version": version})
    redis.client.execute_command(f"ACL SETUSER default {rights}")
    node = local_node(redis=redis.url)
    assert connect(node).objects("things").put(["a"], [b"1"]) == [True]
    settle(node)
    assert not redis.client.keys("*:h:*") and not metric(node, "errors_total")


def test_a_node_writes_its_objects_again_in_a_new_term(redis, local_node, connect):
    node = local_node(redis=redis.url)
    assert connect(node).objects("things").put(["kept"], [b"1"]) == [True]
    settle(node)
    redis.client.save()
    redis.kill()
    redis.start()
    others = connect(local_node(redis=redis.url)).objects("things")
    wait_for(lambda: others.get(["kept"]) == [b"1"])


def test_objects_without_a_stamp_last_only_through_the_first_term(stack, tmp_path):
    redis = stack.enter_context(Redis(tmp_path, "--save", "3600 1"))
    redis.client.set(PREFIX + b"epoch", "of an earlier release")
    redis.client.save()
    assert linked(redis.url).term_of(KEY).covers(b"") and linked(redis.url).term_of(KEY).covers(b"")
    redis.kill()
    redis.start()
    assert (term := linked(redis.url).term_of(KEY)) != Term() and not term.covers(b"")


def test_a_replaced_object_leaves_redis_before_the_new_one_is_there(redis, local_node, connect, monkeypatch):
    node = local_node(redis=redis.url)
    objects, others = (connect(n).objects("things") for n in (node, local_node(redis=redis.url)))
    objects.put(["a"], [b"old"])
    settle(node)
    assert others.get(["a"]) == [b"old"]
    monkeypatch.setattr(node.services.shared, "copy", lambda end: None)
    objects.put(["a"], [b"new"])
    assert others.get(["a"]) == [None]


@pytest.mark.parametrize("flags", [("--save", "3600 1"), ()], ids=str)
def test_what_is_persisted_outlasts_a_kill(stack, tmp_path, flags):
    redis = stack.enter_context(Redis(tmp_path, *flags, *APP, *rights_for(r"A \[purge")))
    redis.client.save()  # By hand, which Redis loads whatever it is set to.
    link = linked(url_of(redis, "app"))
    link.run([("SET", KEY, 1)])
    link.persist()
    redis.kill()
    redis.start()
    assert redis.client.exists(KEY)


@pytest.mark.parametrize(
    ("program", "fsync", "rewrites"), [("redis", "no", 1), ("valkey", "no", 1), ("valkey", "always", 0)]
)
def test_an_append_only_file_is_synced_or_else_rewritten(
    stack, tmp_path, monkeypatch, program, fsync, rewrites
):
    if program == "valkey" and not HAS_VALKEY:
        pytest.skip("scripts/get_redis.sh found no valkey-server")
    monkeypatch.setattr(
        "kvcairn_node.tiers.redis.persistence._WAITS_FOR_FSYNC", 100 if fsync == "always" else 1
    )
    flags = ("--appendonly", "yes", "--appendfsync", fsync)
    server = stack.enter_context(Redis(tmp_path, *flags, program=f"{program}-server"))
    linked(server.url).persist()
    assert server.client.info("persistence")["aof_rewrites"] == rewrites


def test_persisting_fails_while_a_replica_lags(stack, tmp_path, monkeypatch):
    primary, replica = replicated(stack, tmp_path)
    (link := linked(primary.url)).persist()
    replica.client.client_pause(60_000)
    monkeypatch.setattr("kvcairn_node.tiers.redis.link.PERSIST_SECONDS", 0)
    with pytest.raises(TierFailed, match="only 0 of its 1 replicas"):
        link.persist()
