"""Published models' shapes. vLLM fills them with dummy weights, so nothing is downloaded."""

from typing import Any, NamedTuple


class Model(NamedTuple):
    config: dict[str, Any]
    weights_gib: float
    # The least KV memory in which no conversation of a batch is preempted, and the most that is of use.
    kv_gib: tuple[int, int]


def _config(architecture: str, kind: str, **fields: Any) -> dict[str, Any]:
    common = {"max_position_embeddings": 131072, "dtype": "bfloat16", "tie_word_embeddings": False}
    return {"architectures": [architecture], "model_type": kind} | common | fields


def _llama(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, words: int) -> dict[str, Any]:
    return _config(
        "LlamaForCausalLM",
        "llama",
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=words,
    )


def _qwen(layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **fields: Any) -> dict[str, Any]:
    shared = _config(
        "Qwen3_5ForCausalLM",
        "qwen3_5_text",
        num_hidden_layers=layers,
        hidden_size=hidden,
        intermediate_size=inner,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=256,
        vocab_size=248320,
        layer_types=["linear_attention", "linear_attention", "linear_attention", "full_attention"]
        * (layers // 4),
        linear_conv_kernel_dim=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_num_key_heads=16,
        mamba_ssm_dtype="float32",
    )
    return shared | fields


LLAMA_3_1_8B = Model(_llama(32, 4096, 14336, 32, 8, 128256), 15, (14, 40))
QWEN_3_5_9B = Model(_qwen(32, 4096, 12288, 16, 4, linear_num_value_heads=32), 17, (10, 40))
QWEN_3_5_08B = Model(
    _qwen(24, 1024, 3584, 8, 2, linear_num_value_heads=16, tie_word_embeddings=True), 1.5, (2, 8)
)

TINY_LLAMA = Model(_llama(2, 128, 256, 4, 2, 1024), 0, (0, 0))
_TINY_HEADS = dict.fromkeys(("head_dim", "linear_key_head_dim", "linear_value_head_dim"), 64)
TINY_QWEN = Model(
    _qwen(
        4, 128, 256, 4, 2, vocab_size=1024, linear_num_key_heads=2, linear_num_value_heads=2, **_TINY_HEADS
    ),
    0,
    (0, 0),
)
