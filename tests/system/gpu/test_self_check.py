"""The self-check in real vLLM, with CUDA graphs. Engines run side by side; each test awaits its own."""

import importlib.util
import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from benchmarks.gpu.vllm.engine import ROOT
from kvcairn_cli.common.processes import start_node
from tests.support import metric
from tests.system.gpu.self_check import NANS, NEWER, ZEROS, save_models, self_check

REHEARSAL = os.environ["KVCAIRN_TEST_GPU"] == "rehearsal"
# An engine takes about a core while it starts, 5 GiB of host memory and 3 GiB of the GPU's.
AT_ONCE = int(
    os.environ.get("KVCAIRN_TEST_ENGINES") or min(12, max(1, len(os.sched_getaffinity(0)) * 3 // 4))
)
LOGS = ROOT / "build/test-gpu"

# The hybrids first, as they take longest to start.
MODELS = {"qwen3.5": "qwen3_5_text", "granite": "granitemoehybrid", "gemma3": "gemma3_text", "llama": "llama"}
OTHERS = {"mla": "deepseek_v3", "llama4": "llama4_text", "gemma4": "gemma4_text", "wide-llama": "wide-llama"}
KINDS = MODELS | OTHERS
# vLLM takes FlashAttention 4 for FP8 and for Gemma 4, even if it is not installed.
HAS_FA4 = bool(importlib.util.find_spec("cutlass"))
FA3 = () if HAS_FA4 else ("--attention-config.flash_attn_version", 3)
KV = {"bfloat16": (), "fp8": ("--kv-cache-dtype", "fp8", *FA3)}
SCHEDULING = {"async": ("--async-scheduling",), "sync": ("--no-async-scheduling",)}
FIXED_MEMORY = ("--kv-cache-memory-bytes", 256 << 20)

CHECKS = {
    f"{model}-{kv}-{scheduling}": (model, *KV[kv], *SCHEDULING[scheduling], *FIXED_MEMORY)
    for model, kv, scheduling in itertools.product(MODELS, KV, SCHEDULING)
    if not (REHEARSAL and kv == "fp8")  # The shim has no kernels for it.
}
# Only the wide one's pages are large enough for the copy engine.
CHECKS |= {model: (model, *FIXED_MEMORY) for model in OTHERS}
CHECKS["gemma4"] += () if HAS_FA4 else ("--attention-backend", "TRITON_ATTN")
# These also make the round trip with which an untested release starts.
CHECKS |= {
    f"{model}-newer": (model, *NEWER, *FIXED_MEMORY) for model in ("qwen3.5", "gemma3", "mla", "llama4")
}
CONTROLS = {f"{model}-control": (model, *ZEROS, *FIXED_MEMORY) for model in ("qwen3.5", "llama", "mla")}
CONTROLS["llama-nan-control"] = ("llama", *NANS, *FIXED_MEMORY)


@pytest.fixture(scope="module")
def cases(request):
    """Those that pytest has selected."""
    own = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    return {name: (CHECKS | CONTROLS)[name] for name in (item.callspec.params["name"] for item in own)}


@pytest.fixture(scope="module")
def run(tmp_path_factory, cases):
    folder = tmp_path_factory.mktemp("models")
    shutil.rmtree(LOGS, ignore_errors=True)
    LOGS.mkdir(parents=True)
    with start_node("--host-memory", "1Gi") as node:
        save_models(folder, {"llama", *(KINDS[model] for model, *_ in cases.values())}, REHEARSAL)
        yield lambda name, model, *flags: self_check(
            folder / KINDS[model], node.address, flags, LOGS / f"{name}.log", REHEARSAL
        )
        assert not metric(node, "loaded_bytes_total", transport="tcp")


@pytest.fixture(scope="module")
def outcomes(cases, run):
    threads = ThreadPoolExecutor(AT_ONCE)
    yield {name: threads.submit(run, name, *case) for name, case in cases.items()}
    threads.shutdown(wait=False, cancel_futures=True)


@pytest.mark.parametrize("name", CHECKS)
def test_a_restored_reply_is_the_uninterrupted_one(name, outcomes):
    outcome = outcomes[name].result()
    print(*outcome.verdicts, sep="\n")
    outcome.assert_passed()
    assert outcome.used_graphs or REHEARSAL or "llama4" in name  # vLLM has no full graph for chunks.


@pytest.mark.parametrize("name", CONTROLS)
def test_the_check_fails_if_what_was_loaded_is_lost(name, outcomes):
    outcome = outcomes[name].result()
    print(*outcome.verdicts, sep="\n")
    outcome.assert_failed_on_wrong_bytes()


@pytest.mark.skipif(REHEARSAL, reason="only CUDA has it")
def test_in_vllms_default_extensible_memory(run, outcomes):
    """That is sized by measuring the card, so no other engine may run meanwhile."""
    wait(outcomes.values())
    run("llama-extensible", "llama", "--enable-extensible-kv-cache", *NEWER).assert_passed()
