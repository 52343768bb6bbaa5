"""In vLLM's environment: a configuration for each architecture in its registry, and its level on an H100."""

from tests.connectors.vllm.gpu_models import h100  # isort: split

import copy
import functools
import json
import re
import tempfile
from pathlib import Path

import transformers
from transformers.models.auto import modeling_auto
from vllm.model_executor.models import registry
from vllm.transformers_utils.config import _CONFIG_REGISTRY

from kvcairn_connectors.gates import EXACT, Gate
from kvcairn_connectors.vllm.internals.config import check_engine
from kvcairn_connectors.vllm.internals.layout.layers import arrange, declare, lesser_gate

_LAYERS = 8
_ROUTING = {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2}
_MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
_KDA = {"kda_layers": [1, 2, 3], "full_attn_layers": [4], "head_dim": 128, "num_heads": 32}
_KDA |= {"short_conv_kernel_size": 4}
_KIMI = _MLA | {"num_hidden_layers": 4, "mla_use_nope": True, "linear_attn_config": _KDA}
_KIMI_K3 = _KIMI | {"q_lora_rank": 512, "linear_attn_config": _KDA | {"use_full_rank_gate": True}}
_MINIMAX = {"num_hidden_layers": 2, "layer_types": ["full_attention", "minimax_m3_sparse"]}
_LFM = {
    "block_dim": 2560,
    "conv_dim": 2560,
    "num_hidden_layers": 2,
    "layer_types": ["conv", "full_attention"],
}
_V4 = {"num_hidden_layers": 3, "compress_ratios": [0, 4, 128]}
_V4_VISION = {
    "n_layers": 1,
    "dim": 1024,
    "n_heads": 16,
    "inter_dim": 2816,
    "patch_size": 14,
    "rope_theta": 1e4,
}
_V4_VISION |= {"downsample_ratio": 3, "max_n_token": 1024, "min_pixels": 295936, "max_wh_ratio": 8}
# What published checkpoints have, and a class's defaults lack. `model_type` chooses the class.
_OWN = {
    "AfmoeForCausalLM": {"score_func": "sigmoid", "route_norm": True, **_ROUTING},
    "ChatGLM.*": {"original_rope": True, "seq_length": 8192, "tie_word_embeddings": False},
    "MiMoForCausalLM": {"model_type": "qwen2"},
    "DeepseekV2ForCausalLM": _ROUTING,
    "DeepseekV4ForCausalLM": _V4,
    "DeepseekV4ForConditionalGeneration": _V4 | {f"vision_{name}": size for name, size in _V4_VISION.items()},
    "Gemma4(Unified)?ForConditionalGeneration": {
        "text_config": {"use_bidirectional_attention": "vision"},
        "vision_config": {},
    },
    "Gemma4ForCausalLM": {"model_type": "gemma4_text"},
    "Glm4MoeForCausalLM": {"head_dim": 128},
    "Glm4MoeLiteForCausalLM": {"first_k_dense_replace": 1},
    "Glm4vMoe.*": {"text_config": {"head_dim": 128, "use_qk_norm": False}},
    "Glm5Next.*": {
        "text_config": {
            "mhc": False,
            "mla_use_nope": True,
            "indexer_rope_interleave": True,
            "scoring_func": "sigmoid",
            "topk_method": "noaux_tc",
        }
    },
    "HYV3ForCausalLM": {"first_k_dense_replace": 1, "expert_hidden_dim": 1536, "route_norm": True},
    "HunYuan(Dense|MoE)V1.*": {"head_dim": 128},
    "KimiK3ForConditionalGeneration": {"text_config": _KIMI_K3},
    "KimiLinearForCausalLM": _KIMI,
    "KimiVL.*": {"text_config": _ROUTING},
    "Lfm2ForCausalLM": _LFM,
    "Lfm2MoeForCausalLM": _LFM | {"num_dense_layers": 1},
    "LongcatFlashForCausalLM": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "Lfm2Vl.*": {"text_config": _LFM},
    "Llama4ForCausalLM": {"model_type": "llama4_text"},
    "MiniMaxM2ForCausalLM": {"rotary_dim": 64, "scoring_func": "sigmoid", "use_routing_bias": True},
    "MiniMaxM3SparseForCausalLM": {"model_type": "minimax_m3_vl_text", **_MINIMAX},
    "MiniMaxM3SparseForConditionalGeneration": {"text_config": _MINIMAX},
    "MistralLarge3ForCausalLM": {"model_type": "deepseek_v3"},
    "NemotronForCausalLM": {"num_key_value_heads": 8},
    "NemotronForDecision": {"model_type": "ministral3"},
    "Qwen3VLMoe.*": {"text_config": {"norm_topk_prob": True}},
    "Qwen4ExpForCausalLM": {"output_gate_type": "sigmoid"},
    "Qwen4ExpForConditionalGeneration": {
        "text_config": {"output_gate_type": "sigmoid"},
        "vision_config": {"deepstack_visual_indexes": []},
    },
}


def _stem(name):
    return re.sub(r"(For[A-Z]\w+|LMHeadModel|Model|Config)$|_", "", name).lower()


@functools.cache
def _model_types():
    """By architecture, and by the stem of its name."""
    types = {_stem(name): kind for kind, name in modeling_auto.CONFIG_MAPPING_NAMES.items()}
    types |= {_stem(_CONFIG_REGISTRY[kind].__name__): kind for kind in _CONFIG_REGISTRY}
    for title, table in vars(modeling_auto).items():
        if re.fullmatch("MODEL_.*_NAMES", title):
            types |= {name: kind for kind, name in table.items()}
    return types


def _merged(settings, more):
    """A copy, as some classes change what they are given."""
    settings = copy.deepcopy(settings)
    for name, value in more.items():
        settings[name] = _merged(settings.get(name, {}), value) if isinstance(value, dict) else value
    return settings


def _shrink(settings):
    """To the first layers of its language model."""
    settings = settings.get("text_config") or settings
    if (layers := settings.get("num_hidden_layers") or 0) > _LAYERS:
        settings["num_hidden_layers"] = _LAYERS
        for name, value in settings.items():
            if isinstance(value, list) and len(value) == layers:
                settings[name] = value[:_LAYERS]
            elif name == "per_layer_config" and value:
                settings[name] = {layer: own for layer, own in value.items() if int(layer) < _LAYERS}


def build(architecture, settings=None, **options):
    """As h100.build. `settings` change its configuration."""
    own = next((own for names, own in _OWN.items() if re.fullmatch(names, architecture)), {})
    own, types = _merged(own, settings or {}), _model_types()
    kind = own.pop("model_type", None) or types.get(architecture) or types[_stem(architecture)]
    described = (_CONFIG_REGISTRY[kind] if kind in _CONFIG_REGISTRY else transformers.CONFIG_MAPPING[kind])(
        **own
    )
    described = json.loads(described.to_json_string(use_diff=False))
    _shrink(described)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(described | {"architectures": [architecture]}))
        return h100.build(folder, **{"max_model_len": 448} | options)


def level_of(config, planned, tensors):
    try:
        check_engine(config)
        layers = {name: layer for name, (layer, _) in declare(config, planned, tensors).items()}
        arrange(layers)
        gate = lesser_gate(config, layers)
    except Gate as raised:
        gate = raised
    return f"{gate.level} {gate}" if gate else EXACT


def level(architecture, **options):
    """With the gate, if there is one."""
    return level_of(*build(architecture, **options))


def levels():
    """Of all that generate text. None for those that cannot be built."""
    tables = registry._TEXT_GENERATION_MODELS, registry._MULTIMODAL_MODELS
    found = {}
    for architecture in sorted(
        {name for table in (*tables, registry._TRANSFORMERS_SUPPORTED_MODELS) for name in table}
    ):
        try:
            built = build(architecture)
        except Exception:  # noqa: BLE001 - a default configuration can be wrong in any way.
            found[architecture] = None
        else:
            found[architecture] = level_of(*built)
    return found
