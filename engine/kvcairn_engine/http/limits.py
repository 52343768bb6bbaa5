"""What an HTTP client may cost an engine or the router."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterable, AsyncIterator

from kvcairn_engine.errors import PastLimit

MAX_BODY_BYTES = 32 << 20
MAX_HELD_BYTES = 256 << 20  # Of the bodies of all open requests.
MAX_REQUESTS = 1024
# For a request's head, then again for its body, and for a client to take more of its reply.
CLIENT_SECONDS = 30.0


def drop_stalled_readers(listener: socket.socket) -> None:
    """Have the kernel end each connection whose client has taken nothing for too long."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, round(1000 * CLIENT_SECONDS))


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise PastLimit(413, f"the body is past the limit of {MAX_BODY_BYTES} bytes")


class RequestLimits:
    """The limits on requests and their bodies.

    Bytes count as they arrive, so that a body that is only announced keeps nobody out.
    """

    def __init__(self) -> None:
        self._requests = self._held = 0

    @contextlib.asynccontextmanager
    async def body(self, announced: int, chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
        """The request counts as open until the block ends. Raises Refused."""
        _check_size(announced)
        if self._requests >= MAX_REQUESTS:
            raise PastLimit(503, f"the limit of {MAX_REQUESTS} open requests is reached")
        self._requests += 1
        parts, size = [], 0
        try:
            try:
                async with asyncio.timeout(CLIENT_SECONDS):
                    async for chunk in chunks:
                        _check_size(size + len(chunk))
                        if self._held + len(chunk) > MAX_HELD_BYTES:
                            raise PastLimit(503, f"open requests have their limit of {MAX_HELD_BYTES} bytes")
                        parts.append(chunk)
                        size, self._held = size + len(chunk), self._held + len(chunk)
                data, parts = b"".join(parts), []
                data.decode()
            except TimeoutError:
                raise PastLimit(408, f"the body did not arrive within {CLIENT_SECONDS:g} s") from None
            except UnicodeDecodeError as error:
                raise PastLimit(400, f"the body is not UTF-8 text, from byte {error.start} on") from None
            yield data
        finally:
            self._requests -= 1
            self._held -= size
