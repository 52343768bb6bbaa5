"""A checkpoint's named arrays as one opaque run of bytes: a manifest, then each array, aligned."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from kvcairn.util import tensors

_Manifest = list[tuple[str, str, tuple[int, ...]]]  # name, dtype, shape
_LENGTH_BYTES = 4


def _aligned(size: int) -> int:
    return size + -size % tensors.ALIGNMENT


class NamedState:
    """A caller's state, checked and ready to be copied."""

    def __init__(self, arrays: Mapping[str, Any] | None) -> None:
        if arrays is None:
            arrays = {}
        if not isinstance(arrays, Mapping):
            raise TypeError(f"state must be a dict of named arrays, not {type(arrays).__name__}")
        for name, array in arrays.items():
            if not isinstance(name, str) or not tensors.is_array(array):
                raise TypeError(
                    f"state must map names to arrays or tensors, and {name!r} is a {type(array).__name__}"
                )
        self._arrays = sorted(arrays.items())
        manifest = msgspec.msgpack.encode(
            [(name, tensors.dtype_name(array.dtype), tuple(array.shape)) for name, array in self._arrays]
        )
        self._header = len(manifest).to_bytes(_LENGTH_BYTES, "little") + manifest if arrays else b""
        self.size: int = _aligned(len(self._header)) + sum(_aligned(a.nbytes) for _, a in self._arrays)

    def copy_to(self, memory: NDArray[np.uint8]) -> None:
        at = 0
        for array in [np.frombuffer(self._header, np.uint8), *(tensors.as_numpy(a) for _, a in self._arrays)]:
            end = at + array.nbytes
            memory[at:end].view(array.dtype).reshape(array.shape)[...] = array
            at = _aligned(end)
            memory[end:at] = 0  # Equal states must have equal checksums.


def unpack(memory: NDArray[np.uint8], as_torch: bool) -> dict[str, Any]:
    """The arrays, as views of `memory`."""
    if not memory.size:
        return {}
    end = _LENGTH_BYTES + int.from_bytes(memory[:_LENGTH_BYTES].tobytes(), "little")
    arrays = {}
    for name, dtype, shape in msgspec.msgpack.decode(memory[_LENGTH_BYTES:end].data, type=_Manifest):
        start = _aligned(end)
        arrays[name] = tensors.typed(memory[start:], dtype, shape, as_torch)
        end = start + math.prod(shape) * tensors.ITEM_BYTES[dtype]
    return arrays
