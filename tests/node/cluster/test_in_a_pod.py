"""What nodes and clients do for the operator, tried with plain processes."""

import tempfile
from pathlib import Path

import pytest

from benchmarks.rig import certificates
from kvcairn_node.config import StartError
from tests.support import HYBRID, Run, http_get, metric, wait_for
from tests.support.clusters import A, cli, replace


def test_a_client_waits_for_its_secret_and_keeps_it_when_it_goes(
    nodes, client, tenants, tls, tmp_path, monkeypatch
):
    cluster = nodes(1, "--tenants", tenants, *certificates.flags(tls))
    folder, run = tmp_path / "connection", Run(40)
    monkeypatch.setenv("KVCAIRN_CONNECTION_DIR", str(folder))
    cache = client(cluster.address)
    folder.mkdir()
    replace(folder / "credential", A)
    assert run.store(cache, HYBRID) == 0
    # It has not even tried without TLS. A scrape needs none.
    plain = http_get(cluster[0].url.replace("https:", "http:") + "/metrics")
    assert 'kvcairn_errors_total{kind="protocol"} 0.0' in plain

    replace(folder / "ca.crt", (tls / "ca.pem").read_text())
    wait_for(lambda: run.store(cache, HYBRID))
    for file in folder.iterdir():
        file.unlink()
    cluster.restart(0)
    wait_for(lambda: run.store(cache, HYBRID))


def test_on_stop_both_flushes_to_the_disk_and_leaves_a_copy_with_the_peers(nodes, client):
    cluster = nodes(2, "--on-stop", "both", "--write-policy", "write-back", disks=True)
    first, runs = client(cluster.addresses[0]), [Run(100, seed) for seed in range(5)]
    assert [run.store(first, HYBRID) for run in runs] == [100] * 5
    cluster[0].process.terminate()
    assert cluster[0].process.wait(60) == 0
    assert [run.resumes_at(client(cluster.addresses[1]), HYBRID) for run in runs] == [100] * 5
    cluster.restart(0)
    assert [run.resumes_at(client(cluster.addresses[0]), HYBRID) for run in runs] == [100] * 5


def test_a_disk_that_may_shrink_keeps_what_fits(node_process, connect, tmp_path):
    node = node_process("--disk", tmp_path, "--disk-size", "16Mi")
    cache, runs = connect(node), [Run(500, seed) for seed in range(12)]
    assert all(run.store(cache, HYBRID) for run in runs)
    node.kill()
    cache = connect(node_process("--disk", tmp_path, "--disk-size", "8Mi", "--shrink-disk"))
    kept = [run.resumes_at(cache, HYBRID) for run in runs]
    assert set(kept) == {0, 500} and kept.count(500) >= 6
    assert sum(file.stat().st_size for file in tmp_path.glob("kvcairn-*")) <= 8 << 20


def test_memory_is_shared_through_a_directory_also_after_a_kill(node_process, connect, monkeypatch, stack):
    sockets = stack.enter_context(tempfile.TemporaryDirectory())  # A socket's path must be short.
    node_process("--shared-memory-dir", sockets).kill()
    node, run = node_process("--shared-memory-dir", sockets), Run(100)
    run.store(connect(node), HYBRID)
    assert run.resumes_at(connect(node), HYBRID) == 100 and not metric(
        node, "loaded_bytes_total", transport="shm"
    )
    monkeypatch.setenv("KVCAIRN_SHARED_MEMORY_DIR", sockets)
    assert run.resumes_at(connect(node), HYBRID) == 100
    wait_for(lambda: metric(node, "loaded_bytes_total", transport="shm"))


def test_a_second_node_on_a_shared_memory_directory_is_refused_and_the_first_goes_on(
    local_node, connect, monkeypatch, stack, tmp_path
):
    sockets = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    first, run = local_node(shared_memory_dir=sockets), Run(100)
    with pytest.raises(StartError, match=r"another node is using it.*--shared-memory-dir"):
        local_node(shared_memory_dir=sockets, disk=tmp_path / "disk", disk_bytes=1 << 20)
    assert not (tmp_path / "disk").exists()
    monkeypatch.setenv("KVCAIRN_SHARED_MEMORY_DIR", str(sockets))
    run.store(cache := connect(first), HYBRID)
    assert run.resumes_at(cache, HYBRID) == 100 and cache.stats()["bytes_loaded_shm"]


def test_a_node_that_is_promised_a_gpu_does_not_start_without_one(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    flags = "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--host-memory=1Mi", "--device-memory=1Gi"
    assert "--device-memory: there is no working CUDA device" in cli("node", *flags, fails=True)
