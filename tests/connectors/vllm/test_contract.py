"""A new release of vLLM fails here first, with what has moved."""

import ast
import re

import pytest

from tests.connectors import venvs
from tests.connectors.hosts import once
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import first_turn, resumes_at

PACKAGE = venvs.ROOT / "connectors/kvcairn_connectors/vllm"
REQUEST_FIELDS = """abort_immediately arrival_time block_hashes cache_salt client_index current_wave
    data_parallel_rank external_req_id kv_hints lora_request mm_features pooling_params priority
    prompt_embeds prompt_is_token_ids prompt_token_ids reasoning_ended reasoning_parser_kwargs request_id
    resumable sampling_params session_id trace_headers"""
FILES_THAT_ASK = """config/kv_transfer.py config/vllm.py distributed/aux_output_connector/connector.py
    engine/arg_utils.py entrypoints/cli/snapshot.py entrypoints/generate/base/serving.py entrypoints/llm.py
    entrypoints/scale_out/token_in_token_out/serving.py
    model_executor/layers/attention/sparse_mla_attention.py model_executor/models/config.py platforms/cpu.py
    platforms/xpu.py renderers/online_renderer.py utils/ompmultiprocessing.py v1/attention/backend.py
    v1/attention/backends/rocm_aiter_unified_attn.py v1/attention/backends/rocm_attn.py
    v1/attention/backends/rocm_rdna_attn.py v1/attention/backends/utils.py v1/attention/selector.py
    v1/core/kv_cache_utils.py v1/core/sched/scheduler.py v1/engine/checkpoint_resources.py v1/engine/core.py
    v1/engine/utils.py v1/executor/abstract.py v1/executor/cuda_checkpoint_executor.py v1/hisparse/layout.py
    v1/metrics/loggers.py v1/utils.py v1/worker/extensible_kv_cache.py v1/worker/gpu/kv_connector.py
    v1/worker/gpu/model_states/default.py v1/worker/gpu_worker.py v1/worker/worker_base.py"""
RENAMED = "import vllm.v1.core.block_pool as pool; del pool.BlockPool.touch"


def test_every_name_that_we_rely_on_is_there(host):
    assert once(host, "moved_names") == []
    hook = "from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1 as base\n"
    hook += "base.on_new_request = lambda self, request, more: None; del base.reset_cache"
    assert once(host, "moved_names", f"{RENAMED}\n{hook}") == [
        *("BlockPool.touch", "the hook on_new_request", "the hook reset_cache")
    ]


def imports_from_vllm(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "vllm":
            yield from ((node.module, each.name) for each in node.names)


def test_one_package_alone_reaches_past_vllm_s_interface_for_connectors_and_lists_what_it_takes():
    internals = set(PACKAGE.glob("internals/**/*.py"))
    for file in set(PACKAGE.rglob("*.py")) - internals:
        outside = [module for module, _ in imports_from_vllm(file) if ".kv_connector." not in module]
        assert not outside or file.name == "__main__.py", file  # That one is a user of vLLM, like any script.
    listed = set(re.findall(r"\w+", (PACKAGE / "internals/contract.py").read_text()))
    for file in internals:
        taken = {name for module, name in imports_from_vllm(file) if ".kv_connector." not in module}
        assert taken <= listed, file


def test_all_that_vllm_hashes_or_is_sent_with_a_request_has_been_reviewed(host):
    """docs/reference/vllm.md says what becomes of each."""
    keys = ["lora_extra_keys", "mm_extra_keys", "cache_salt_keys", "prompt_embeds_keys"]
    assert once(host, "kinds_of_extra_keys") == keys
    assert once(host, "request_fields") <= set(REQUEST_FIELDS.split())


def test_all_that_vllm_does_otherwise_with_a_connector_has_been_reviewed(host):
    """Read a new one for a refusal, which adding.py must foresee, and for inputs that it lets in."""
    assert once(host, "files_with", "kv_transfer_config|supports_kv_connector") <= set(FILES_THAT_ASK.split())
    page = (venvs.ROOT / "docs/reference/models.md").read_text()
    cached = re.search(r"(?m)^\| `exact` \| \| (.*) \|$", page)[1]
    assert once(host, "may_refuse", *cached.split(", "), "Step5ForCausalLM") == ["Step5ForCausalLM"]


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text"])
def test_a_newer_release_that_passes_its_checks_is_cached(kind, model, engine, node):
    one = engine(model(kind), transfer_config(node.address), version="0.99.0", enable_prefix_caching=False)
    assert resumes_at(one, first_turn(one, 100)) == 100


@pytest.mark.parametrize(
    ("words", "before"),
    [
        (
            "vllm_version: vLLM 0.99.0 has changed Request.truncate_block_hashes",
            "import vllm.v1.request as request; del request.Request.truncate_block_hashes",
        ),
        # As if a back end had changed its order within a block, and kept its name.
        (
            "self_check: vLLM does not keep the tokens",
            "import os, kvcairn_connectors.vllm.worker as w\n"
            "w.round_trip = lambda *a, f=w.round_trip: os.environ.update(SHIM_ORDER='columns') or f(*a)",
        ),
        ("self_check: a block of", "import kvcairn; kvcairn.Buffers.copy = lambda *_, **__: None"),
    ],
    ids=["name", "order", "bytes"],
)
def test_one_that_fails_them_serves_uncached(words, before, model, engine, node):
    options = {"version": "0.99.0", "before": before, "enable_prefix_caching": False}
    one = engine(model("llama"), transfer_config(node.address), **options)
    assert resumes_at(one, first_turn(one, 100)) == 0
    assert words in one.log
