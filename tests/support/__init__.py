"""Models, prompts and checks that many tests use.

clusters.py       fixtures for several nodes
redis_servers.py  Redis with replicas, under Sentinels and as a Cluster
s3_servers.py     a real S3 server, and a relay that makes it fail
"""

import urllib.request
from unittest import mock

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import kvcairn
from benchmarks.rig import wait_for as wait_for
from kvcairn_node.index.allocation.extents import RUN, extents_for
from kvcairn_node.index.residency import states
from kvcairn_node.index.tree import CHECKPOINT, PAGE, ROOT

PAGE_TOKENS = 16
# A page is 32 KiB and its checksums: nine extents.
PAGE_BYTES = 9 * 4096
ATTENTION = kvcairn.Space("test/attention@1", kvcairn.Layout(4, 2, 64, "float16"), PAGE_TOKENS)
HYBRID = kvcairn.Space("test/hybrid@1", kvcairn.Layout(4, 2, 64, "float16", recurrent=True), PAGE_TOKENS)
# Where a store's and a load's bytes move, with shared memory and without.
MOVES = {
    True: ("kvcairn.transfer.transports.Mapped.store", "kvcairn.transfer.transports.Mapped.load"),
    False: ("kvcairn.protocol.channel.Channel.send_bulk", "kvcairn.protocol.channel.Channel.receive_bulk"),
}


class Run:
    """One computation: tokens, random bytes as their KV, and a state for each length."""

    def __init__(self, length, seed=0, tokens=None):
        random = np.random.default_rng(seed)
        self.seed = seed
        self.tokens = random.integers(0, 50_000, length).tolist() if tokens is None else list(tokens)
        self.kv = random.integers(0, 1 << 16, (4, 2, 2, length, 64), np.uint16).view(np.float16)

    def state(self, length):
        return {"ssm.0": np.random.default_rng([self.seed, length]).random((8, 32), np.float32)}

    def branch(self, at, length, seed):
        other = Run(length, seed)
        other.tokens[:at] = self.tokens[:at]
        other.kv[..., :at, :] = self.kv[..., :at, :]
        return other

    def store(self, cache, space, length=None, **options):
        length = len(self.tokens) if length is None else length
        state = self.state(length) if space.layout.recurrent else None
        return cache.store(space, self.tokens[:length], self.kv[..., :length, :], state, **options).result()

    def check(self, hit, space):
        kv, state = hit.load()
        assert same(kv, self.kv[..., : hit.length, :])
        if space.layout.recurrent and hit.length:
            assert state.keys() == {"ssm.0"}
            assert same(state["ssm.0"], self.state(hit.length)["ssm.0"])

    def resumes_at(self, cache, space):
        """How far this run can be resumed, with every byte checked."""
        with cache.match(space, self.tokens) as hit:
            self.check(hit, space)
            return hit.length

    def turn(self, cache, space, length, expect):
        with cache.match(space, self.tokens[:length]) as hit:
            assert hit.length == expect
            self.check(hit, space)
            assert self.store(cache, space, length, after=hit) == length


def evict_before_leases(node, times):
    """Have the node drop the last page that a lookup asks for, so many times."""
    with node.storage.locked() as index:
        acquire = index.acquire

        def evict_first(checkpoints, last_page, *rest):
            if index.acquire.call_count <= times:
                index.residency.remove(index.tree.newest(last_page), "evicted")
            return acquire(checkpoints, last_page, *rest)

        index.acquire = mock.Mock(side_effect=evict_first)


def same(a, b):
    return (a.shape, a.dtype, a.tobytes()) == (b.shape, b.dtype, b.tobytes())


def http_get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=30) as response:
        return response.read().decode()


def metric(server, name, **labels):
    """The sum of the matching series of a node or an engine."""
    families = text_string_to_metric_families(http_get(f"{server.url}/metrics"))
    samples = [sample for family in families for sample in family.samples if sample.name == f"kvcairn_{name}"]
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def check_invariants(index):
    """Recount everything that the index keeps count of."""
    tree, residency = index.tree, index.residency
    live = [entry for root in index.spaces for entry in tree.subtree(root)]
    deleting = [entry for entry in residency.attached if residency.state[entry] == states.DELETING]
    assert sum(state != states.FREE for state in residency.state) == len(live) + len(deleting)
    for kind in (ROOT, PAGE, CHECKPOINT):
        assert tree.count[kind] == sum(tree.kind[entry] == kind for entry in live)

    def extents(column):
        taken = []
        for entry in live + deleting:
            own = [
                at for first, count in RUN.iter_unpack(column[entry]) for at in range(first, first + count)
            ]
            on_disk = column is residency.disk_runs
            size = (on_disk and residency.packed_size[entry]) or tree.size[entry]
            assert not own or len(own) == extents_for(size) + (on_disk and len(column[entry]) > 64)
            if on_disk and own:
                disk = residency.slot[entry] // residency.disk._slots_each
                assert {at // residency.disk.extents_each for at in own} == {disk}, "it lies on two disks"
            taken += own
        assert len(taken) == len(set(taken)), "two entries share an extent"
        return len(taken)

    assert residency.host.free + extents(residency.host_runs) + residency.incoming == residency.host.capacity
    if residency.device:
        assert residency.device.free + extents(residency.device_runs) == residency.device.capacity
    if residency.disk:
        assert residency.disk.extents.free + extents(residency.disk_runs) == residency.disk.extents.capacity
        packed = [entry for entry in live + deleting if residency.packed_size[entry]]
        gains = [extents_for(tree.size[e]) - extents_for(residency.packed_size[e]) for e in packed]
        assert residency.extents_gained == sum(gains) and min(gains, default=1) > 0
        assert all(residency.disk_runs[entry] for entry in packed)
    for share in index.shares.by_tenant.values():
        own = [entry for entry in live if index.shares.of(entry) is share and tree.kind[entry] != ROOT]
        assert 0 <= share.used - sum(extents_for(tree.size[entry]) for entry in own) <= residency.incoming
        pinned = {
            entry for end in index.pins.until if index.shares.of(end) is share for entry in tree.chain(end)
        }
        assert share.pinned == sum(extents_for(tree.size[entry]) for entry in pinned)
        copies = [copy for end, copy in index.copies.ends.items() if end in own]
        assert index.copies.extents[share.tenant] == sum(copy.extents for copy in copies)
        assert share.checkpoints == sum(tree.kind[entry] == CHECKPOINT for entry in own)
    assert (index.shares.leases.taken >= len(index.leases)) and index.shares.pins.taken == len(
        index.pins.until
    )
    ends = {end: session for session, own in index.sessions._ends.items() for end in own}
    assert ends == index.sessions.by_end and ends.keys() <= set(live) and all(index.sessions._ends.values())
    for entry in live:
        state = residency.state[entry]
        assert tree.find(tree.key[entry], tree.version[entry]) == entry
        if state == states.ROOT:
            assert list(tree.children(entry)) or entry in residency.held
            continue
        assert bool(residency.host_runs[entry]) == (state not in states.NOT_IN_HOST)
        assert residency.on_device[entry] or state not in (states.DEVICE, states.FETCHING)
        assert residency.device_runs[entry] or not residency.on_device[entry]
        assert bool(residency.disk_runs[entry]) == (state in states.ON_DISK | {states.SAVING})
        assert (entry in residency.save_queue) == (state == states.QUEUED)
        if state in states.ON_DISK:
            assert residency.state[tree.parent[entry]] in states.ON_DISK | {states.ROOT}


def save_all(index, saved=True):
    """Do the disk's part for an index that has none."""
    while index.residency.save_queue:
        for entry in index.saves.begin(dict.fromkeys(index.saves.next_batch(0, 1), 0)):
            index.saves.end(entry, saved)


def empty_buffers(cache, pages):
    """Paged buffers for ATTENTION, and a view of their memory in the shape of `Run.kv`."""
    memory = np.zeros((4, 2, pages, 16, 2, 64), np.float16)
    buffers = cache.register(ATTENTION, [kvcairn.Buffer(layer, "split-kv-first", 16) for layer in memory])
    return buffers, memory.reshape(4, 2, pages * 16, 2, 64).swapaxes(2, 3)
