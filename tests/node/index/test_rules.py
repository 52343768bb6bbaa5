"""Purge and delete rules: what they cover, when they end, and what they cost."""

import gc
import sys

from kvcairn.model.identity import Origin
from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.index.rules.purges import Purges


def origin(order, run="run", time=0.0):
    return Origin(run, "engine", "pod", time, order)


def adopted(*rules):
    purges = Purges()
    for rule in rules:
        purges.adopt([rule], 0)
        purges.tidy(1 << 20)
    return purges


def test_a_rule_covers_by_order_whatever_the_times():
    purges = adopted(Rule(100.0, "a", "m", order=5))
    assert purges.cover("a", "m@1", origin(4, time=1e9)) and purges.cover("a", "m@1", origin(0, time=1e9))
    assert not purges.cover("a", "m@1", origin(5, time=0))
    assert not purges.cover("b", "m@1", origin(4)) and not purges.cover("a", "n@1", origin(4))


def test_a_rule_of_format_1_covers_only_entries_of_format_1_by_their_time():
    purges = adopted(Rule(100.0, origin="pod"))
    assert [purges.cover("a", "m", origin(0, time=time)) for time in (100.0, 101.0)] == [True, False]
    assert not purges.cover("a", "m", origin(purges.order_at(0)))


def test_the_next_order_is_above_all_that_is_known_whatever_the_clock():
    purges = adopted(Rule(0.0, order=Purges().next_order(4e9)))
    assert purges.next_order(0) == purges.highest + 1 > 4e12


def test_a_store_that_was_computed_before_a_purge_and_sent_after_it_is_covered():
    purges = Purges()
    purges.adopt([Rule(0.0, model="m", order=7)], now=50)
    assert [purges.cover("a", "m", origin(purges.order_at(born))) for born in (49, 51)] == [True, False]


def test_a_rule_ends_when_a_later_one_covers_it_and_is_not_taught_again():
    narrow = [Rule(0.0, "a", "m@1", "run", 2), Rule(0.0, "a", order=3, kind="delete", key=bytes(16))]
    others = [Rule(0.0, "b", order=4), Rule(0.0, "a", "m", order=9)]
    purges = adopted(*narrow, *others, wide := Rule(0.0, "a", order=5))
    assert purges.after(0)[0] == purges.all() == [*others, wide]
    assert purges.adopt(narrow, 0) == []


def test_no_call_does_more_work_for_there_being_more_rules():
    def lines_run(count):
        purges, lines = adopted(*(Rule(0.0, origin=f"run {n}", order=n + 2) for n in range(count))), []
        gc.collect()  # Or the finalizers of earlier tests may run in what is counted.
        sys.settrace(trace := lambda *_: lines.append(1) or trace)
        try:
            purges.cover("a", "m@1", origin(1))
            purges.adopt([Rule(0.0, origin="new", order=1 << 30)], 0)
            purges.adopt([Rule(0.0, "another", order=1 << 31)], 0), purges.tidy(1 << 20)
            purges.after(purges.serial - 1)
        finally:
            sys.settrace(None)
        return len(lines)

    assert lines_run(10_000) == lines_run(10)
