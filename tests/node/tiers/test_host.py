"""Where the arena's memory comes from."""

import errno
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from kvcairn_node.tiers import host, locality
from tests.support import ATTENTION, Run
from tests.support.clusters import A, replace

HUGE = 16 << 20


@pytest.fixture
def huge_pages(tmp_path, monkeypatch):
    """The machine is said to have 24 that are free and not promised."""
    monkeypatch.setattr(host, "HUGE_PAGES", tmp_path)
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    for name, text in {"free_hugepages": "32", "resv_hugepages": "8", "hugetlb.2MB.max": "max"}.items():
        (tmp_path / name).write_text(text + "\n")


@pytest.mark.usefixtures("huge_pages")
def test_a_pod_leaves_alone_the_huge_pages_that_are_for_others(tmp_path):
    assert host.available_huge_bytes() == 48 << 20
    (tmp_path / "hugetlb.2MB.max").write_text("0\n")
    assert host.available_huge_bytes() == 0


@pytest.mark.usefixtures("huge_pages")
def test_huge_pages_that_are_refused_after_all_leave_the_usual_ones(
    local_node, connect, tenants, monkeypatch
):
    create, refused = os.memfd_create, []

    def without_huge_pages(name, flags=0):
        if flags & os.MFD_HUGETLB:
            refused.append(name)
            raise OSError(errno.ENOMEM, "no memory")
        return create(name, flags)

    monkeypatch.setattr(os, "memfd_create", without_huge_pages)
    run, cache = Run(100), connect(local_node(tenants=tenants), credential=A)
    assert refused and run.store(cache, ATTENTION) == run.resumes_at(cache, ATTENTION) == 100


@pytest.mark.skipif(host.available_huge_bytes() < HUGE, reason="this machine has reserved no huge pages")
@pytest.mark.parametrize("is_mapped", [True, False])
def test_an_arena_in_huge_pages_serves_its_host_and_others(local_node, connect, tenants, is_mapped):
    replace(tenants, f"[tenants.a]\ncredentials = {[A]}\n")
    node, run = local_node(HUGE - 4096, tenants=tenants, shared_memory=is_mapped), Run(3000)
    assert os.fstatvfs(node.storage.arena.file).f_bsize == 2 << 20
    assert (
        run.store(cache := connect(node, credential=A), ATTENTION) == run.resumes_at(cache, ATTENTION) == 3000
    )
    assert bool(cache.stats().get("bytes_loaded_shm")) == is_mapped


@pytest.mark.parametrize(
    ("nodes", "has_device_tier", "expected"),
    [([1, 1], False, 1), ([0, 1], False, None), ([0, 1], True, 1), ([-1, -1], True, None), ([], False, None)],
)
def test_the_gpus_numa_node_is_found(tmp_path, monkeypatch, nodes, has_device_tier, expected):
    for address, node in zip(("0000:19:00.0", "0001:cb:00.0"), nodes, strict=False):
        for folder in ("devices", "drivers/nvidia"):
            (tmp_path / folder / address).mkdir(parents=True)
            (tmp_path / folder / address / "numa_node").write_text(f"{node}\n")
    place = {"PCI_DOMAIN_ID": 1, "PCI_BUS_ID": 0xCB, "PCI_DEVICE_ID": 0}
    monkeypatch.setattr(locality.cuda, "gpu", lambda _: SimpleNamespace(attribute=place.get))
    monkeypatch.setattr(locality, "PCI", tmp_path)
    assert locality.gpu_numa_node(has_device_tier) == expected


def test_only_the_thread_that_fills_the_arena_prefers_that_node(monkeypatch, caplog):
    maps, seen = Path("/proc/thread-self/numa_maps"), []
    if not maps.exists():
        pytest.skip("this kernel has no NUMA")
    caplog.set_level("INFO")
    monkeypatch.setattr(host, "reserve", lambda *_: seen.append(maps.read_text()))
    with (arena := host.Arena.create(1 << 20, numa_node=0)).reserving():
        pass
    arena.close()
    if "not permitted" in caplog.text:
        pytest.skip("this container may not choose")
    assert "prefer:0" in seen[0] and "prefer" not in maps.read_text()
