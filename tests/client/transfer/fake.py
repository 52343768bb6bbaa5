"""Builds and loads the test device, which driver.cpp describes."""

import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import os
import subprocess
from pathlib import Path

import kvcairn_kernels

_SWITCHES = ("broken", "refuses_registration", "holds_registration", "capturing", "slow_microseconds")


@functools.cache
def build():
    source, kernels = Path(__file__).with_name("driver.cpp"), Path(kvcairn_kernels.__file__).parent
    parts = b"".join(file.read_bytes() for file in (source, kernels / "blocks.cu", kernels / "address.h"))
    library = (
        source.parents[3] / "build" / "test-device" / hashlib.sha256(parts).hexdigest()[:16] / "libcuda.so.1"
    )
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        header = next(f for f in importlib.metadata.files("nvidia-cuda-runtime-cu12") if f.name == "cuda.h")
        flags = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", "-pthread"]
        flags += ["-Wl,-soname,libcuda.so.1", "-I", header.locate().parent, "-I", kernels]
        subprocess.run(
            ["c++", *flags, source, "-o", own := library.with_name(str(os.getpid())), "-ldl"], check=True
        )
        own.replace(library)
    return library


class Driver:
    """Its attributes are the switches and counters at the top of driver.cpp."""

    def __init__(self):
        self.__dict__["library"] = ctypes.CDLL(str(build()))

    def __getattr__(self, name):
        return ctypes.c_long.in_dll(self.library, name).value

    def __setattr__(self, name, value):
        ctypes.c_long.in_dll(self.library, name).value = value


@contextlib.contextmanager
def load():
    driver = Driver()
    driver.faults = driver.spoilt_captures = driver.most_blocks = 0
    try:
        yield driver
    finally:
        for name in _SWITCHES:
            setattr(driver, name, 0)
    assert not driver.faults, "the GPU touched memory that it must not"
