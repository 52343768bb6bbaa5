"""A client's process. It needs only what `kvcairn` needs, so that it runs in other caches' environments."""

import contextlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from kvcairn_cli.bench.work import Payload

T = TypeVar("T")
Span = tuple[float, float]  # On the monotonic clock, which processes share.
Setting = dict[str, int]
MOST_THREADS = 64


class BenchFailed(Exception):
    """Ends the benchmark with this message."""


class Client:
    """One way to move a payload. A subclass adds the methods that are timed."""

    def __init__(self, payload: Payload) -> None:
        self.payload = payload
        self.size = len(payload.source)
        self._threads = ThreadPoolExecutor(MOST_THREADS)

    def in_threads(self, action: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        others = [self._threads.submit(action, item) for item in items[1:]]
        return [action(items[0]), *(other.result() for other in others)]

    def shorten(self, size: int) -> None:
        """Move only so many bytes, for a quick trial."""
        self.size = min(size, len(self.payload.source))

    def wipe(self) -> None:
        self.payload.target[: self.size] = 0

    def check(self) -> None:
        if (at := self.payload.first_difference(self.size)) is not None:
            raise BenchFailed(f"byte {at:,} of {self.size:,} is not the one that was stored")

    def timed(self, method: str, *arguments: Any) -> Span:
        started = time.monotonic()
        getattr(self, method)(*arguments)
        return started, time.monotonic()


def serve(descriptor: int, number: int, size: int) -> None:
    """Make clients and call their methods, until the parent is gone."""
    clients: dict[int, Client] = {}
    payload = Payload(number, size)
    with Connection(descriptor) as parent, contextlib.suppress(EOFError, ConnectionError):
        while True:
            key, action, arguments = parent.recv()
            answer, problem = None, ""
            try:
                if key in clients:
                    answer = getattr(clients[key], action)(*arguments)
                else:
                    clients[key] = action(payload, *arguments)
            except (BenchFailed, OSError) as error:
                problem = str(error) or repr(error)
            parent.send((answer, problem))
