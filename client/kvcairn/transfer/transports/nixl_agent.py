"""Reading through NIXL, which is optional: from a node's host tier, or from its disk's file."""

import contextlib
import importlib
import secrets
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kvcairn_kernels.mover import Spans

_IDLE_MICROSECONDS = 100_000  # With NIXL's own default, the thread that serves reads would spin.
_abandoned: list[object] = []


class NixlError(OSError):
    """NIXL is missing, or one of its calls failed."""


class NixlTarget(NamedTuple):
    """Where the spans of a read are packed."""

    address: int
    staging: tuple[
        int, int
    ]  # The address and size of the memory that this lies in, which is registered once.
    gpu: int | None = None


def _bindings() -> Any:
    for package in ("nixl_cu12", "nixl_cu13"):
        with contextlib.suppress(ImportError):
            return importlib.import_module(f"{package}._bindings")
    raise NixlError("NIXL is not installed; kvcairn's nixl extra has it")


class NixlAgent:
    """A NIXL agent, for one thread. Any call may raise NixlError."""

    def __init__(self, serving: bool = False) -> None:
        self._nixl = nixl = _bindings()
        self._errors = (RuntimeError, *(e for n, e in vars(nixl).items() if n.endswith("Error")))
        self._name = f"kvcairn-{secrets.token_hex(8)}"
        self._backends: dict[str, int] = {}
        self._registered: set[tuple[object, ...]] = set()
        self._remotes: dict[bytes, bytes] = {}
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.pthrDelay, config.useListenThread = serving, _IDLE_MICROSECONDS, False
        with self._calling():
            self._agent = nixl.nixlAgent(self._name, config)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        try:
            yield
        except self._errors as error:
            raise NixlError(str(error)) from error

    def _backend(self, name: str) -> int:
        if name not in self._backends:
            self._backends[name] = self._agent.createBackend(name, {})
        return self._backends[name]

    def _register(self, backend: str, kind: Any, address: int, size: int, device: int) -> None:
        if (region := (backend, kind, address, size, device)) not in self._registered:
            regions = self._nixl.nixlRegDList(kind, [(address, size, device, "")])
            self._agent.registerMem(regions, [self._backend(backend)])
            self._registered.add(region)

    def expose(self, address: int, size: int) -> bytes:
        """Let others read this host memory. Returns what they need for that."""
        with self._calling():
            self._register("UCX", self._nixl.DRAM_SEG, address, size, 0)
            return bytes(self._agent.getLocalMD())

    def read_memory(self, target: NixlTarget, metadata: bytes, base: int, spans: Spans, until: float) -> None:
        with self._calling():
            self._register("UCX", self._nixl.DRAM_SEG, *target.staging, 0)
            if metadata not in self._remotes:
                self._remotes[metadata] = self._agent.loadRemoteMD(metadata)
            own, source = (self._nixl.DRAM_SEG, target.address, 0), (self._nixl.DRAM_SEG, base, 0)
            self._read("UCX", own, source, self._remotes[metadata], spans, until)

    def read_file(self, target: NixlTarget, fd: int, spans: Spans, until: float) -> None:
        """Read a file into a GPU's memory with GPUDirect Storage, or else into host memory."""
        gpu = target.gpu
        backend, kind = ("POSIX", self._nixl.DRAM_SEG) if gpu is None else ("GDS", self._nixl.VRAM_SEG)
        with self._calling():
            self._register(backend, kind, *target.staging, gpu or 0)
            file = self._nixl.nixlRegDList(self._nixl.FILE_SEG, [(0, 0, fd, "")])
            self._agent.registerMem(file, [self._backend(backend)])
            own, source = (kind, target.address, gpu or 0), (self._nixl.FILE_SEG, 0, fd)
            self._read(backend, own, source, self._name, spans, until)
            self._agent.deregisterMem(file, [self._backend(backend)])  # The number may come to mean another.

    def _read(
        self,
        backend: str,
        target: tuple[Any, int, int],
        source: tuple[Any, int, int],
        owner: str | bytes,
        spans: Spans,
        until: float,
    ) -> None:
        nixl, sizes = self._nixl, spans[:, 1]

        def listed(kind: Any, base: int, device: int, offsets: Any) -> Any:
            return nixl.nixlXferDList(
                kind, np.column_stack([base + offsets, sizes, np.full_like(sizes, device)])
            )

        lists = listed(*target, np.cumsum(sizes) - sizes), listed(*source, spans[:, 0])
        request = self._agent.createXferReq(nixl.NIXL_READ, *lists, owner, "", [self._backend(backend)])
        status = self._agent.postXferReq(request)
        while status == nixl.NIXL_IN_PROG:
            if time.monotonic() > until:
                raise NixlError("a read timed out")
            time.sleep(0)  # Asking is what drives it on, so there is nothing to sleep on.
            status = self._agent.getXferStatus(request)
        self._agent.releaseXferReq(request)


def abandon(*memory: object) -> None:
    """Keep this memory for ever, since a read that failed may still be writing to it."""
    _abandoned.extend(memory)
