"""vLLM's KV events and their publisher.

vLLM takes a connector's events only in a step, and the cache also evicts while an engine is idle. So ours go
straight to the publisher.
"""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

from vllm.distributed.kv_events import (
    AllBlocksCleared,
    BlockRemoved,
    BlockStored,
    EventPublisherFactory,
    KVEventBatch,
)
from vllm.v1.core.kv_cache_utils import (
    generate_block_hash_extra_keys,
    maybe_convert_block_hash,
    to_event_extra_keys,
)

from kvcairn.model.keys import Keys

_publishers: dict[int, Any] = {}  # By the id of their configuration, until they are taken.


@functools.cache
def catch_publishers() -> None:
    """vLLM's scheduler makes its publisher just after its connector, and tells neither of the other."""
    create = EventPublisherFactory.create

    def create_and_note(config: Any, *arguments: Any, **options: Any) -> Any:
        publisher = create(config, *arguments, **options)
        if config is not None:
            _publishers[id(config)] = publisher
        return publisher

    EventPublisherFactory.create = staticmethod(create_and_note)


class HashedBlocks:
    """A stored sequence, as vLLM's own events name it. It keeps nothing of the request alive."""

    def __init__(self, request: Any, keys: Keys, block: int) -> None:
        self.block, self._keys, self._lora = block, keys, request.lora_request
        self.hashes: Sequence[bytes] = request.block_hashes[: keys.length // block]
        self._extra_keys, item = [], 0
        has_extras = self._lora or request.mm_features or request.cache_salt
        for start in range(0, len(self.hashes) * block, block) if has_extras else ():
            extra, item = generate_block_hash_extra_keys(request, start, start + block, item)
            self._extra_keys.append(extra)

    def stored(self, first: int, end: int, medium: str) -> Any:
        return BlockStored(
            block_hashes=[maybe_convert_block_hash(each) for each in self.hashes[first:end]],
            parent_block_hash=maybe_convert_block_hash(self.hashes[first - 1]) if first else None,
            token_ids=self._keys.tokens[first * self.block : end * self.block].tolist(),
            block_size=self.block,
            lora_id=self._lora.adapter_id if self._lora else None,
            lora_name=self._lora.name if self._lora else None,
            medium=medium,
            extra_keys=to_event_extra_keys(self._extra_keys[first:end]),
        )

    def removed(self, first: int, end: int, medium: str) -> Any:
        return BlockRemoved([maybe_convert_block_hash(each) for each in self.hashes[first:end][::-1]], medium)


class Publisher:
    """Takes the place of `publish` in vLLM's publisher, to keep our events in order with vLLM's.

    A router forgets all of a pod at `AllBlocksCleared`, so `still_there` gives the events to say ours again.
    """

    def __init__(self, config: Any, still_there: Callable[[], list[Any]]) -> None:
        publisher = _publishers.pop(id(config.kv_events_config))
        self.lock = threading.RLock()
        self._publish, self._still_there = publisher.publish, still_there
        # A router may hold what the pod said before a restart. Ranks share a pod, so none may clear it.
        self._opening = [AllBlocksCleared()] if config.parallel_config.data_parallel_size == 1 else []
        publisher.publish = self._publish_batch

    def publish(self, events: list[Any]) -> None:
        if events:
            self._publish_batch(KVEventBatch(time.time(), events))

    def _publish_batch(self, batch: Any) -> None:
        with self.lock:
            if any(isinstance(event, AllBlocksCleared) for event in batch.events):
                batch.events += self._still_there()
            batch.events[:0], self._opening = self._opening, []
            self._publish(batch)
