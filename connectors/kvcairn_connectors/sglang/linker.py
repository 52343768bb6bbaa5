"""The linker, which moves pages straight between the cache and SGLang's GPU pool. It needs no host pool."""

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, NamedTuple

from sglang.srt.mem_cache.unified_cache.unified_cache_linker import LayerWiseLoadCounter, UnifiedCacheLinker

from kvcairn_connectors.sglang.client import RankClient
from kvcairn_connectors.sglang.internals.pools import STATE, device_pools, pages_of

_LOOKUP_THREADS, _LOAD_THREADS = 8, 2


class TreePath(NamedTuple):
    """What SGLang's next call continues, which that call does not say."""

    hashes: list[str]  # Of the pages before the call's own. For a store, of all its pages.
    request: str = ""
    indices: Any = None  # For a store: the slots of all its tokens, from the first on.


class KvcairnLinker(UnifiedCacheLinker):
    """One rank's linker. SGLang calls it on the scheduler's thread, so all work is done on others.

    It loads before a request is admitted. SGLang aborts a request whose load by layer fails.
    """

    load_mode, supported_load_modes, prefetch_async_lookup = "prefetch", ("prefetch",), True

    def __init__(self, _flags: Any, params: Any, *, extra_config: Any, forward_stream: Any, **_: Any) -> None:
        self.forward_stream, self.layer_done_counter = forward_stream, LayerWiseLoadCounter(0)
        self.pools = dict[str, object]()
        self.path: Callable[[], TreePath] = lambda: TreePath([])  # The hooks set it before each call.
        self._client = RankClient(extra_config, lambda: device_pools(params))
        self._finders = ThreadPoolExecutor(_LOOKUP_THREADS, "kvcairn-find")
        self._loaders = ThreadPoolExecutor(_LOAD_THREADS, "kvcairn-fetch")
        self._storer = ThreadPoolExecutor(1, "kvcairn-offload")
        self._loads, self._stores = list[Future[bool]](), deque[Future[bool]]()

    def submit_lookup(self, rid: str, transfers: list[Any], peer_hint: Any = None) -> Future[list[int]]:
        return self._finders.submit(self._find, rid, self.path().hashes, transfers)

    def lookup(self, rid: str, transfers: list[Any]) -> list[int]:
        """SGLang asks this, and waits, when other ranks found less than this one. The held hit serves."""
        return [] if len(transfers) > 1 else [len(transfers[0].keys)]

    def _find(self, request: str, before: list[str], transfers: list[Any]) -> list[int]:
        pages = self._client.find(request, [*before, *transfers[0].keys], len(before))
        every_length = list(range(1, pages + 1))
        return every_length[-1:] if len(transfers) > 1 else every_length  # A hybrid's hit ends at its state.

    def prefetch(self, transfers: list[Any]) -> Future[bool]:
        load = self._loaders.submit(self._load, self.path(), transfers, self.record_transfer_ready())
        self._loads = [*(each for each in self._loads if not each.done()), load]
        return load

    def _load(self, path: TreePath, transfers: list[Any], ready: Any) -> bool:
        if not (sequences := self._client.sequences):
            return False
        ready.synchronize()
        keys, indices = transfers[0].keys, transfers[0].device_indices
        return sequences.load(
            path.request, [*path.hashes, *keys], pages_of(indices, len(keys)), _slot(transfers)
        )

    def offload(self, transfers: list[Any], session_id: str | None = None) -> bool:
        # Its pages stay locked on the GPU until it ends, so behind a slow cache it is dropped.
        start_by = time.monotonic() + 2 * self._client.timeout
        self._stores.append(
            self._storer.submit(self._store, self.path(), transfers, self.record_transfer_ready(), start_by)
        )
        return True  # Every rank must give the same answer, and may not be ready at the same time.

    def _store(self, path: TreePath, transfers: list[Any], ready: Any, start_by: float) -> bool:
        if not (sequences := self._client.sequences):
            return True
        ready.synchronize()
        blocks = pages_of(path.indices, len(path.hashes))
        return sequences.store(path.hashes, blocks, _slot(transfers), start_by)

    def num_completed_offloads(self) -> int:
        return next((at for at, store in enumerate(self._stores) if not store.done()), len(self._stores))

    def pop_completed_offload(self) -> bool:
        store = self._stores.popleft()
        return not store.exception() and store.result()

    def reset(self) -> None:
        for future in (running := [*self._loads, *self._stores]):
            future.cancel()
        wait([future for future in running if not future.cancelled()])
        self._loads, self._stores = [], deque()

    def close(self) -> None:
        self.reset()
        for threads in (self._finders, self._loaders, self._storer):
            threads.shutdown(cancel_futures=True)
        self._client.close()

    # The rest is for loads by layer, and so there is never one under way.

    def load(self, rid: str, transfers: list[Any]) -> bool:
        return False

    def cancel_queued_load(self, rid: str) -> bool:
        return False

    def start_layer_wise_loading(self) -> int:
        return -1

    def finish_layer_wise_loading(self, counter_index: int) -> bool:
        return True


def _slot(transfers: list[Any]) -> int | None:
    return next((int(each.device_indices) for each in transfers if each.name == STATE), None)
