"""vLLM's own code that writes each kind of cache, or its Triton or PyTorch duplicate where that is compiled.

Each is given a layer, its slots, and `random(*shape)`, which has a row for each of them.
Import h100.py first.
"""

from types import SimpleNamespace

import torch
from vllm.models.deepseek_v4.common.ops.cache_utils import quantize_and_insert_k_cache
from vllm.models.deepseek_v4.common.ops.fused_compress_quant_cache import compress_norm_rope_store_triton
from vllm.models.deepseek_v4.common.ops.save_partial_states import _SAVE_PARTIAL_STATES_KERNEL
from vllm.models.deepseek_v32.common.kernels import fused_norm_rope
from vllm.models.minimax_m3.common.ops.index_topk import minimax_m3_index_score
from vllm.models.minimax_m3.common.ops.sparse_attn import minimax_m3_sparse_attn
from vllm.v1.attention.backends import flash_attn
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLAImpl
from vllm.v1.attention.ops.triton_reshape_and_cache_flash import triton_reshape_and_cache_flash

flash_attn.reshape_and_cache_flash = triton_reshape_and_cache_flash
_ONE, _TURNS = torch.ones(1), torch.ones(1, 64)  # A scale, and the cosines and sines of position 0.


def _attention(layer, slots, random):
    keys, values = (random(layer.num_kv_heads, layer.head_size).bfloat16() for _ in range(2))
    scales = SimpleNamespace(_k_scale=_ONE, _v_scale=_ONE)
    layer.impl.do_kv_cache_update(scales, keys, values, layer.kv_cache, slots)


def _dense_mla(layer, slots, random):
    CPUMLAImpl.do_kv_cache_update(None, random(512), random(1, 64), layer.kv_cache, slots, "auto", _ONE)


def _v32(slots, random, **cache):
    query, latent, turned, index = (random(size).bfloat16() for size in (16, 512, 64, 128))
    fused_norm_rope(
        *(
            torch.zeros_like(slots),
            query,
            torch.ones(16),
            1e-6,
            latent,
            torch.ones(512),
            1e-6,
            turned,
            _TURNS,
        ),
        *(index, torch.ones(128), torch.zeros(128), 1e-6, _TURNS, torch.zeros(len(slots), 1).int(), slots),
        has_indexer="indexer_k_cache" in cache,
        **cache,
    )


def _v4_window(layer, slots, random):
    quantize_and_insert_k_cache(random(512).bfloat16(), layer.kv_cache, slots, layer.kv_cache.shape[1])


def _v4_states(layer, slots, random):
    width, cache = layer.state_dim // 2, layer.kv_cache
    _SAVE_PARTIAL_STATES_KERNEL(
        random(width), random(width), torch.zeros(1, width), slots, cache, slots, cache.shape[1], width, 1
    )


def _v4_compressed(layer, slots, random, size, scales):
    """Each slot is made from one token's state, as if the ratio were 1."""
    numbers = torch.arange(len(slots))
    compress_norm_rope_store_triton(
        *(random(1, 2 * size), len(slots), numbers.int(), torch.zeros_like(slots), numbers),
        *(numbers[:, None].int(), 1, size, _TURNS, layer.kv_cache, SimpleNamespace(slot_mapping=slots), {}),
        *(size, 64, 1, False, False, torch.ones(size), 1e-6),
        **scales,
    )


def _v4_attention(layer, slots, random):
    _v4_compressed(layer, slots, random, 512, {"quant_block": 64, "token_stride": 576, "scale_dim": 8})


def _v4_index(layer, slots, random):
    _v4_compressed(layer, slots, random, 128, {"quant_block": 128, "token_stride": 128, "scale_dim": 4})


def _minimax(layer, slots, random):
    """Its writer has no duplicate, so this is ours, and vLLM's readers below are the judges."""
    cache = layer.kv_cache if layer.kv_cache.ndim == 3 else layer.kv_cache.transpose(1, 2)
    rows = random(*cache.shape[2:])
    rows = rows.to(torch.float8_e4m3fn if cache.element_size() == 1 else cache.dtype).view(torch.uint8)
    cache.view(torch.uint8)[slots // cache.shape[1], slots % cache.shape[1]] = rows


def _minimax_reader(layer, ids, length):
    """For a query at the last place."""
    table, cache = torch.tensor([ids]).int(), layer.kv_cache
    lengths = torch.tensor([0, 1]).int(), torch.tensor([length]).int(), torch.tensor([length - 1]).int()
    if cache.ndim == 3:
        query = torch.ones(1, 1, cache.shape[2]).to(cache.dtype)
        return minimax_m3_index_score(query, cache, table, *lengths, 1, length, 1)[..., : len(ids)]
    heads, cache = cache.shape[1], cache.view(torch.float8_e4m3fn) if cache.element_size() == 1 else cache
    query, output = torch.zeros(1, 16 * heads, 128).bfloat16(), torch.zeros(1, 16 * heads, 128)
    chosen = torch.arange(len(ids)).int().expand(heads, 1, -1)
    minimax_m3_sparse_attn(query, cache, chosen, table, *lengths, 1, heads, 1.0, output)
    return output


# By the layer's class. With each, whether the ranks compute different heads.
WRITERS = {
    "Attention": (_attention, True),
    "ChunkedLocalAttention": (_attention, True),
    "MLAAttention": (_dense_mla, False),
    "MultiHeadLatentAttention": (_dense_mla, False),
    "DeepseekV32Attention": (
        lambda layer, *rest: _v32(
            *rest, mla_kv_cache=layer.kv_cache, mla_kv_cache_dtype=layer.kv_cache_dtype
        ),
        False,
    ),
    "DeepseekV32IndexerCache": (lambda layer, *rest: _v32(*rest, indexer_k_cache=layer.kv_cache), False),
    "DeepseekV4SWACache": (_v4_window, False),
    "CompressorStateCache": (_v4_states, False),
    "DeepseekV4FlashMLAAttention": (_v4_attention, False),
    "DeepseekV4IndexerCache": (_v4_index, False),
    "MiniMaxM3SparseAttention": (_minimax, True),
    "MiniMaxM3IndexerCache": (_minimax, False),
}
READERS = dict.fromkeys(("MiniMaxM3SparseAttention", "MiniMaxM3IndexerCache"), _minimax_reader)
