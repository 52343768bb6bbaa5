"""Three nodes under three client processes. `Load` fails a test on any error or wrong byte."""

import pytest

from benchmarks.rig import Wire, freeze, thaw
from benchmarks.rig.load import Load
from tests.support import HYBRID, Run, metric, wait_for
from tests.support.clusters import A, B, cli, replace, tenants_file


def advance(load, name, more):
    """Wait until every client has got that much further."""
    before = load.each(name)
    wait_for(lambda: all(now >= then + more for now, then in zip(load.each(name), before, strict=True)))


def test_a_sequence_resumes_through_another_client_and_from_redis_once_its_node_is_killed(
    nodes, redis, client
):
    cluster, run = nodes(3, "--redis", redis.url), Run(500)
    with Load(cluster.address) as load:
        advance(load, "hits", 4)
        assert run.store(client(cluster.address), HYBRID, 421) == 421
        reader = client(cluster.address)
        assert run.resumes_at(reader, HYBRID) == 421
        cluster.settle()
        cluster[cluster.holder(reader, HYBRID, run)].kill()
        assert run.resumes_at(reader, HYBRID) == run.resumes_at(client(cluster.address), HYBRID) == 421
        assert cluster.total("redis_bytes_total", direction="read") > 2 * run.kv[..., :421, :].nbytes
        advance(load, "hits", 4)


@pytest.mark.parametrize("how", ["drain", "SIGTERM", "SIGTERM with hand-over off"])
def test_a_node_that_leaves_takes_no_hits_with_it_unless_hand_over_is_off(nodes, client, how):
    cluster = nodes(3, "--host-memory", "256Mi", *(["--on-stop", "nothing"] if "off" in how else []))
    cache, runs = client(cluster.address), [Run(90 + seed % 20, seed) for seed in range(150)]
    for run in runs:
        run.store(cache, HYBRID)
    leaving = max(cluster, key=lambda node: metric(node, "checkpoints"))
    with Load(cluster.address) as load:
        advance(load, "hits", 4)
        if how == "drain":
            progress = cli("drain", leaving.address, "--json")
            assert progress["moved"] == progress["sequences"] >= 50
            leaving.kill()
        else:
            leaving.stop()
            assert leaving.process.returncode == 0
        hit_rate = sum(run.resumes_at(cache, HYBRID) for run in runs) / sum(len(run.tokens) for run in runs)
        advance(load, "hits", 4)
    print(f"{how}: {hit_rate:.0%} of the hit rate is kept")
    assert hit_rate < 0.75 if "off" in how else hit_rate == 1


def test_no_fault_of_a_node_or_of_redis_stops_a_client_and_hits_return(nodes, redis, client, stack):
    to_redis = stack.enter_context(Wire(f"127.0.0.1:{redis.port}"))
    cluster = nodes(3, "--redis", f"redis://{to_redis.address}", disks=True)
    to_node = stack.enter_context(Wire(cluster.addresses[2]))
    seen_as = [*cluster.addresses[:2], to_node.address]
    runs = [Run(100, seed) for seed in range(3)]
    for run, address in zip(runs, cluster.addresses, strict=True):
        run.store(client(address), HYBRID)
    faults = [
        (lambda: cluster[0].kill(), lambda: cluster.restart(0)),
        (lambda: freeze(cluster[1].process), lambda: thaw(cluster[1].process)),
        (to_node.cut, to_node.restore),
        (redis.kill, redis.start),
        (lambda: freeze(redis.process), lambda: thaw(redis.process)),
        (to_redis.cut, to_redis.restore),
    ]
    watcher = client(",".join(seen_as), timeout=1)
    with Load(",".join(seen_as)) as load:
        advance(load, "hits", 4)
        for harm, heal in faults:
            harm()
            advance(load, "hits", 12)  # A call that waited for the fault to end would never return.
            heal()
            for run, address in zip(runs, seen_as, strict=True):
                wait_for(lambda run=run, address=address: served_by(watcher, run) == address)
            cluster.settle()


def served_by(cache, run):
    with cache.match(HYBRID, run.tokens) as hit:
        return hit.length == 100 and hit.ticket.node


def test_a_tenant_s_flood_neither_finds_nor_evicts_another_s_sequences(nodes, redis, client, tenants):
    replace(tenants, tenants_file(a_quota="2Mi"))
    cluster = nodes(3, "--tenants", tenants, "--host-memory", "3Mi", "--redis", redis.url, "--no-redis-tier")
    a, b, runs = (
        client(cluster.address, credential=A),
        client(cluster.address, credential=B),
        [Run(100, s) for s in range(8)],
    )
    for run in runs:
        run.store(a, HYBRID)
    with Load(cluster.address, credential=B) as load:
        wait_for(lambda: all(metric(node, "evictions_total", budget="host") > 300 for node in cluster), 300)
        advance(load, "hits", 4)
        assert {run.resumes_at(b, HYBRID) for run in runs} == {0}
        assert {run.resumes_at(a, HYBRID) for run in runs} == {100}
