"""One connection: framed messages, and bulk bytes that never become Python objects."""

import contextlib
import functools
import math
import operator
import os
import socket
import ssl
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from kvcairn.protocol.messages import MAX_FRAME_BYTES, SLOWEST_BYTES_PER_SECOND, Message, Refused
from kvcairn_kernels import send_at_once, take_frame, tls
from kvcairn_kernels.mover import UNSTAGED, Mover, Packed, Pieces, Spans, send_file, view_of
from kvcairn_kernels.stripe import Stripe

STRIPES, RING = "stripes", "ring"
_LENGTH_BYTES = 4
_PIECE_BYTES = 64 << 10
M = TypeVar("M", bound=Message)


class ProtocolError(OSError):
    """The other side refused, or said something that makes no sense here."""

    def __init__(self, why: str, code: str = "") -> None:
        super().__init__(why)
        self.code = code


@functools.cache
def _decoder(*expected: type[Message]) -> "msgspec.msgpack.Decoder[Any]":
    return msgspec.msgpack.Decoder(functools.reduce(operator.or_, expected, Refused))


def due(seconds: float, bulk_bytes: int) -> float:
    return time.monotonic() + seconds + bulk_bytes / SLOWEST_BYTES_PER_SECOND


def seconds_until(deadline: float) -> float:
    if (left := deadline - time.monotonic()) <= 0:
        raise TimeoutError("timed out")
    return left


def frame(message: Message) -> bytes:
    body = msgspec.msgpack.encode(message)
    return len(body).to_bytes(_LENGTH_BYTES, "little") + body


def is_within_host(sock: socket.socket) -> bool:
    return bool(sock.getsockname()[0] == sock.getpeername()[0])


def tune(sock: socket.socket) -> None:
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # Within a host there is no network to spare, and BBR's pacing can cost two thirds of the speed.
    with contextlib.suppress(OSError):
        if is_within_host(sock):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, b"reno")


class Channel:
    """One connection between a client and a node.

    Every call raises OSError on failure, and TimeoutError once the time that was allowed has passed.
    """

    def __init__(self, sock: socket.socket) -> None:
        tune(sock)
        self.socket = sock
        self.deadline = 0.0
        self.stripe: Stripe | None = None
        self._ahead = b""

    @property
    def stripe_name(self) -> str:
        """The transport that its stripe is, if it has one."""
        return "" if not self.stripe else RING if self.stripe.is_shared else STRIPES

    @property
    def sockets(self) -> list[socket.socket]:
        """Its own, and those of its stripe."""
        return [self.socket, *(self.stripe.sockets if self.stripe else ())]

    def close(self) -> None:
        self.socket.close()
        if self.stripe:
            self.stripe.close()

    def allow(self, seconds: float, bulk_bytes: int = 0, until: float = math.inf) -> None:
        self.deadline = min(until, due(seconds, bulk_bytes))

    def seconds_left(self) -> float:
        return seconds_until(self.deadline)

    def send(self, message: Message, preamble: bytes = b"") -> None:
        self.write(memoryview(preamble + frame(message)))

    def write(self, data: memoryview) -> None:
        if self._is_plain and self.seconds_left():  # This keeps the GIL, which Python's calls give up thrice.
            data = data[send_at_once(self.socket.fileno(), data) :]
        while data:
            self.socket.settimeout(self.seconds_left())
            data = data[self.socket.send(data) :]

    def has_read_ahead(self) -> bool:
        """Between messages: whether TLS holds the start of the next, of which the socket shows nothing."""
        if isinstance(self.socket, tls.SOCKETS):
            self.socket.settimeout(0)
            with contextlib.suppress(ssl.SSLWantReadError):
                self._ahead = self.socket.recv(1)
                return True
        return False

    def read(self, size: int) -> bytearray:
        """Read so many bytes. It takes memory as they come, and not on the other side's word."""
        data, self._ahead = bytearray(self._ahead), b""
        while len(data) < size:
            piece = bytearray(min(size - len(data), _PIECE_BYTES))
            self._read_into(memoryview(piece))
            data += piece
        return data

    def _read_into(self, rest: memoryview) -> None:
        while rest:
            self.socket.settimeout(self.seconds_left())
            received = self.socket.recv_into(rest)
            if not received:
                raise ConnectionResetError("the other side closed the connection")
            rest = rest[received:]

    def _read_frame(self, most_bytes: int, patience: float) -> bytearray:
        size = int.from_bytes(self.read(_LENGTH_BYTES), "little")
        if size > most_bytes:
            raise ProtocolError(f"a frame of {size} bytes is past the limit of {most_bytes}")
        if patience:
            self.allow(patience, size)
        return self.read(size)

    @property
    def _is_plain(self) -> bool:
        return isinstance(self.socket, socket.SocketType) and not isinstance(self.socket, tls.SOCKETS)

    def receive(self, *expected: type[M], most_bytes: int = MAX_FRAME_BYTES, patience: float = 0.0) -> M:
        """Read one message of an expected kind.

        With `patience`, a frame that has begun gets those seconds, and the time for its bytes.
        """
        # This gives up the GIL once, where Python's calls would six times, and wait for an engine's step at
        # each.
        body = take_frame(self.socket.fileno(), most_bytes, self.seconds_left()) if self._is_plain else None
        try:
            message = _decoder(*expected).decode(
                self._read_frame(most_bytes, patience) if body is None else body
            )
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise ProtocolError(f"a malformed or unexpected message: {error}") from error
        if isinstance(message, expected):
            return message
        raise ProtocolError(message.why, message.code)

    def ask(self, request: Message, expected: type[M]) -> M:
        self.send(request)
        return self.receive(expected)

    def send_bulk(self, pieces: Pieces, mover: Mover = UNSTAGED, lend: bool = False) -> None:
        """Send the bytes of these pieces.

        Plain spans need no `mover`. What is lent must not change until a reply.
        """
        if not isinstance(self.socket, tls.SOCKETS):
            mover.move(pieces, Packed(self.seconds_left(), fd=self.socket.fileno(), lend=lend), True)
            return
        # Or each record of 16 KiB would be a packet of its own.
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)
        mover.move(pieces, self._under_tls(self.write), True)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 0)

    def receive_bulk(self, pieces: Pieces, mover: Mover = UNSTAGED) -> None:
        if isinstance(self.socket, tls.SOCKETS):
            mover.move(pieces, self._under_tls(self._read_into), False)
        else:
            mover.move(pieces, Packed(self.seconds_left(), fd=self.socket.fileno()), False)

    def send_file(self, file: int, spans: Spans) -> None:
        """Send spans of a file.

        Without TLS only. The kernel reads the file's memory until the other side has received it.
        """
        send_file(self.socket.fileno(), file, spans, self.seconds_left())

    def _under_tls(self, in_python: Callable[[memoryview], None]) -> Packed:
        if handle := tls.handle_of(self.socket):
            return Packed(self.seconds_left(), fd=self.socket.fileno(), tls=handle)
        return Packed(math.inf, call=lambda address, size: in_python(view_of(address, size)))


def socket_address(name: str, directory: str | Path | None) -> str:
    """The address of an arena's socket.

    It is abstract, unless there is a directory: pods share one, but no network namespace.
    """
    return os.path.join(directory, os.path.basename(name)) if directory else "\0" + name
