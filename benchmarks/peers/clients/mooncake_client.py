"""Mooncake Store's zero-copy batch calls, which its Python API's manual gives for the most speed."""

import importlib
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks.peers.clients.values import Value, ValueClient
from kvcairn_cli.bench.work import Bytes, Payload
from kvcairn_cli.bench.worker import MOST_THREADS, BenchFailed, Client, T


def _join(master: str, segment_bytes: int) -> Any:
    store = importlib.import_module("mooncake.store").MooncakeDistributedStore()
    # The local buffer only stages the calls that copy.
    if code := store.setup("127.0.0.1", "P2PHANDSHAKE", segment_bytes, 16 << 20, "tcp", "", master):
        raise BenchFailed(f"Mooncake's setup returned {code}")
    return store


class Segment(Client):
    """Holds the data. The clients lend no memory, so that every byte goes over TCP."""

    def __init__(self, payload: Payload, master: str, size: int) -> None:
        super().__init__(payload)
        self._store = _join(master, size)

    def forget(self) -> None:
        self._store.remove_all(force=True)  # Without it, what was just read stays for its lease.


class Mooncake(ValueClient):
    def __init__(self, payload: Payload, master: str) -> None:
        super().__init__(payload)
        self._store = _join(master, 0)
        self._humble = ThreadPoolExecutor(MOST_THREADS, initializer=_give_way)
        for memory in (payload.source, payload.target):
            if code := self._store.register_buffer(memory.ctypes.data, memory.nbytes):
                raise BenchFailed(f"Mooncake's register_buffer returned {code}")

    def in_threads(self, action: Callable[[Any], T], items: Sequence[Any]) -> list[T]:
        """A call spins until it is done. With `nice`, it yields to the threads that move the bytes."""
        if self._setting["nice"]:
            return list(self._humble.map(action, items))
        return super().in_threads(action, items)

    def put(self, thread: int, batch: list[Value]) -> None:
        _require(self._store.batch_put_from(*_places(self.payload.source, batch)))

    def get(self, thread: int, batch: list[Value]) -> None:
        _require(self._store.batch_get_into(*_places(self.payload.target, batch)))


def _give_way() -> None:
    os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)


def _places(memory: Bytes, batch: list[Value]) -> tuple[list[str], list[int], list[int]]:
    base = memory.ctypes.data
    return [v.key for v in batch], [base + v.start for v in batch], [v.end - v.start for v in batch]


def _require(codes: list[int]) -> None:
    if min(codes) < 0:
        raise BenchFailed(f"Mooncake returned {min(codes)}")
