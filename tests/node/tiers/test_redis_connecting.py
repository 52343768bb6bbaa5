"""Every way to name a Redis and to be let in."""

import logging
import re
import traceback
from pathlib import Path
from urllib.parse import quote

import pytest
from redis.crc import key_slot

from benchmarks.rig import Redis, free_port
from kvcairn.util.address import Address
from kvcairn_node.config import StartError
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.tiers.redis.clients import Clients, Unusable
from kvcairn_node.tiers.redis.link import RedisLink
from kvcairn_node.tiers.redis.url import parse_url
from kvcairn_node.tiers.shared import TierFailed
from tests.support import HYBRID, Run, metric, wait_for
from tests.support.clusters import A, cli, replace, settle
from tests.support.redis_servers import HAS_VALKEY, SERVICE, Sentinel, sharded

pytestmark = pytest.mark.usefixtures("quick_maintenance")

MANUAL = (Path(__file__).parents[3] / "docs/reference/redis.md").read_text()


def linked(url, ca_file=None):
    (link := RedisLink.open(url, None, ca_file, NodeMetrics())).keep_connected()
    return link


def rights_for(purpose):
    return re.search(rf"^\| `(.*)` \| {purpose}", MANUAL, re.M)[1].replace("\\", "").split()


def least_rights():
    return re.search(r">PASSWORD (.*?)```", MANUAL, re.S)[1].split()


@pytest.fixture
def round_trip(local_node, connect):
    """A sequence and an object go in through one node, and come out through another."""

    def check(url, credential=None, **settings):
        run, first = Run(40), local_node(redis=url, **settings)
        cache = connect(first, credential=credential)
        assert run.store(cache, HYBRID) and all(cache.objects("things").put(["a", "b"], [b"1", b"2"]))
        settle(first)
        assert cache.objects("things").delete(["b"])
        cache = connect(second := local_node(redis=url, **settings), credential=credential)
        assert run.resumes_at(cache, HYBRID) == 40
        assert cache.objects("things").get(["a", "b"]) == [b"1", None]
        assert not metric(first, "errors_total") + metric(second, "errors_total")
        return second, cache

    return check


@pytest.mark.parametrize(
    "url",
    [
        "rediss://:Zk3v9/p8Rw=@127.0.0.1:1/0",
        "rediss://app:Zk3v9#p8Rw@127.0.0.1:1",
        "rediss://app:4821?p8Rw@127.0.0.1:1",
        "rediss://app:4821/p8Rw",
        "rediss://app:Zk3v9",
        "rediss://:Zk3v9@127.0.0.1:p8Rw",
        "rediss://:Zk3v9@[p8Rw",
        "rediss://127.0.0.1:1?password=Zk3v9",
        "rediss://127.0.0.1:1?maxmemory=Zk3v9",
        "rediss-sentinel://127.0.0.1:1/cache?sentinel_password=Zk3v9&p8Rw",
        "rediss-sentinel://127.0.0.1:1/cache?sentinel_password=Zk3v9#p8Rw",
        "app:Zk3v9@127.0.0.1:1",
        "Zk3v9://p8Rw@127.0.0.1",
        "unix://:Zk3v9/p8Rw@/run/redis.sock",
    ],
)
def test_a_mistyped_url_is_refused_with_no_part_of_its_password(url):
    with pytest.raises(StartError) as refusal:
        RedisLink.open(url, None, None, NodeMetrics())
    assert not re.search("Zk3v9|p8Rw|4821", "".join(traceback.format_exception(refusal.value)))


@pytest.mark.parametrize(
    ("url", "advice"),
    [
        ("redis://:a/b@127.0.0.1:1", "write / as %2F"),
        ("127.0.0.1:1", "redis-sentinel://"),
        ("redis://127.0.0.1:1?foo=1", "database number"),
        ("redis://127.0.0.1:1?ssl_ca_certs=ca.pem", "with this scheme"),
        ("redis-sentinel://127.0.0.1:1", "name the primary"),
        ("redis://:secret@redis.invalid", "in the clear"),
        ("redis-sentinel://127.0.0.1:1,redis.invalid/cache?sentinel_password=secret", "in the clear"),
    ],
)
def test_what_cannot_work_is_refused_before_any_connection_with_advice(url, advice):
    with pytest.raises(StartError, match=advice):
        RedisLink.open(url, None, None, NodeMetrics())


def test_a_password_does_not_follow_a_sentinel_or_a_cluster_off_the_host_in_the_clear():
    clients = Clients(parse_url("redis-sentinel://:secret@127.0.0.1:1/cache"), None, None).read_passwords()
    with pytest.raises(Unusable, match="in the clear"):
        clients.server(Address("redis.invalid", 6379), 1, 0)  # A client connects only at its first command.


def test_no_error_of_a_server_shows_a_password(stack, tmp_path, caplog):
    quoting = stack.enter_context(Redis(tmp_path / "quoting", "--rename-command", "AUTH", ""))
    sentinel = stack.enter_context(Sentinel(tmp_path / "sentinel", quoting, 1, password="another"))
    for url, words in [
        (f"redis://app:Zk3v9@127.0.0.1:{quoting.port}", "unknown command"),
        (f"redis-sentinel://127.0.0.1:{sentinel.port}/{SERVICE}?sentinel_password=Zk3v9", "invalid username"),
    ]:
        link = linked(url)
        assert not link.up and words in link.error
        assert "Zk3v9" not in link.error + link.url + caplog.text


def test_a_sentinel_is_told_from_a_server_and_its_password_may_rotate(redis, stack, tmp_path):
    user = f"user finder on >one {' '.join(rights_for('The Sentinels'))}"
    sentinel = stack.enter_context(Sentinel(tmp_path / "sentinel", redis, 1, user))
    at = f"127.0.0.1:{sentinel.port}"
    assert "it is a Sentinel" in linked(f"redis://{at}").error
    assert "'other'" in linked(f"redis-sentinel://{at}/other").error
    assert "several addresses" in linked(f"{redis.url},{at}").error
    (file := tmp_path / "password").write_text("old")
    link = linked(f"redis+sentinel://{at}/{SERVICE}/3?sentinel_username=finder&sentinel_password_file={file}")
    assert not link.up
    replace(file, "one")
    link.keep_connected()
    link.persist()
    assert list(redis.client.info("keyspace")) == ["db3"]
    sentinel.kill()
    link.keep_connected()
    assert link.up


def test_a_unix_socket_and_a_password_of_any_signs_work(stack, tmp_path_factory, round_trip):
    folder, password = tmp_path_factory.mktemp("unix"), "a/b#c?d@e&f%g+ é"
    server = stack.enter_context(Redis(folder, "--unixsocket", folder / "s", password=password))
    round_trip(f"unix://:{quote(password, safe='')}@{folder}/s?db=2")
    assert list(server.client.info("keyspace")) == ["db2"]


@pytest.mark.skipif(not HAS_VALKEY, reason="scripts/get_redis.sh found no valkey-server")
def test_valkey_works_under_tls(stack, tmp_path, tls, tenants, round_trip):
    server = stack.enter_context(Redis(tmp_path / "valkey", password="one", tls=tls, program="valkey-server"))
    node, _ = round_trip(
        f"valkeys://:one@127.0.0.1:{server.port}", A, tenants=tenants, ca_file=tls / "ca.pem"
    )
    wait_for(lambda: metric(node, "tenant_redis_bytes", tenant="a"))
    assert "certificate verify failed" in linked(f"valkeys://:one@127.0.0.1:{server.port}").error
    assert "mismatch" in linked(by_name := f"valkeys://:one@localhost:{server.port}", tls / "ca.pem").error
    assert linked(f"{by_name}?ssl_check_hostname=false", tls / "ca.pem").up


def test_the_usual_application_user_has_no_info_and_needs_none(redis, round_trip, tenants, tmp_path):
    redis.client.execute_command("ACL SETUSER app on >pw ~* +@all -@dangerous")
    node, _ = round_trip(f"redis://app:pw@127.0.0.1:{redis.port}", A, tenants=tenants)
    findings = cli("doctor", "--cache", node.address, "--credential-file", tmp_path / "admin")
    assert "add ?maxmemory=SIZE" in findings and "maxmemory-policy" not in findings


def moving(key, *pair):
    """Moves a key's slot to the other of two primaries. Yields when its keys are there, and when it is."""
    source, target = pair if key_slot(key) < 8192 else pair[::-1]
    source_id, target_id = (server.client.execute_command("CLUSTER MYID") for server in (source, target))
    target.client.execute_command("CLUSTER SETSLOT", slot := key_slot(key), "IMPORTING", source_id)
    source.client.execute_command("CLUSTER SETSLOT", slot, "MIGRATING", target_id)
    keys = source.client.execute_command("CLUSTER GETKEYSINSLOT", slot, 1000)
    source.client.migrate("127.0.0.1", target.port, keys, 0, 5000)
    yield
    for server in (target, source):
        server.client.execute_command("CLUSTER SETSLOT", slot, "NODE", target_id)
    yield


def test_the_least_rights_in_the_manual_are_enough_in_a_cluster(stack, tmp_path, tenants, round_trip, caplog):
    shards = sharded(stack, tmp_path, primaries=2)
    for shard in shards:
        shard.client.execute_command("ACL SETUSER app on >pw", *least_rights(), *rights_for("A Cluster"))
    url = f"redis://app:pw@127.0.0.1:{free_port()},127.0.0.1:{shards[0].port}"
    assert "only database 0" in linked(f"{shards[0].url}/1").error
    caplog.clear()
    node, cache = round_trip(f"{url}?maxmemory=1Mi", A, tenants=tenants)
    assert all(Run(200, seed).store(cache, HYBRID) for seed in range(1, 6))
    settle(node)
    wait_for(lambda: shards[0].client.info("commandstats").get("cmdstat_zscan"))
    assert node.services.shared.tier.sweep() == 0
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]
    link = node.services.redis.link
    link.run([("SET", key := b"kvcairn:moving", 1)])
    for _ in moving(key, *shards):
        assert link.run([("GET", key)]) == [b"1"]
    link.keep_connected()
    assert link.run_in_terms([("GET", key)], 2.0)[0][0] == b"1"
    refused = {entry["object"] for shard in shards for entry in shard.client.acl_log()}
    assert refused <= {"info", "client|setinfo"}
    with pytest.raises(TierFailed, match="refuses INFO"):
        node.services.redis.link.persist()
    assert node.services.redis.link.up
