"""Each tenant's share of Redis."""

import pytest

from kvcairn_node.tiers.redis.shares import usable
from tests.support import ATTENTION, Run, metric, wait_for
from tests.support.clusters import A, B, replace, settle, tenants_file

pytestmark = pytest.mark.usefixtures("quick_maintenance")

REDIS_BYTES = 26 << 20
ROOM = usable(REDIS_BYTES)
TOKENS = 320  # Twenty pages, which take about a sixteenth of that.


@pytest.fixture
def start(redis, local_node, tenants):
    redis.client.config_set("maxmemory", REDIS_BYTES)

    tenants.write_text(tenants_file(a_quota="8Mi"))
    return lambda: local_node(32 << 20, redis=redis.url, tenants=tenants)


@pytest.fixture
def fill(connect):
    def filled(node, credential, seeds, tokens=TOKENS):
        cache, runs = connect(node, credential=credential), [Run(tokens, seed) for seed in seeds]
        for run in runs:
            assert run.store(cache, ATTENTION) == tokens
            settle(node)
        return runs

    return filled


@pytest.fixture
def kept(start, connect):
    """How much of each run a node finds that has only Redis."""

    def lengths(credential, runs):
        cache = connect(start(), credential=credential)
        return [run.resumes_at(cache, ATTENTION) for run in runs]

    return lengths


def test_what_is_within_a_share_outlasts_a_flood_through_other_nodes(start, fill, kept, redis):
    quiet, flooded = start(), [start(), start()]
    own = fill(quiet, A, range(3))
    flood = [run for turn in range(4) for run in fill(flooded[turn % 2], B, range(10 * turn, 10 * turn + 10))]
    assert kept(A, own) == [TOKENS] * 3
    lengths = kept(B, flood)
    assert lengths == sorted(lengths) and not lengths[0] and lengths.count(TOKENS) >= 12
    assert redis.client.info()["evicted_keys"] == 0
    wait_for(lambda: 0.98 * ROOM < metric(quiet, "tenant_redis_bytes") <= ROOM)
    assert len(redis.client.keys("*:h:*")) == len(redis.client.keys("*:c:*"))


def test_room_is_lent_while_it_is_free_whatever_the_quotas_and_is_taken_back(start, fill, kept, tenants):
    borrowed = fill(start(), B, range(14))
    replace(tenants, tenants_file(a_quota="100Gi"))
    own = fill(mistaken := start(), A, [0])
    assert kept(B, borrowed[::-1]) == [TOKENS] * 14
    own += fill(mistaken, A, range(1, 6))
    assert kept(A, own) == [TOKENS] * 6


def test_a_hit_in_redis_counts_as_a_use(start, fill, kept, connect):
    runs, reader = fill(start(), B, range(14)), start()
    assert runs[0].resumes_at(connect(reader, credential=B), ATTENTION) == TOKENS
    fill(reader, B, range(14, 18))
    assert kept(B, runs[:2]) == [TOKENS, 0]


def test_a_sequence_larger_than_redis_keeps_its_start_and_harms_no_other_tenant(start, fill, kept, redis):
    node = start()
    own, large = fill(node, A, range(3)), fill(node, B, [0], tokens=32 * TOKENS)
    assert kept(A, own) == [TOKENS] * 3 and 10 * TOKENS < kept(B, large)[0] < 20 * TOKENS
    assert redis.client.info()["evicted_keys"] == 0


def test_the_account_heals_whatever_redis_loses(start, fill, redis):
    def comes_to(size):
        wait_for(lambda: metric(node, "tenant_redis_bytes", tenant="a") == size)

    fill(node := start(), A, [0], tokens=32)
    whole = wait_for(lambda: metric(node, "tenant_redis_bytes", tenant="a"))
    redis.client.delete(*redis.client.keys("*{ledger}*"))
    wait_for(lambda: len(redis.client.keys("*{ledger}*")) == 2)
    comes_to(whole)
    redis.client.delete(redis.client.keys("*:c:*")[0])
    comes_to(whole / 2)
    redis.client.delete(*redis.client.keys("*:[hc]:*"))
    comes_to(0)
    wait_for(lambda: all(redis.client.ttl(hint) <= 1800 for hint in redis.client.keys("*:d:*")))
