"""KV events, which tell a router what the cache can resume."""

from typing import Any

from vllm.distributed.kv_events import MEDIUM_STORAGE, AllBlocksCleared, BlockStored
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)


def blocks_stored(request: Any, start: int, end: int, block: int) -> list[Any]:
    """Events for the whole blocks from token `start` to `end`, under the hashes of vLLM's own events."""
    first, last = start // block, min(end // block, len(request.block_hashes))
    if first >= last:
        return []
    extra_keys, item, lora = [], 0, request.lora_request
    for number in range(first, last):
        keys, item = generate_block_hash_extra_keys(request, number * block, (number + 1) * block, item)
        extra_keys.append(keys)
    event = BlockStored(
        block_hashes=[maybe_convert_block_hash(each) for each in request.block_hashes[first:last]],
        parent_block_hash=maybe_convert_block_hash(request.block_hashes[first - 1]) if first else None,
        token_ids=request.all_token_ids[first * block : last * block],
        block_size=block,
        lora_id=lora.adapter_id if lora else None,
        lora_name=lora.name if lora else None,
        medium=MEDIUM_STORAGE,
        extra_keys=to_event_extra_keys(extra_keys),
    )
    return [event]


def all_gone() -> list[Any]:
    return [AllBlocksCleared()]
