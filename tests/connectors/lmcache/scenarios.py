"""Calls the adapter as LMCache's controllers do, in its environment. Each input line names a scenario."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import sys
import threading
import time
import traceback
import tracemalloc
from unittest import mock

import torch
from blake3 import blake3
from lmcache.v1.distributed.api import ObjectKey
from lmcache.v1.distributed.l2_adapters.factory import create_l2_adapter_from_registry
from lmcache.v1.distributed.l2_adapters.plugin_l2_adapter import PluginL2AdapterConfig
from lmcache.v1.memory_management import MemoryObjMetadata, TensorMemoryObj

from kvcairn_connectors.lmcache import adapter
from kvcairn_connectors.lmcache.tasks import MAX_PENDING, Tasks

KEY = ObjectKey(b"hash", "model", 1, 2, "salt")


def memory(size, fill=torch.Tensor.random_):
    """With padding behind it, as LMCache's allocator leaves."""
    raw = fill(torch.empty(size + 64, dtype=torch.uint8))
    shape = torch.Size([size])
    about = MemoryObjMetadata(shape, torch.uint8, 0, len(raw), 1, shapes=[shape], dtypes=[torch.uint8])
    return TensorMemoryObj(raw, about, None)


def blank(size):
    return memory(size, torch.Tensor.zero_)


def numbered(count):
    return [ObjectKey(b"%d" % number, "model", 0) for number in range(count)]


def signalled(fd):
    assert select.select([fd], [], [], 60)[0], "a task never completed"
    os.eventfd_read(fd)


class Caller(contextlib.AbstractContextManager):
    def __init__(self, **parameters):
        config = PluginL2AdapterConfig("kvcairn_connectors.lmcache", "KvcairnAdapter", parameters)
        self.adapter = create_l2_adapter_from_registry(config)

    def __exit__(self, *exception):
        self.adapter.close()

    def store(self, keys, objects):
        task = self.adapter.submit_store_task(keys, objects)
        signalled(self.adapter.get_store_event_fd())
        results = self.adapter.pop_completed_store_tasks()
        assert (list(results), self.adapter.pop_completed_store_tasks()) == ([task], {})
        return results[task]

    def lookup(self, keys):
        task = self.adapter.submit_lookup_and_lock_task(keys, {})
        signalled(self.adapter.get_lookup_and_lock_event_fd())
        return self._bits(self.adapter.query_lookup_and_lock_result, task)

    def load(self, keys, objects):
        task = self.adapter.submit_load_task(keys, objects)
        signalled(self.adapter.get_load_event_fd())
        return self._bits(self.adapter.query_load_result, task)

    def _bits(self, query, task):
        bitmap = query(task)
        assert query(task) is None
        return [bitmap.test(at) for at in range(len(bitmap))]


def raises(kind, words, call, *arguments, **options):
    try:
        call(*arguments, **options)
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing said {words!r}")


def batches(address):
    keys, sizes = numbered(70), [1000 + number for number in range(70)]
    stored, loaded = list(map(memory, sizes)), list(map(blank, sizes))
    with Caller(address=address, timeout=30) as caller:
        assert caller.store(keys, stored).bytes_transferred() == sum(sizes)
        caller.adapter.delete([keys[40]])
        there = [at != 40 for at in range(70)]
        assert caller.lookup(keys) == caller.load(keys, loaded) == there
        assert [
            bytes(a.byte_array) == bytes(b.byte_array) for a, b in zip(stored, loaded, strict=True)
        ] == there
        assert not any(each.raw_data[-64:].any() for each in loaded)
        assert caller.load(keys[:3], [blank(999), blank(1001), blank(1003)]) == [False, True, False]
        assert (caller.lookup([]), caller.load([], []), caller.store([], []).is_successful()) == (
            [],
            [],
            True,
        )
        assert caller.adapter.report_status()["loads"] == {"pending": 0, "asked": 73, "done": 70}
        caller.adapter.submit_store_task([keys[40]], [stored[40]])
    with Caller(address=address, timeout=30) as caller:
        assert all(caller.lookup(keys)), "closing must finish the stores"


def no_copies(address, way, empty_folder):
    size = 16 << 20  # Far above the 1 MiB of staging that a transfer has, whatever its size.
    stored, loaded = memory(size), blank(size)
    elsewhere = {"KVCAIRN_SHARED_MEMORY_DIR": empty_folder} if way == "tcp" else {}
    with mock.patch.dict(os.environ, elsewhere), Caller(address=address, timeout=30) as caller:
        tracemalloc.start()
        assert caller.store([KEY], [stored]).is_successful()
        assert caller.load([KEY], [loaded]) == [True]
        assert tracemalloc.get_traced_memory()[1] < size // 4
        assert bytes(loaded.byte_array) == bytes(stored.byte_array)
        assert tracemalloc.get_traced_memory()[1] > size, "a copy would have been seen"
        tracemalloc.stop()
        assert caller.adapter.report_status()["client"][f"bytes_loaded_{way}"] >= size


def keys(address):
    changes = [
        {"chunk_hash": b"other"},
        {"model_name": "other"},
        {"kv_rank": 0},
        {"object_group_id": 0},
        {"cache_salt": ""},
        {"kv_rank": 2, "object_group_id": 1},
        {"model_name": "models", "cache_salt": "alt"},
        {"model_name": "salt", "cache_salt": "model"},
    ]
    others = [dataclasses.replace(KEY, **change) for change in changes]
    annotated = dataclasses.replace(KEY, extra_attributes={"request": 1})
    with Caller(address=address, timeout=30) as caller:
        assert caller.store([KEY], [memory(8)]).is_successful()
        assert caller.lookup([KEY, annotated, *others]) == [True, True] + [False] * len(others)
    with Caller(address=address, timeout=30, namespace="other") as caller:
        assert caller.lookup([KEY]) == [False]
    # A change here would make every deployment's cache cold.
    assert blake3(adapter._names([KEY])[0]).hexdigest(8) == "e4dcb94bee551799"


def settings(address):
    for parameters, words in [
        ({}, "KVCAIRN_CACHE"),
        ({"adress": address}, "`adress`; the settings are address, namespace, timeout"),
        ({"address": 7480}, "$.address"),
        ({"address": "https://127.0.0.1"}, "write HOST:PORT"),
        ({"address": address, "timeout": 0}, "timeout must be above 0"),
        ({"address": address, "timeout": "1s"}, "$.timeout"),
        ({"address": address, "namespace": ""}, '"namespace" must not be empty'),
    ]:
        raises(ValueError, words, Caller, **parameters)
    with mock.patch.dict(os.environ, KVCAIRN_CACHE="not an address"), Caller(address=address) as caller:
        assert caller.adapter.report_status()["address"] == address


def sick_cache(address, pid):
    keys, stored = numbered(40), [memory(100) for _ in range(40)]

    def misses(caller):
        assert caller.lookup(keys) == caller.load(keys, [blank(100) for _ in keys]) == [False] * 40
        assert not caller.store(keys, stored).is_successful()
        assert caller.adapter.report_status()["is_healthy"]
        raises(ConnectionError, "confirmed", caller.adapter.delete, [KEY])

    def recovers(caller):
        wait_for(lambda: caller.store(keys, stored).is_successful() and all(caller.lookup(keys)))

    with Caller(address=address) as caller:
        recovers(caller)
        os.kill(int(pid), signal.SIGSTOP)
        wait_for(lambda: not any(caller.lookup(keys)))
        misses(caller)
        os.kill(int(pid), signal.SIGCONT)
        recovers(caller)
        os.kill(int(pid), signal.SIGKILL)
        wait_for(lambda: not any(caller.lookup(keys)))
        misses(caller)
    with Caller(address=address) as caller:
        misses(caller)


def bounded_tasks():
    tasks, go_on = Tasks("load", threads=1, step=1, seconds=60), threading.Event()
    held = [tasks.submit(1, lambda _: [go_on.wait(60)], list) for _ in range(MAX_PENDING)]
    refused = tasks.submit(2, lambda _: [True], list)
    signalled(tasks.fd)
    assert tasks.take_all() == {refused: [False, False]}
    go_on.set()
    wait_for(lambda: not tasks.status()["pending"])
    broken = tasks.submit(3, lambda part: [1 / (1 - part.start) > 0], list)
    tasks.close()
    assert tasks.take_all() == {task: [True] for task in held} | {broken: [True, False, False]}
    assert tasks.status()["dropped_queue_full"] == tasks.status()["dropped_error"] == 1

    tasks = Tasks("load", threads=1, step=1, seconds=-1)
    late = tasks.submit(2, lambda _: [True], list)
    tasks.close()
    assert (tasks.take(late), tasks.status()["dropped_late"]) == ([False, False], 1)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


if __name__ == "__main__":
    for line in sys.stdin:
        name, *arguments = line.split()
        try:
            globals()[name](*arguments)
        except Exception:  # noqa: BLE001
            print(json.dumps(traceback.format_exc()), flush=True)
        else:
            print(json.dumps(""), flush=True)
