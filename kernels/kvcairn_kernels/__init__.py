"""Move and checksum bytes, in C and CUDA. Private to kvcairn.

mover.py has what is moved and where to, and moves it on the CPU; gpu_mover.py does that on a GPU, through
cuda.py. mapping.py maps the arena, and tls.py makes TLS connections for the C code, through openssl.py.
"""

from kvcairn_kernels._native import (
    checksum,
    count_equal,
    crc32c,
    has_input,
    instruction_sets,
    send_at_once,
    take_frame,
    use,
)

__all__ = [
    "checksum",
    "count_equal",
    "crc32c",
    "has_input",
    "instruction_sets",
    "send_at_once",
    "take_frame",
    "use",
]
