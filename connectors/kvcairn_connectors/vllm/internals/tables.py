"""Which of a request's blocks hold its first tokens."""

from typing import Any

from kvcairn_connectors.vllm.internals.layout.layers import Arrangement
from kvcairn_connectors.vllm.internals.requests import settled_tokens
from kvcairn_connectors.vllm.messages import Blocks


class BlockTables:
    """Reads requests' block tables in vLLM's KV manager."""

    def __init__(self, manager: Any, cache_config: Any, arrangement: Arrangement) -> None:
        self._manager, self._sources = manager, cache_config.kv_cache_groups
        self._groups = dict(zip(arrangement.tables, arrangement.layout.groups, strict=True))
        self._null: int = manager.block_pool.null_block.block_id
        self.states = {table for table, group in self._groups.items() if group.kind == "state"}
        self.state_block: int = max((self._sources[table].block_size for table in self.states), default=1)

    def states_at(self, request: Any, length: int, further: int = 0) -> dict[int, int]:
        """The block of the running state or one `further` on, by table. It is empty if there is none."""
        tables, found = self._manager.get_block_ids(request.request_id), {}
        for table in self.states:
            source = self._sources[table]
            moves = source.manager_config.params.enable_prefix_caching
            at = further + ((length - 1) // source.block_size if moves else 0)
            if at >= len(tables[table]) or tables[table][at] == self._null:
                return {}
            found[table] = tables[table][at]
        return found

    def held_state(self, request: Any) -> int:
        """The last block's end that the reply has crossed, if vLLM holds the state there; or 0."""
        processed = settled_tokens(request)
        held: set[Any] = set()
        for table in self.states:
            manager = self._manager.coordinator.single_type_managers[table]
            at = manager._decode_resume_block_idx if manager.keep_decode_resume_state else lambda *_: None
            held.add(at(request.request_id, processed, request.num_prompt_tokens))
        return 0 if len(held) != 1 or None in held else (held.pop() + 1) * self.state_block

    def at(
        self, request: Any, length: int, checkpoint: bool = True, states: dict[int, int] | None = None
    ) -> Blocks | None:
        """The blocks of a request's first tokens, or None if vLLM has let one go.

        `states` are blocks by table; by default the running state's.
        """
        blocks, states = [], states or self.states_at(request, length)
        for table, ids in enumerate(self._manager.get_block_ids(request.request_id)):
            group, source = self._groups.get(table), self._sources[table]
            first, end = 0, -(-length // source.block_size)
            if not group or not (checkpoint or group.is_paged):
                ids, end = [], 0
            elif group.kind == "state":
                ids, end = [states[table]] if states else [], 1
            elif group.window:
                first = (length - group.slots(length)) // source.block_size
            if len(ids) < end or self._null in ids[first:end]:
                return None
            blocks.append([-1] * first + ids[first:end])
        return blocks

    def keep_private(self, request: Any, length: int) -> None:
        """Keep vLLM from sharing a window's first block, which a load fills only from the window's start."""
        for table, group in self._groups.items():
            first, unfilled = divmod(length - group.slots(length), self._sources[table].block_size)
            if group.window and unfilled:
                passed = self._manager.coordinator.single_type_managers[table].num_cached_block
                passed[request.request_id] = max(passed.get(request.request_id, 0), first + 1)

    def beyond(self, blocks: Blocks, tokens: int, windows: bool) -> Blocks:
        """The blocks, with -1 for those of pages, and perhaps of windows, that end within so many tokens."""
        result = []
        for table, ids in enumerate(blocks):
            group = self._groups.get(table)
            cut = group and (group.is_paged or (windows and group.window))
            skipped = min(len(ids), tokens // self._sources[table].block_size) if cut else 0
            result.append([-1] * skipped + ids[skipped:])
        return result
