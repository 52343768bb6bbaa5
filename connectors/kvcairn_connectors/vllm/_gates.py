"""What is not known to be safe, each by its name. An engine or a request then falls back a level."""

import logging
from typing import Any

import vllm

log = logging.getLogger("vllm.kvcairn")  # Under vLLM's logger, so that its handlers apply.

TESTED_VLLM = ("0.35.", "0.36.")
_CONTENT_HASH = "content:"  # How vLLM tells one from an id that a client gave.
EXACT, BLOCKS, UNCACHED = ("exact", "blocks", "uncached")


class Gate(Exception):
    def __init__(self, name: str, why: str, level: str = UNCACHED) -> None:
        super().__init__(name, why, level)  # So that it pickles.
        self.name, self.why, self.level = name, why, level

    def __str__(self) -> str:
        return f"{self.name}: {self.why}"


def as_gate(error: BaseException) -> Gate:
    if isinstance(error, Gate):
        return error
    log.error("kvcairn met an error that it does not expect", exc_info=error)
    return Gate("error", f"{type(error).__name__}: {error}")


def check_engine(config: Any, checked_version: str) -> None:
    version = vllm.__version__
    if not version.startswith(TESTED_VLLM) and version != checked_version:
        raise Gate(
            "vllm_version",
            f"vLLM {version} is untested. Run `python -m kvcairn_connectors.vllm MODEL`, "
            f'and if it passes set "checked_version": "{version}"',
        )
    model, cache, parallel = config.model_config, config.cache_config, config.parallel_config
    if (
        model.runner_type != "generate"
        or model.is_diffusion
        or not getattr(model.hf_config, "is_causal", True)
    ):
        raise Gate("not_causal", "a token's KV can depend on those after it")
    if parallel.decode_context_parallel_size > 1 or parallel.prefill_context_parallel_size > 1:
        raise Gate("context_parallel", "the tokens of a sequence are spread over ranks")
    if cache.use_replayssm or cache.use_kda_recoverssm:
        raise Gate("replayed_state", "the recurrent state lags behind the tokens")
    if config.aux_output_config.enabled:
        raise Gate("routed_experts", "the experts of restored tokens could not be returned")


def check_request(config: Any, request: Any) -> None:
    if request.prompt_embeds is not None or request.prompt_token_ids is None:
        raise Gate("prompt_embeddings", "the prompt has no token ids to be found by")
    if request.resumable:
        raise Gate("streaming_input", "the prompt changes while it runs")
    if request.mm_features:
        # With its own caches off, vLLM numbers the items instead, and other replicas use the same numbers.
        caches = (
            config.cache_config.enable_prefix_caching,
            config.model_config.multimodal_config.mm_processor_cache_gb,
        )
        hashed = ((item.mm_hash or "").startswith(_CONTENT_HASH) for item in request.mm_features)
        if not (any(caches) and all(hashed)):
            raise Gate("media_without_hash", "an image or sound is not named by a hash of its content")
