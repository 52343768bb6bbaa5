"""vLLM's pool of blocks, as far as saves need it."""

from typing import Any


def block_tokens(cache_config: Any, table: int) -> int:
    return int(cache_config.kv_cache_groups[table].block_size)


class VllmBlockPool:
    """Pins and unpins blocks in vLLM's pool."""

    def __init__(self, manager: Any) -> None:
        self._pool = manager.block_pool
        self.hash_block: int = self._pool.hash_block_size
        self.has_events: bool = self._pool.enable_kv_cache_events

    def __len__(self) -> int:
        return len(self._pool.blocks)

    def pin(self, ids: list[int]) -> None:
        self._pool.touch([self._pool.blocks[number] for number in ids])

    def unpin(self, ids: list[int]) -> None:
        """Unpin blocks backwards, as vLLM does: a sequence's end is evicted first."""
        self._pool.free_blocks(self._pool.blocks[number] for number in reversed(ids))

    def kept_states(self, step: Any) -> dict[str, dict[int, dict[int, int]]]:
        """The blocks that vLLM keeps and writes no more, by request, length and table."""
        kept: dict[str, dict[int, dict[int, int]]] = {}
        for name, offers in step.kv_connector_block_state.boundary_state_offloads.items():
            for table, block, length in offers:
                if self._pool.blocks[block].block_hash_num_tokens == length:
                    kept.setdefault(name, {}).setdefault(length, {})[table] = block
        return kept
