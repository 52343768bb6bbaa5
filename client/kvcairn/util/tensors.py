"""numpy arrays and torch tensors as plain memory. torch is used only if the caller has it."""

import importlib
import importlib.util
import math
import sys
from typing import Any

import numpy as np
from numpy.typing import NDArray

ALIGNMENT = 64

_BEYOND_NUMPY = {"bfloat16": 2, "float8_e4m3fn": 1, "float8_e4m3fnuz": 1, "float8_e5m2": 1}
_IN_NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64"
ITEM_BYTES = {name: np.dtype(name).itemsize for name in _IN_NUMPY.split()} | _BEYOND_NUMPY


def dtype_name(dtype: Any) -> str:
    name = getattr(dtype, "__name__", str(dtype)).removeprefix("torch.")
    if name not in ITEM_BYTES:
        raise ValueError(f"dtype {name!r} is not one of {', '.join(ITEM_BYTES)}")
    return name


def is_torch(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def is_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value)


def carrier_dtype(dtype: str) -> str:
    """The numpy dtype that holds these bits."""
    return f"uint{8 * ITEM_BYTES[dtype]}" if dtype in _BEYOND_NUMPY else dtype


def can_hold(array: Any, dtype: str) -> bool:
    return str(array.dtype).removeprefix("torch.") in (dtype, carrier_dtype(dtype))


def as_numpy(array: Any) -> NDArray[Any]:
    """The same bits: a view of memory on the host, and a copy of memory on a device."""
    carrier = carrier_dtype(dtype_name(array.dtype))
    if is_torch(array):
        view: NDArray[Any] = array.detach().cpu().view(getattr(sys.modules["torch"], carrier)).numpy()
        return view
    return np.asarray(array).view(carrier)


def empty_bytes(size: int) -> NDArray[np.uint8]:
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size]


def typed(memory: NDArray[np.uint8], dtype: str, shape: tuple[int, ...], as_torch: bool) -> Any:
    """The start of `memory` as an array. A dtype that numpy lacks comes as a tensor, if there is torch."""
    array = memory[: math.prod(shape) * ITEM_BYTES[dtype]].view(carrier_dtype(dtype)).reshape(shape)
    if as_torch or (dtype in _BEYOND_NUMPY and importlib.util.find_spec("torch")):
        torch = importlib.import_module("torch")
        return torch.from_numpy(array).view(getattr(torch, dtype))
    return array


def empty(dtype: str, shape: tuple[int, ...], as_torch: bool) -> Any:
    return typed(empty_bytes(math.prod(shape) * ITEM_BYTES[dtype]), dtype, shape, as_torch)
