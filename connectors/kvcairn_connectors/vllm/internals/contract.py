"""Every name of vLLM's that the connector relies on. This file must load on any release.

Each entry is `module:object`, and then that object's attributes. `a|b` is either, and `a?` is not in 0.35.
"""

import functools
import importlib
import inspect
import re
from collections.abc import Iterator
from typing import Any

import vllm

from kvcairn_connectors.gates import Gate

TESTED = ((0, 35), (0, 36))

_CONNECTORS = "distributed.kv_transfer.kv_connector"
CONTRACT = {
    # The connector's own files
    f"{_CONNECTORS}.factory:KVConnectorFactory": "register_connector get_connector_class",
    f"{_CONNECTORS}.v1.base:KVConnectorRole": "SCHEDULER WORKER",
    f"{_CONNECTORS}.v1.base:KVConnectorBase_V1": """_vllm_config _kv_cache_config _kv_cache_manager
        get_finished_count""",
    f"{_CONNECTORS}.v1.base:KVConnectorTransferResults": "finished_recving failed_recving",
    f"{_CONNECTORS}.v1.metrics:KVConnectorStats": "data",
    f"{_CONNECTORS}.v1.metrics:KVConnectorPromMetrics": "_counter_cls _labelnames per_engine_labelvalues",
    "v1.outputs:KVConnectorOutput": "kv_connector_worker_meta finished_recving failed_recving",
    "v1.core.sched.output:SchedulerOutput": """num_scheduled_tokens preempted_req_ids kv_connector_metadata
        kv_connector_block_state scheduled_spec_decode_tokens""",
    # adding.py and config.py
    "engine.arg_utils:EngineArgs": """create_engine_config model kv_transfer_config kv_offloading_size
        enable_mm_embeds""",
    "config:VllmConfig": """model_config cache_config parallel_config scheduler_config load_config lora_config
        attention_config mamba_config kernel_config speculative_config compilation_config aux_output_config
        kv_transfer_config ec_transfer_config additional_config num_speculative_tokens
        num_hash_lookahead_tokens is_mm_encoder_only""",
    "config:ModelConfig": """model model_weights revision architecture hf_config multimodal_config runner_type
        is_diffusion is_encoder_decoder max_model_len dtype quantization quantization_config
        disable_sliding_window model_impl model_class_overrides code_revision""",
    "config:MultiModalConfig": """enable_mm_embeds allow_missing_mm_embeddings mm_processor_cache_gb
        mm_processor_cache_type mm_processor_kwargs media_io_kwargs video_pruning_rate
        video_pruning_method""",
    "config:CacheConfig": """cache_dtype enable_prefix_caching prefix_match_unit use_replayssm
        use_kda_recoverssm""",
    "config:ParallelConfig": """world_size world_size_across_dp tensor_parallel_size pipeline_parallel_size
        data_parallel_size data_parallel_size_local data_parallel_rank data_parallel_backend
        local_engines_only decode_context_parallel_size prefill_context_parallel_size
        distributed_executor_backend use_ray nnodes_within_dp worker_cls worker_extension_cls""",
    "config:KVTransferConfig": """kv_connector kv_connector_module_path kv_connector_extra_config kv_role
        engine_id kv_load_failure_policy is_kv_consumer is_kv_producer""",
    "config:SchedulerConfig": "scheduler_cls",
    "config:LoadConfig": "load_format",
    "config:LoRAConfig": "lora_dtype target_modules enable_tower_connector_lora",
    "config:AttentionConfig": "backend use_non_causal",
    "config:KernelConfig": "monokernel",
    "config:SpeculativeConfig": "method draft_model_config",
    "config:CompilationConfig": "static_forward_context",
    "config:AuxOutputConfig": "enabled",
    "config:ECTransferConfig": "is_ec_consumer",
    "envs:": "VLLM_KV_CACHE_LAYOUT VLLM_MOE_ROUTING_SIMULATION_STRATEGY",
    "distributed:get_tensor_model_parallel_rank": "",
    "model_executor.models.registry:ModelRegistry": "models",
    "model_executor.models.registry:_LazyRegisteredModel": "module_name",
    "renderers.online_renderer:": "_OFFLOAD_ONLY_CONNECTORS?",
    "v1.attention.backends.registry:AttentionBackendEnum": "get_class",
    "v1.attention.backend:AttentionBackend": "get_name supports_kv_connector",
    # requests.py
    "v1.request:Request": """request_id status prompt_token_ids prompt_embeds output_token_ids all_token_ids
        _all_token_ids num_tokens num_prompt_tokens num_computed_tokens num_in_flight_tokens max_tokens
        sampling_params lora_request cache_salt mm_features resumable kv_transfer_params block_hashes
        skip_reading_external_kv shared_prefix_boundary truncate_block_hashes spec_decode_metrics
        session_id kv_hints is_finished""",
    "v1.kv_hints:KvHintsEnvelope": "protocol_version actions",
    "v1.kv_hints:KvHintAction": "action_type action_version payload",
    "v1.request:RequestStatus": "FINISHED_STOPPED FINISHED_LENGTH_CAPPED FINISHED_ERROR",
    "sampling_params:SamplingParams": "extra_args",
    "lora.request:LoRARequest": "name adapter_id lora_int_id lora_path load_inplace is_3d_lora_weight",
    "lora.utils:get_adapter_absolute_path": "",
    "multimodal.inputs:MultiModalFeatureSpec": "data mm_hash mm_position is_metadata_only",
    "multimodal.inputs:MultiModalKwargsItem": "get_data",
    "multimodal.inputs:PlaceholderRange": "offset length",
    "multimodal.processing.inputs:_MM_HASH_TAG_CONTENT": "",
    # pool.py, hooks.py and round_trip.py
    "v1.core.block_pool:BlockPool": """blocks null_block touch free_blocks hash_block_size
        enable_kv_cache_events""",
    "v1.core.kv_cache_utils:KVCacheBlock": "block_id block_hash_num_tokens",
    "v1.core.sched.output:KVConnectorBlockState": "boundary_state_offloads",
    "v1.engine.core:EngineCore": "collective_rpc add_lora sleep",
    "v1.worker.worker_base:WorkerBase": "get_supported_kv_cache_layouts vllm_config",
    "v1.worker.worker_base:WorkerWrapperBase": "initialize_from_config",
    "model_executor.layers.attention:Attention": "impl dtype num_kv_heads kv_cache get_attn_backend",
    "v1.attention.backends.triton_attn:TritonAttentionImpl": "do_kv_cache_update",
    # events.py
    "distributed.kv_events:": "AllBlocksCleared",
    "distributed.kv_events:EventPublisherFactory": "create",
    "distributed.kv_events:EventPublisher": "publish",
    "distributed.kv_events:EventBatch": "ts events",
    "distributed.kv_events:KVEventBatch": "events",
    "distributed.kv_events:BlockRemoved": "block_hashes medium",
    "distributed.kv_events:BlockStored": """block_hashes parent_block_hash token_ids block_size lora_id
        lora_name medium extra_keys""",
    "v1.core.kv_cache_utils:": "generate_block_hash_extra_keys maybe_convert_block_hash to_event_extra_keys",
    # layers.py, known.py, orders.py, tables.py and drafts.py. A class listed there is gated if it moves.
    "platforms:current_platform": "device_type ray_device_key get_device_name get_device_capability is_cuda",
    "distributed.kv_transfer:": "get_kv_transfer_group has_kv_transfer_group",
    f"{_CONNECTORS}.v1.multi_connector:MultiConnector": "",
    "config.model:ModelConfig": "is_mm_prefix_lm",
    "model_executor.model_loader:get_model_cls": "",
    "model_executor.models.longcat_flash_ngram:LongcatFlashNgramForCausalLM": "get_model_state_cls",
    "model_executor.layers.attention.attention:Attention": "attn_type kv_sharing_target_layer_name",
    "model_executor.layers.attention_layer_base:AttentionLayerBase": "get_attn_backend",
    "model_executor.layers.mamba.abstract:MambaBase": "kv_cache",
    "v1.kv_cache_interface:KVCacheConfig": "kv_cache_groups",
    "v1.kv_cache_interface:KVCacheGroup": """kv_cache_specs block_size manager_cls manager_config
        host_resident enable_kv_transfer prefix_cacheable sliding_window_reach""",
    "v1.kv_cache_interface:ManagerConfig": "params",
    "v1.kv_cache_interface:AttentionSpec": """head_size head_size_v dtype kv_quant_mode num_head_slots
        state_content_bytes tokens_per_state max_tp_shards""",
    "v1.kv_cache_interface:KVQuantMode": "NONE FP8_PER_TENSOR",
    "v1.kv_cache_interface:MambaSpec": """shapes dtypes tp_replicated state_content_size_bytes
        state_alignment|component_alignment""",
    "v1.core.kv_cache_manager:KVCacheManager": "block_pool coordinator get_block_ids",
    "v1.core.kv_cache_coordinator:KVCacheCoordinator": "single_type_managers",
    "v1.core.single_type_kv_cache_manager:SlidingWindowManager": "num_cached_block",
    "v1.core.single_type_kv_cache_manager:ChunkedLocalAttentionManager": "attention_chunk_size",
    "v1.core.single_type_kv_cache_manager:MambaManager": "_decode_resume_block_idx keep_decode_resume_state",
    "model_executor.layers.mamba.mamba_utils:is_conv_state_dim_first": "",
    "v1.metrics.stats:RequestSpecDecodeMetrics": "new histogram",
}


def _release() -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", vllm.__version__)[:2]))


def is_tested(checked_version: str) -> bool:
    """Whether this vLLM has been tested, by us or by the user with the self-check."""
    return _release() in TESTED or vllm.__version__ == checked_version


def check_release(checked_version: str) -> None:
    if is_tested(checked_version):
        return
    if (0, 1) < _release() < TESTED[0]:  # A build from source with no tags calls itself 0.1.
        raise Gate("vllm_version", "vLLM {} is older than {}.{}".format(vllm.__version__, *TESTED[0]))
    if gone := moved():
        raise Gate("vllm_version", f"vLLM {vllm.__version__} has changed {', '.join(gone)}: upgrade kvcairn")


def _has(owner: Any, name: str) -> bool:
    """Whether a class or module has this name.

    An instance's attributes are known only from the code that sets them.
    """
    return hasattr(owner, name) or any(
        name in inspect.get_annotations(each)
        or any(
            name in inspect.unwrap(method).__code__.co_names
            for method in map(vars(each).get, ("__init__", "__post_init__"))
            if inspect.isfunction(method)
        )
        for each in getattr(owner, "__mro__", ())
    )


def _moved_names() -> Iterator[str]:
    for place, names in CONTRACT.items():
        module, name = place.split(":")
        try:
            owner = importlib.import_module(f"vllm.{module}")
            owner = getattr(owner, name) if name else owner
        except (ImportError, AttributeError):
            yield f"{module}.{name}".strip(".")
            continue
        for wanted in names.split():
            is_excused = wanted.endswith("?") and _release() == TESTED[0]
            if not (is_excused or any(_has(owner, each) for each in wanted.strip("?").split("|"))):
                yield f"{name or module}.{wanted.strip('?')}"


def _moved_hooks() -> Iterator[str]:
    """The connector's hooks that vLLM no longer calls, or would call with other arguments."""
    from kvcairn_connectors.vllm.connector import KvcairnConnector as ours

    yield from (f"the hook {name}" for name in sorted(ours.__abstractmethods__))
    for name, hook in vars(ours).items():
        if not name.startswith("_") and not isinstance(hook, classmethod):
            theirs = next((vars(base)[name] for base in ours.__mro__[1:] if name in vars(base)), None)
            if theirs is None or (inspect.isfunction(hook) and not _takes(hook, theirs)):
                yield f"the hook {name}"


def _takes(ours: Any, theirs: Any) -> bool:
    given = [each for each in inspect.signature(theirs).parameters.values() if each.kind != each.VAR_KEYWORD]
    try:
        inspect.signature(ours).bind(*given)
    except TypeError:
        return False
    return True


@functools.cache
def moved() -> list[str]:
    return [*_moved_names(), *_moved_hooks()]
