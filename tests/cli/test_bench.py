import os

import pytest

from benchmarks.rig import certificates, free_port
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.limits import Memcpy
from kvcairn_cli.bench.rounds import Path, load_path, measure
from kvcairn_cli.bench.worker import Client
from kvcairn_cli.common.options import Failure
from tests.support import ATTENTION, Run, metric
from tests.support.clusters import ADMIN, A, cli, tenants_file

SMALL = ("--tokens", 20, "--rounds", 1)  # 2.5 MiB
PATHS = {"memcpy", "raw_tcp", "raw_tcp_copying", "shm_load", "tcp_load", "tcp_store"}


def test_with_no_address_it_prints_one_object_of_speeds_whatever_cache_the_environment_names(tmp_path):
    elsewhere = {"KVCAIRN_CACHE": f"127.0.0.1:{free_port()}", "KVCAIRN_CA_FILE": str(tmp_path / "missing")}
    result = cli("bench", "--json", "--shape", "qwen", "--clients", 2, *SMALL, env=os.environ | elsewhere)
    assert result["gb_per_s"].keys() == result["spread"].keys() == PATHS
    for name, speed in result["gb_per_s"].items():
        low, high = result["spread"][name]
        assert 0 < low <= speed <= high
    assert result["bytes"] == 2 * (20 * 12 * 1024 + 19 * 2**20)


def test_on_a_given_node_it_says_what_it_stores_and_purges_only_that(node_process, connect):
    node, other = node_process(), Run(32)
    other.store(connect(node), ATTENTION)
    used = metric(node, "tier_used_bytes")
    output = cli("bench", "--cache", node.address, *SMALL)
    assert "Storing 5Mi" in output and "has been purged" in output
    assert all(name in output for name in PATHS)
    assert metric(node, "received_bytes_total") > 5 << 20
    assert metric(node, "tier_used_bytes") == used
    assert other.resumes_at(connect(node), ATTENTION) == 32


def test_a_tenant_under_tls_gets_no_shared_memory_figure_and_is_told_that_its_data_stays(
    node_process, tmp_path
):
    tls = certificates.issue(tmp_path / "tls")
    (tmp_path / "tenants.toml").write_text(tenants_file())
    node = node_process("--tenants", tmp_path / "tenants.toml", *certificates.flags(tls))
    command = ("bench", "--cache", node.address, "--ca-file", tls / "ca.pem", *SMALL)
    assert "wants a credential" in cli(*command, fails=True)

    output = cli(*command, env=os.environ | {"KVCAIRN_CREDENTIAL": A})
    assert "left to eviction" in output and "There is no shm_load" in output
    assert output.count("shm_load") == 1
    advice = output.split("`")[1].split()[1:]
    assert (
        cli(*advice, *command[1:5], "--json", env=os.environ | {"KVCAIRN_CREDENTIAL": ADMIN})["entries"] == 2
    )


def test_a_cache_that_is_too_small_is_named_so_and_left_empty(node_process):
    node = node_process()
    output = cli("bench", "--cache", node.address, "--tokens", 192, fails=True)
    assert "too small" in output.splitlines()[-1]
    assert metric(node, "tier_used_bytes") == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--cache", "127.0.0.1:{port}"), "no node answered"),
        (("--cache", "127.0.0.1:http"), "--cache"),
        (("--shape", "gpt"), "llama or qwen"),
        (("--tokens", "1000000000"), "of memory"),
        (("--ca-file", "ca.pem"), "--cache"),
    ],
)
def test_bad_input_gives_one_message(flags, message):
    (line,) = cli("bench", *(flag.format(port=free_port()) for flag in flags), fails=True).splitlines()
    assert message in line


class OneWrongByte(Memcpy):
    def load(self):
        super().load()
        self.payload.target[-1] ^= self.payload.number


class OnlyOnce(Memcpy):
    def load(self):
        super().load()
        self.load = lambda: None


class Dying(Client):
    def load(self):
        raise MemoryError


@pytest.mark.parametrize(
    ("kind", "message"),
    [(OneWrongByte, "byte 1,052,671 of"), (OnlyOnce, "byte 0 of"), (Dying, "ended with code 1: MemoryError")],
)
def test_a_bad_load_ends_the_run(kind, message, pytestconfig):
    environment = os.environ | {"PYTHONPATH": str(pytestconfig.rootpath)}
    with (
        ClientPool(2, 2**20 + 4096, environment=environment) as pool,
        pytest.raises(Failure, match=f"path: .*{message}"),
    ):
        measure([[load_path("path", pool.add(kind))]], rounds=1)


def test_the_time_is_from_the_first_start_to_the_last_end_and_the_best_setting_counts():
    slow = Path("path", 8 * 10**9, lambda: [(0, 1), (1, 8)], setting="slow")
    fast = Path("path", 8 * 10**9, lambda: [(1, 2), (0, 4)], setting="fast")
    (best,) = measure([[slow], [fast]], rounds=3).values()
    assert (best.setting, best.speeds, best.first_seconds) == ("fast", [2, 2, 2], [2, 2, 2])
