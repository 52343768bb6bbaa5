"""LMCache's L2 interface over the plain-object calls."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from lmcache.lmcache_native import Bitmap
from lmcache.v1.distributed.api import MemoryResidency, MemorySegment, MemoryTags, ObjectKey
from lmcache.v1.distributed.internal_api import L2StoreResult
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface
from lmcache.v1.memory_management import MemoryObj

import kvcairn
from kvcairn.model.hashing import encode
from kvcairn.model.identity import MAX_CANDIDATES
from kvcairn_connectors.lmcache.settings import parse
from kvcairn_connectors.lmcache.tasks import Tasks

# Far below the minutes after which LMCache's locks lapse, and it may reuse an object's memory.
TRANSFER_SECONDS = 30.0
TRANSFER_STEP = 32


def _names(keys: list[ObjectKey]) -> list[bytes]:
    """The objects' names, from every field that LMCache compares, also one that a later version adds."""
    return [encode(dataclasses.asdict(key.identity)) for key in keys]


def _bitmap(done: list[bool]) -> Bitmap:
    bitmap = Bitmap(len(done))
    bitmap.batched_set([at for at, succeeded in enumerate(done) if succeeded])
    return bitmap


class KvcairnAdapter(L2AdapterInterface):  # type: ignore[misc]
    """The cache as an L2 adapter. LMCache's plugin loader makes it from `adapter_params`.

    It reports no usage to LMCache: the nodes evict by themselves, so that figure could only grow.
    """

    def __init__(self, parameters: Mapping[str, object], **_hints: object) -> None:
        super().__init__()
        try:
            self._settings = settings = parse(parameters)
            self._cache = kvcairn.connect(settings.address, engine="lmcache", timeout=settings.timeout)
        except ValueError as error:
            raise ValueError(f"kvcairn's LMCache adapter cannot start: {error}") from None
        self._objects = self._cache.objects(settings.namespace)
        # Apart, so that a request never waits behind stores.
        self._lookups = Tasks[Bitmap]("lookup", 4, MAX_CANDIDATES, settings.timeout)
        self._loads = Tasks[Bitmap]("load", 2, TRANSFER_STEP, TRANSFER_SECONDS)
        self._stores = Tasks[L2StoreResult]("store", 2, TRANSFER_STEP, TRANSFER_SECONDS)

    def get_store_event_fd(self) -> int:
        return self._stores.fd

    def get_lookup_and_lock_event_fd(self) -> int:
        return self._lookups.fd

    def get_load_event_fd(self) -> int:
        return self._loads.fd

    def submit_store_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def store(part: slice) -> list[bool]:
            return self._objects.put(_names(keys[part]), [each.byte_array for each in objects[part]])

        size = sum(each.get_size() for each in objects)
        return self._stores.submit(len(keys), store, lambda done: L2StoreResult(all(done), size))

    def pop_completed_store_tasks(self) -> dict[int, L2StoreResult]:
        return self._stores.take_all()

    def submit_lookup_and_lock_task(self, keys: list[ObjectKey], group_layout_descs: object) -> int:
        """Locks nothing. What is evicted before its load fails there, and LMCache counts it as a miss."""
        return self._lookups.submit(len(keys), lambda part: self._objects.exists(_names(keys[part])), _bitmap)

    def query_lookup_and_lock_result(self, task_id: int) -> Bitmap | None:
        return self._lookups.take(task_id)

    def submit_unlock(self, keys: list[ObjectKey]) -> None:
        pass

    def submit_load_task(self, keys: list[ObjectKey], objects: list[MemoryObj]) -> int:
        def load(part: slice) -> list[bool]:
            buffers = [each.byte_array for each in objects[part]]
            loaded = self._objects.get(_names(keys[part]), buffers)
            return [
                view is not None and view.nbytes == buffer.nbytes
                for view, buffer in zip(loaded, buffers, strict=True)
            ]

        return self._loads.submit(len(keys), load, _bitmap)

    def query_load_result(self, task_id: int) -> Bitmap | None:
        return self._loads.take(task_id)

    def delete(self, keys: list[ObjectKey]) -> None:
        if not self._objects.delete(_names(keys)):  # LMCache passes this on to whoever asked.
            raise ConnectionError("not every kvcairn node confirmed the deletion: try again")

    def get_memory_tags(self) -> MemoryTags:
        return MemoryTags(MemorySegment.DRAM, MemoryResidency.REMOTE)

    def report_status(self) -> dict[str, Any]:
        return {
            "is_healthy": True,  # Or a sick cache would mark the whole server, which serves on without it.
            "type": "kvcairn",
            "address": self._settings.address,
            "namespace": self._settings.namespace,
            "lookups": self._lookups.status(),
            "loads": self._loads.status(),
            "stores": self._stores.status(),
            "client": dict(self._cache.stats()),
        }

    def close(self) -> None:
        for tasks in (self._lookups, self._loads, self._stores):
            tasks.close()
        self._cache.close()
