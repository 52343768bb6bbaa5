"""How one layer lies in an engine's memory. It is declared, checked, and never guessed from a shape."""

import math
from collections.abc import Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from kvcairn.model.layout import NVFP4, Group, whole_number
from kvcairn.util import tensors

Form = Literal["packed", "split", "split-kv-first", "latent", "planar", "nvfp4", "nvfp4-split", "state"]
_AXES = {
    "packed": "blocks, heads, block, K + V",
    "split": "blocks, 2, block, heads, head",
    "split-kv-first": "2, blocks, block, heads, head",
    "latent": "blocks, block, latent",
    "planar": "blocks, block, K + V",
    "nvfp4": "blocks, 2 * heads, block, head/2 + head/16",
    "nvfp4-split": "blocks, 2, block, heads, head/2 + head/16",
    "state": "blocks, ...",
}
_INTERLEAVED_ROWS = 4


@dataclass(frozen=True, eq=False)
class Buffer:
    """One layer's tensor, which holds `block` slots in each block; see docs/reference/buffers.md."""

    tensor: Any
    form: Form
    block: int = 1
    _: KW_ONLY
    swizzled_v_scales: bool = False

    def __post_init__(self) -> None:
        if self.form not in _AXES:
            raise ValueError(f"form must be one of {', '.join(_AXES)}, not {self.form!r}")
        object.__setattr__(self, "block", whole_number("block", self.block))
        if self.swizzled_v_scales and (not self.form.startswith(NVFP4) or self.block % _INTERLEAVED_ROWS):
            raise ValueError("swizzled_v_scales needs an nvfp4 form, and a block that is a multiple of 4")


class Memory(NamedTuple):
    """A tensor's own allocation, with strides in bytes."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    item: int
    on_gpu: bool

    def is_dense(self, axes: list[int]) -> bool:
        """Whether these axes, outermost first, leave no gaps."""
        sizes = [self.item * math.prod(self.shape[a] for a in axes[at + 1 :]) for at in range(len(axes))]
        return all(self.shape[a] == 1 or self.strides[a] == size for a, size in zip(axes, sizes, strict=True))


def memory_of(tensor: Any) -> Memory:
    if tensors.is_torch(tensor):
        if tensor.device.type not in ("cpu", "cuda"):
            raise ValueError(f"it is on {tensor.device}, and only host and CUDA memory can be moved")
        item = tensor.element_size()
        strides = tuple(item * stride for stride in tensor.stride())
        return Memory(tensor.data_ptr(), tuple(tensor.shape), strides, item, tensor.is_cuda)
    if isinstance(tensor, np.ndarray):
        described = tensor.__array_interface__
    elif not (described := getattr(tensor, "__cuda_array_interface__", {})):
        raise TypeError(f"it must be a numpy, torch or CuPy array, not {type(tensor).__name__}")
    if tensor.dtype.hasobject:
        raise ValueError("it holds Python objects")
    address, read_only = described["data"]
    if read_only:
        raise ValueError("it is read-only")
    on_gpu = not isinstance(tensor, np.ndarray)
    return Memory(address, tuple(tensor.shape), tuple(tensor.strides), tensor.dtype.itemsize, on_gpu)


class TensorPart(NamedTuple):
    """K, V or their scales: where head 0's row 0 lies in block 0, and the steps from there."""

    offset: int
    head_stride: int
    row_stride: int
    row_bytes: int
    item_bytes: int
    item_stride: int
    interleave: int = 1


def _shape(buffer: Buffer, group: Group, heads: int, blocks: int) -> tuple[int, ...]:
    form, block, sizes = buffer.form, buffer.block, group.part_sizes
    if (form == "state") != (group.kind == "state") or form.startswith(NVFP4) != (group.dtype == NVFP4):
        raise ValueError(f"the form {form} is not for a {group.kind} group of {group.dtype}")
    if form.startswith("split") and sizes != (group.head_size,) * 2:
        raise ValueError(f"the form {form} needs K and V of one size, and this group has {sizes}")
    if form in ("latent", "planar") and heads != 1:
        raise ValueError(f"the form {form} has one head, and this rank has {heads}")
    return {
        "packed": (blocks, heads, block, sum(sizes)),
        "split": (blocks, 2, block, heads, sizes[0]),
        "split-kv-first": (2, blocks, block, heads, sizes[0]),
        "latent": (blocks, block, sum(sizes)),
        "planar": (blocks, block, sum(sizes)),
        "nvfp4": (blocks, 2 * heads, block, sum(sizes) // 2),
        "nvfp4-split": (blocks, 2, block, heads, sum(sizes) // 2),
    }.get(form, ())


def _check(buffer: Buffer, memory: Memory, group: Group, shape: tuple[int, ...]) -> None:
    reach = memory.item
    axes = [(abs(s), n) for s, n in zip(memory.strides, memory.shape, strict=True) if n > 1]
    for stride, count in sorted(axes):
        if stride < reach:
            raise ValueError(f"its elements overlap, with the strides {memory.strides} in bytes")
        reach += stride * (count - 1)
    if buffer.form == "state":
        size = memory.item * math.prod(memory.shape[1:])
        is_dense = memory.is_dense([*range(1, len(memory.shape))])
        if (size, buffer.block) != (group.head_size, 1) or not is_dense:
            raise ValueError(
                f"each block must be one contiguous state of {group.head_size} bytes; it has {size}"
            )
    elif memory.shape != shape:
        raise ValueError(f"it has the shape {memory.shape}, but ({_AXES[buffer.form]}) is {shape} here")
    elif not tensors.can_hold(buffer.tensor, group.item_dtype):
        raise ValueError(f"it has dtype {buffer.tensor.dtype}, but the layout says {group.dtype}")


def _nvfp4_parts(buffer: Buffer, memory: Memory, group: Group, heads: int) -> Iterator[TensorPart]:
    """The parts of an NVFP4 block: K's data, K's scales, V's data and V's scales, each whole."""
    block, offset = buffer.block, 0
    by_head, by_token = ([1, 2, 3], [2, 1, 3]) if buffer.form == "nvfp4" else ([1, 3, 2, 4], [1, 2, 3, 4])
    head_major = memory.is_dense(by_head)
    if not (head_major or memory.is_dense(by_token)):
        raise ValueError(
            f"an nvfp4 block must be dense, by head or by token, and the strides are {memory.strides}"
        )
    if buffer.swizzled_v_scales and not head_major:
        raise ValueError("swizzled_v_scales needs head-major strides")
    for number, size in enumerate(group.part_sizes):
        steps = (block * size, size) if head_major else (size, heads * size)
        interleaved = number == 3 and buffer.swizzled_v_scales
        items = (1, _INTERLEAVED_ROWS, _INTERLEAVED_ROWS) if interleaved else (size, size, 1)
        yield TensorPart(offset, *steps, size, *items)
        offset += heads * block * size


def _planar_parts(buffer: Buffer, memory: Memory, group: Group) -> Iterator[TensorPart]:
    """The parts of a planar block: all its slots' K, and then all their V."""
    if not memory.is_dense([1, 2]):
        raise ValueError(f"a planar block must be dense, and the strides are {memory.strides}")
    for number, size in enumerate(group.part_sizes):
        yield TensorPart(number * buffer.block * group.head_size * memory.item, 0, *[size * memory.item] * 4)


def _plain_parts(buffer: Buffer, memory: Memory, group: Group) -> Iterator[TensorPart]:
    strides, form = memory.strides, buffer.form
    to_values = {"split": strides[1], "split-kv-first": strides[0]}.get(form, group.head_size * strides[-1])
    head_axis, row_axis = {"packed": (1, 2), "latent": (0, 1)}.get(form, (3, 2))
    for number, size in enumerate(group.part_sizes):
        row_bytes = size * memory.item
        item_bytes = row_bytes if strides[-1] == memory.item else memory.item
        yield TensorPart(
            number * to_values, strides[head_axis], strides[row_axis], row_bytes, item_bytes, strides[-1]
        )


def parts_of(buffer: Buffer, memory: Memory, group: Group, heads: int) -> tuple[int, int, list[TensorPart]]:
    """The number of blocks, their stride, and the parts. Raises ValueError if the tensor does not fit."""
    axis = 1 if buffer.form == "split-kv-first" else 0
    blocks = memory.shape[axis] if len(memory.shape) > axis else 0
    _check(buffer, memory, group, _shape(buffer, group, heads, blocks))
    if not blocks:
        raise ValueError("it has no blocks")
    if buffer.form == "state":
        parts = [TensorPart(0, 0, *[group.head_size] * 4)]
    elif group.dtype == NVFP4:
        parts = list(_nvfp4_parts(buffer, memory, group, heads))
    elif buffer.form == "planar":
        parts = list(_planar_parts(buffer, memory, group))
    else:
        parts = list(_plain_parts(buffer, memory, group))
    return blocks, memory.strides[axis], parts
