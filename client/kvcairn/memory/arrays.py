"""Where the slices of each stored entry lie in a caller's plain arrays."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcairn.model.layout import Group, Layout
from kvcairn.model.page_format import checkpoint_slots, page_slots
from kvcairn.model.space import Space
from kvcairn.util import tensors
from kvcairn_kernels.mover import ONE_BLOCK, Piece, array_slices


def _stacked_shape(layout: Layout, length: int) -> tuple[int, ...] | None:
    """The shape of the one array that holds all of this layout's KV, if one can."""
    if len(layout.groups) != 1 or (group := layout.groups[0]).part_sizes != (group.head_size,) * 2:
        return None
    return (group.layers, 2, group.kv_heads, group.slots(length), group.head_size)


def allocate(layout: Layout, length: int, as_torch: bool) -> Any:
    if shape := _stacked_shape(layout, length):
        return tensors.empty(layout.groups[0].dtype, shape, as_torch)
    return [
        tuple(
            tensors.empty(group.item_dtype, (group.kv_heads, group.slots(length), size), as_torch)
            for size in group.part_sizes
        )
        for group in layout.groups
        for _ in range(group.layers)
    ]


def _declared(layout: Layout, kv: Any, length: int) -> Iterator[tuple[str, Any, Group, tuple[int, ...]]]:
    """Each array of `kv` with its name, its group, and the shape that the layout declares for it."""
    if tensors.is_array(kv) and (shape := _stacked_shape(layout, length)):
        yield "kv", kv, layout.groups[0], shape
        return
    groups = [group for group in layout.groups for _ in range(group.layers)]
    if not isinstance(kv, Sequence) or len(kv) != len(groups):
        given = f"a list of {len(kv)}" if isinstance(kv, Sequence) else type(kv).__name__
        stacked = "one array, or " if _stacked_shape(layout, length) else ""
        raise ValueError(f"kv must be {stacked}a list of {len(groups)} layers for this layout, not {given}")
    for layer, (group, parts) in enumerate(zip(groups, kv, strict=True)):
        if not hasattr(parts, "__len__") or len(parts) != len(group.part_sizes):
            raise ValueError(f"kv[{layer}] must hold {len(group.part_sizes)} arrays for this layout")
        for part, size in enumerate(group.part_sizes):
            yield f"kv[{layer}][{part}]", parts[part], group, (group.kv_heads, group.slots(length), size)


def _checked(name: str, array: Any, dtype: str, shape: tuple[int, ...], writable: bool) -> NDArray[Any]:
    if not tensors.is_array(array):
        raise TypeError(f"{name} must be a numpy array or a torch tensor, not {type(array).__name__}")
    if tuple(array.shape) != shape:
        axes = ", ".join(["layers", "2", "kv_heads", "tokens", "head_size"][-len(shape) :])
        raise ValueError(f"{name} has shape {tuple(array.shape)}, but [{axes}] is {shape} here")
    if not tensors.can_hold(array, dtype):
        raise ValueError(f"{name} has dtype {array.dtype}, but the layout says {dtype}")
    view = tensors.as_numpy(array)
    whole_rows = view.strides[-1] == view.itemsize or view.shape[-1] == 1 or not view.size
    if not writable:
        return view if whole_rows else np.ascontiguousarray(view)
    if not (whole_rows and view.flags.writeable and (not tensors.is_torch(array) or array.is_cpu)):
        raise ValueError(f"to load into {name}, it must be writable host memory with a contiguous last axis")
    return view


class PagedArrays:
    """A caller's KV for `length` tokens, checked against its layout. It is one rank with one block."""

    def __init__(self, space: Space, kv: Any, length: int, writable: bool = False) -> None:
        self._arrays, pages, self._tail, filled = [], [], [], []
        for name, given, group, shape in _declared(space.layout, kv, length):
            self._arrays.append(array := _checked(name, given, group.item_dtype, shape, writable))
            starts = [array.ctypes.data]
            for count, stride in zip(array.shape[:-2], array.strides, strict=False):
                starts = [start + index * stride for start in starts for index in range(count)]
            filled += starts if array.size else []
            row_bytes, stride = array.shape[-1] * array.itemsize, array.strides[-2]
            rows, tail = page_slots(space, group), checkpoint_slots(space, group, length)
            pages += [(start, rows, row_bytes, stride) for start in starts if group.is_paged]
            self._tail += [(start + (shape[-2] - tail) * stride, tail, row_bytes, stride) for start in starts]
        self._pages = array_slices(pages)
        # Checksums are taken as the bytes arrive, so they would not show one slice overwriting another.
        if writable and len(set(filled)) < len(filled):
            raise ValueError("some arrays of `out` are the same memory: give each layer, K and V its own")

    def pages(self, first: int, count: int) -> Piece:
        return Piece(self._pages, ONE_BLOCK, first, np.zeros((count, len(self._pages)), np.uint32))

    def checkpoint(self, state: NDArray[np.uint8] | None = None) -> Piece:
        """What a checkpoint holds of them, and then the named state if that is given."""
        more = [] if state is None else [(state.ctypes.data, 1, state.size, state.size)]
        slices = array_slices(self._tail + more)
        return Piece(slices, ONE_BLOCK, 0, np.zeros((1, len(slices)), np.uint32))
