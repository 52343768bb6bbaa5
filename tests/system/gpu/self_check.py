"""Runs the connector's self-check as a user does, on the GPU or as a rehearsal on the CPU shim."""

import json
import time
from typing import NamedTuple

from benchmarks.gpu.vllm.engine import COMPILATION, last_words, vllm_process

SECONDS = 400  # A hybrid's first start compiles Triton's kernels.
ZEROS, NANS = (
    ("--worker-extension-cls", f"tests.system.gpu.control.{name}") for name in ("Zeros", "NotANumber")
)
NEWER = "--worker-extension-cls", "tests.system.gpu.newer.Newer"

_COMMON = ("--max-model-len", 4096, "--max-num-seqs", 8, "--enable-prefix-caching")
_ON_A_GPU = (
    *("--dtype", "bfloat16", "--gpu-memory-utilization", 0.1, "--gdn-prefill-backend", "triton"),
    *("--compilation-config", json.dumps(COMPILATION)),
)
_ON_THE_SHIM = ("--dtype", "float32", "--enforce-eager")


class Outcome(NamedTuple):
    verdicts: list[str]  # One for each way in which a reply can end.
    used_graphs: bool
    last_words: str

    def assert_passed(self):
        assert len(self.verdicts) == 2, self.last_words
        for line in self.verdicts:
            assert line.startswith("Passed") and "were restored, exactly" in line, self.last_words
        assert "The CPU copied" not in self.verdicts[-1]

    def assert_failed_on_wrong_bytes(self):
        """A check that restored nothing fails too, but is no control."""
        assert len(self.verdicts) == 2, self.last_words
        for line in self.verdicts:
            assert line.startswith("FAILED") and "were restored, exactly" in line, self.last_words


def save_models(folder, kinds, rehearsal):
    log = folder / "seed.log"
    with vllm_process("tests.system.gpu.seed", folder, *kinds, log=log, rehearsal=rehearsal) as process:
        assert process.wait(SECONDS) == 0, last_words(log)


def self_check(model, address, flags, log, rehearsal):
    def verdicts():
        lines = log.read_text(errors="replace").splitlines()
        return [line for line in lines if line.startswith(("Passed for", "FAILED for"))]

    flags = ("--cache", address, *_COMMON, *(_ON_THE_SHIM if rehearsal else _ON_A_GPU), *flags)
    deadline = time.monotonic() + SECONDS
    with vllm_process("kvcairn_connectors.vllm", model, *flags, log=log, rehearsal=rehearsal) as process:
        while process.poll() is None and len(verdicts()) < 2 and time.monotonic() < deadline:
            time.sleep(0.2)
    return Outcome(verdicts(), "Graph capturing finished" in log.read_text(errors="replace"), last_words(log))
