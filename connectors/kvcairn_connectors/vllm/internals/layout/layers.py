"""From vLLM's cache specs and tensors to a layout and its buffers."""

import dataclasses
import math
import re
from itertools import groupby
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer import get_kv_transfer_group, has_kv_transfer_group
from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
from vllm.platforms import current_platform
from vllm.v1.kv_cache_interface import MambaSpec

from kvcairn import Buffer, Group, Layout
from kvcairn_connectors.gates import BLOCKS, Gate
from kvcairn_connectors.vllm.internals.config import modules_of
from kvcairn_connectors.vllm.internals.layout import known
from kvcairn_connectors.vllm.internals.layout.orders import order_of

_PAGE_TOKENS = 64


class Layer(NamedTuple):
    """One of vLLM's layers, as the cache stores it."""

    table: int  # The number of vLLM's group, whose block ids it uses.
    group: Group  # Of this one layer.
    detail: str = ""  # What else decides its bytes.
    unit: int = 1  # It can be cut only at multiples of so many tokens.
    recurrence: str = ""  # Of a state, its layer's class.
    why_whole: str = ""  # Why it moves only in whole blocks.


class Arrangement(NamedTuple):
    """All layers, of every pipeline stage."""

    layout: Layout
    page_tokens: int
    names: list[str]  # In the layout's order.
    tables: list[int]  # For each of the layout's groups.
    details: list[str]
    unit: int


def _state(table: int, spec: Any, tensor: Any, module: Any, ranks: int) -> tuple[Layer, Buffer]:
    alike = spec.tp_replicated
    group = Group.state(1, spec.state_content_size_bytes, 1 if alike else ranks, replicated=alike)
    alignment = getattr(spec, "state_alignment", None) or spec.component_alignment  # 0.35; 0.36
    detail = repr((current_platform.device_type, spec.shapes, spec.dtypes, alignment))
    return Layer(table, group, detail, recurrence=known.class_of(module)), Buffer(tensor, "state")


def _attention(
    table: int, source: Any, spec: Any, tensor: Any, module: Any, ranks: int
) -> tuple[Layer, Buffer]:
    _, heads, block, width = tensor.shape
    if module.kv_cache.shape[-2] != block:
        # The kernels then cut a block into their own, with padding between them that `tensor` does not show.
        most = module.kv_cache.shape[-2] * spec.tokens_per_state
        raise Gate("cache_spec", f"its blocks are split with padding: use --block-size {most}")
    alike, slot = known.is_replicated(spec, module), spec.tokens_per_state
    chunk = getattr(source.manager_config.params, "attention_chunk_size", None)
    window = chunk or source.sliding_window_reach or None
    kind: Any = "chunk" if chunk else "window" if window else "mla" if alike else "attention"

    def group(sizes: tuple[int, int], window: int | None) -> Group:
        shape = 1, heads * (1 if alike else ranks), sizes[0], spec.dtype
        return Group(*shape, value_size=sizes[1], kind=kind, window=window, tokens_per_slot=slot)

    if kind == "window" and has_kv_transfer_group() and isinstance(get_kv_transfer_group(), MultiConnector):
        why = "another connector could pass on a window's first block, which a load fills only in part"
    elif order := order_of(spec, tensor, module):
        return Layer(table, group(order.sizes, window), order.detail), order.buffer
    else:
        why = "the attention back end's order within a block is not known"
    # Whole blocks can be copied unread, for a reader that has just the same kernels.
    unit, strides = source.block_size if window else block * slot, sorted(range(1, 4), key=tensor.stride)
    backend = known.backend_of(module).get_name()
    kernels = backend, current_platform.get_device_name(), getattr(module, "isa", ""), ranks, block, strides
    whole = group((width, 0), window and -(-window // unit) * unit)
    return Layer(table, whole, repr(kernels), unit, why_whole=why), Buffer(tensor, "packed", block)


def declare(config: Any, cache_config: Any, tensors: dict[str, Any]) -> dict[str, tuple[Layer, Buffer]]:
    """One rank's layers."""
    known.check_model(config)
    ranks, declared = config.parallel_config.tensor_parallel_size, {}
    for table, source in enumerate(cache_config.kv_cache_groups):
        for name, spec in source.kv_cache_specs.items():
            known.check_spec(name, source, spec)
            module = modules_of(config)[name]
            if isinstance(spec, MambaSpec):
                declared[name] = _state(table, spec, tensors[name], module, ranks)
            elif not getattr(module, "kv_sharing_target_layer_name", None):
                declared[name] = _attention(table, source, spec, tensors[name], module, ranks)
    return declared


def arrange(layers: dict[str, Layer]) -> Arrangement:
    def order(name: str) -> tuple[int, str, str]:
        return layers[name].table, repr(layers[name]), re.sub(r"\d+", lambda number: number[0].zfill(6), name)

    names = sorted(layers, key=order)
    runs = [(layer, len(list(same))) for layer, same in groupby(layers[name] for name in names)]
    unit = math.lcm(*(layer.unit for layer, _ in runs))
    return Arrangement(
        Layout(groups=[dataclasses.replace(layer.group, layers=count) for layer, count in runs]),
        math.lcm(_PAGE_TOKENS, unit, *(layer.group.tokens_per_slot for layer, _ in runs)),
        names,
        [layer.table for layer, _ in runs],
        [layer.detail for layer, _ in runs],
        unit,
    )


def lesser_gate(config: Any, layers: dict[str, Layer]) -> Gate | None:
    states = {layer.recurrence for layer in layers.values() if layer.recurrence}
    in_stages = config.parallel_config.pipeline_parallel_size > 1
    if config.speculative_config and states and (states - known.GATED_DELTA_NETS or in_stages):
        why = "the accepted state is known only for GatedDeltaNet layers, without pipeline stages"
        return Gate("speculative_decoding", why, BLOCKS)
    if why := max(layer.why_whole for layer in layers.values()):
        return Gate("cache_layout", why, BLOCKS)
    return None
