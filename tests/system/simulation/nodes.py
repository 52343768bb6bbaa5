"""Real nodes on disks that fail, each checked whenever its index's lock is released."""

import errno
import os
import threading
from types import SimpleNamespace

from greenlet import getcurrent

from kvcairn.model import hashing
from kvcairn.protocol import messages as wire
from kvcairn_kernels import crc32c
from kvcairn_node.config import StartError
from kvcairn_node.index import tree
from kvcairn_node.index.allocation.extents import spans
from kvcairn_node.index.eviction import turns
from kvcairn_node.index.residency import states
from kvcairn_node.maintenance import Maintenance
from kvcairn_node.node import Node
from kvcairn_node.observe import misses
from kvcairn_node.server import session
from kvcairn_node.server.tenants import DEFAULT_TENANT
from kvcairn_node.storage.transfers.writing import Writing
from kvcairn_node.tiers.disk import gauge, volume
from tests.support import check_invariants
from tests.system.simulation.model import HEAD_BYTES, HEADS, LAYERS, PAGE_TOKENS
from tests.system.simulation.world import Process

_SLICES = LAYERS * 2 * HEADS


class Machine:
    """A node, and what outlives it."""

    def __init__(self, run, config):
        self.config, self._run = config, run
        self.full_until = self.hangs_until = 0.0
        self.tears = 0  # So many more writes will be cut short, and said to be whole.
        self._sound, self.process = set(), None
        self.start()

    def start(self):
        ahead = self.process.clock_ahead if self.process else 0.0
        self.node, self.process = None, Process(f"node {self.config.listen.port}")
        self.process.machine, self._attached, self.edit_seen = self, {}, 0
        self.process.clock_ahead, self._run.starts = ahead, self._run.starts + 1
        if not self._run.keeps_rules:
            self._run.model.gone = frozenset()
        self._run.world.spawn(self.process, self._boot)

    def _boot(self):
        node = None
        while not node:
            try:
                node = Node(self.config).start()
            except StartError as error:
                assert "--tenants" in str(error)
                self._run.world.sleep(1)
        index, on_remove = node.storage._index, node.storage._residency._on_remove

        def removing(subtree, cause):
            share, taker = index.shares.of(subtree[0]), getcurrent().tenant
            # An administrator's hand-over stores as any tenant.
            if cause == "evicted":
                with self._run.world.checking():
                    assert not getcurrent().must_not_evict, f"an eviction {getcurrent().must_not_evict}"
                    assert share.excess or taker in (share.tenant, DEFAULT_TENANT), (
                        f"{taker} evicted in another's quota"
                    )
            self._run.seen[cause] += len(subtree)
            on_remove(subtree, cause)

        node.storage._residency._on_remove = removing
        node.storage._lock.check = lambda: self._check(node.storage, index)
        self.node = node

    def _check(self, storage, index):
        check_invariants(index)
        before, runs, state = self._attached, index.residency.host_runs, index.residency.state
        self._attached = {e: runs[e] for e in index.residency.attached if state[e] in states.READABLE}
        for entry in before.keys() & index.residency.attached.keys():
            assert runs[entry] == before[entry], "an entry lost its memory while it was in use"
        for entry, state in enumerate(index.residency.state if not self._run.damages else ()):
            if state in states.READABLE and not index.space_of(entry).space.objects:
                places = spans(index.residency.host_runs[entry], index.tree.size[entry])
                found = b"".join(storage.arena.views(places)), index.tree.content_hash[entry]
                if found not in self._sound:
                    is_page = index.tree.kind[entry] == tree.PAGE
                    _check_bytes(*found, PAGE_TOKENS if is_page else index.tree.length[entry] % PAGE_TOKENS)
                    self._sound.add(found)

    def held(self):
        with self.node.storage.locked() as index:
            residency, services = index.residency, self.node.services
            counts = {
                "leases": len(index.leases) + (len(services.shared.leases) if services.shared else 0),
                "holds": len(residency.held),
                "attached entries": len(residency.attached),
                "reserved extents": residency.incoming,
                "open writes": len(services.writing.open) + services.handover.writes_under_way,
                "extents in transfer": index.shares.in_transfer.taken,
                "loans": len(services.loans._loans),
            }
        return {name: count for name, count in counts.items() if count}


def _check_bytes(stored, content_hash, tokens):
    size, slices = tokens * HEAD_BYTES, _SLICES + (tokens != PAGE_TOKENS)
    edges = [*range(0, size * slices, size)] if size else [0] * slices
    data = stored[: -4 * slices]
    pieces = (data[start:end] for start, end in zip(edges, [*edges[1:], len(data)], strict=True))
    sums = b"".join(crc32c(piece).to_bytes(4, "little") for piece in pieces)
    assert data + sums == stored and hashing.digest(b"S" + sums) == content_hash, (
        "a findable entry is not whole"
    )


def install(run):
    world, answer, publish, reload_files = (
        run.world,
        session._answer,
        Writing.publish,
        Maintenance.reload_files,
    )

    def reach_disk():
        machine = getcurrent().process.machine
        world.do_io()
        world.wait(lambda: machine.hangs_until <= world.now, max(0, machine.hangs_until - world.now))
        return machine

    def read(*arguments):
        reach_disk()
        return os.preadv(*arguments)

    def write(fd, views, offset):
        machine, data = reach_disk(), b"".join(views)
        if machine.full_until > world.now and machine.node:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if not machine.tears:
            return os.pwrite(fd, data[: world.random.choice([len(data), 4096])], offset)
        machine.tears -= 1
        os.pwrite(fd, data[: world.random.randrange(len(data))], offset)
        return len(data)

    def answering(client, request):
        task, tenant = getcurrent(), client.identity.tenant
        with world.checking():
            is_known = task.process.machine.edit_seen == run.edits
            assert not (is_known and tenant in run.revoked), "a revoked credential still works"
        opens = isinstance(request, wire.Prepare) and not request.part
        task.tenant, task.must_not_evict = tenant, "for bytes that have not come" * opens
        answer(client, request)

    def publishing(*arguments):
        getcurrent().must_not_evict = ""
        publish(*arguments)

    def reloading(maintenance):
        edits, getcurrent().must_not_evict = run.edits, "for an edit of the tenants file"
        reload_files(maintenance)
        getcurrent().process.machine.edit_seen = edits

    volume.os = SimpleNamespace(**vars(os) | {"preadv": read, "pwritev": write, "O_DIRECT": 0})
    volume.fcntl = SimpleNamespace(
        **vars(volume.fcntl) | {"flock": lambda *_: None}
    )  # A kill closes nothing here.
    misses.Lock, misses.Thread = threading.Lock, threading.Thread  # It has imported the real ones.
    gauge.Gauge.pays = lambda *_: world.random.random() < 0.5  # It would time this machine.
    session._answer, Writing.publish, Maintenance.reload_files = answering, publishing, reloading
    tree._GROWTH, turns._MARK_SLOTS = 32, 1 << 12
