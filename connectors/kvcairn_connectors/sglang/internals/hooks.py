"""What SGLang's interfaces do not tell a back end, got by wrapping methods in its scheduler's process.

A wrapper is in place only in an engine that was started with one of our two classes.
"""

import functools
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from sglang.srt import runtime_context

from kvcairn_connectors.gates import Gate
from kvcairn_connectors.sglang.adapters import AdapterNames, without_name
from kvcairn_connectors.sglang.internals.pools import KV, STATE

_CHANGE_WEIGHTS = """update_weights_from_disk update_weights_from_distributed update_weights_from_tensor
    update_weights_from_ipc begin_weight_update plugin_weight_update release_memory_occupation
    check_weights"""
_MOST_FAILURES_BETWEEN_REPAIRS = 64

_stops: list[Callable[[Gate], None]] = []
_updated: list[Gate] = []


def install(stop: Callable[[Gate], None]) -> None:
    """`stop` is called before the weights change. Raises if SGLang lacks one of the methods."""
    _wrap_all()
    _stops[:] = [stop]
    if _updated:
        raise _updated[0]


def _around(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace a method with a function that takes the bound original, and then what that takes."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        @functools.wraps(original)
        def method(self: Any, *arguments: Any, **options: Any) -> Any:
            return wrapper(original.__get__(self), self, *arguments, **options)

        setattr(owner, name, method)

    return replace


@functools.cache
def _wrap_all() -> None:
    _watch_weights()
    if runtime_context.get_lora().enable_lora:
        _name_adapters()
    if runtime_context.get_memory().enable_unified_cache_external_linker:
        _tell_the_linker_its_paths()
    else:
        _complete_prefixes()
        _pass_over_embeddings()
        _store_states_after_their_pages()
        _repair_prefixes()


def _watch_weights() -> None:
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager

    def stop_first(original: Any, _: Any, request: Any, *arguments: Any, **options: Any) -> Any:
        if getattr(request, "action", None) not in ("checksum", "snapshot", "compare"):
            _updated[:] = [Gate("weights_updated", "nothing names the weights since they were changed")]
            for stop in _stops:
                stop(_updated[0])
        return original(request, *arguments, **options)

    for name in _CHANGE_WEIGHTS.split():
        _around(SchedulerWeightUpdaterManager, name)(stop_first)


def _process_start() -> float:
    ticks = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks / os.sysconf("SC_CLK_TCK")


def _name_adapters() -> None:
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.managers.req import Req
    from sglang.srt.mem_cache.events import LoRANameTable

    names = AdapterNames()
    for adapter in runtime_context.get_lora().lora_paths or ():
        names.note(adapter, _process_start())

    @_around(LoRAManager, "load_lora_adapter")
    def name_it(original: Any, _: Any, lora_ref: Any) -> Any:
        started, result = time.time(), original(lora_ref)
        if result.success:
            names.note(lora_ref, started)
        return result

    @_around(Req, "__init__")
    def put_it_in_the_key(original: Any, request: Any, *arguments: Any, **options: Any) -> None:
        original(*arguments, **options)
        if request.extra_key:
            request.extra_key = (names.with_name if request.lora_id else without_name)(request.extra_key)

    @_around(LoRANameTable, "resolve")
    def keep_it_out_of_kv_events(original: Any, _: Any, extra_key: str | None) -> Any:
        return original(extra_key and names.with_id(extra_key))


def _ours(controller: Any) -> Any:
    backend = controller.storage_backend
    return backend if hasattr(backend, "store_state") else None


def _hashes_through(tree: Any, node: int) -> list[str]:
    return [*tree.get_prefix_hash_values(node), *tree.tree_core.get_hash_values(node)]


def _complete_prefixes() -> None:
    """The `prefix_keys` of a lookup leave out the pages of the last node that SGLang has itself."""
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    @_around(UnifiedRadixCache, "prefetch_from_storage")
    def with_all(original: Any, tree: Any, request: Any, node: int, *more: Any, **options: Any) -> Any:
        if len(more) > 2 and tree.cache_controller and _ours(tree.cache_controller):
            more = *more[:2], _hashes_through(tree, node), *more[3:]
        return original(request, node, *more, **options)


def _pass_over_embeddings() -> None:
    """A request with embeddings in the place of tokens skips SGLang's tree, but would take a staged hit."""
    from sglang.srt.managers.scheduler import Scheduler

    @_around(Scheduler, "_prefetch_kvcache")
    def only_for_tokens(original: Any, _: Any, request: Any, *more: Any, **options: Any) -> Any:
        return original(request, *more, **options) if request.positional_embed_overrides is None else None


def _store_states_after_their_pages() -> None:
    from sglang.srt.mem_cache.buffer_mode.pipeline import BufferModePipeline
    from sglang.srt.mem_cache.hybrid_cache.hybrid_cache_controller import HybridCacheController

    @_around(BufferModePipeline, "finish_backup_ack")
    def note_the_path(original: Any, pipeline: Any, ack_id: int) -> None:
        """In buffer_only mode a state is stored by itself, with the hashes of only some of its pages."""
        intent = pipeline.ongoing_write_through[ack_id].intent
        if intent.pool == STATE and (backend := _ours(pipeline._cache.cache_controller)):
            backend.note_path([*(intent.snapshot.prefix_keys or ()), *intent.snapshot.hash_values])
        original(ack_id)

    @_around(HybridCacheController, "_page_backup")
    def then_the_state(original: Any, controller: Any, operation: Any) -> None:
        original(operation)
        is_whole = operation.completed_tokens == len(operation.hash_value) * controller.page_size
        for transfer in operation.pool_transfers or ():
            if transfer.name == STATE and is_whole and (backend := _ours(controller)):
                if operation.hash_value:
                    backend.note_path([*(operation.prefix_keys or ()), *operation.hash_value])
                backend.store_state(transfer.keys[-1], int(transfer.host_indices))


def _repair_prefixes() -> None:
    """Have SGLang offer a sequence's earlier pages again when a store fails.

    It offers a page once. If the cache then loses a system prompt, nothing that follows it could be stored.
    All ranks must decide alike, so this goes by the result that they agreed on, and by no clock.
    """
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache

    failures, last_repair = 0, -1

    @_around(UnifiedRadixCache, "_finish_backup_ack")
    def offer_again(original: Any, tree: Any, operation: Any, **result: Any) -> None:
        nonlocal failures, last_repair
        node, _ = tree.ongoing_backup.get(operation.id, (None, None))
        original(operation, **result)
        if result["agreed_tokens"] >= (result["requested_tokens"] or 0):
            failures = 0 if result["requested_tokens"] else failures
        elif operation.prefix_keys and operation.id > last_repair and _ours(tree.cache_controller):
            failures += 1  # While the cache is down, repairs become rarer.
            if failures.bit_count() > 1 and failures % _MOST_FAILURES_BETWEEN_REPAIRS:
                return
            if tree.buffer_pipeline:
                tree.storage_existence_cache.pool(KV).invalidate_beyond(operation.prefix_keys, 0)
            elif node is not None and not tree.cache_controller.storage_stop_event.is_set():
                for each in _path_to(tree, node):
                    tree.write_backup_storage(each)
                last_repair = max(tree.ongoing_backup, default=last_repair)


def _path_to(tree: Any, node: int) -> list[int]:
    path = []
    while not tree.is_root(node):
        path.append(node)
        node = tree.tree_core.get_parent_node_id(node)
    return path[::-1]


def _tell_the_linker_its_paths() -> None:
    from sglang.srt.mem_cache.unified_cache.unified_cache_linker import UnifiedCacheLinkerWrapper

    from kvcairn_connectors.sglang.linker import TreePath

    @_around(UnifiedCacheLinkerWrapper, "prefetch")
    def for_a_lookup(original: Any, wrapper: Any, req: Any) -> None:
        # SGLang matches the request within this call, so only then is its node known.
        wrapper.cache_linker.path = lambda: TreePath(_hashes_through(wrapper.cache, req.last_node))
        original(req)

    @_around(UnifiedCacheLinkerWrapper, "_start_prefetch_load")
    def for_a_load(original: Any, wrapper: Any, request: Any, state: Any, *more: Any, **options: Any) -> None:
        wrapper.cache_linker.path = lambda: TreePath(
            _hashes_through(wrapper.cache, state.anchor_node_id), request.rid
        )
        original(request, state, *more, **options)

    @_around(UnifiedCacheLinkerWrapper, "_offload_node")
    def for_a_store(original: Any, wrapper: Any, node: int, transfers: Any) -> None:
        tree = wrapper.cache
        wrapper.cache_linker.path = lambda: TreePath(
            _hashes_through(tree, node), "", tree.path_device_indices(node)
        )
        original(node, transfers)
