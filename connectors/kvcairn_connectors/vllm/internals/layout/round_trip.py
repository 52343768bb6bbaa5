"""What a rank checks at its start on a release that we have not tested, in vLLM's own blocks."""

import sys
from typing import Any

from kvcairn import Buffer, Buffers, Group
from kvcairn_connectors.gates import Gate
from kvcairn_connectors.vllm.internals.layout.layers import Arrangement, Layer

_SOURCE, _TARGET, _EXPECTED = 1, 2, 3  # No request has any block yet, and block 0 is vLLM's.


def round_trip(
    buffers: Buffers, own: Arrangement, declared: dict[str, tuple[Layer, Buffer]], modules: dict[str, Any]
) -> None:
    """Check a copy on each group's first layer, since layers of different groups lie in the same memory."""
    first = 0
    for group in own.layout.groups:
        name, (layer, buffer) = own.names[first], declared[own.names[first]]
        trip = _Trip(buffers, own, first, group, buffer)
        try:
            if not trip.moves_a_block():
                raise Gate("self_check", f"a block of {name} does not come back as it was")
            # Sparse attention's cache is written by the model's fused kernels, which cannot be called alone.
            can_write = hasattr(getattr(modules[name], "impl", None), "do_kv_cache_update")
            has_rows = layer.unit == 1 and group.value_size and can_write
            if has_rows and not trip.cuts_where_vllm_writes(modules[name]):
                raise Gate("self_check", f"vLLM does not keep the tokens of {name} where we look for them")
        finally:
            buffer.tensor[_SOURCE : _EXPECTED + 1].zero_()
        first += group.layers


class _Trip:
    """The round trip of one layer."""

    def __init__(self, buffers: Buffers, own: Arrangement, layer: int, group: Group, buffer: Buffer) -> None:
        self._buffers, self._layer, self._group, self._buffer = buffers, layer, group, buffer
        self._groups, self._torch = own.layout.groups, sys.modules["torch"]
        self._blocks = buffer.tensor.view(self._torch.uint8)

    def _copy(self, length: int) -> None:
        """Copy so many tokens.

        A window's block may be longer than the window, and then only the window's end of it moves.
        """
        self._blocks[_TARGET].zero_()
        self._blocks[_TARGET].sum().item()  # Waits for the GPU.
        # Only this layer moves, but every group's ids are checked.
        source, target = (
            [[block] + [-1] * length * (group.kind != "state") for group in self._groups]
            for block in (_SOURCE, _TARGET)
        )
        self._buffers.copy(length, source, target, layers=[self._layer])

    def moves_a_block(self) -> bool:
        self._blocks[_SOURCE].copy_(
            self._torch.randint(1, 256, self._blocks.shape[1:], generator=self._torch.Generator())
        )
        tokens = self._buffer.block * self._group.tokens_per_slot
        self._copy(tokens)
        source, target = self._blocks[_SOURCE], self._blocks[_TARGET]
        moved = min(tokens, self._group.window or tokens) / tokens
        return bool((source == target).sum().item() == round(moved * source.numel()))

    def cuts_where_vllm_writes(self, module: Any) -> bool:
        """Whether we copy the same part of a block as vLLM writes.

        Its kernel writes a whole block, and into another its first tokens, which we must copy.
        """
        block, torch, tensor = self._buffer.block, self._torch, module.kv_cache
        cut, chance = min(3, block - 1, self._group.window or block), torch.Generator()
        keys, values = (
            torch.rand(block, module.num_kv_heads, size, generator=chance).to(tensor.device, module.dtype)
            for size in (self._group.head_size, self._group.value_size)
        )
        for number, tokens in ((_SOURCE, block), (_EXPECTED, cut)):
            self._blocks[number].zero_()
            slots = torch.arange(tokens, device=tensor.device) + number * block
            module.impl.do_kv_cache_update(module, keys[:tokens], values[:tokens], tensor, slots)
        self._copy(cut)
        return bool(self._blocks[_TARGET].any() and self._blocks[_TARGET].equal(self._blocks[_EXPECTED]))
