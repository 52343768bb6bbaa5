import random
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kvcairn.model import hashing
from kvcairn.model.identity import Origin, SpaceInfo
from kvcairn.protocol import messages as wire
from kvcairn.util.address import Address
from kvcairn_node.config import Config, Eviction, WritePolicy
from kvcairn_node.index.allocation.extents import RUN, Extents
from kvcairn_node.index.eviction.policy import LeastRecentlyUsed
from kvcairn_node.index.eviction.victims import Victims
from kvcairn_node.index.index import DiskContents, Index
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas.shares import scope_of, scoped
from kvcairn_node.index.records import resumable
from kvcairn_node.index.residency import states
from kvcairn_node.index.tree import NONE, Tree
from kvcairn_node.index.write import IndexWrite
from tests.support import check_invariants, save_all

CONTENT_HASH = bytes(16)


def config(extents, **settings):
    return Config(Address("", 0), None, extents * 4096, **settings)


def offer(name, checkpoint_bytes=0):
    """A page of two tokens for each letter of `name`, and then a checkpoint one token on."""
    chain = b"".join(hashing.digest(name[:end].encode()) for end in range(len(name) + 1))
    checkpoint = (
        wire.Checkpoint(end_key(name), 2 * len(name) + 1, checkpoint_bytes, CONTENT_HASH)
        if checkpoint_bytes
        else None
    )
    earlier = b"".join(end_key(name[:end]) for end in reversed(range(len(name))))
    origins = [(0, Origin("", "", "", 0))]
    space = SpaceInfo(chain[:16], "m@1", 2, strict=True)
    return wire.Prepare(space, chain, 4096, origins, CONTENT_HASH * len(name), checkpoint, earlier)


def end_key(name):
    return hashing.digest(name.encode() + b".")


def store(index, name, checkpoint_bytes=0, tenant="a"):
    write = IndexWrite(index, tenant, offer(name, checkpoint_bytes))
    while write.next < write.end:
        write.publish(index.room.reserve(write.size(write.next), write.share), [CONTENT_HASH])
    write.finish()


def pages(index, name, tenant="a"):
    return index.match(scoped(scope_of(tenant), offer(name).chain), False).pages


def lease(index, name, now, tenant="a"):
    keys = scoped(
        scope_of(tenant), end_key(name) + hashing.digest(name[: pages(index, name, tenant)].encode())
    )
    leased = index.acquire(keys[:1], keys[1], False, now)
    index.catch_up()
    return leased.lease


def hit(index, name):
    index.let_go(index.leases.end("a", lease(index, name, 0)))


@given(st.lists(st.tuples(st.integers(1, 40), st.integers(0, 20)), max_size=60))
def test_every_free_extent_can_be_used_and_all_join_again(steps):
    extents, held = Extents(100), []
    for count, victim in steps:
        free, runs = extents.free, extents.take(count)
        assert (runs is not None) == (count <= free)
        held += [runs] if runs else []
        taken = [at for first, n in RUN.iter_unpack(b"".join(held)) for at in range(first, first + n)]
        assert len(taken) == len(set(taken)) == 100 - extents.free
        if victim < len(held):
            extents.give_back(held.pop(victim))
    extents.give_back(b"".join(held))
    assert extents.take(100) == struct.pack("<II", 0, 100)


def test_the_least_recently_used_sequence_goes_first_and_from_its_end():
    index = Index(config(9, policy=Eviction.LRU))
    for name in ("aaa", "bbb", "ccc"):
        store(index, name)
    hit(index, "aaa")
    store(index, "dd")
    assert [pages(index, name) for name in ("aaa", "bbb", "ccc", "dd")] == [3, 1, 3, 2]


@pytest.mark.parametrize("policy", Eviction)
@pytest.mark.parametrize("seed", range(10))
def test_room_for_many_entries_at_once_costs_just_what_it_does_one_by_one(policy, seed):
    def survivors(most):
        index, chance = Index(config(120, policy=policy)), random.Random(seed)
        names = ["".join(chance.choices("abc", k=3)) + "x" * chance.randint(1, 12) for _ in range(12)]
        for name in names:
            store(index, name, chance.choice([0, 5000]))
            hit(index, chance.choice(names)[: chance.randint(1, 15)])
        lease(index, names[0][:-2], 0)
        index.residency.attach(index.tree.newest(scope_of("a") + offer(names[1][:-1]).chain[-16:]))
        for _ in range(80 // most):
            assert len(index.room.reserve(4096, index.shares.named("a"), most)) == most
        return [pages(index, name) for name in names], index.residency.evictions["host"]

    kept, evictions = survivors(1)
    assert evictions and any(kept)
    assert survivors(40) == (kept, evictions)


def test_a_write_that_has_some_room_revokes_no_lease_while_the_disk_works():
    index = Index(config(12), DiskContents(200, 200))
    index.set_quotas({"a": 100 * 4096})
    store(index, "b" * 8, tenant="b")
    held = lease(index, "b" * 8, 0, "b")
    save_all(index, saved=False)
    index.residency.failed_saves.update(index.live(range(99)))
    assert len(index.room.reserve(4096, index.shares.named("a"), 8)) == 4
    assert held in index.leases and pages(index, "b" * 8, "b") == 8


def test_a_page_that_is_read_on_its_way_to_the_device_is_not_fetched_back():
    index, fetched = Index(config(4, device_bytes=4096, write_policy=WritePolicy.BACK)), []
    store(index, "a")
    ((page, backed_up),) = index.swaps.begin(fetched.append)
    index.copy_up([page])
    index.swaps.end(page, True, backed_up)
    assert not index.swaps.begin(fetched.append) and not fetched
    assert index.residency.state[page] == states.DEVICE and not index.residency.swap_queue


def test_checkpoints_before_a_branch_s_last_two_turns_go_first_except_forks():
    index = Index(config(100, max_checkpoints=5))
    for name in ("z", "s"):  # An idle conversation, and a system prompt that many start from.
        store(index, name, 1)
    hit(index, "s")
    for turn in range(1, 6):
        hit(index, "s" + "a" * (turn - 1))
        store(index, "s" + "a" * turn, 1)
    kept = [
        name
        for name in ("z", "s", "sa", "saa", "saaa", "saaaa", "saaaaa")
        if index.tree.newest(scope_of("a") + end_key(name)) != NONE
    ]
    assert kept == ["z", "s", "saaa", "saaaa", "saaaaa"]


def test_one_conversation_never_supersedes_another_s_newest_checkpoint():
    index = Index(config(100, max_checkpoints=6))
    for name in ("z", "sa", "sb", "sc"):
        store(index, name, 1)
    for name in ("sc", "scc", "sccc", "scccc"):
        hit(index, name)
        store(index, name + "c", 1)
    assert all(index.tree.newest(scope_of("a") + end_key(name)) != NONE for name in ("z", "sa", "sb"))


def test_a_hot_system_prompt_does_not_make_every_conversation_hot():
    index = Index(config(100, write_policy=WritePolicy.SELECTIVE), DiskContents(100, 100))
    store(index, "s", 1)
    for name in ("sa", "sb", "sc", "sd"):
        hit(index, "s")
        store(index, name, 1)
    assert len(index.residency.save_queue) == 2  # The prompt's page and its checkpoint.


class Traffic:
    """Writers, readers and a failing disk, interleaved a step at a time."""

    def __init__(self, seed, policy):
        self.random = random.Random(seed)
        self.config = config(24, write_policy=policy, max_checkpoints=6, lease_seconds=30)
        self.index = Index(self.config, DiskContents(40, 30, disks=1 + seed % 2))
        self.index.set_quotas({"b": 12 * 4096})
        self.residency = self.index.residency
        self.now = 0

    def name(self):
        return "".join(self.random.choices("ab", k=self.random.randint(0, 9)))

    def writer(self):
        request = offer(self.name(), self.random.choice([0, 100, 10_000]))
        write = IndexWrite(self.index, self.random.choice("aab"), request)
        while write.next < write.end and self.random.random() > 0.03:
            most = self.random.randint(1, write.alike(write.next))
            places = self.index.room.reserve(write.size(write.next), write.share, most)
            yield
            write.publish(places, [CONTENT_HASH] * len(places))
        write.finish()

    def reader(self):
        held = lease(self.index, self.name(), self.now, self.random.choice("aab"))
        for position in range(10):
            try:
                entry = self.index.renew(None, held, self.now)[position]
            except (Gone, IndexError):
                break
            if self.residency.state[entry] == states.DISK and self.index.room.begin_load(entry):
                yield
                self.residency.end_load(entry, self.random.random() > 0.02)
            elif self.residency.state[entry] in states.READABLE:
                self.residency.attach(entry)
                runs = self.residency.host_runs[entry]
                if self.random.random() < 0.01:
                    self.residency.remove(entry, "damaged")
                yield
                assert self.residency.host_runs[entry] == runs
                self.residency.detach(entry)
        if self.random.random() > 0.1:
            self.index.let_go(self.index.leases.end(None, held))

    def disk(self):
        while batch := self.index.saves.next_batch(self.random.randrange(20_000), 4):
            can_shrink = [entry for entry in batch if self.index.tree.size[entry] > 4096]
            packed = {entry: self.random.choice([0, 4000]) for entry in can_shrink}
            begun = self.index.saves.begin(dict.fromkeys(batch, 0) | packed)
            yield
            saved = self.random.random() > 0.05
            for entry in begun if saved else reversed(begun):
                self.index.saves.end(entry, saved)

    def run(self, steps):
        actors = {}
        kinds = [self.writer, self.writer, self.reader, self.reader, self.disk]
        for self.now in range(steps):
            which = self.random.randrange(len(kinds))
            if next(actors.setdefault(which, kinds[which]()), "done") == "done":
                del actors[which]
            self.index.let_go(self.index.leases.expire(self.now))
            check_invariants(self.index)
            assert all(
                s.checkpoints <= 6 and s.used <= (s.quota or s.used)
                for s in self.index.shares.by_tenant.values()
            )
        for actor in [*actors.values(), self.disk()]:
            list(actor)
        self.index.let_go(self.index.leases.expire(steps + 30))


@pytest.mark.parametrize("policy", WritePolicy)
@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_keeps_the_books_and_leaks_nothing(seed, policy):
    traffic = Traffic(seed, policy)
    traffic.run(3000)
    index, residency = traffic.index, traffic.residency
    assert not (index.leases or residency.held or residency.attached or residency.incoming)
    assert residency.evictions["host"] and residency.evictions["disk"]

    records = [index.record(entry) for entry, state in enumerate(residency.state) if state in states.ON_DISK]
    records.sort(key=lambda record: (record.length, record.is_checkpoint))  # Parents are written first.
    spaces = {index.tree.key[root]: home for root, home in index.spaces.items()}
    assert len(resumable(records, spaces)) == len(records) > 0
    check_invariants(
        Index(traffic.config, DiskContents(40, 30, resumable(records, spaces), spaces, 1 + seed % 2))
    )

    # Every entry can still be evicted: none has dropped out of the queue of victims.
    residency.disk_works = False
    index.set_quotas({})
    assert index.room.reserve(24 * 4096, index.shares.named("a"))


def test_victims_that_are_never_asked_for_stay_few_and_in_order():
    tree = Tree()
    policy = LeastRecentlyUsed(tree, float)
    entries = [tree.add_root(bytes([number]), bytes(16)) for number in range(100)]
    victims = Victims(tree, policy, [1] * 100, lambda entry: entry in entries)
    for turn in range(20_000):
        # The first stays on top, and each of the others leaves a stale item behind when its grade returns.
        for grade in (2, 1):
            entry = entries[turn and 1 + turn % 99]
            policy.grades[entry], policy.ticks[entry] = grade, policy.now_tick()
            victims.offer(entry)
    assert sum(map(len, victims._heaps[1].values())) < 400
    for entry in sorted(entries, key=policy.rank):
        assert victims.first(1) == entry
        entries.remove(entry)
