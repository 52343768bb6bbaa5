"""What `make bench-gpu` and `make test-gpu` do with vLLM, on the CPU shim."""

import json
import subprocess
import sys

import pytest

from tests.connectors import venvs
from tests.system.gpu.self_check import NANS, ZEROS, self_check

pytestmark = pytest.mark.long


def test_the_benchmark_resumes_a_hybrid_with_dummy_weights(tmp_path):
    flags = ["--rehearse", "--rounds", "1", "--json", tmp_path / "json", "--logs", tmp_path]
    subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu", "vllm/hybrid", *flags], cwd=venvs.ROOT, check=True
    )
    rows = json.loads((tmp_path / "json").read_text())["rows"]
    assert [row["notes"]["peer_cached_tokens"] for row in rows] == [0] * 4
    assert rows[0]["notes"]["cached_tokens"] >= 99
    assert not any(row["void"] for row in rows)


def test_the_replay_of_agents_loads_what_the_other_replica_saved(tmp_path):
    turns = [
        {"type": "s", "think_time": 1, "out": 200, "hash_ids": list(range(300 * n))} for n in range(1, 7)
    ]
    (tmp_path / "trace").write_text(json.dumps({"block_size": 64, "requests": turns}))
    flags = ["--rehearse", "--traces", tmp_path / "trace", "--json", tmp_path / "json", "--logs", tmp_path]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu", "serve", *flags], cwd=venvs.ROOT, check=True)
    report = json.loads((tmp_path / "json").read_text())
    assert len(report["rows"]) == 15
    (spread,) = [remark for remark in report["remarks"] if "either: kvcairn" in remark]
    assert "'external_kv_transfer': 0" not in spread


@pytest.mark.parametrize("control", [ZEROS, NANS], ids=["zeros", "NaN"])
def test_the_control_fails_the_self_check(model, node, tmp_path, control):
    flags = *control, "--kv-cache-memory-bytes", 64 << 20
    self_check(model("llama"), node.address, flags, tmp_path / "log", True).assert_failed_on_wrong_bytes()
