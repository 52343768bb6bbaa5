"""What of vLLM's configuration decides the KV. Each such setting is in the space, or gated."""

import dataclasses
import json
from typing import Any, NamedTuple

import vllm
from vllm import envs
from vllm.distributed import get_tensor_model_parallel_rank

from kvcairn_connectors.gates import Gate
from kvcairn_connectors.weights import Source

# In every space.
_ALWAYS = {
    "model_config": "dtype quantization quantization_config disable_sliding_window model_impl "
    "model_class_overrides code_revision",
    "multimodal_config": "mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method",
}
# These are gated, or reach the space by another way, or change no more than the rounding. Any other field is
# in the space unless it has its default, and so is one that a later release adds.
_ELSEWHERE = {
    "model_config": """model model_weights runner convert tokenizer tokenizer_mode trust_remote_code seed
        hf_config hf_text_config is_submodel_config word_embeddings_untied_by_checkpoint hf_config_path
        allowed_local_media_path allowed_media_domains revision tokenizer_revision max_model_len
        spec_target_max_model_len allow_deprecated_quantization enforce_eager return_sampling_mask
        max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay skip_tokenizer_init
        enable_prompt_embeds served_model_name config_format hf_token hf_overrides generation_config
        override_generation_config masked_token_ids enable_sleep_mode sleep_preserve_parameter_names
        sleep_mode_backend sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
        enable_cumem_allocator logits_processors io_processor_plugin renderer_num_workers pooler_config
        multimodal_config""",
    "multimodal_config": """language_model_only limit_per_prompt enable_mm_embeds mm_device_do_normalize
        mm_processor_cache_gb mm_processor_cache_type mm_hasher_algorithm mm_shm_cache_max_object_size_mb
        mm_shm_cache_buffer_name mm_encoder_only mm_encoder_tp_mode mm_encoder_attn_backend
        mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin mm_encoder_fp8_scale_save_every_wrap
        interleave_mm_strings skip_mm_profiling mm_tensor_ipc allow_missing_mm_embeddings
        mm_ipc_gpu_memory_gb""",
    "cache_config": """block_size user_specified_block_size kv_cache_layout prefix_match_unit
        gpu_memory_utilization cache_dtype is_attention_free num_gpu_blocks_override sliding_window
        enable_prefix_caching prefix_caching_hash_algo prefix_cache_retention_interval mamba_page_size_padded
        skip_page_size_padded mamba_block_size mamba_cache_dtype mamba_ssm_cache_dtype
        enable_mamba_shared_prefix_checkpoint replayssm_buffer_len use_replayssm use_kda_recoverssm
        num_gpu_blocks num_cpu_blocks effective_attention_block_size kv_cache_size_tokens
        kv_cache_max_concurrency hash_block_size cache_hit_alignment_tokens kv_sharing_fast_prefill
        swa_bounded_replay kv_cache_memory_bytes enable_extensible_kv_cache kv_offloading_size
        kv_offloading_backend _block_size_resolved _extensible_kv_cache_resolved""",
    "attention_config": """backend minimax_m3_msa_decode_backend backend_per_kind flash_attn_version
        flash_attn_max_num_splits_for_cuda_graph tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph
        use_trtllm_attention disable_flashinfer_q_quantization mla_prefill_backend
        use_prefill_query_quantization flashinfer_paged_backend trtllm_ragged_backend indexer_decode_cp
        indexer_sparse_logits sparse_mla_shard_q sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens
        minimax_m3_indexer_cp hisparse_config use_non_causal sparse_mla_force_mqa
        sparse_mla_prefill_workspace_factor flex_attn_block_m flex_attn_block_n flex_attn_q_block_size
        flex_attn_kv_block_size""",
    "mamba_config": "backend enable_stochastic_rounding stochastic_rounding_philox_rounds ssu_algorithm "
    "prefill_backend",
    "lora_config": """max_lora_rank max_expert_lora_rank max_loras split_k_reduction fully_sharded_loras
        max_cpu_loras lora_dtype target_modules default_mm_loras enable_tower_connector_lora
        specialize_active_lora max_lora_cls_labels""",
    "load_config": """load_format download_dir safetensors_load_strategy safetensors_prefetch_num_threads
        safetensors_prefetch_block_size device use_tqdm_on_load release_weight_page_cache pt_load_map_location
        shuffle_safetensors_files""",
}
_VARIABLES = ("VLLM_MOE_ROUTING_SIMULATION_STRATEGY",)
_NOT_OF_THE_MODEL = ("_name_or_path", "_commit_hash", "transformers_version")


class Facts(NamedTuple):
    """What the connector needs to know of vLLM's configuration."""

    weights: Source
    draft_method: str | None
    draft_weights: Source | None  # If they are not among the model's.
    draft_tokens: int
    loads: bool
    saves: bool
    ranks: int
    tensor_ranks: int
    steps_alone: bool  # Data-parallel engines step together, so one that waited would hold up the others.


def facts_of(config: Any) -> Facts:
    def source(model: Any) -> Source:
        loader, commit = config.load_config.load_format, getattr(model.revision, "resolved", None)
        return Source(model.model, model.model_weights, loader, model.revision, commit)

    speculation, transfer, parallel = (
        config.speculative_config,
        config.kv_transfer_config,
        config.parallel_config,
    )
    draft = speculation and speculation.draft_model_config
    return Facts(
        source(config.model_config),
        speculation and speculation.method,
        source(draft) if draft and draft.model != config.model_config.model else None,
        config.num_speculative_tokens,
        transfer.is_kv_consumer,
        transfer.is_kv_producer,
        parallel.world_size,
        parallel.tensor_parallel_size,
        parallel.data_parallel_size == 1,
    )


def tensor_rank() -> int:
    """This worker's tensor-parallel rank."""
    return int(get_tensor_model_parallel_rank())


def modules_of(config: Any) -> dict[str, Any]:
    """This worker's layers, by name."""
    modules: dict[str, Any] = config.compilation_config.static_forward_context
    return modules


def check_engine(config: Any) -> None:
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    if (
        model.runner_type != "generate"
        or model.is_diffusion
        or model.is_encoder_decoder
        or config.is_mm_encoder_only
        or config.attention_config.use_non_causal
        or not getattr(model.hf_config, "is_causal", True)
    ):
        raise Gate("not_causal", "a token's KV can depend on more than the tokens before it")
    if scheduler := config.scheduler_config.scheduler_cls:
        raise Gate("scheduler", f"it is not known what {scheduler} does with blocks")
    if (executor := parallel.distributed_executor_backend) not in ("uni", "mp", "ray"):
        raise Gate("executor", f"under {executor} the ranks may not share one scheduler")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise Gate("context_parallel", "the tokens of a sequence are spread over ranks")
    if cache.use_replayssm or cache.use_kda_recoverssm:
        raise Gate("replayed_state", "the recurrent state lags behind the tokens")
    if config.aux_output_config.enabled:
        raise Gate("routed_experts", "the experts of restored tokens could not be returned")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(name): _plain(item) for name, item in value.items() if name not in _NOT_OF_THE_MODEL}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value if isinstance(value, int | float | str | None) else str(value)


def _default(field: dataclasses.Field[Any]) -> Any:
    value: Any = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
    is_pydantic = hasattr(value, "get_default")
    return value.get_default(call_default_factory=True) if is_pydantic else value


def describe(config: Any) -> dict[str, Any]:
    """The settings that decide the KV, for a space's `settings`."""
    model = config.model_config
    described = {
        "engine": f"vllm {vllm.__version__}",
        "config": model.hf_config.to_dict(),
        "load_format": config.load_config.load_format,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        **{name: value for name in _VARIABLES if (value := getattr(envs, name))},
    }
    for title, passed_over in _ELSEWHERE.items():
        part = getattr(model if title == "multimodal_config" else config, title)
        described |= {name: getattr(part, name, None) for name in _ALWAYS.get(title, "").split()}
        known = f"{passed_over} {_ALWAYS.get(title, '')}".split()
        for field in dataclasses.fields(part) if part else ():
            if field.name not in known and (value := getattr(part, field.name, None)) != _default(field):
                described[f"{title}.{field.name}"] = value
    if any(f'"{rope}"' in json.dumps(_plain(described["config"])) for rope in ("longrope", "su", "dynamic")):
        described["max_model_len"] = model.max_model_len  # It chooses their frequencies.
    if lora := config.lora_config:
        described["lora"] = lora.lora_dtype, lora.target_modules, lora.enable_tower_connector_lora
    for name in ("worker_cls", "worker_extension_cls"):  # Their code runs as the weights are loaded.
        if (code := getattr(config.parallel_config, name)) and not code.startswith("vllm."):
            described[name] = code
    # Models and platforms read what they like from this. vLLM's flags that choose kernels go there too.
    extras = (
        config.additional_config
        if isinstance(config.additional_config, dict)
        else {"": config.additional_config}
    )
    if extras := {name: value for name, value in extras.items() if not name.endswith("_backend")}:
        described["additional_config"] = extras
    return dict(_plain(described))
