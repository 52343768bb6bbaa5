"""What one tenant holds, or one setting says, costs nobody else their data."""

import contextlib
import itertools

import numpy as np
import pytest

import kvcairn
from kvcairn.model import page_format
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn_node.config import WritePolicy
from kvcairn_node.index.index import DiskContents, Index
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.quotas import shares
from kvcairn_node.index.residency import states
from kvcairn_node.index.tree import Tree
from kvcairn_node.storage.transfers import writing
from tests.node.index.test_index import config, lease, offer, pages, store
from tests.support import ATTENTION, HYBRID, PAGE_BYTES, Run, check_invariants, metric, save_all, wait_for
from tests.support.clusters import A, B, replace, tenants_file

HOST_PAGES = 64


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(writing, "SILENT_SECONDS", 0.1)


@pytest.fixture
def shared(local_node, connect, tmp_path):
    """A node on which tenant a has a quota and b has none, and a client of each."""

    def start(**settings):
        replace(tmp_path / "tenants", tenants_file(a_quota=24 * PAGE_BYTES))
        node = local_node(HOST_PAGES * PAGE_BYTES, tenants=tmp_path / "tenants", **settings)
        return node, connect(node, credential=A), connect(node, credential=B)

    return start


def warm(cache, count):
    runs = [Run(64, seed) for seed in range(count)]
    assert {run.store(cache, ATTENTION) for run in runs} == {64}
    return lambda: sum(run.resumes_at(cache, ATTENTION) == 64 for run in runs)


def open_half(cache, number):
    write = cache.prepare(ATTENTION, range(number, number + 16 * HOST_PAGES // 2))
    assert write.ticket.result()
    return write


def one_of_two_ranks(cache, number):
    layers = [kvcairn.Buffer(each, "split-kv-first", 16) for each in np.zeros((4, 2, 32, 16, 1, 64), "f2")]
    return cache.register(ATTENTION, layers, rank=number, ranks=2)


def test_writes_whose_ranks_never_send_evict_nothing_and_hold_up_no_store(local_node, connect):
    cache = connect(node := local_node(HOST_PAGES * PAGE_BYTES))
    left = warm(cache, 14)
    writes = [open_half(cache, number) for number in range(3)]
    assert Run(64, 99).store(cache, ATTENTION) == 64
    for write in writes:
        write.cancel()
    assert [write.stored.result() for write in writes] == [0, 0, 0]
    assert (left(), metric(node, "evictions_total")) == (14, 0)


def test_writes_that_only_one_rank_sends_displace_half_of_the_tier_at_most(local_node, connect):
    cache = connect(local_node(HOST_PAGES * PAGE_BYTES))
    left, blocks = warm(cache, 16), np.arange(HOST_PAGES // 2)
    rank, writes = one_of_two_ranks(cache, 0), []
    for number in range(4):
        writes.append(open_half(cache, number))
        rank.store(writes[-1].ticket.result(), blocks).wait()
    writes[-1].cancel()
    assert [write.stored.result() for write in writes] == [0] * 4
    assert left() == 8


@pytest.mark.parametrize("tenants", [False, True])
def test_writes_that_fill_the_tier_may_be_open_together_on_a_full_cache(local_node, connect, shared, tenants):
    cache = shared()[2] if tenants else connect(local_node(HOST_PAGES * PAGE_BYTES))
    warm(cache, 16)
    writes, ranks = [open_half(cache, n) for n in range(2)], [one_of_two_ranks(cache, n) for n in range(2)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "SILENT_SECONDS", 60)
        for write, rank in itertools.product(writes, ranks):
            rank.store(write.ticket.result(), np.arange(32)).wait()
    assert [write.stored.result() for write in writes] == [512, 512]


def test_another_tenant_s_open_writes_leave_room_to_load_and_store(shared, tmp_path):
    node, a, b = shared(disk=tmp_path / "disk", disk_bytes=8 << 20)
    left = warm(a, 5)
    writes = [open_half(b, number) for number in range(3)]
    one_of_two_ranks(b, 0).store(writes[-1].ticket.result(), np.arange(32)).wait()
    assert metric(node, "tenant_held", tenant="b", what="transfer_bytes") == HOST_PAGES // 2 * PAGE_BYTES
    assert (left(), Run(64, 99).store(a, ATTENTION)) == (5, 64)
    for write in writes:
        write.cancel()


def test_another_tenant_s_stalled_readers_leave_room_to_load_and_store(shared, stack, tmp_path):
    node, a, b = shared(disk=tmp_path / "disk", disk_bytes=32 << 20)
    left, size = warm(a, 5), page_format.page_bytes(ATTENTION)
    whole = np.array([0, size, size, 0], np.int64).tobytes()
    for run in (Run(16 * 40, seed) for seed in range(10, 14)):
        run.store(b, ATTENTION)
    with contextlib.ExitStack() as stalled:
        node.services.offer.transports["nixl"] = b""  # Which is held until its reader answers, however small.
        for seed in range(10, 14):
            hit = stalled.enter_context(b.match(ATTENTION, Run(16 * 40, seed).tokens))
            reader = Connection.open(node.address, "", Dialer(credential=lambda: B), 30)
            stalled.enter_context(reader.socket)
            reader.send(wire.Read(hit.ticket.lease, 0, 40, (size, 0), (whole, b""), ["nixl"]))
        wait_for(lambda: metric(node, "tenant_held", tenant="b", what="requests") == 4)
        wait_for(lambda: len(node.storage._residency.attached) >= HOST_PAGES // 2)
        del node.services.offer.transports["nixl"]
        assert (left(), Run(64, 99).store(a, ATTENTION)) == (5, 64)
        assert metric(node, "tenant_held", tenant="b", what="transfer_bytes") == HOST_PAGES // 2 * PAGE_BYTES


def test_no_tenant_takes_all_leases(shared, monkeypatch, stack):
    monkeypatch.setattr(shares, "MAX_LEASES", 8)
    (_, a, b), run = shared(), Run(16)
    assert run.store(a, ATTENTION) == run.store(b, ATTENTION) == 16
    hits = [stack.enter_context(b.match(ATTENTION, run.tokens)) for _ in range(8)]
    assert [hit.length for hit in hits] == [16] * 4 + [0] * 4
    assert run.resumes_at(a, ATTENTION) == 16


def test_no_tenant_takes_all_connections(shared, monkeypatch, stack, connect):
    monkeypatch.setattr(shares, "MAX_CONNECTIONS", 32)
    node, *_ = shared()
    with pytest.raises(ProtocolError, match=r"tenant b has its limit of 1\d connections"):
        for _ in range(17):
            stack.enter_context(Connection.open(node.address, "", Dialer(credential=lambda: B), 30).socket)
    assert Run(16).store(connect(node, credential=A), ATTENTION) == 16
    assert metric(node, "refusals_total", limit="connections")


def test_no_tenant_takes_all_open_writes(shared, monkeypatch):
    monkeypatch.setattr(shares, "MAX_OPEN_WRITES", 4)
    node, a, b = shared()
    writes = []
    for number in range(3):
        (write := b.prepare(ATTENTION, range(number, number + 16))).ticket.result()
        writes.append(write)
    assert [bool(write.ticket.result()) for write in writes] == [True, True, False]
    assert Run(16).store(a, ATTENTION) == 16
    assert metric(node, "refusals_total", limit="open_writes") == 1
    for write in writes:
        write.cancel()


@pytest.mark.parametrize("quotas", [{"a": 50, "b": 50_000}, {"a": 1}], ids=["another's", "its own"])
def test_a_mistaken_quota_evicts_nothing_while_there_is_room(quotas):
    index = Index(config(100))
    index.set_quotas({"a": 50 * 4096})
    store(index, "a" * 40)
    index.set_quotas({name: extents * 4096 for name, extents in quotas.items()})
    store(index, "b" * 30, tenant="b")
    assert pages(index, "a" * 40) == 40


def test_an_oversized_quota_takes_nothing_from_a_sensible_one_on_a_full_node():
    index = Index(config(100))
    index.set_quotas({"a": 40 * 4096, "b": 50_000 * 4096})
    store(index, "a" * 40)
    for name in "cdefg":
        store(index, name * 30, tenant="b")
    assert (pages(index, "a" * 40), pages(index, "g" * 30, "b")) == (40, 30)


def test_a_start_with_a_mistaken_quota_and_checkpoint_budget_keeps_entries_and_pins(
    node_process, connect, disk_flags, tmp_path
):
    replace(tenants := tmp_path / "tenants", tenants_file(a_quota="8Mi"))
    node, runs = node_process("--tenants", tenants, *disk_flags), [Run(70, seed) for seed in range(3)]
    for run in runs:
        run.store(cache := connect(node, credential=A), HYBRID)
    assert cache.pin(HYBRID, runs[0].tokens, 600) == 70
    node.kill()
    replace(tenants, tenants_file(a_quota="64Ki"))
    cache = connect(node_process("--tenants", tenants, "--max-checkpoints", 1, *disk_flags), credential=A)
    assert [run.resumes_at(cache, HYBRID) for run in runs] == [70] * 3
    assert cache.unpin(HYBRID, runs[0].tokens)


def test_a_pin_looks_only_at_the_entries_that_no_other_pin_holds(monkeypatch):
    index, names = Index(config(2000)), ["d" * 300 + chr(0x100 + number) for number in range(100)]
    for name in names:
        store(index, name)
    ends = [index.tree.newest(shares.scope_of("a") + offer(name).chain[-16:]) for name in names]
    looks = itertools.count()

    class Counted(list):
        def __getitem__(self, entry):
            next(looks)
            return super().__getitem__(entry)

    with monkeypatch.context() as patch:
        patch.setattr(index.tree, "parent", Counted(index.tree.parent))
        for end in ends:
            index.pins.check_room(end)
            index.pins.pin(end, 10)
    assert next(looks) < 10 * 400 and index.shares.named("a").pinned == 400
    index.residency.remove(ends[0], "damaged")
    index.pins.unpin(ends[1])
    check_invariants(index)
    index.pins.expire(10)
    assert index.shares.named("a").pinned == len(index.residency.held) == 0


def test_pins_have_a_limit(monkeypatch):
    monkeypatch.setattr(shares, "MAX_PINS", 2)
    store(index := Index(config(100)), "abc")
    *pinned, third = index.renew("a", lease(index, "abc", 0), 0)
    for entry in pinned:
        index.pins.pin(entry, 10)
    with pytest.raises(Gone, match="its limit of 2 pins"):
        index.pins.check_room(third)


def test_write_back_sends_a_batch_of_victims_down_and_then_frees_them_without_a_wait():
    index = Index(config(160, write_policy=WritePolicy.BACK), DiskContents(1000, 1000))
    names, residency = [chr(0x100 + number) for number in range(160)], index.residency
    for name in names:
        store(index, name)
    assert not index.room.reserve(4096, index.shares.named("a"))
    assert len(residency.save_queue) == 10
    save_all(index)
    assert len(index.room.reserve(4096, index.shares.named("a"), 10)) == 10
    assert list(residency.state).count(states.DISK) == 10 and all(pages(index, name) for name in names)


def test_write_back_frees_room_also_when_its_batch_is_worth_less_than_all_on_a_full_disk():
    index = Index(config(64, write_policy=WritePolicy.BACK), DiskContents(9, 9))
    residency, share = index.residency, index.shares.named("a")

    def write_what_is_queued():
        save_all(index)

    store(index, "a" * 8)
    residency.save(index.renew("a", lease(index, "a" * 8, 0), 0)[-1])  # It keeps all but one extent.
    write_what_is_queued()
    for number in range(56):
        store(index, chr(0x100 + number))
    assert len(index.room.reserve(4096, share, 9)) == 8 and len(residency.save_queue) > 1
    write_what_is_queued()
    assert index.room.reserve(4096, share)


def test_guarantees_go_to_the_smaller_quotas_first():
    account = shares.Shares(Tree(), 100, 100)
    account.set_quotas({name: extents * 4096 for name, extents in {"a": 500, "b": 10, "c": 60}.items()})
    assert [account.part_of(name) for name in "abcd"] == [0.45, 0.1, 0.45, 0]
