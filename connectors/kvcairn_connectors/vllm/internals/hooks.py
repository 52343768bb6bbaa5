"""The methods of vLLM's that we wrap, since it tells a connector nothing of these things."""

import functools
import sys
from collections.abc import Callable
from typing import Any, Protocol
from weakref import WeakSet

# vLLM's own calls that leave the weights alone. Of any other that cannot be known.
_READ_ONLY = {
    *("compute_weight_checksums", "get_model_inspection", "has_incomplete_weight_update", "flush_aux_output"),
    *("init_weight_transfer_engine", "shutdown_weight_transfer_engine"),
}


class Watcher(Protocol):
    """What is told when vLLM changes its weights or loads an adapter."""

    def before_weights_change(self, call: str) -> None: ...

    def before_adapter_loads(self, lora: Any) -> None: ...


_watchers = WeakSet[Watcher]()


def _before(owner: type, name: str, first: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(instance: Any, *arguments: Any, **options: Any) -> Any:
        first(instance, *arguments, **options)
        return method(instance, *arguments, **options)

    setattr(owner, name, call)


def _on_call(_core: Any, method: Any, *_: Any, **__: Any) -> None:
    for watcher in () if method in _READ_ONLY else _watchers:
        watcher.before_weights_change(method if isinstance(method, str) else "a function")


def _on_adapter(_core: Any, lora_request: Any) -> None:
    for watcher in _watchers:
        watcher.before_adapter_loads(lora_request)


def _on_sleep(core: Any, level: int = 1, *_: Any, **__: Any) -> None:
    if level > 1:  # The weights are thrown away.
        _on_call(core, f"a sleep at level {level}")


@functools.cache
def _wrap_the_core() -> None:
    from vllm.v1.engine.core import EngineCore

    _before(EngineCore, "collective_rpc", _on_call)
    _before(EngineCore, "add_lora", _on_adapter)
    _before(EngineCore, "sleep", _on_sleep)


def watch(watcher: Watcher) -> None:
    """Add a watcher, in the scheduler's process.

    Every call to the workers passes there, between two steps.
    """
    _wrap_the_core()
    _watchers.add(watcher)


def _store_and_rank() -> tuple[Any, int]:
    distributed = sys.modules["torch"].distributed
    return distributed.distributed_c10d._get_default_store(), distributed.get_rank()


def _sign_in(_worker: Any) -> None:
    store, rank = _store_and_rank()
    store.set(f"kvcairn {rank}", "here")


def _drop_unless_all_have_it(worker: Any, *_: Any, **__: Any) -> None:
    (store, rank), ranks = _store_and_rank(), worker.vllm_config.parallel_config.world_size
    first = rank - rank % ranks  # Data-parallel engines may share the store.
    if not store.check([f"kvcairn {first + each}" for each in range(ranks)]):
        worker.vllm_config.kv_transfer_config = None


@functools.cache
def agree_across_pods() -> None:
    """Have all ranks drop the connector unless all have it.

    Each pod adds the connector by itself, and ranks that have one would wait for ever for any other.

    The scheduler has every rank's answer to the first call before it makes the second.
    """
    from vllm.v1.worker.worker_base import WorkerBase, WorkerWrapperBase

    _before(WorkerBase, "get_supported_kv_cache_layouts", _sign_in)
    _before(WorkerWrapperBase, "initialize_from_config", _drop_unless_all_have_it)
