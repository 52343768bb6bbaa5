"""From vLLM's cache specs and attention back ends to a layout and its buffers."""

import dataclasses
import math
import re
from itertools import groupby
from typing import Any, NamedTuple

from vllm.platforms import current_platform
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, MambaSpec, MLAAttentionSpec

from kvcairn import Buffer, Group, Layout
from kvcairn_connectors.vllm._gates import BLOCKS, Gate

_PAGE_TOKENS = 64
# These keep a row for each head and token: K then V, or MLA's latent.
_ROW_BACKENDS = {
    *("FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION"),
    *("FLASH_ATTN_MLA", "FLASHINFER_MLA", "FLASHMLA", "CUTLASS_MLA", "TRITON_MLA"),
}
_KNOWN = {
    FullAttentionManager: (AttentionSpec, MLAAttentionSpec),
    SlidingWindowManager: (AttentionSpec, MLAAttentionSpec),
    MambaManager: (MambaSpec,),
}


class Layer(NamedTuple):
    table: int  # The number of vLLM's group, whose block ids it uses.
    group: Group  # Of this one layer.
    detail: str = ""  # What else decides its bytes.
    unit: int = 1  # It can be cut only at multiples of so many tokens.
    recurrence: str = ""  # Of a state, vLLM's name for its kind of layer.


class Arrangement(NamedTuple):
    """All layers, of every pipeline stage."""

    layout: Layout
    page_tokens: int
    names: list[str]  # In the layout's order.
    tables: list[int]  # For each of the layout's groups.
    details: list[str]
    unit: int


def _cpu_rows(tensor: Any, module: Any) -> Buffer | None:
    """The CPU's kernels order a block to suit the instruction set, so have them write one, and look."""
    _, heads, block, both = tensor.shape
    written = tensor.new_empty(2, block, heads, both // 2)
    written.view(-1)[:] = tensor.new_tensor([at * at % 251 for at in range(written.numel())])
    scratch, slots = (
        tensor.new_zeros(1, heads, block, both),
        tensor.new_tensor([0]).long().new_tensor(range(block)),
    )
    module.impl.do_kv_cache_update(module, written[0], written[1], scratch, slots)

    def split(packed: Any) -> Any:
        return packed.view(len(packed), heads, 2, block, both // 2).permute(0, 2, 3, 1, 4)

    if scratch[0].equal(written.permute(2, 1, 0, 3).flatten(2)):
        return Buffer(tensor, "packed", block)
    return Buffer(split(tensor), "split", block) if split(scratch)[0].equal(written) else None


def _rows(spec: Any, tensor: Any, module: Any) -> Buffer | None:
    """The layer's buffer, if each token's place in a block is known."""
    backend, quantised = module.get_attn_backend().get_name(), spec.kv_quant_mode.name
    if spec.num_head_slots or spec.state_content_bytes or spec.tokens_per_state != 1:
        return None
    if backend == "CPU_ATTN" and quantised == "NONE":
        return _cpu_rows(tensor, module)
    if backend in _ROW_BACKENDS and quantised in ("NONE", "FP8_PER_TENSOR"):
        return Buffer(tensor, "packed", tensor.shape[2])
    return None


def _attention(
    table: int, source: Any, spec: Any, tensor: Any, module: Any, ranks: int
) -> tuple[Layer, Buffer]:
    _, heads, block, width = tensor.shape
    window = source.sliding_window_reach or None
    replicated = spec.max_tp_shards == 1 and not window
    kind: Any = "window" if window else "mla" if replicated else "attention"
    heads *= 1 if replicated else ranks
    backend = module.get_attn_backend().get_name()
    if buffer := _rows(spec, tensor, module):
        group = Group(
            1, heads, spec.head_size, spec.dtype, value_size=spec.head_size_v, kind=kind, window=window
        )
        return Layer(table, group, backend if spec.kv_quant_mode else ""), buffer
    # Whole blocks can be copied unread, for a reader that has just the same kernels.
    unit = block * spec.tokens_per_state
    window = window and -(-window // unit) * unit
    group = Group(
        1,
        heads,
        width,
        spec.dtype,
        value_size=0,
        kind=kind,
        window=window,
        tokens_per_slot=spec.tokens_per_state,
    )
    strides = sorted(range(1, 4), key=tensor.stride)
    kernels = backend, current_platform.get_device_name(), getattr(module, "isa", ""), ranks, block, strides
    return Layer(table, group, repr(kernels), unit), Buffer(tensor, "packed", block)


def declare(config: Any, cache_config: Any, tensors: dict[str, Any]) -> dict[str, tuple[Layer, Buffer]]:
    """One rank's layers."""
    ranks, modules = (
        config.parallel_config.tensor_parallel_size,
        config.compilation_config.static_forward_context,
    )
    declared = {}
    for table, source in enumerate(cache_config.kv_cache_groups):
        for name, spec in source.kv_cache_specs.items():
            known = type(spec) in _KNOWN.get(source.manager_cls, ()) and isinstance(
                spec.tokens_per_state, int
            )
            if (
                not known
                or source.host_resident
                or not source.enable_kv_transfer
                or source.prefix_replay_tokens
            ):
                raise Gate(
                    "cache_spec", f"{name} has a {type(spec).__name__} under {source.manager_cls.__name__}"
                )
            if isinstance(spec, MambaSpec):
                group = Group.state(1, spec.state_content_size_bytes, ranks)
                alignment = getattr(spec, "state_alignment", None) or spec.component_alignment  # 0.35; 0.36
                detail = repr((current_platform.device_type, spec.shapes, spec.dtypes, alignment))
                layer = Layer(table, group, detail, recurrence=spec.mamba_type.name)
                declared[name] = layer, Buffer(tensors[name], "state")
            elif not getattr(modules[name], "kv_sharing_target_layer_name", None):
                declared[name] = _attention(table, source, spec, tensors[name], modules[name], ranks)
    return declared


def arrange(layers: dict[str, Layer]) -> Arrangement:
    def order(name: str) -> tuple[int, str, str]:
        return layers[name].table, repr(layers[name]), re.sub(r"\d+", lambda number: number[0].zfill(6), name)

    names = sorted(layers, key=order)
    runs = [(layer, len(list(same))) for layer, same in groupby(layers[name] for name in names)]
    unit = math.lcm(*(layer.unit for layer, _ in runs))
    return Arrangement(
        Layout(groups=[dataclasses.replace(layer.group, layers=count) for layer, count in runs]),
        math.lcm(_PAGE_TOKENS, unit),
        names,
        [layer.table for layer, _ in runs],
        [layer.detail for layer, _ in runs],
        unit,
    )


def lesser_gate(config: Any, layers: dict[str, Layer]) -> Gate | None:
    states = {layer.recurrence for layer in layers.values() if layer.recurrence}
    in_stages = config.parallel_config.pipeline_parallel_size > 1
    if config.speculative_config and states and (states != {"GDN_ATTN"} or in_stages):
        why = "the accepted state is known only for GatedDeltaNet layers, without pipeline stages"
        return Gate("speculative_decoding", why, BLOCKS)
    if any(layer.unit > 1 for layer in layers.values()):
        return Gate("cache_layout", "the attention back end's order within a block is not known", BLOCKS)
    return None
