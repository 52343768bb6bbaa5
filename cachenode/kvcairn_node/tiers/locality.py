"""Keeping the arena on the NUMA node of the GPU, so that copies need not cross between sockets."""

import ctypes
import logging
import os
import platform
from pathlib import Path

from kvcairn_kernels import cuda

log = logging.getLogger("kvcairn.node")

PCI = Path("/sys/bus/pci")
_SET_MEMPOLICY = {"x86_64": 238, "aarch64": 237}  # glibc has no function for it.
_MPOL_PREFERRED = 1  # Other nodes still give what that one lacks.
_WORD_BITS = 64


def gpu_numa_node(has_device_tier: bool) -> int | None:
    """That of the device tier's GPU; or without one, that of the machine's GPUs if they all share it."""
    try:
        if has_device_tier:
            domain, bus, device = (
                cuda.gpu(0).attribute(f"PCI_{id}_ID") for id in ("DOMAIN", "BUS", "DEVICE")
            )
            files = [PCI / f"devices/{domain:04x}:{bus:02x}:{device:02x}.0/numa_node"]
        else:
            files = list(PCI.glob("drivers/nvidia/*/numa_node"))
        nodes = {int(file.read_text()) for file in files}
    except (OSError, ValueError):  # The device tier says what is wrong with its GPU.
        return None
    return nodes.pop() if len(nodes) == 1 and -1 not in nodes else None


def prefer(numa_node: int | None) -> None:
    """Have the memory that this thread takes from now on come from that node, if the system allows it."""
    if numa_node is None or not (call := _SET_MEMPOLICY.get(platform.machine())):
        return
    word, bit = divmod(numa_node, _WORD_BITS)
    mask = (ctypes.c_uint64 * (word + 1))(*[0] * word, 1 << bit)
    arguments = ctypes.c_long(_MPOL_PREFERRED), mask, ctypes.c_ulong(_WORD_BITS * len(mask) + 1)
    if ctypes.CDLL(None, use_errno=True).syscall(ctypes.c_long(call), *arguments):
        # A container's default seccomp profile may refuse it.
        why = os.strerror(ctypes.get_errno())
        log.info("cannot keep the host tier on the GPU's NUMA node %d: %s", numa_node, why)
    else:
        log.info("the host tier prefers the GPU's NUMA node %d", numa_node)
