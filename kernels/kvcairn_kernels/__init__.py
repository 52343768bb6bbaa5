"""Move and checksum bytes, in C and CUDA. It is private to kvcairn.

mover.py      what is moved and where to, and the CPU's way to move it
gpu_mover.py  the same on a GPU
stripe.py     a stream over several sockets, or through a shared ring
cuda.py       the CUDA driver
blocks.cu     the GPU's kernel, which is compiled when it is first used
address.h     where a slice lies, for that kernel and for the C code
mapping.py    shared memory in huge pages
tls.py        TLS connections whose bytes the C code can move
openssl.py    the calls into OpenSSL
_native.pyi   the C extension, whose source is in kernels/native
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
