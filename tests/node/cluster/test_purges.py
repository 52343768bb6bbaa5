"""What was purged, deleted or revoked stays so, and where that cannot be promised, it is said."""

import errno
import time

import pytest

from benchmarks.rig import Redis
from kvcairn.cluster.purging import purge_cluster
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn_node.server.requests import admin
from kvcairn_node.storage import purging
from kvcairn_node.tiers.disk.metadata_log import MetadataLog
from tests.support import ATTENTION, HYBRID, Run, empty_buffers, metric, wait_for
from tests.support.clusters import ADMIN, A, cli, replace, tenants_file


@pytest.fixture
def clock(monkeypatch):
    """Sets how far the wall clock of this process is ahead."""
    real = time.time
    return lambda ahead: monkeypatch.setattr(time, "time", lambda: real() + ahead)


@pytest.fixture
def restart(local_node, connect, tmp_path):
    nodes = []

    def again(**settings):
        if nodes:
            wait_for(lambda: not metric(nodes[-1], "leases"))
            nodes[-1].close()
        nodes.append(local_node(**{"disk": tmp_path / "disk", "disk_bytes": 8 << 20} | settings))
        return nodes[-1], connect(nodes[-1], credential=A)

    return again


def test_a_purge_after_the_clock_was_set_back_removes_all(restart, clock):
    clock(600)
    (node, cache), run = restart(), Run(40)
    run.store(cache, HYBRID)
    clock(0)
    assert purge_cluster(node.services.cluster).entries == 3
    assert run.resumes_at(cache, HYBRID) == run.resumes_at(restart()[1], HYBRID) == 0


def test_after_a_purge_on_a_clock_that_was_ahead_caching_and_purging_go_on(restart, clock):
    clock(86400)
    purge_cluster(restart()[0].services.cluster)
    clock(0)
    (node, cache), run = restart(), Run(40)
    assert run.store(cache, HYBRID) == run.resumes_at(restart()[1], HYBRID) == 40
    node, cache = restart()
    assert purge_cluster(node.services.cluster).entries == 3


def test_a_step_of_the_clock_ends_no_pin_and_the_last_put_wins(node, connect, clock):
    cache, run = connect(node), Run(40)
    run.store(cache, HYBRID)
    cache.pin(HYBRID, run.tokens, 600)
    clock(86400)
    node.storage.keep_time()
    assert cache.unpin(HYBRID, run.tokens)
    (objects := cache.objects("ns")).put(["k"], [b"first"])
    clock(0)
    assert objects.put(["k"], [b"second"]) == [True] and objects.get(["k"]) == [b"second"]
    assert objects.delete(["k"]) and objects.put(["k"], [b"third"]) == [True]
    assert objects.get(["k"]) == [b"third"]


def test_a_write_that_goes_on_from_a_purged_one_is_refused(node, connect):
    cache = connect(node)
    buffers, _ = empty_buffers(cache, 2)
    first = cache.prepare(ATTENTION, range(16))
    buffers.store(first.ticket.result(), [0]).wait()
    assert first.stored.result() == 16 and purge_cluster(node.services.cluster).entries == 1
    second = cache.prepare(ATTENTION, range(32), after=first)
    buffers.store(second.ticket.result(), [0, 1]).wait()
    assert second.stored.result() == 0 and cache.stats()["stores_dropped_purged"] == 1


@pytest.mark.parametrize("disks", [False, True])
def test_nothing_returns_from_a_snapshot_of_redis_when_all_is_killed(stack, tmp_path, nodes, client, disks):
    redis = stack.enter_context(Redis(tmp_path / "redis", "--save", "3600 1"))
    cluster, purged, kept = nodes(1, "--redis", redis.url, disks=disks), Run(40), Run(40, seed=1)
    objects = (cache := client(cluster.address)).objects("ns")
    purged.store(cache, HYBRID), kept.store(cache, ATTENTION), objects.put(["k", "r"], [b"secret", b"old"])
    cluster.settle()
    redis.client.save()
    cli("purge", "--model", "test/hybrid", "--cache", cluster.address)
    assert objects.delete(["k"]) and objects.put(["r"], [b"new"]) == [True]
    cluster[0].kill(), redis.kill(), redis.start(), cluster.restart(0)
    cluster.settle()
    cache = client(cluster.address)
    assert (purged.resumes_at(cache, HYBRID), kept.resumes_at(cache, ATTENTION)) == (0, 40)
    assert cache.objects("ns").get(["k", "r"]) == [None, b"new" if disks else None]


def test_a_purge_that_redis_could_undo_fails_and_says_why(stack, tmp_path, nodes):
    redis = stack.enter_context(Redis(tmp_path / "redis", "--save", "3600 1"))
    redis.client.execute_command(*["ACL", "SETUSER", "app", "on", ">pw", "~*", "+@all", "-@dangerous"])
    cluster = nodes(1, "--redis", redis.url.replace("//", "//app:pw@"))
    cluster.settle()
    assert "a restart of Redis could undo it" in cli("purge", "--all", "--cache", cluster.address, fails=True)


def test_a_node_that_was_away_for_a_delete_or_a_put_does_not_serve_the_old_object(nodes, client):
    cluster = nodes(2, disks=True)
    client(cluster.addresses[0]).objects("ns").put(["deleted", "replaced", "kept"], [b"1", b"2", b"3"])
    cluster[0].kill()
    assert client(cluster.addresses[1]).objects("ns").delete(["deleted"])
    assert client(cluster.address).objects("ns").put(["replaced"], [b"22"]) == [True]
    cluster.restart(1), cluster.restart(0)
    objects = client(cluster.addresses[0]).objects("ns")
    assert objects.get(["deleted", "replaced", "kept"]) == [None, None, b"3"]
    rules = cli("purge", "--list", "--json", "--cache", cluster.address)["rules"]
    assert [(rule["kind"], rule["tenant"]) for rule in rules] == [("delete", "default")] * 2


def test_rules_are_listed_and_old_ones_end_when_nothing_older_is_left(node, connect, monkeypatch):
    monkeypatch.setattr("kvcairn.cluster.purging.RULES_THAT_STAY", 2)
    cache, cluster, run = connect(node), node.services.cluster, Run(40)
    for number in range(8):
        if number == 3:
            run.store(cache, HYBRID)
        purge_cluster(cluster, origin=f"run-{number}")
    listed = [line.split()[-1] for line in cli("purge", "--list", "--cache", node.address).splitlines()]
    assert listed == ["all", *(f"origin=run-{number}" for number in range(3, 8)), "rules."]
    assert run.resumes_at(cache, HYBRID) == 40


def test_past_the_limit_a_narrow_purge_is_refused_and_a_wide_one_ends_the_others(node, monkeypatch):
    monkeypatch.setattr(admin, "MAX_PURGES", 2)
    warnings = [
        purge_cluster(node.services.cluster, origin=name).warnings for name in ("a", "b", "c", "", "c")
    ]
    assert list(map(bool, warnings)) == [False, False, True, False, False]
    assert "its limit of 2 rules" in str(warnings[2])


def test_a_rule_that_the_disk_refuses_fails_the_purge_and_is_written_later(restart, monkeypatch):
    node, _ = restart()

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(MetadataLog, "_write", full)
        assert "No space left" in cli("purge", "--all", "--cache", node.address, fails=True)
        assert "cannot write a purge rule" in cli("doctor", "--cache", node.address, fails=True)
        assert metric(node, "rules_unsaved") == 1
    wait_for(lambda: not metric(node, "rules_unsaved"))
    assert metric(restart()[0], "rules", kind="purge") == 1


def test_with_an_operator_a_purge_waits_for_it_and_redis_is_not_read_before_it(
    local_node, connect, redis, monkeypatch
):
    monkeypatch.setattr("kvcairn.cluster.purging.OPERATOR_SECONDS", 0.3)
    first, purged, kept = local_node(redis=redis.url), Run(40), Run(40, seed=1)
    purged.store(connect(first), HYBRID), kept.store(connect(first), ATTENTION)
    wait_for(lambda: not metric(first, "redis_queue_sequences"))
    node = local_node(redis=redis.url, kept_purges=True)
    cache, cluster = connect(node), node.services.cluster
    assert purged.resumes_at(cache, HYBRID) == kept.resumes_at(cache, ATTENTION) == 0
    cluster.peers()[0].ask(
        admin_messages.Keep((admin_messages.Rule(0.0, model="test/hybrid", order=2),), 0), wire.Done
    )
    wait_for(lambda: kept.resumes_at(cache, ATTENTION))
    assert purged.resumes_at(cache, HYBRID) == 0
    assert "the operator has not stored the rule" in str(purge_cluster(cluster, origin="x").warnings)


@pytest.mark.parametrize("typo", ['quota = "100 Mio"', "[oops"])
def test_a_credential_that_is_removed_in_an_edit_with_a_typo_stops_working(
    node_process, client, tenants, typo
):
    node, run = node_process("--tenants", tenants), Run(40)
    run.store(cache := client(node.address, credential=A), HYBRID)
    replace(tenants, f'{tenants_file(a=["a-new-credential-of-a"])}# It was "{A}".\n{typo}\n')
    wait_for(lambda: cache.match(HYBRID, [1]).reason == "unauthorized")
    said = cli("doctor", "--cache", node.address, "--credential-file", tenants.with_name("admin"), fails=True)
    assert f"it cannot use {tenants}" in said and metric(node, "refused_files") == 1
    replace(tenants, tenants_file())
    wait_for(lambda: run.resumes_at(cache, HYBRID) and not metric(node, "refused_files"))


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(("credential", "hit"), [(A, 40), ("the-credential-of-another", 0)])
def test_a_tenant_s_name_comes_back_to_its_data_only_with_its_credential(
    restart, connect, tenants, credential, hit, restarts
):
    (node, cache), run = restart(tenants=tenants), Run(40)
    run.store(cache, HYBRID)
    for text, names in [
        (f'[admin]\ncredentials = ["{ADMIN}"]', []),
        (tenants_file(a=[credential]), ["a", "b"]),
    ]:
        replace(tenants, text)
        node = restart(tenants=tenants)[0] if restarts else node
        wait_for(lambda: node.services.tenants.current.names == names)  # noqa: B023
    cache = connect(node, credential=credential)
    assert run.resumes_at(cache, HYBRID) == hit
    assert run.store(cache, HYBRID) == 40
    assert run.resumes_at(connect(restart(tenants=tenants)[0], credential=credential), HYBRID) == 40


def test_a_credential_that_is_swapped_in_one_edit_keeps_the_tenant_s_data(restart, connect, tenants):
    (node, cache), run = restart(tenants=tenants), Run(40)
    run.store(cache, HYBRID)
    replace(tenants, tenants_file(a=["a-new-credential-of-a"]))
    wait_for(lambda: node.services.tenants.identity("a-new-credential-of-a"))
    assert run.resumes_at(connect(node, credential="a-new-credential-of-a"), HYBRID) == 40


def test_deletes_past_the_limit_cost_only_a_node_that_missed_some_its_objects(
    local_node, connect, restart, tmp_path, monkeypatch
):
    monkeypatch.setattr(purging, "MAX_DELETES", 20)
    away = local_node(**(its_disk := {"disk": tmp_path / "away", "disk_bytes": 1 << 20}))
    connect(away).objects("ns").put(["0"], [b"deleted"])
    away.close()
    node, cache = restart()
    follower = local_node(peers=(node.address,))
    for each in (node, follower):
        connect(each).objects("other").put(["live"], [b"kept"])
    for number in range(60):
        assert cache.objects("ns").delete([str(number)])
        if number % 10 == 9:
            wait_for(lambda: follower.storage.purges.highest == node.storage.purges.highest)
    wait_for(lambda: metric(node, "rules", kind="delete") <= 20 >= metric(follower, "rules", kind="delete"))
    assert connect(follower).objects("other").get(["live"]) == [b"kept"]
    wait_for(lambda: node.services.purging._saved == node.storage.purges.serial)
    node, cache = restart()
    assert cache.objects("other").get(["live"]) == [b"kept"]
    assert connect(local_node(peers=(node.address,), **its_disk)).objects("ns").get(["0"]) == [None]


@pytest.mark.parametrize("sees_it_absent", [True, False])
def test_what_a_node_with_a_late_file_took_from_a_departed_tenant_goes_too(
    local_node, connect, tenants, tmp_path, sees_it_absent
):
    replace(late_file := tmp_path / "late", tenants_file())
    early = local_node(tenants=tenants)
    late, run, new = (
        local_node(tenants=late_file, peers=(early.address,)),
        Run(40),
        "the-credential-of-another",
    )
    replace(tenants, without := f'[admin]\ncredentials = ["{ADMIN}"]')
    wait_for(lambda: late.storage.purges.latest("departure", "a"))
    assert run.store(connect(late, credential=A), HYBRID) == 40
    if sees_it_absent:
        replace(late_file, without)
        wait_for(lambda: not late.services.tenants.identity(A))
    replace(late_file, tenants_file(a=[new]))
    wait_for(lambda: late.services.tenants.identity(new))
    assert run.resumes_at(connect(late, credential=new), HYBRID) == 0


def test_a_name_that_comes_back_while_redis_is_down_does_not_read_what_is_there(
    restart, connect, tenants, redis
):
    settings, run, new = (
        {"tenants": tenants, "redis": redis.url, "disk": None},
        Run(40),
        "another's-credential",
    )
    node, cache = restart(**settings)
    run.store(cache, HYBRID)
    wait_for(lambda: not metric(node, "redis_queue_sequences"))
    replace(tenants, f'[admin]\ncredentials = ["{ADMIN}"]')
    wait_for(lambda: "departure" in str(redis.client.xrange("kvcairn:1:rules")))
    redis.client.save(), redis.kill(), replace(tenants, tenants_file(a=[new]))
    node, _ = restart(**settings)
    redis.start()
    wait_for(lambda: node.services.shared_tier and metric(node, "directory_listed"))
    assert run.resumes_at(connect(node, credential=new), HYBRID) == 0
