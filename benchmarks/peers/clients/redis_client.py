"""Two clients of Redis: the usual one, and the fastest that its protocol allows."""

import functools
import socket

import redis
from redis.utils import HIREDIS_AVAILABLE

from benchmarks.peers.clients.values import Value, ValueClient
from kvcairn_cli.bench.work import Payload
from kvcairn_cli.bench.worker import BenchFailed


class RedisPy(ValueClient):
    def __init__(self, payload: Payload, port: int) -> None:
        super().__init__(payload)
        if not HIREDIS_AVAILABLE:
            raise BenchFailed("redis-py does not find hiredis")
        # The default reads a few dozen KiB at a time, which suits small values.
        pool = redis.ConnectionPool(host="127.0.0.1", port=port, socket_read_size=1 << 20, socket_timeout=120)
        self._redis = redis.Redis(connection_pool=pool)

    def put(self, thread: int, batch: list[Value]) -> None:
        with self._redis.pipeline(transaction=False) as pipeline:
            for key, start, end in batch:
                pipeline.set(key, self.payload.source.data[start:end])
            pipeline.execute()

    def get(self, thread: int, batch: list[Value]) -> None:
        target = self.payload.target.data
        for (key, start, end), found in zip(batch, self._redis.mget([v.key for v in batch]), strict=True):
            if not isinstance(found, bytes):
                raise BenchFailed(f"Redis does not have {key}")
            target[start:end] = found  # redis-py gives new objects, and the engine needs its own buffer.


class RedisDirect(ValueClient):
    """Pipelined SET and GET on plain sockets. The bytes go straight from and into the buffer."""

    def __init__(self, payload: Payload, port: int) -> None:
        super().__init__(payload)

        @functools.cache
        def stream(thread: int) -> socket.socket:
            opened = socket.create_connection(("127.0.0.1", port))
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            return opened

        self._stream = stream

    def put(self, thread: int, batch: list[Value]) -> None:
        stream = self._stream(thread)
        for key, start, end in batch:
            stream.sendall(
                f"*3\r\n$3\r\nSET\r\n${len(key)}\r\n{key}\r\n${end - start}\r\n".encode(), socket.MSG_MORE
            )
            stream.sendall(self.payload.source.data[start:end], socket.MSG_MORE)
            stream.sendall(b"\r\n")
        _expect(stream, b"+OK\r\n" * len(batch))

    def get(self, thread: int, batch: list[Value]) -> None:
        stream = self._stream(thread)
        stream.sendall("".join(f"*2\r\n$3\r\nGET\r\n${len(v.key)}\r\n{v.key}\r\n" for v in batch).encode())
        trailer = b""
        for _, start, end in batch:
            _expect(stream, trailer + b"$%d\r\n" % (end - start))
            _fill(stream, self.payload.target.data[start:end])
            trailer = b"\r\n"
        _expect(stream, trailer)


def _fill(stream: socket.socket, rest: memoryview) -> None:
    while rest:
        if not (received := stream.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise BenchFailed("Redis closed the connection")
        rest = rest[received:]


def _expect(stream: socket.socket, reply: bytes) -> None:
    while reply:
        if not (part := stream.recv(len(reply))) or not reply.startswith(part):
            raise BenchFailed(f"Redis answered {part!r} and not {reply!r}")
        reply = reply[len(part) :]
