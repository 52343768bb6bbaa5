"""The arena of a node on this host, mapped into this process."""

import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO, Self, TypeAlias

import numpy as np

from kvcairn.protocol.channel import socket_address
from kvcairn.util.counters import Counters
from kvcairn.util.fork import after_fork
from kvcairn_kernels import cuda
from kvcairn_kernels.mapping import map_shared

log = logging.getLogger("kvcairn")


@contextlib.contextmanager
def _pausing() -> Iterator[None]:
    """Sleep for as long as the block took, since the driver has held up the engine's own calls meanwhile."""
    started = time.monotonic()
    yield
    time.sleep(time.monotonic() - started)


def connect_on_host(socket_name: str, seconds: float) -> socket.socket | None:
    """A connection to a node's Unix socket, or None. Then the node is most likely elsewhere."""
    local = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    local.settimeout(seconds)
    with contextlib.suppress(OSError, ValueError):
        local.connect(socket_address(socket_name, os.environ.get("KVCAIRN_SHARED_MEMORY_DIR")))
        return local
    local.close()
    return None


class SharedArena:
    """A node's host tier, mapped into this process.

    It is let go once the node has exited and no transfer uses it, for the node's successor.
    """

    def __init__(self) -> None:
        self.address = self.size = 0
        self.registered = 0  # So many of its first bytes are within the reach of this process's GPUs.
        self.file: BinaryIO | None = None  # Its disk tier's, if the node offers that.
        self._memory: memoryview | None = None
        self._changed = threading.Condition()
        self._is_open, self._users, self._is_registering = False, 0, False
        self._pieces: list[cuda.Handle] = []
        self._device_tiers: dict[int, cuda.Handle] = {}  # As each of our GPUs sees it.

    def attach(self, socket_name: str, token: bytes, seconds: float) -> Self:
        """Ask the node for its arena, and map it. If that fails, `size` stays 0."""
        if not (local := connect_on_host(socket_name, seconds)):
            return self
        self._socket = local
        try:
            self._map(token)
        except (OSError, ValueError):
            self._socket.close()
            return self
        self._is_open = True
        after_fork(self, SharedArena._unmap_inherited)
        threading.Thread(target=self._let_go_at_exit, name="kvcairn-arena", daemon=True).start()
        return self

    def _unmap_inherited(self) -> None:
        """Unmap it in a forked child, which has no thread to do so when the node exits."""
        self._is_open = False
        self._socket.close()  # A shutdown would end the parent's connection too.
        self._memory = self.file = None

    def _map(self, token: bytes) -> None:
        self._socket.sendall(token)
        _, (fd, *more), _, _ = socket.recv_fds(self._socket, 1, 2)
        self.file = os.fdopen(more[0], "rb", buffering=0) if more else None
        try:
            self._memory = map_shared(fd)
        finally:
            os.close(fd)
        self.address, self.size = np.frombuffer(self._memory, np.uint8).ctypes.data, len(self._memory)
        self._socket.settimeout(None)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[bool]:
        """Keep the mapping until the block ends, even if the node exits.

        Gives False if it is gone already.
        """
        with self._changed:
            is_open = self._is_open
            self._users += is_open
        try:
            yield is_open
        finally:
            with self._changed:
                self._users -= is_open
                if not self._is_open:
                    self._changed.notify_all()

    def register(self, device: cuda.Gpu, counters: Counters) -> None:
        """Start to bring it within reach of the GPUs, in the background. Later calls do nothing."""
        with self._changed:
            if self._is_registering or not self._is_open:
                return
            self._is_registering = True
        arguments = device, counters
        threading.Thread(target=self._register, args=arguments, name="kvcairn-register", daemon=True).start()

    def _register(self, device: cuda.Gpu, counters: Counters) -> None:
        for address, size in cuda.registered_pieces(self.address, self.size):
            with _pausing(), self.in_use() as is_open:
                if not is_open:
                    return
                try:
                    self._pieces.append(device.register(address, size))
                except cuda.DeviceError as error:
                    counters.add("registrations_refused")
                    log.warning(
                        "CUDA will not register a node's memory, so the CPU copies its bytes: %s", error
                    )
                    return
                self.registered += size
                counters.add("bytes_registered", size)

    def device_tier(self, device: cuda.Gpu, exported: bytes) -> int:
        """The address of the node's device tier as this GPU sees it. The arena must be `in_use`."""
        with self._changed:
            if device.number not in self._device_tiers:
                self._device_tiers[device.number] = device.open_exported(exported)
            return self._device_tiers[device.number].value

    def _let_go_at_exit(self) -> None:
        with self._socket, contextlib.suppress(OSError):
            self._socket.recv(1)
        with self._changed:
            self._is_open = False
            self._changed.wait_for(lambda: not self._users)
        for handle in (*self._device_tiers.values(), *self._pieces):
            with _pausing():
                handle.close()
        with self._changed:
            self._memory = self.file = None
            self._changed.notify_all()

    def close(self, seconds: float) -> None:
        if not self.size:
            return
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        with self._changed:
            self._changed.wait_for(lambda: self._memory is None, seconds)


OnArena: TypeAlias = Callable[[SharedArena], None]
