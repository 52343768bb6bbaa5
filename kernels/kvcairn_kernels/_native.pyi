from typing import Any

import numpy as np
from numpy.typing import NDArray

GPU_SLOTS: int
GPU_CONTROL_BYTES: int
GPU_ORDER_AT: int
GPU_REGISTERS_AT: int
GPU_REGISTERED_PIECE: int
STRIPE_LANES: int
STRIPE_MARKS_BYTES: int

def move(pieces: list[Any], packed: tuple[Any, ...], gather: bool, staging: Any, gpu: Any, /) -> int:
    """See `Mover.move`. `gpu` is empty, or the struct of gpu.h. Returns 0 or the CUDA driver's error."""

def checksum(piece: tuple[Any, ...], /) -> None:
    """Only fill in its sums."""

def send_file(socket: int, file: int, spans: NDArray[np.int64], seconds: float, /) -> None: ...
def copy_striped(stripe: int, spans: NDArray[np.int64], sending: bool, seconds: float, /) -> None:
    """See `Stripe.copy`. `stripe` is the address of the struct of stripe.h."""

def locate(
    extents: bytes, stride: int, first: int, entries: int, ranges: Any, limit: int, found: Any, /
) -> int: ...
def take_frame(socket: int, most_bytes: int, seconds: float, /) -> bytes | None:
    """Wait for a frame's body, and take it if it is small and has come whole."""

def send_at_once(socket: int, data: Any, /) -> int:
    """The bytes that the socket took without a wait, if they are few; or 0, whatever the reason."""

def has_input(socket: int, /) -> bool:
    """Whether it has something to read, or has ended."""

def range_bytes(ranges: Any, size: int = ..., /) -> int:
    """The sum of their lengths, or -1 unless they lie in order within `size`."""

def gpu_constants() -> bytes: ...
def crc32c(data: Any, /) -> int:
    """The checksum of a small buffer. This call keeps the GIL."""

def count_equal(
    computed: NDArray[np.uint32], numbers: NDArray[np.uint32], stored: NDArray[np.uint32], entries: int, /
) -> int:
    """How many leading entries have the `computed` sums in those columns of `stored`."""

def tls_use(read: int, write: int, get_error: int, clear_errors: int, /) -> None:
    """Give the addresses of the OpenSSL functions that tls.h names."""

def map_over(place: memoryview, fd: int, /) -> None:
    """Map the start of a file in place of part of an anonymous mapping."""

def instruction_sets() -> list[str]:
    """The kernels that this CPU can run. The last is the fastest, and is chosen at import."""

def use(instruction_set: str, /) -> None: ...
