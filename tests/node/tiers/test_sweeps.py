"""A sweep of a shared tier removes what was computed on purged entries, and holds no object for each."""

import errno
import random
import sys
from unittest.mock import Mock

import pytest

from kvcairn.model.identity import Origin
from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.tiers.shared import Entry, Header, SharedTier, TierFailed


class Listed(SharedTier):
    open = find = read = write = None

    def __init__(self, entries):
        super().__init__(Purges())
        self.purges.adopt([Rule(2.0, origin="bad", order=100)], 0.0)
        self.entries, self.removed = entries, []

    def scan(self):
        return iter(self.entries)

    def remove(self, entries):
        self.removed += entries
        return len(entries)


def entry(name, parent, length, engine="good", tenant="a", order=50, is_checkpoint=False):
    origin = Origin("", engine, "", 1.0, order)
    return Entry(
        bytes(24),
        name.to_bytes(16),
        Header(parent.to_bytes(16), is_checkpoint, length, 1, tenant, "m", origin),
    )


@pytest.mark.parametrize("seed", range(5))
def test_it_removes_each_descendant_once_and_before_its_parent(seed):
    chance, entries, doomed = random.Random(seed), [], set()
    for tenant in "ab":  # They have the same versions, in other trees.
        lengths = {0: 0}
        for name in range(1, 1000):
            parent, is_checkpoint = chance.choice(list(lengths)), chance.random() < 0.2
            length, is_bad = lengths[parent] + (not is_checkpoint), chance.random() < 0.1
            if is_bad or (tenant, parent) in doomed:
                doomed.add((tenant, name))
            order = 10 if (tenant, name) in doomed else chance.randrange(20, 90)
            entries.append(
                entry(name, parent, length, "bad" if is_bad else "good", tenant, order, is_checkpoint)
            )
            if not is_checkpoint:
                lengths[name] = length
    tier = Listed(chance.sample(entries, len(entries)) + chance.sample(entries, 300))

    assert 256 < tier.sweep() == len(doomed) < len(entries)
    turn = {(e.header.tenant, int.from_bytes(e.version)): at for at, e in enumerate(tier.removed)}
    assert turn.keys() == doomed
    for at, each in enumerate(tier.removed):
        assert each in entries
        assert at < turn.get((each.header.tenant, int.from_bytes(each.header.parent_version)), at + 1)
    assert tier.oldest == min(e.header.origin.order for e in entries if e.header.origin.order > 10)


@pytest.mark.parametrize("engines", [("good", "bad"), ("bad", "good")])
def test_of_two_copies_the_purged_one_decides(engines):
    assert Listed([*(entry(1, 0, 1, engine) for engine in engines), entry(2, 1, 2)]).sweep() == 2


def test_an_empty_tier_leaves_nothing_older_than_the_last_rule():
    assert ((tier := Listed([])).sweep(), tier.oldest) == (0, 100)


def test_it_holds_no_object_for_each_entry():
    count, blocks = 20_000, []
    tier = Listed(entry(n + 1, n, n + 1, "good" if n else "bad") for n in range(count))
    tier.remove = lambda entries: blocks.append(sys.getallocatedblocks()) or len(entries)
    before = sys.getallocatedblocks()
    assert tier.sweep() == count
    assert max(blocks) - before < count / 2


def test_a_node_that_is_out_of_files_fails_the_sweep_so_that_it_is_tried_again(monkeypatch):
    monkeypatch.setattr("os.memfd_create", Mock(side_effect=OSError(errno.EMFILE, "Too many open files")))
    with pytest.raises(TierFailed, match="Too many open files"):
        Listed([entry(1, 0, 1, "bad")]).sweep()
