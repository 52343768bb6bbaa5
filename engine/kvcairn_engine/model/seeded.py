"""Real architectures with seeded weights. They write nonsense, but their caches are the real thing."""

from pathlib import Path
from typing import Any

import torch
import transformers


def save_seeded(config: Any, tokenizer: Any, folder: Path) -> None:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        module = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in module.named_parameters():
        # A state that decays as fast as the default's would hardly be missed if it were lost.
        if name.endswith("A_log"):
            parameter.data.fill_(-4.0)
    module.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def save_small_qwen(tokenizer_name: str, folder: Path) -> None:
    """A Qwen3.5, three GatedDeltaNet layers to each attention layer, that borrows a tokenizer."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=len(tokenizer),
        hidden_size=384,
        intermediate_size=1024,
        num_hidden_layers=8,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        linear_num_key_heads=4,
        linear_num_value_heads=4,
        linear_key_head_dim=64,
        linear_value_head_dim=64,
        max_position_embeddings=32768,
        initializer_range=0.05,
        tie_word_embeddings=False,
        eos_token_id=tokenizer.eos_token_id,
    )
    save_seeded(config, tokenizer, folder)
