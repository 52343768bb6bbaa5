"""The CUDA driver, through cuda-bindings: memory, events, streams and the compiled kernel.

Every call is made in the primary context of its device, which is the one that torch and CuPy use.
"""

import contextlib
import ctypes
import functools
import importlib
import sys
import weakref
from collections.abc import Iterator
from importlib import resources
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvcairn_kernels._native import GPU_REGISTERED_PIECE, gpu_constants

_PORTABLE_AND_MAPPED = 3  # For every device, and within a kernel's reach.
_RELAXED_CAPTURE = 2
_BLOCKING_AND_UNTIMED = 3
_THREADS = 1024
_API_VERSION = 12000
_HIGHEST_PRIORITY = -100  # The driver takes its nearest.


class DeviceError(OSError):
    """A call of the CUDA driver has failed."""


def _bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise DeviceError(
            "it needs cuda-bindings: install kvcairn with its cuda12 or cuda13 extra, or use the CUDA image"
        ) from error


def _checked(module: Any, name: str, *arguments: Any) -> Any:
    try:
        status, *results = getattr(module, name)(*arguments)
    except RuntimeError as error:  # The library itself was not found.
        raise DeviceError(str(error)) from error
    if status:
        raise DeviceError(f"{name}: {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def _driver() -> Any:
    _checked(driver := _bindings("driver"), "cuInit", 0)
    return driver


def call(name: str, *arguments: Any) -> Any:
    """What that function of the driver gives."""
    return _checked(_driver(), name, *arguments)


def entry_point(name: str) -> int:
    """The address of a driver function, for the C code to call."""
    return int(call("cuGetProcAddress", name.encode(), _API_VERSION, 0)[0])


def name_of(status: int) -> str:
    return str(_driver().CUresult(status).name)


@functools.cache
def _brief(name: str) -> Any:
    """A driver function that keeps the GIL, for the few calls that every transfer makes."""
    return ctypes.PYFUNCTYPE(ctypes.c_int)(entry_point(name))


def _call_briefly(name: str, *arguments: Any) -> None:
    if status := _brief(name)(*arguments):
        raise DeviceError(f"{name}: {name_of(status)}")


def device_of(address: int) -> int:
    """The GPU that has this address.

    It does not use cuda-bindings, whose release 13.2 answers 0 for every one.
    """
    number, ordinal = ctypes.c_int(), _driver().CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    _call_briefly("cuPointerGetAttribute", ctypes.byref(number), int(ordinal), ctypes.c_uint64(address))
    return number.value


def compile_kernel(architecture: str) -> tuple[bytes, str]:
    """Machine code, which needs no driver as new as the compiler; and the compiler's log."""
    nvrtc, files = _bindings("nvrtc"), resources.files(__package__)
    source, header = ((files / name).read_bytes() for name in ("blocks.cu", "address.h"))
    program = _checked(nvrtc, "nvrtcCreateProgram", source, b"blocks.cu", 1, [header], [b"address.h"])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, 1, [f"--gpu-architecture={architecture}".encode()])
        log = bytearray(_checked(nvrtc, "nvrtcGetProgramLogSize", program))
        _checked(nvrtc, "nvrtcGetProgramLog", program, log)
        said = log.decode(errors="replace").strip("\0\n ")
        if status:
            raise DeviceError(f"NVRTC cannot compile for {architecture}: {said}")
        code = bytearray(_checked(nvrtc, "nvrtcGetCUBINSize", program))
        _checked(nvrtc, "nvrtcGetCUBIN", program, code)
        return bytes(code), said
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def registered_pieces(address: int, size: int) -> Iterator[tuple[int, int]]:
    """The (address, size) of each piece in which host memory is registered, and copied."""
    end = address + size
    while address < end:
        length = min(end - address, GPU_REGISTERED_PIECE - address % GPU_REGISTERED_PIECE)
        yield address, length
        address += length


class Handle:
    """Something of the driver's, which is given back with this object. `value` is its handle or address."""

    def __init__(self, device: "Gpu", value: Any, free: str) -> None:
        def give_back() -> None:
            with contextlib.suppress(DeviceError):
                device.call(free, value)

        self.device, self.value = device, int(value)
        self._finalizer = weakref.finalize(self, give_back)
        self._finalizer.atexit = False  # The driver may have gone by then.

    def close(self) -> None:
        self._finalizer()


class Gpu:
    """One GPU and its context. Any call may raise DeviceError."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._context = ctypes.c_void_p(int(call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", number))))

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make its context current.

        The capture mode is relaxed, or a call would spoil a graph that the engine is capturing.
        """
        _call_briefly("cuCtxPushCurrent", self._context)
        mode = ctypes.c_int(_RELAXED_CAPTURE)
        _brief("cuThreadExchangeStreamCaptureMode")(ctypes.byref(mode))
        try:
            yield
        finally:
            _brief("cuThreadExchangeStreamCaptureMode")(ctypes.byref(mode))
            _brief("cuCtxPopCurrent")(ctypes.byref(ctypes.c_void_p()))

    def call(self, name: str, *arguments: Any) -> Any:
        with self.current():
            return call(name, *arguments)

    def free_bytes(self) -> int:
        return int(self.call("cuMemGetInfo")[0])

    def allocate(self, size: int) -> Handle:
        """Allocate device memory. It is not from a pool, so it can be exported."""
        return Handle(self, self.call("cuMemAlloc", size), "cuMemFree")

    def allocate_pinned(self, size: int) -> NDArray[np.uint8]:
        memory = Handle(self, self.call("cuMemHostAlloc", size, _PORTABLE_AND_MAPPED), "cuMemFreeHost")
        raw: Any = (ctypes.c_uint8 * size).from_address(memory.value)
        raw.owner = memory
        return np.frombuffer(raw, np.uint8)

    def register(self, address: int, size: int) -> Handle:
        """One of `registered_pieces`, so that copies and kernels reach it at its own address."""
        self.call("cuMemHostRegister", address, size, _PORTABLE_AND_MAPPED)
        registered = Handle(self, address, "cuMemHostUnregister")
        if int(self.call("cuMemHostGetDevicePointer", address, 0)) != address:
            registered.close()
            raise DeviceError("this GPU sees registered memory at another address")
        return registered

    def export(self, memory: Handle) -> bytes:
        handle = self.call("cuIpcGetMemHandle", memory.value)
        return ctypes.string_at(handle.getPtr(), _driver().CU_IPC_HANDLE_SIZE)

    def open_exported(self, exported: bytes) -> Handle:
        """Map another process's device memory."""
        handle, size = _driver().CUipcMemHandle(), _driver().CU_IPC_HANDLE_SIZE
        ctypes.memmove(handle.getPtr(), exported.ljust(size), size)
        lazy_peers = _driver().CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS
        return Handle(self, self.call("cuIpcOpenMemHandle", handle, lazy_peers), "cuIpcCloseMemHandle")

    def engine_stream(self, of_torch: bool) -> int:
        """The current stream of the library that the engine's tensors are from."""
        if of_torch:
            return int(sys.modules["torch"].cuda.current_stream(self.number).cuda_stream)
        return int(cupy.cuda.get_current_stream(self.number).ptr) if (cupy := sys.modules.get("cupy")) else 0

    def attribute(self, name: str) -> int:
        which = getattr(_driver().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call("cuDeviceGetAttribute", which, call("cuDeviceGet", self.number)))

    @functools.cached_property
    def _kernel(self) -> tuple[int, Handle]:
        """The compiled kernel of blocks.cu, and its constants."""
        major, minor = self.attribute("COMPUTE_CAPABILITY_MAJOR"), self.attribute("COMPUTE_CAPABILITY_MINOR")
        module = self.call("cuModuleLoadData", compile_kernel(f"sm_{major}{minor}")[0])
        constants = gpu_constants()
        on_host, on_device = self.allocate_pinned(len(constants)), self.allocate(len(constants))
        on_host[:] = np.frombuffer(constants, np.uint8)
        stream = Stream(self)
        stream.copy(on_host.ctypes.data, on_device.value, on_host.size, to_device=True)
        stream.wait()
        return int(self.call("cuModuleGetFunction", module, b"move")), on_device

    def graph(self, blocks: int, order: int, registers: int) -> Handle:
        """One launch of the kernel.

        A plain launch beside an engine's graph can leave the context in a state in which every node of every
        graph takes 0.35 µs longer, until another process uses the GPU. The launch of a graph does not.
        """
        kernel, constants = self._kernel
        arguments = np.array([order, constants.value, registers], np.uint64)
        addresses = arguments.ctypes.data + arguments.itemsize * np.arange(len(arguments), dtype=np.uint64)
        node = _driver().CUDA_KERNEL_NODE_PARAMS()
        node.func, node.kernelParams = kernel, addresses.ctypes.data
        node.gridDimX, node.gridDimY, node.gridDimZ = blocks, 1, 1
        node.blockDimX, node.blockDimY, node.blockDimZ = _THREADS, 1, 1
        with contextlib.closing(Handle(self, self.call("cuGraphCreate", 0), "cuGraphDestroy")) as graph:
            self.call("cuGraphAddKernelNode", graph.value, None, 0, node)
            return Handle(self, self.call("cuGraphInstantiate", graph.value, 0), "cuGraphExecDestroy")


@functools.cache
def gpu(number: int) -> Gpu:
    return Gpu(number)


class Event(Handle):
    """A CUDA event. A thread that waits for it sleeps, where by default CUDA would spin."""

    def __init__(self, device: Gpu, after_stream: int | None = None) -> None:
        self._event = ctypes.c_void_p()
        with device.current():
            _call_briefly("cuEventCreate", ctypes.byref(self._event), _BLOCKING_AND_UNTIMED)
            super().__init__(device, self._event.value, "cuEventDestroy")
            if after_stream is not None:
                _call_briefly("cuEventRecord", self._event, ctypes.c_void_p(after_stream))

    def has_happened(self) -> bool:
        with self.device.current():
            return not _brief("cuEventQuery")(self._event)

    def wait(self) -> None:
        if not self.has_happened():
            self.device.call("cuEventSynchronize", self.value)


class Stream(Handle):
    """Our own, which neither waits for the engine's default stream nor holds it up.

    Its few blocks go ahead of those that the engine has waiting, or a transfer would last as long as a
    prefill.
    """

    def __init__(self, device: Gpu) -> None:
        apart = _driver().CUstream_flags.CU_STREAM_NON_BLOCKING
        made = device.call("cuStreamCreateWithPriority", apart, _HIGHEST_PRIORITY)
        super().__init__(device, made, "cuStreamDestroy")

    def copy(self, host: int, on_device: int, size: int, to_device: bool) -> None:
        """Queue a copy. The host memory must be pinned or registered."""
        with self.device.current():
            for at, length in registered_pieces(host, size):
                ends = on_device + at - host, at
                call("cuMemcpyAsync", *(ends if to_device else ends[::-1]), length, self.value)

    def wait(self) -> None:
        """Wait for all that is queued."""
        Event(self.device, self.value).wait()
