"""What the machine can do with no cache in the way: memcpy, and raw streams between processes."""

import contextlib
import os
import socket
import struct
import threading
from functools import partial
from pathlib import Path

import numpy as np

from kvcairn.protocol.channel import tune
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.records import BatchedTls
from kvcairn_cli.bench.rounds import Group, load_path
from kvcairn_cli.bench.tuning import parallel_counts, tuned
from kvcairn_cli.bench.work import Payload
from kvcairn_cli.bench.worker import BenchFailed, Client, Setting
from kvcairn_kernels.mapping import map_to_write, reserve
from kvcairn_kernels.tls import Context, client, server

KIB, MIB = 1 << 10, 1 << 20
_OPENING = struct.Struct("2Q")  # The socket buffer, and whether TLS is batched.
_REQUEST = struct.Struct("4Q")  # Start, end, chunk, and whether to use sendfile.
Stream = socket.socket | BatchedTls


class Memcpy(Client):
    """A benchmark client that only copies its payload."""

    def load(self) -> None:
        np.copyto(self.payload.target, self.payload.source)


def memcpy(pool: ClientPool) -> Group:
    return [load_path("memcpy", pool.add(Memcpy))]


def _secured(stream: socket.socket, context: Context | None, batched: int, serves: bool) -> Stream:
    if not context:
        return stream
    if batched:
        return BatchedTls(stream, context, serves)
    return context.settings.wrap_socket(stream, serves, server_hostname=None if serves else "127.0.0.1")


class RawSender(Client):
    """Serves its payload to the receiver of the same number. `tls` is a folder with cert.pem and key.pem."""

    def __init__(self, payload: Payload, tls: Path | None) -> None:
        super().__init__(payload)
        self._context = server(tls / "cert.pem", tls / "key.pem") if tls else None
        # The same kind of memory as a node's. It is a file, so the kernel can also send it without a copy.
        self._file = os.memfd_create("payload")
        self._memory = map_to_write(self._file, self.size)
        reserve(self._file, self._memory)
        self._memory[:] = payload.source.data
        del payload.source  # One copy is enough.
        self._listener = socket.create_server(("127.0.0.1", 0))
        threading.Thread(target=self._accept, daemon=True).start()

    def port(self) -> int:
        return int(self._listener.getsockname()[1])

    def _accept(self) -> None:
        while True:
            threading.Thread(target=self._serve, args=[self._listener.accept()[0]], daemon=True).start()

    def _serve(self, plain: socket.socket) -> None:
        with plain, contextlib.suppress(OSError):
            buffer, batched = _OPENING.unpack(plain.recv(_OPENING.size, socket.MSG_WAITALL))
            tune(plain)
            if buffer:
                plain.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, buffer)
            stream, request = _secured(plain, self._context, batched, serves=True), bytearray(_REQUEST.size)
            while stream.recv_into(memoryview(request), len(request)):
                at, end, chunk, sendfile = _REQUEST.unpack(request)
                while at < end:
                    if sendfile:
                        at += os.sendfile(plain.fileno(), self._file, at, min(chunk, end - at))
                    else:
                        at += stream.send(self._memory[at : min(at + chunk, end)])


class Receiver(Client):
    """A benchmark client that receives a raw stream."""

    def __init__(self, payload: Payload, ports: list[int], tls: Path | None) -> None:
        super().__init__(payload)
        self._port = ports[payload.number]
        self._context = client(tls / "ca.pem") if tls else None
        self._open: dict[tuple[int, int], list[Stream]] = {}  # They stay open, and so warm.

    def configure(self, setting: Setting) -> None:
        buffer, batched = setting["buffer"], setting.get("batched", 0)
        self._setting, self._streams = setting, self._open.setdefault((buffer, batched), [])
        while len(self._streams) < setting["streams"]:
            plain = socket.socket()
            if buffer:  # With 0, the kernel sizes it.
                plain.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, buffer)
            plain.connect(("127.0.0.1", self._port))
            tune(plain)
            plain.sendall(_OPENING.pack(buffer, batched))
            self._streams.append(_secured(plain, self._context, batched, serves=False))

    def load(self) -> None:
        self.in_threads(self._receive, range(self._setting["streams"]))

    def _receive(self, number: int) -> None:
        setting, stream, target = self._setting, self._streams[number], self.payload.target.data
        at, end = (self.size * edge // setting["streams"] for edge in (number, number + 1))
        chunk, flags = setting.get("chunk", MIB), socket.MSG_WAITALL if setting.get("waitall") else 0
        stream.send(_REQUEST.pack(at, end, chunk, setting.get("sendfile", 0)))
        while at < end:
            if not (received := stream.recv_into(target[at:end], min(chunk, end - at), flags)):
                raise BenchFailed("the sender closed the stream")
            at += received


def raw_streams(stack: contextlib.ExitStack, pool: ClientPool, tls: Path | None = None) -> list[Group]:
    """Each client reads all its bytes from a process of its own. Two ways to send run in every round."""
    senders = stack.enter_context(ClientPool(pool.count, pool.size)).add(RawSender, tls)
    team = pool.add(Receiver, senders.call("port"), tls)
    options = {"streams": parallel_counts(pool.count), "buffer": [0, 256 * KIB, MIB, 4 * MIB]}
    if tls:
        path = partial(load_path, "raw_tls", team)
        return [
            group for way in (0, 1) for group in tuned(team, {"batched": [way]} | options, lambda: [path()])
        ]
    options |= {"chunk": [MIB, 256 * KIB, 16 * MIB], "waitall": [1, 0]}
    (copying,), (direct,) = (
        tuned(team, {"sendfile": [way]} | options, lambda: [load_path("raw_tcp", team)]) for way in (0, 1)
    )
    copying[0].alias = "raw_tcp_copying"  # An engine's memory is no file, so this one is shown in any case.
    return [copying, direct]
