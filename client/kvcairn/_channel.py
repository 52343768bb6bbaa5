"""One connection: framed messages, and bulk bytes that never become Python objects."""

import socket
import time
from typing import Any, TypeVar

import msgspec

import kvcairn_kernels as kernels
from kvcairn._protocol import MAX_FRAME_BYTES, SLOWEST_BYTES_PER_SECOND, Message, Refused

_LENGTH_BYTES = 4
M = TypeVar("M", bound=Message)


class ProtocolError(OSError):
    """The other side refused, or said something that makes no sense here."""


class Channel:
    """Every call raises OSError on failure, and TimeoutError once the time that was allowed has passed."""

    def __init__(self, sock: socket.socket, incoming: Any) -> None:
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = sock
        self.deadline = 0.0
        self._decoder = msgspec.msgpack.Decoder(incoming)

    def allow(self, seconds: float, bulk_bytes: int = 0) -> None:
        self.deadline = time.monotonic() + seconds + bulk_bytes / SLOWEST_BYTES_PER_SECOND

    def _seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError("timed out")
        return left

    def send(self, message: Message, preamble: bytes = b"") -> None:
        body = msgspec.msgpack.encode(message)
        self.socket.settimeout(self._seconds_left())
        self.socket.sendall(
            preamble + len(body).to_bytes(_LENGTH_BYTES, "little") + body, socket.MSG_NOSIGNAL
        )

    def read(self, size: int) -> bytearray:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            self.socket.settimeout(self._seconds_left())
            received = self.socket.recv_into(rest)
            if not received:
                raise ConnectionResetError("the other side closed the connection")
            rest = rest[received:]
        return data

    def receive(self, *expected: type[M]) -> M:
        size = int.from_bytes(self.read(_LENGTH_BYTES), "little")
        if size > MAX_FRAME_BYTES:
            raise ProtocolError(f"not kvcairn's protocol: a frame of {size} bytes, past {MAX_FRAME_BYTES}")
        try:
            message = self._decoder.decode(self.read(size))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a malformed message: {error}") from error
        if isinstance(message, expected):
            return message
        if isinstance(message, Refused):
            raise ProtocolError(message.why)
        raise ProtocolError(f"an unexpected {type(message).__name__} message")

    def send_bulk(self, slices: kernels.Slices, sums: kernels.Sums = kernels.NO_SUMS) -> None:
        kernels.send(slices, sums, self.socket.fileno(), self._seconds_left())

    def receive_bulk(self, slices: kernels.Slices, sums: kernels.Sums = kernels.NO_SUMS) -> None:
        kernels.receive(slices, sums, self.socket.fileno(), self._seconds_left())
