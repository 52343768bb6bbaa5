"""The layers whose cache is all that they keep, and depends only on the tokens so far. Any other is gated.

Classes are listed one by one, since a subclass may attend both ways or keep something elsewhere, and still
have its parent's spec and the name of its parent's back end.
"""

from typing import Any

from vllm.model_executor.model_loader import get_model_cls

from kvcairn_connectors.gates import Gate
from kvcairn_connectors.vllm.internals.config import modules_of

_SHARED = "vllm.model_executor.layers"
_CHUNKED = f"{_SHARED}.attention.chunked_local_attention.ChunkedLocalAttention"
_V4_WINDOW = "vllm.v1.attention.backends.mla.sparse_swa.DeepseekV4SWACache"
_MINIMAX_INDEX = "vllm.models.minimax_m3.common.indexer.MiniMaxM3IndexerCache"
_ATTENTION = {
    *(_CHUNKED, _V4_WINDOW, _MINIMAX_INDEX),
    f"{_SHARED}.attention.attention.Attention",
    f"{_SHARED}.attention.mla_attention.MLAAttention",
    "vllm.model_executor.models.deepseek_v2.DeepseekV32IndexerCache",
    "vllm.models.deepseek_v32.attention.DeepseekV32Attention",
    "vllm.models.deepseek_v4.attention.DeepseekV4IndexerCache",
    "vllm.models.deepseek_v4.compressor.CompressorStateCache",
    "vllm.models.deepseek_v4.nvidia.flashmla.DeepseekV4FlashMLAAttention",
    "vllm.models.deepseek_v4.nvidia.flashinfer_sparse.DeepseekV4FlashInferMLAAttention",
    "vllm.models.deepseek_v4.nvidia.flashinfer_sparse.DeepseekV4FlashInferSM120Attention",
    "vllm.models.kimi_k3.nvidia.mla.MultiHeadLatentAttention",
    "vllm.models.minimax_m3.nvidia.model.MiniMaxM3SparseAttention",
    "vllm.models.mistral.nvidia.attention._MistralMLA",
}
# drafts.py knows where these leave their state. Kimi's call themselves GDN too, but have other kernels.
GATED_DELTA_NETS = {
    f"{_SHARED}.mamba.gdn.qwen_gdn_linear_attn.QwenGatedDeltaNetAttention",
    f"{_SHARED}.mamba.gdn.olmo_gdn_linear_attn.OlmoHybridGatedDeltaNetAttention",
}
_RECURRENT = {
    *GATED_DELTA_NETS,
    f"{_SHARED}.mamba.gdn.kimi_gdn_linear_attn.KimiGatedDeltaNetAttention",
    f"{_SHARED}.mamba.linear.bailing_linear_attn.BailingMoELinearAttention",
    f"{_SHARED}.mamba.mamba_mixer2.MambaMixer2",
    f"{_SHARED}.mamba.short_conv.ShortConv",
    "vllm.model_executor.models.bailing_moe_v3.BailingMoeV3KimiDeltaAttention",
    "vllm.models.kimi_k3.nvidia.kda.KimiK3DeltaAttention",
    *("vllm.model_executor.models.zaya.ZayaCCA", "vllm.models.zaya.nvidia.cca.ZayaCCA"),  # 0.35; 0.36
}
# A model may bring its own part of the runner, and keep there what it likes. These keep nothing of a request
# that they do not rebuild from its tokens.
_OWN_RUNNER_STATE = (
    *(f"vllm.model_executor.models.{name}" for name in ("longcat_flash_ngram", "nemotron_dllm")),
    *(f"vllm.models.{name}.nvidia." for name in ("ergo", "kimi_k3", "muse_spark", "zaya")),
)
# Not those that vLLM derives from them while it runs, which change the mask.
_BACKENDS = ("vllm.v1.attention.backends.", "vllm.models.deepseek_v4.", "vllm.models.minimax_m3.")
_SPECS = {
    "FullAttentionManager": ("AttentionSpec", "MLAAttentionSpec"),
    "SlidingWindowManager": ("AttentionSpec", "MLAAttentionSpec"),
    "ChunkedLocalAttentionManager": ("AttentionSpec",),
    "MambaManager": ("MambaSpec",),
}


def class_of(module: Any) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def backend_of(module: Any) -> Any:
    """A layer's attention back end.

    Chunked attention derives its own, which reads the same cache through other block tables.
    """
    backend = module.get_attn_backend()
    return backend.__base__ if class_of(module) == _CHUNKED else backend


def is_replicated(spec: Any, module: Any) -> bool:
    """Whether every rank holds the same. MiniMax's one index head does, and does not say so."""
    return bool(spec.max_tp_shards == 1 or class_of(module) == _MINIMAX_INDEX)


def check_model(config: Any) -> None:
    """Gate a model with unknown layers.

    Those without a cache count too, since what they compute reaches the others.
    """
    for name, module in modules_of(config).items():
        if not hasattr(module, "get_attn_backend"):  # Experts and the like are listed there too.
            continue
        if (known := class_of(module)) not in _ATTENTION | _RECURRENT:
            raise Gate("layer", f"{type(module).__name__} is not a known kind of layer")
        if getattr(module, "attn_type", "decoder") != "decoder":
            raise Gate("not_causal", f"{name} attends both ways")
        if known == _V4_WINDOW and config.model_config.is_mm_prefix_lm:
            raise Gate("not_causal", "an image's tokens attend past the window")
        if known in _ATTENTION and not (backend := backend_of(module)).__module__.startswith(_BACKENDS):
            raise Gate("layer", f"{backend.__name__} is not a known attention back end")
    model = get_model_cls(config.model_config)
    if hasattr(model, "get_model_state_cls") and not model.__module__.startswith(_OWN_RUNNER_STATE):
        raise Gate("layer", f"{model.__name__} may keep state outside the cache")


def check_spec(name: str, source: Any, spec: Any) -> None:
    """Gate a cache spec that is not known. `source` is its group in vLLM."""
    manager, kind = source.manager_cls.__name__, type(spec).__name__
    if kind not in _SPECS.get(manager, ()) or not isinstance(spec.tokens_per_state, int):
        raise Gate("cache_spec", f"{name} has a {kind} under {manager}")
    if source.host_resident or not source.enable_kv_transfer:
        raise Gate("cache_spec", f"{name} is not wholly in the GPU's blocks")
    if manager == "SlidingWindowManager" and not source.prefix_cacheable:
        raise Gate("cache_spec", f"vLLM recomputes the window of {name} after a hit")
