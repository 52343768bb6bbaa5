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


@pytest.mark.parametrize("control", [ZEROS, NANS], ids=["zeros", "NaN"])
def test_the_control_fails_the_self_check(model, node, tmp_path, control):
    flags = *control, "--kv-cache-memory-bytes", 64 << 20
    self_check(model("llama"), node.address, flags, tmp_path / "log", True).assert_failed_on_wrong_bytes()
