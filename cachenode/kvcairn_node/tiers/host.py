"""The host tier: one block of memory, reserved at start, that clients on this host may map."""

import contextlib
import errno
import fcntl
import hmac
import os
import select
import socket
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

import numpy as np

from kvcairn.protocol.channel import socket_address
from kvcairn.util.sizes import format_size
from kvcairn_kernels.mapping import map_to_write, reserve
from kvcairn_kernels.mover import Spans, locate
from kvcairn_node.config import StartError
from kvcairn_node.index.allocation.extents import Runs

MAX_SHARERS = 256


def _available_memory() -> int:
    fields = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    available = int(fields["MemAvailable"].split()[0]) << 10
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            available = min(available, int(Path(limit).read_text()))
    return available


def claim_directory(directory: Path, own_socket: str = "") -> None:
    """Remove the sockets of nodes that have gone, and refuse if one is still there.

    An engine could hold a lock even through a read-only mount, but cannot put a socket there.
    """
    try:
        for path in directory.glob("kvcairn-*"):
            if path.name == own_socket or not path.is_socket():
                continue
            with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
                probe.setblocking(False)
                if probe.connect_ex(str(path)) in (0, errno.EAGAIN):  # A frozen node's backlog may be full.
                    raise StartError(
                        f"cannot share memory through {directory}: another node is using it; "
                        "give each its own --shared-memory-dir"
                    )
            path.unlink(missing_ok=True)
    except OSError as error:
        raise StartError(f"cannot share memory through {directory}: {error.strerror or error}") from error


def _listen(name: str, directory: Path | None) -> socket.socket:
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        listener.bind(socket_address(name, directory))
        listener.listen()
        if directory:
            (directory / name).chmod(0o666)  # Engines run as any user; the token is what guards it.
            claim_directory(directory, name)  # Once it listens, so that two that start together meet.
    except OSError as error:
        listener.close()
        raise StartError(f"cannot share memory through {directory}: {error.strerror or error}") from error
    except StartError:
        listener.close()
        raise
    return listener


@contextlib.contextmanager
def _as_start_error(size: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StartError(f"cannot reserve {format_size(size)} of host memory: {error.strerror}") from error


class Arena:
    """The host tier's memory."""

    def __init__(self, file: int, view: memoryview) -> None:
        self.file, self._view, self.size = file, view, len(view)
        self.address = np.frombuffer(view, np.uint8).ctypes.data
        self._listener: socket.socket | None = None

    @classmethod
    def create(cls, size: int) -> Self:
        """Map so many bytes, which `reserving` then backs with memory. Raises StartError."""
        # Past this the kernel would not refuse the memory; it would kill something.
        if size > (available := _available_memory()):
            raise StartError(
                f"--host-memory {format_size(size)} is more than the {format_size(available)} available here"
            )
        with _as_start_error(size):
            file = os.memfd_create("kvcairn-arena", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
            return cls(file, map_to_write(file, size))

    @contextlib.contextmanager
    def reserving(self) -> Iterator[None]:
        """Back the arena with memory while the block runs. It can be used afterwards."""
        with ThreadPoolExecutor(1, "reserve") as thread:
            reserved = thread.submit(reserve, self.file, self._view)
            yield
        with _as_start_error(self.size):
            reserved.result()

    def views(self, spans: Iterable[tuple[int, int]]) -> list[memoryview]:
        return [self._view[offset : offset + length] for offset, length in spans]

    def locate(self, places: list[Runs], entry_bytes: int, ranges: Spans) -> Spans:
        return locate(b"".join(places), entry_bytes, range(len(places)), ranges, self.size)

    def addresses(self, spans: Spans) -> Spans:
        return np.add(spans, (self.address, 0), dtype=np.int64)

    def share(self, socket_name: str, token: bytes, directory: Path | None, also: list[int]) -> bool:
        """Hand the arena, and `also` these files, to whoever says `token`, if its size can be fixed."""
        try:
            fcntl.fcntl(
                self.file, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
            )
        except OSError:
            return False
        self._listener = _listen(socket_name, directory)
        self._sharing = threading.Thread(
            target=self._serve, args=[self._listener, token, [self.file, *also]], name="arena", daemon=True
        )
        self._sharing.start()
        return True

    def _serve(self, listener: socket.socket, token: bytes, files: list[int]) -> None:
        """Hand out the files. Each connection stays open, so that its end tells the client to unmap."""
        clients: dict[int, socket.socket] = {}
        poller = select.poll()
        poller.register(listener, select.POLLIN)
        while self._listener:
            for fd, _ in poller.poll():
                if fd in clients:
                    poller.unregister(fd)
                    clients.pop(fd).close()
                    continue
                with contextlib.suppress(OSError), listener.accept()[0] as client:
                    client.settimeout(1)
                    if len(clients) < MAX_SHARERS and hmac.compare_digest(client.recv(len(token)), token):
                        socket.send_fds(client, [b"A"], files, socket.MSG_NOSIGNAL)
                        kept = client.dup()
                        clients[kept.fileno()] = kept
                        poller.register(kept, select.POLLIN)
        for open_socket in (listener, *clients.values()):
            open_socket.close()

    def close(self) -> None:
        """Stop sharing it. The memory itself goes with the last thread that uses it."""
        listener, self._listener = self._listener, None
        if listener:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            self._sharing.join()
        os.close(self.file)
