"""Where each token lies within a block, for the attention back ends of which that is known.

They go by their classes' names. The names that they give themselves are shared: ROCm's AITER says FLASH_ATTN.
"""

from typing import Any, NamedTuple

from vllm.platforms import current_platform

from kvcairn import Buffer
from kvcairn_connectors.vllm.internals.layout.known import backend_of

# These keep a row for each head and token: K then V, or one vector.
_ROWS = {
    *("FlashAttentionBackend", "FlashInferBackend", "TritonAttentionBackend", "FlexAttentionBackend"),
    *("TritonFlashAttentionBackend", "TritonFlashInferBackend"),
    *("FlashAttnMLABackend", "FlashInferMLABackend", "FlashMLABackend", "CutlassMLABackend"),
    *("TritonMLABackend", "CPUMLABackend"),
    *("FlashAttnMLASparseBackend", "FlashMLASparseBackend", "FlashInferMLASparseTRTLLMBackend"),
    *("FlashAttnMLASparseFA4Backend", "CompressorBackend"),
    *("MiniMaxM3SparseBackend", "MiniMaxM3IndexerBackend"),
    *("MiniMaxM3SparseMSABackend", "MiniMaxM3IndexerMSABackend"),
}
# DeepSeek's FP8 formats on CUDA, by back end and bytes for each slot. A block has so many bytes of data for
# each of its slots, and after all those, the rest: their scales.
_DATA_BYTES = {
    ("DeepseekV32IndexerBackend", 132): 128,
    ("DeepseekV4IndexerBackend", 132): 128,
    ("DeepseekV4FlashMLABackend", 584): 576,
    ("DeepseekSparseSWAFlashMLABackend", 584): 576,
    ("FlashMLASparseBackend", 656): 656,
}


class Order(NamedTuple):
    """How tokens lie within a layer's blocks."""

    buffer: Buffer
    sizes: tuple[int, int]  # Of a slot's two parts.
    detail: str  # What else decides the bytes.


def _cpu_rows(tensor: Any, module: Any) -> Buffer | None:
    """The buffer of a CPU back end.

    The CPU's kernels order a block to suit the instruction set, so have them write one, and look.
    """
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


def order_of(spec: Any, tensor: Any, module: Any) -> Order | None:
    backend, quantised = backend_of(module), spec.kv_quant_mode.name
    _, _, block, width = tensor.shape
    if spec.num_head_slots or quantised not in ("NONE", "FP8_PER_TENSOR"):
        return None
    if spec.state_content_bytes or (quantised == "NONE" and not spec.dtype.is_floating_point):
        if not (current_platform.is_cuda() and (data := _DATA_BYTES.get((backend.__name__, width)))):
            return None
        # Blackwell writes the scales in another way than Hopper.
        detail = f"{backend.get_name()} {current_platform.get_device_capability().major}"
        return Order(Buffer(tensor[:, 0], "planar", block), (data, width - data), detail)
    buffer = Buffer(tensor, "packed", block) if backend.__name__ in _ROWS else None
    if backend.__name__ == "CPUAttentionBackend" and quantised == "NONE":
        buffer = _cpu_rows(tensor, module)
    detail = "" if quantised == "NONE" else backend.get_name()
    return Order(buffer, (spec.head_size, spec.head_size_v), detail) if buffer else None
