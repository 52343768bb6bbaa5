"""The benchmarks of ranks and GPUs at tiny sizes, on a host that lacks what they do not measure."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest

from benchmarks.gpu.blocks import QWEN_3_5_9B, Blocks, shrunk
from benchmarks.gpu.jobs import JobFailed, isolated
from benchmarks.gpu.rank import Rank
from benchmarks.gpu.rows import Row
from benchmarks.gpu.vllm.serving import CASES, share_the_card
from benchmarks.gpu.vllm.workloads import NO_CACHE, OFFLOADING

# Not pydantic, which typer brings.
ABSENT = ("cryptography", "cupy", "jsonpatch", "kopf", "kubernetes", "nixl", "nixl_cu12")


@pytest.fixture
def python(tmp_path):
    """It cannot import the absent packages, and nor can the nodes that it starts."""
    (tmp_path / "absent").mkdir()
    for name in ABSENT:
        (tmp_path / "absent" / f"{name}.py").write_text(f"raise ModuleNotFoundError(name={name!r})")
    paths = os.pathsep.join(filter(None, [str(tmp_path / "absent"), os.environ.get("PYTHONPATH")]))
    return lambda *words: subprocess.check_output(
        [sys.executable, *words],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"PYTHONPATH": paths},
        text=True,
    )


def test_what_the_buffer_tests_import_needs_no_more(python):
    python("-c", "import benchmarks.rig.certificates, benchmarks.rig, tests.conftest, tests.support")


def test_ranks(python):
    said = python("-m", "benchmarks.peers.cpu_ranks", "--shrink", "32", "--rounds", "1")
    assert said.count("of memcpy") == 2 and "ms a GiB" in said


@pytest.mark.long
def test_growth(python):
    said = python("-m", "benchmarks.cluster.growth", "deletes", "clients", "--shrink", "100")
    assert said.count(" times") == 10


@pytest.mark.long
def test_a_rehearsal_has_its_rows_and_judges_none(python, tmp_path):
    jobs = ("transfer/tp8", "transfer/hybrid-8k", "transfer/mla-8k", "transfer/device-8k", "step")
    said = python("-m", "benchmarks.gpu", *jobs, "--rehearse", "--rounds", "1", "--json", tmp_path / "json")
    rows = {row["name"]: row for row in json.loads((tmp_path / "json").read_text())["rows"]}
    assert "REHEARSAL" in said and {row["met"] for row in rows.values()} == {None}
    assert len(rows) == 3 * 3 + 2 + 6
    assert rows["hybrid-8k load"]["notes"]["bytes_loaded_shm"]
    assert rows["device-8k load"]["void"]


def test_one_wrong_byte_is_noticed():
    blocks = Blocks(shrunk(QWEN_3_5_9B), 64, 1, "cpu")
    for number, buffer in enumerate(blocks.layers):
        buffer.tensor[blocks.target[number // 2]] = buffer.tensor[blocks.source[number // 2]]
    blocks.compare()
    blocks.layers[-1].tensor[blocks.target[1][0], -1] ^= 1
    with pytest.raises(RuntimeError, match="other bytes"):
        blocks.compare()


@pytest.mark.parametrize(
    ("counted", "words"),
    [
        ({"bytes_registered": 8}, "done"),
        ({"registrations_refused": 1}, "REFUSED"),
        ({"bytes_registered": 4}, "NOT DONE"),
    ],
)
def test_the_wait_for_registration_ends_and_says_how(counted, words, monkeypatch):
    monkeypatch.setattr("benchmarks.gpu.rank.REGISTER_SECONDS", 0.05)
    rank = Rank(Mock(stats=lambda: Counter(counted)), Mock(), 64, [Mock()])
    rank.wait_until_registered(8)
    assert rank.registration.startswith(words)


def test_a_void_row_meets_no_target():
    figures = "load", "GB/s", [9, 10, 1], "a copy", [10, 10, 10]
    assert [Row(*figures, at_least=target).met for target in (0.9, 0.91, None)] == [True, False, None]
    assert [Row(*figures, at_most=1, void=why).met for why in ("", "it fell behind")] == [True, False]


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: os._exit(1), "died"),
        (lambda: time.sleep(600), "took over"),
    ],
)
def test_a_failed_job_keeps_its_rows(ending, words):
    def job():
        yield "a row"
        ending()

    findings = isolated(job, 3 if words == "took over" else 60)
    assert next(findings) == "a row"
    with pytest.raises(JobFailed, match=words):
        next(findings)


@pytest.mark.parametrize("model", ["llama", "hybrid"])
def test_peers_take_turns_on_a_card_that_cannot_hold_them_all(model):
    assert share_the_card(CASES[model], 139)[0] == [(OFFLOADING, NO_CACHE)]
    assert share_the_card(CASES[model], 78)[0] == [(OFFLOADING,), (NO_CACHE,)]
    with pytest.raises(RuntimeError, match="too little"):
        share_the_card(CASES[model], 40)
