"""A lookup finds what is left when a node evicts between its search and its lease."""

import threading
from unittest import mock

import pytest

from kvcairn.protocol.messages import Leased
from tests.support import ATTENTION, HYBRID, Run, evict_before_leases, metric, wait_for


def look_up(cache, run, space):
    """The hit's length and reason, and the requests that it took."""
    before = cache.stats()["lookup_requests"]
    with cache.match(space, run.tokens) as hit:
        run.check(hit, space)
        return hit.length, hit.reason, cache.stats()["lookup_requests"] - before


@pytest.mark.parametrize(
    ("space", "evictions", "expected"),
    [
        (ATTENTION, 1, (176, "not_stored", 4)),
        (ATTENTION, 2, (160, "not_stored", 6)),
        (HYBRID, 1, (64, "no_state", 4)),
    ],
    ids=["attention", "twice", "hybrid"],
)
def test_a_lookup_that_an_eviction_overtakes_hits_what_is_left_and_counts_once(
    node, connect, space, evictions, expected
):
    cache, run = connect(node), Run(16 * 12)
    run.turn(cache, space, 64, expect=0)
    run.turn(cache, space, 192, expect=64)
    evict_before_leases(node, evictions)
    with node.storage.locked() as index:
        index.note_lookup = mock.Mock(wraps=index.note_lookup)
    assert look_up(cache, run, space) == expected
    wait_for(lambda: metric(node, "lookups_total") == 3)
    assert index.note_lookup.call_count == 1


def test_a_lookup_that_is_always_overtaken_gives_up(node, connect):
    cache, run = connect(node), Run(16 * 12)
    run.store(cache, ATTENTION)
    evict_before_leases(node, 12)
    assert look_up(cache, run, ATTENTION) == (0, "not_stored", 6)


def test_a_node_that_refuses_what_it_still_has_is_not_asked_for_it_again(node, connect):
    cache, run = connect(node), Run(16 * 12)
    run.store(cache, ATTENTION)
    with node.storage.locked() as index:
        index.acquire = lambda *_: Leased()
    assert look_up(cache, run, ATTENTION) == (0, "not_stored", 3)


def test_a_second_search_that_hangs_ends_with_the_lookup_s_deadline(node, connect, stack):
    cache, run, released = connect(node, timeout=1), Run(16 * 12), threading.Event()
    stack.callback(released.set)
    run.store(connect(node), ATTENTION)
    evict_before_leases(node, 1)
    with node.storage.locked() as index:
        match = index.match

        def hang_after_the_eviction(*arguments):
            if index.acquire.called:
                released.wait()
            return match(*arguments)

        index.match = hang_after_the_eviction
    length, reason, requests = look_up(cache, run, ATTENTION)
    assert (length, requests) == (0, 3) and reason in ("timeout", "unreachable")


def test_ordinary_hits_and_misses_search_once(node, connect):
    cache, run = connect(node), Run(150)
    other_tail = run.branch(146, 150, seed=1)
    assert look_up(cache, run, ATTENTION) == (0, "not_stored", 1)
    run.store(cache, ATTENTION)
    run.store(cache, HYBRID)
    assert look_up(cache, run, ATTENTION) == look_up(cache, run, HYBRID) == (150, "complete", 2)
    # The node offers these a length of 150 too, and leases less.
    assert look_up(cache, other_tail, ATTENTION) == (144, "not_stored", 2)
    assert look_up(cache, other_tail, HYBRID) == (0, "no_state", 2)
