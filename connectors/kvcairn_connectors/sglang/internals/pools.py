"""Where the pages and the states lie in SGLang's pools. A pool of an unknown class is gated."""

from typing import Any

from kvcairn_connectors.gates import Gate
from kvcairn_connectors.sglang.sequences import Pools

KV, STATE = "kv", "mamba"
_PAGE_MAJOR = ("page_first", "page_first_direct", "page_head")


def pages_of(indices: Any, pages: int) -> list[int]:
    """The pages that these slots fill."""
    slots = indices.cpu().numpy().reshape(pages, -1)
    size = slots.shape[1]
    if (slots[:, 0] % size).any() or (slots[:, 1:] - slots[:, :-1] != 1).any():
        raise ValueError("SGLang has given slots that are not whole pages")
    return list((slots[:, 0] // size).tolist())


def _by_page(tensor: Any, pages: int, page_size: int) -> Any:
    return tensor.view(pages, page_size, -1)  # Unlike `reshape`, this never makes a copy.


def _refuse_others(names: Any) -> None:
    if others := sorted({str(name) for name in names} - {KV, STATE}):
        raise Gate("pools", f"the model keeps more than KV and a recurrent state: {', '.join(others)}")


def _types(states: list[Any]) -> list[str]:
    return sorted({f"{each.dtype} {tuple(each.shape[1:])}" for each in states})


def host_pools(kv: Any, by_name: dict[str, Any], storage_config: Any) -> Pools:
    _refuse_others(by_name)
    kind, state = type(kv).__name__, by_name.get(STATE)
    if kind not in ("MHATokenToKVPoolHost", "MLATokenToKVPoolHost"):
        raise Gate("pools", f"it is not known how {kind} lays out its pages")
    if kv.layout not in (*_PAGE_MAJOR, "layer_first"):
        raise Gate("pools", f"the host layout {kv.layout} is not known: use page_first")
    parts = list(kv.kv_buffer) if kind.startswith("MHA") else [kv.kv_buffer]
    if kv.layout == "layer_first":
        parts = [layer for part in parts for layer in part]
    states = []
    if state is not None:
        if type(state).__name__ != "MambaPoolHost":
            raise Gate("pools", f"it is not known how {type(state).__name__} lays out its states")
        layers = [layer for each in (state.temporal_buffer, *state.conv_buffer) for layer in each.unbind(1)]
        states = [each for each in (*layers, *state.slot_state_buffers) if each.numel()]
    # FP8 lies in the pool as plain bytes. SGLang ends the model's name with the type that they stand for.
    dtype = storage_config.model_name.rpartition("-")[2]
    return Pools(
        [_by_page(part, kv.page_num, kv.page_size) for part in parts],
        states,
        f"host {kv.layout} {kv.storage_format_tag} {dtype} {_types(states)}",
        storage_config.is_rank_replicated and not states,
    )


def _device_layers(info: Any) -> tuple[Any, ...]:
    kind = type(info).__name__
    if kind == "MHABufferInfo" and info.buffers.layout.value == "nhd":
        if not (info.scales or info.page_envelope or info.transfer_buffers):
            return *info.buffers.k, *info.buffers.v
    elif kind == "MLABufferInfo" and isinstance(info.buffers, tuple) and not info.scales:
        return info.buffers
    raise Gate("pools", f"the linker does not know this form of {kind}: use the HiCache back end")


def device_pools(params: Any) -> Pools:
    allocator, size = params.token_to_kv_pool_allocator, params.page_size
    pool, states = allocator.get_kvcache(), []
    if params.req_to_token_pool.holds_state_slots:
        pool, (state,) = (
            pool.full_kv_pool,
            (each.buffer_info for each in allocator.state.pool.get_device_pool_infos()),
        )
        layers = [layer for each in (state.temporal, *state.conv) for layer in each]
        states = [each for each in (*layers, *state.extra_checkpoint_buffers) if each.numel()]
    described = pool.get_device_pool_infos()
    _refuse_others(each.pool_name for each in described)
    (info,) = (each.buffer_info for each in described)
    return Pools(
        [
            _by_page(layer[: len(layer) // size * size], len(layer) // size, size)
            for layer in _device_layers(info)
        ],
        states,
        f"device {pool.dtype} {_types(states)}",
        type(info).__name__ == "MLABufferInfo" and pool.storage_rank_replicated and not states,
    )
