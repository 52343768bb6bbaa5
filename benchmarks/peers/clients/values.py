"""A payload as the values of a key-value store.

Each value is one contiguous piece of the buffer. That is the easiest case for the store: kvcairn also gathers
each page from all layers and heads, and checksums it.
"""

import secrets
from collections.abc import Callable
from typing import NamedTuple

from kvcairn_cli.bench.worker import Client, Setting


class Value(NamedTuple):
    key: str
    start: int
    end: int


class ValueClient(Client):
    """Its setting has the bytes of a `value` and of a `batch`, and the `threads` that share the batches."""

    def configure(self, setting: Setting) -> None:
        self._setting = setting

    def renew(self) -> None:
        name, step, threads = secrets.token_hex(8), self._setting["value"], self._setting["threads"]
        values = [Value(f"{name}:{at}", at, min(at + step, self.size)) for at in range(0, self.size, step)]
        count = max(1, min(self._setting["batch"] // step, len(values) // threads))
        batches = [values[at : at + count] for at in range(0, len(values), count)]
        self._shares = [batches[thread::threads] for thread in range(threads)]

    def store(self) -> None:
        self._for_each_batch(self.put)

    def load(self) -> None:
        self._for_each_batch(self.get)

    def _for_each_batch(self, move: Callable[[int, list[Value]], None]) -> None:
        def work(thread: int) -> None:
            for batch in self._shares[thread]:
                move(thread, batch)

        self.in_threads(work, range(len(self._shares)))

    def put(self, thread: int, batch: list[Value]) -> None:
        raise NotImplementedError

    def get(self, thread: int, batch: list[Value]) -> None:
        raise NotImplementedError
