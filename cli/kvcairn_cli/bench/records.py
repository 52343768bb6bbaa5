"""A raw TLS stream whose records are moved in C, with no checksums and no protocol."""

import socket

import numpy as np

from kvcairn.protocol.channel import Channel
from kvcairn_kernels import tls
from kvcairn_kernels.mover import span_of

_SECONDS = 3600


class BatchedTls:
    """The calls of a blocking socket that a raw stream needs."""

    def __init__(self, stream: socket.socket, context: tls.Context, server_side: bool) -> None:
        name = None if server_side else stream.getpeername()[0]
        stream.settimeout(_SECONDS)
        self._channel = Channel(context.wrap(stream, name))

    def send(self, data: memoryview | bytes) -> int:
        self._channel.allow(_SECONDS)
        self._channel.send_bulk([span_of(np.frombuffer(data, np.uint8))])
        return len(data)

    def recv_into(self, buffer: memoryview, size: int, flags: int = 0) -> int:
        self._channel.allow(_SECONDS)
        self._channel.receive_bulk([span_of(np.frombuffer(buffer, np.uint8, size))])
        return size
