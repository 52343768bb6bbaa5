"""What of SGLang's configuration decides the KV. Each such setting is in the space, or gated."""

import json
import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import sglang
from blake3 import blake3
from sglang.srt import runtime_context
from sglang.srt.arg_groups.fields import exec_, lora, mm, model
from sglang.srt.arg_groups.model_override_base import model_config_of
from sglang.srt.configs import model_config, nemotron_shortcut

from kvcairn_connectors.gates import Gate
from kvcairn_connectors.weights import Source

RELEASE = "1.0."
# Any field of these is in the space unless it has its default, and so is one that a later release adds.
_DECIDING = (
    model.Model,
    mm.Mm,
    lora.Lora,
    exec_.ExecFeatures,
    exec_.ExecKernel,
    exec_.ExecMamba,
    exec_.ExecMoe,
)
_ALSO_DECIDING = (
    *("forward_hooks", "engram_config", "rl_on_policy_target"),
    *("enable_deterministic_inference", "enable_quant_communications"),
)
# These reach the space by another way, or are secrets, or differ between replicas and change no KV.
_PASSED_OVER = re.compile(
    "_.*|model_path|revision|download_dir|trust_remote_code|json_model_override_args|delete_ckpt_after_loading"
    "|(remote_instance_)?weight_loader_.*|engine_info_bootstrap_port|.*watermark.*|.*_ib_device|lora_paths"
    "|max_(host|device)_loras|device_lora_eviction_policy|(sampling|grammar)_backend|allow(ed)?_.*media.*"
    "|media_url_.*|mm_.*_worker_num|mm_preprocess_cache_size_mb|mm_feature_transport|mamba_track_interval"
)
_DECIDING_VARIABLES = re.compile(
    r"SGLANG_(\w+_)?(KV_?CACHE|\w*FP[48]|INT[48]|[AW]\d+[AW]\d+|\w*QUANT\w*|ROPE|SIMULATE|SKIP_SOFTMAX|INEXACT"
    r"|MINICPM|EXTERNAL_(MM_)?MODEL)(_\w+)?"
)
_NOT_OF_THE_MODEL = ("_name_or_path", "_commit_hash", "transformers_version")
_PLAIN_KV = ("auto", "bf16", "bfloat16", "fp8_e4m3", "fp8_e5m2")
_SPARSE_ATTENTION = (
    *(model_config.is_deepseek_dsa, model_config.uses_compressed_kv_attention, model_config.is_qwen4_exp),
    *(
        model_config.is_minimax_sparse,
        model_config.is_unlimited_ocr_v2,
        nemotron_shortcut.sdsa_index_head_dim,
    ),
)
# For each gate, why it applies, and the flags that make it apply.
_GATED_FLAGS = {
    "not_causal": (
        "a token's KV can depend on more than the tokens before it",
        "is_embedding dllm_algorithm",
    ),
    "prefix_cache": (
        "SGLang's own prefix cache is off or replaced",
        "disable_radix_cache radix_cache_backend",
    ),
    "context_parallel": (
        "the tokens or layers of a sequence are spread over ranks",
        "enable_prefill_cp enable_kv_cache_sharding enable_dsa_cache_layer_split",
    ),
    "replayed_state": (
        "the recurrent state lags behind the tokens",
        "enable_linear_replayssm enable_linear_replayssm_spec",
    ),
    "decode": ("the engine is not always one that computes prompts", "enable_pd_role_switch encoder_only"),
    "routed_experts": (
        "what was chosen for restored tokens could not be returned",
        "enable_return_routed_experts enable_return_indexer_topk",
    ),
    "pools": (
        "it is not known how the pools are laid out",
        "enable_unified_memory enable_page_major_kv_layout enable_hisparse enable_int8_mamba_checkpoint "
        "prefill_only_disable_kv_cache",
    ),
}


class RankPlace(NamedTuple):
    """Where this process is among those that serve one request."""

    rank: int
    ranks: int
    stage: int
    stages: int

    @property
    def is_first(self) -> bool:
        return not (self.rank or self.stage)


def place() -> RankPlace:
    parallel = runtime_context.get_parallel()
    return RankPlace(parallel.attn_tp_rank, parallel.attn_tp_size, parallel.pp_rank, parallel.pp_size)


def check_engine(server_args: Any, checked_version: str) -> None:
    """Raise a Gate for what cannot be cached. SGLang must have resolved the flags."""
    if not (sglang.__version__.startswith(RELEASE) or sglang.__version__ == checked_version):
        raise Gate(
            "sglang_version",
            f"kvcairn was tested with SGLang {RELEASE}x, and this is {sglang.__version__}. "
            "If the self-check passes, give that as the setting `checked_version`",
        )
    flags, of_model = server_args.resolved_dict(), model_config_of(server_args)
    for name, (why, names) in _GATED_FLAGS.items():
        if given := [flag for flag in names.split() if flags[flag]]:
            raise Gate(name, f"with --{given[0].replace('_', '-')}, {why}")
    if not of_model.is_generation or of_model.is_encoder_decoder:
        raise Gate("not_causal", _GATED_FLAGS["not_causal"][0])
    if flags["dcp_size"] > 1 or flags["attn_cp_size"] > 1:
        raise Gate("context_parallel", _GATED_FLAGS["context_parallel"][0])
    if flags["speculative_algorithm"] not in (None, "NGRAM"):
        raise Gate("speculation", "the KV of a draft model is not stored")
    if flags["disaggregation_mode"] == "decode":
        raise Gate("decode", "a decode instance gets its KV from the prefill instance: cache that one")
    if any(has_index(of_model.hf_config) for has_index in _SPARSE_ATTENTION):
        raise Gate("pools", "the model keeps an index beside its KV")
    if flags["kv_cache_dtype"] not in _PLAIN_KV:
        raise Gate("pools", f"KV of the type {flags['kv_cache_dtype']} has its scales in a pool of their own")
    if of_model.is_hybrid_swa:
        raise Gate("window", "sliding windows have a pool of their own: use --disable-hybrid-swa-memory")


def check_running_engine(checked_version: str) -> None:
    from sglang.srt.model_loader.utils import get_resolved_model_impl

    server_args = runtime_context.get_server_args()
    check_engine(server_args, checked_version)
    of_model = model_config_of(server_args)
    if of_model.is_multimodal and get_resolved_model_impl(of_model) == model_config.ModelImpl.TRANSFORMERS:
        raise Gate("prefix_cache", "SGLang turns its own off for media in a model that Transformers runs")
    if not (server_args.hicache_storage_backend or server_args.enable_unified_cache_external_linker):
        raise Gate(
            "attached_late", "the weights may have been updated since the start: name the back end then"
        )


def check_hicache() -> None:
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    memory = runtime_context.get_memory()
    given, *_, passes_prefixes = HybridCacheController.parse_storage_backend_extra_config(
        memory.hicache_storage_backend_extra_config
    )
    if not (given.get("interface_v1") and passes_prefixes):
        raise Gate("settings", 'add "interface_v1": 1 and "hicache_storage_pass_prefix_keys": true')
    if memory.hicache_write_policy == "write_back":
        raise Gate("write_policy", "write_back offers a sequence's last pages first: use write_through")


def weights_source() -> Source:
    server_args = runtime_context.get_server_args()
    flags, of_model = server_args.resolved_dict(), model_config_of(server_args)
    elsewhere = getattr(of_model, "model_weights", "")
    if flags["weight_cache_mode"] not in (None, "off"):
        elsewhere = flags["model_path"]
    commit = getattr(of_model.hf_config, "_commit_hash", None)
    return Source(flags["model_path"], elsewhere, flags["load_format"], flags["revision"], commit)


def _without_names(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {str(name): _without_names(item) for name, item in config.items() if name not in _NOT_OF_THE_MODEL}


def describe() -> dict[str, Any]:
    """The settings that decide the KV, for a space's `settings`."""
    server_args = runtime_context.get_server_args()
    flags, of_model = server_args.resolved_dict(), model_config_of(server_args)
    defaults = {field.name: field.default for part in _DECIDING for field in msgspec.structs.fields(part)}
    described = {
        name: value
        for name, value in flags.items()
        if (value != defaults[name] if name in defaults else value and name in _ALSO_DECIDING)
        and not _PASSED_OVER.fullmatch(name)
    }
    if scales := flags["quantization_param_path"]:
        described["quantization_param_path"] = blake3(Path(scales).read_bytes()).hexdigest(16)
    described |= {name: value for name, value in os.environ.items() if _DECIDING_VARIABLES.fullmatch(name)}
    described |= {
        "engine": f"sglang {sglang.__version__}",
        "config": _without_names(of_model.hf_config.to_dict()),
        "dtype": of_model.dtype,
        "quantization": of_model.quantization,
    }
    return dict(json.loads(json.dumps(described, default=_as_text)))


def _as_text(value: Any) -> Any:
    return sorted(map(str, value)) if isinstance(value, set | frozenset) else str(value)


def vocabulary_size(server_args: Any) -> int:
    return int(model_config_of(server_args).vocab_size)
