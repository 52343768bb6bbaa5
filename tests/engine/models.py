"""Tiny seeded models of real architectures, with a tokenizer of single bytes."""

import tokenizers
import transformers

from kvcairn_engine.model.seeded import save_seeded

END = 256
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{{ m.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant><think>{% endif %}"
)

COMMON = {
    "vocab_size": 320,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 16384,
    "initializer_range": 0.1,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": END,
}
DELTA_NET = {
    "head_dim": 32,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MAMBA = {
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "mamba_d_state": 16,
    "mamba_n_groups": 1,
    "mamba_chunk_size": 16,
}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}

ARCHITECTURES = {
    "qwen3_5_text": DELTA_NET,
    "qwen3_next": DELTA_NET | EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv", "full_attention"]},
    "granitemoehybrid": MAMBA
    | {
        "layer_types": ["mamba", "attention", "mamba", "attention"],
        "num_local_experts": 0,
        "num_experts_per_tok": 0,
        "shared_intermediate_size": 128,
        "position_embedding_type": "nope",
        "logits_scaling": 3.0,
    },
    "falcon_h1": MAMBA | {"mamba_d_ssm": 128, "head_dim": 16, "lm_head_multiplier": 0.5},
    "gemma3_text": {
        "head_dim": 16,
        "sliding_window": 24,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "final_logit_softcapping": 2.0,
    },
    "deepseek_v3": EXPERTS
    | {
        "num_key_value_heads": 4,
        "kv_lora_rank": 24,
        "q_lora_rank": 24,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 16,
        "n_routed_experts": 4,
        "n_group": 1,
        "topk_group": 1,
        "first_k_dense_replace": 2,
    },
    "llama": {},
    # These two have state only, and empty pages.
    "mistral": {"sliding_window": 24},
    "mamba2": {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 1, "chunk_size": 16},
}


def byte_tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({symbol: n for n, symbol in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE
    )


def save(architecture, folder, **changes):
    config = transformers.AutoConfig.for_model(
        architecture, **COMMON | ARCHITECTURES.get(architecture, {}) | changes
    )
    save_seeded(config, byte_tokenizer(), folder)
    return str(folder)
