"""The node's device tier. Each node is checked for leaks and for its invariants at the end."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import kvcairn
from kvcairn_node.config import OnStop, StartError, WritePolicy
from tests.client.transfer.conftest import only_on_the_test_device
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, PAGE_TOKENS, Run, http_get, metric, wait_for

pytestmark = pytest.mark.usefixtures("driver")
LENGTH = 4 * PAGE_TOKENS
RUN_BYTES = 4 * PAGE_BYTES


def at_rest(node):
    """The runs that the device and the host tier hold, once nothing moves."""

    def still():
        with node.storage.locked() as index:
            residency = index.residency
            return not (residency.swap_queue or index.room.in_motion() or index.leases)

    wait_for(still)
    return tuple(metric(node, "tier_used_bytes", tier=tier) / RUN_BYTES for tier in ("device", "host"))


def store_runs(node, cache, count):
    runs = [Run(LENGTH, seed) for seed in range(count)]
    for run in runs:
        assert run.store(cache, ATTENTION) == LENGTH
        at_rest(node)
    return runs


def matches(cache, runs):
    """Without reading, or waiting for the release, as both would move things."""
    return [
        kvcairn.cluster.lookup.Lookup(
            cache._cluster, cache._keys(ATTENTION, run.tokens), cache._deadline(), peek=True
        )
        .run()
        .leased
        for run in runs
    ]


@pytest.mark.parametrize(
    ("policy", "held", "tiers"),
    [
        (WritePolicy.THROUGH, (2, 4), ["", "host", "host", "device", "device"]),
        (WritePolicy.BACK, (2, 3), ["host", "host", "host", "device", "device"]),
        (WritePolicy.SELECTIVE, (2, 0), ["", "", "", "device", "device"]),
    ],
)
def test_the_write_policy_says_what_the_host_tier_backs_up(local_node, connect, policy, held, tiers):
    node = local_node(4 * RUN_BYTES, device_bytes=2 * RUN_BYTES, write_policy=policy)
    runs = store_runs(node, cache := connect(node), 5)
    assert (at_rest(node), [leased.tier for leased in matches(cache, runs)]) == (held, tiers)
    for run in [run for run, tier in zip(runs, tiers, strict=True) if tier][::-1]:
        assert run.resumes_at(cache, ATTENTION) == LENGTH
        at_rest(node)
    wait_for(lambda: metric(node, "hit_tokens_total", tier="device") == 2 * LENGTH)


def test_a_selective_node_backs_up_what_has_had_its_hits(local_node, connect):
    node = local_node(device_bytes=RUN_BYTES, write_policy=WritePolicy.SELECTIVE, hit_threshold=2)
    (run,) = store_runs(node, cache := connect(node), 1)
    for backed_up in (0, 1):
        cache.match(ATTENTION, run.tokens).close()
        wait_for(lambda: metric(node, "lookups_total") == backed_up + 1)  # noqa: B023
        assert at_rest(node) == (1, backed_up)
    assert Run(LENGTH, 9).store(cache, ATTENTION) and at_rest(node) == (1, 1)
    assert run.resumes_at(cache, ATTENTION) == LENGTH


def test_a_sequence_larger_than_the_device_keeps_its_start_there(local_node, connect):
    node = local_node(device_bytes=RUN_BYTES, write_policy=WritePolicy.BACK)
    cache, run = connect(node), Run(3 * LENGTH)
    for _ in range(2):
        assert run.store(cache, ATTENTION) == run.resumes_at(cache, ATTENTION) == 3 * LENGTH
        assert at_rest(node) == (1, 2)
    assert metric(node, "device_bytes_total", direction="written") <= RUN_BYTES


def test_what_is_only_on_the_device_is_handed_over(local_node, connect):
    taker = local_node()
    node = local_node(device_bytes=4 * RUN_BYTES, write_policy=WritePolicy.BACK, peers=(taker.address,))
    runs = store_runs(node, connect(node), 3)
    assert at_rest(node) == (3, 0)
    node.prepare_to_stop(OnStop.BOTH, 60)
    assert [run.resumes_at(connect(taker), ATTENTION) for run in runs] == [LENGTH] * 3


@only_on_the_test_device
@pytest.mark.parametrize("disk", [False, True])
def test_a_failing_device_costs_only_what_was_nowhere_else(local_node, connect, driver, tmp_path, disk):
    below = {"disk": tmp_path, "disk_bytes": 8 << 20} if disk else {}
    node = local_node(RUN_BYTES, device_bytes=4 * RUN_BYTES, write_policy=WritePolicy.BACK, **below)
    old, _ = store_runs(node, cache := connect(node), 2)
    driver.broken = True

    def resumed():
        try:
            return [old.resumes_at(cache, ATTENTION)]
        except kvcairn.LoadFailed:
            return None

    assert resumed() is None and wait_for(resumed) == [LENGTH * disk]
    new = Run(LENGTH, 5)
    assert new.store(cache, ATTENTION) == new.resumes_at(cache, ATTENTION) == LENGTH
    assert metric(node, "errors_total", kind="device") and "kvcairn_device_healthy 0" in http_get(
        f"{node.url}/metrics"
    )


@pytest.mark.parametrize("policy", list(WritePolicy))
@pytest.mark.parametrize("disk", [False, True])
def test_many_conversations_under_pressure_get_their_own_bytes(local_node, connect, tmp_path, policy, disk):
    below = {"disk": tmp_path, "disk_bytes": 3 << 20} if disk else {}
    node = local_node(2 << 20, device_bytes=1 << 20, write_policy=policy, **below)

    def converse(number):
        cache, chance, hits = connect(node, shared_memory=number % 2 == 0), random.Random(number), 0
        runs = [Run(150, 10 * number + seed) for seed in range(4)]
        for _ in range(60):
            run = chance.choice(runs)
            hits += run.resumes_at(cache, HYBRID) > 0
            run.store(cache, HYBRID, chance.randrange(1, 150))
        return hits

    with ThreadPoolExecutor(3) as threads:
        assert min(threads.map(converse, range(3))) > 0
    at_rest(node)
    assert metric(node, "evictions_total", budget="device") and metric(
        node, "hit_tokens_total", tier="device"
    )
    assert not metric(node, "errors_total")


def test_more_than_the_device_has_is_refused(local_node):
    with pytest.raises(StartError, match="free on the device"):
        local_node(device_bytes=10 << 40)
