"""A tier and a transport as docs/internals/tour.md adds them: a class, and its name in a list."""

import ctypes
import threading
from unittest.mock import Mock

import pytest

from kvcairn.cluster.purging import purge_cluster
from kvcairn.transfer.transports import TRANSPORTS
from kvcairn.transfer.transports.base import Transport
from kvcairn_kernels.mover import Packed
from kvcairn_node.config import OnStop
from kvcairn_node.tiers import SHARED_TIERS
from kvcairn_node.tiers.shared import Listing, SharedTier, TierFailed
from tests.support import ATTENTION, HYBRID, Run, metric, wait_for
from tests.support.clusters import A, cli


class DictTier(SharedTier):
    """Shared by the nodes of this process."""

    name = "dict"
    stored = lengths = None

    @classmethod
    def open(cls, setup):
        return cls(setup.purges)

    def find(self, keys):
        usable = [entry for entry in self.scan() if not self.is_purged(entry)]
        return [Listing([e for e in usable if e.key == key], self.lengths.get(key, [])) for key in keys]

    def read(self, entries, wanted):
        for entry in entries:
            _, data = self.stored[entry.key, entry.version]
            *slices, sums = (data[at : at + size] for at, size in wanted[entry.header.is_checkpoint])
            yield [entry], [sums, *slices]

    def write(self, entries, bytes_of, last_page):
        for position, entry in enumerate(entries):
            with bytes_of(position) as views:
                self.stored[entry.key, entry.version] = entry, b"".join(views)
        if entries[-1].header.is_checkpoint:
            self.lengths.setdefault(last_page, []).append(entries[-1].header.length)
        return entries

    def remove(self, entries):
        return sum(bool(self.stored.pop((entry.key, entry.version), None)) for entry in entries)

    def scan(self):
        return (entry for entry, _ in list(self.stored.values()))


class Pointer(Transport):
    """To a node in this process."""

    name = title = "pointer"

    @classmethod
    def offer(cls, memory):
        return bytes((ctypes.c_int64 * 2)(memory.address, memory.size))

    @classmethod
    def open(cls, link):
        return cls(link, memoryview(offer).cast("q")[1]) if (offer := link.offered(cls)) else None

    def packed(self, spans):
        address, _ = memoryview(self.link.offered(Pointer)).cast("q")
        return Packed(self.link.connection.seconds_left(), address, spans)


@pytest.fixture
def dict_tier(monkeypatch):
    monkeypatch.setattr("kvcairn_node.node.SHARED_TIERS", (DictTier, *SHARED_TIERS))
    monkeypatch.setattr(DictTier, "stored", {})
    monkeypatch.setattr(DictTier, "lengths", {})


@pytest.mark.usefixtures("dict_tier")
@pytest.mark.parametrize("space", [ATTENTION, HYBRID])
def test_a_new_tier_serves_another_node_and_is_purged(local_node, connect, space):
    run, other = Run(101), local_node()
    run.store(connect(local_node()), space)
    wait_for(lambda: DictTier.lengths)
    assert run.resumes_at(cache := connect(other), space) == 101
    wait_for(lambda: metric(other, "hit_tokens_total", tier="dict") == 101)
    entries = len(DictTier.stored)
    assert f"{entries} from Redis" in cli("purge", "--all", "--dry-run", "--cache", other.address)
    assert purge_cluster(cache._cluster).redis_entries == entries
    assert not DictTier.stored


@pytest.mark.usefixtures("dict_tier")
def test_a_new_tier_that_fails_during_a_purge_is_swept_when_it_is_back(local_node, connect, monkeypatch):
    Run(101).store(cache := connect(local_node()), HYBRID)
    wait_for(lambda: DictTier.lengths)
    with monkeypatch.context() as away:
        away.setattr(DictTier, "scan", Mock(side_effect=TierFailed("it is away")))
        assert "it is away" in "".join(purge_cluster(cache._cluster).warnings.values())
        assert DictTier.stored
    wait_for(lambda: not DictTier.stored)


@pytest.mark.usefixtures("dict_tier")
def test_a_stopping_node_ends_its_loads_from_the_shared_tier_and_begins_none(local_node, connect):
    run, writer = Run(101), local_node()
    run.store(connect(writer), HYBRID)
    wait_for(lambda: DictTier.lengths)
    node = local_node(peers=(local_node().address,))
    cache = connect(node)
    stopping = threading.Thread(target=node.prepare_to_stop, args=[OnStop.BOTH, 60])
    with cache.match(HYBRID, run.tokens) as hit:
        stopping.start()
        wait_for(lambda: run.resumes_at(cache, HYBRID) == 0)
        assert stopping.is_alive()
        run.check(hit, HYBRID)
    stopping.join()


@pytest.mark.parametrize("has_tenants", [False, True])
def test_a_new_transport_moves_loads_but_not_between_tenants(
    local_node, connect, monkeypatch, tenants, has_tenants
):
    for module in (
        "kvcairn.transfer.transports",
        "kvcairn_node.server.sharing",
        "kvcairn_node.server.services",
    ):
        monkeypatch.setattr(f"{module}.TRANSPORTS", (Pointer, *TRANSPORTS))
    node, run = local_node(tenants=tenants if has_tenants else None), Run(101)
    cache = connect(node, shared_memory=False, credential=A)
    run.store(cache, HYBRID)
    assert run.resumes_at(cache, HYBRID) == 101
    used = {name for name in cache.stats() if name.startswith("bytes_loaded_")}
    assert used == {"bytes_loaded_tcp" if has_tenants else "bytes_loaded_pointer"}
