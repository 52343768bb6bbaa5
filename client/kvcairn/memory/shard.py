"""One rank's share of a space: which stored slices are its own, and where they lie in its buffers."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvcairn.memory.forms import Buffer, memory_of, parts_of
from kvcairn.memory.selection import Selection
from kvcairn.model import page_format
from kvcairn.model.layout import Group, whole_number
from kvcairn.model.space import Space
from kvcairn.util.tensors import ITEM_BYTES, is_torch
from kvcairn_kernels.mover import PAGED_SLICE, Piece, Slices, Spans

_KEPT_PLANS = 1024


class BlockIds(NamedTuple):
    """One sequence's block ids."""

    ids: NDArray[np.int32]
    starts: list[int]  # By group.
    first_page: int  # Before it, nothing is to be moved.
    checkpoint_bytes: int  # As it is stored, with any named state. 0 if there is none.


class _OwnSlices(NamedTuple):
    """A table with a row for each of a rank's slices."""

    slices: Slices
    layer: NDArray[np.int64]
    number: NDArray[np.int64]  # In a stored checkpoint.
    is_written: NDArray[np.int64]


class _StoredSlices(NamedTuple):
    """A table with a row for each slice of a stored checkpoint, except its named state."""

    group: NDArray[np.int64]
    row_bytes: NDArray[np.int64]
    paged: NDArray[np.bool_]


class _Plan(NamedTuple):
    """What all selections of some layers have in common, if their entries have the same rows."""

    entry: tuple[int, int]  # Its bytes and its slices.
    slices: Slices
    groups: NDArray[np.int64]
    numbers: NDArray[np.uint32]
    ranges: Spans


def _ranges_of(starts: NDArray[np.int64], sizes: NDArray[np.int64]) -> Spans:
    """The byte ranges of these slices, with neighbours joined."""
    starts, ends = starts[sizes > 0], (starts + sizes)[sizes > 0]
    apart = np.flatnonzero(starts[1:] != ends[:-1])
    starts, ends = np.append(starts[:1], starts[apart + 1]), np.append(ends[apart], ends[-1:])
    return np.column_stack([starts, ends - starts])


def _plan(
    own: _OwnSlices,
    stored: _StoredSlices,
    layers: tuple[int, ...],
    rows: tuple[int, ...],
    checkpoint: bool,
    to_store: bool,
) -> _Plan:
    """Work out which slices of these layers move, and where they lie in a stored entry.

    `rows` are by group.
    """
    sizes, is_there = np.array(rows, np.int64)[stored.group] * stored.row_bytes, stored.paged | checkpoint
    starts, count = np.cumsum(sizes) - sizes, int(is_there.sum()) + checkpoint
    chosen = is_there[own.number] & np.isin(own.layer, layers) & ((not to_store) | (own.is_written > 0))
    slices, at = own.slices[chosen], own.number[chosen]
    numbers, groups = (np.cumsum(is_there) - 1)[at], stored.group[at]
    slices["rows"] = np.array(rows)[groups]
    # The empty named state goes with the slice before it.
    if to_store and checkpoint and count - 2 in numbers:
        slices, numbers = np.append(slices, slices[-1:]), np.append(numbers, count - 1)
        slices["rows"][-1], groups = 0, np.append(groups, groups[-1])
    entry = int(sizes.sum()) + count * page_format.SUM_BYTES, count
    return _Plan(entry, slices, groups, numbers.astype(np.uint32), _ranges_of(starts[at], sizes[at]))


def _heads_of(group: Group, rank: int, ranks: int) -> tuple[range, int]:
    """The rank's heads, and how many ranks hold the same."""
    heads = group.kv_heads
    if group.kind == "mla" or group.replicated:
        return range(heads), ranks
    if group.kind == "state" and heads != ranks:
        raise ValueError(f"state cannot be resharded, so its group needs shards={ranks} here, not {heads}")
    if heads % ranks and ranks % heads:
        raise ValueError(f"{heads} KV heads cannot be shared evenly among {ranks} ranks")
    first = rank * heads // ranks
    return range(first, first + max(1, heads // ranks)), max(1, ranks // heads)


def _check_ids(group: int, ids: NDArray[np.integer], valid: range, is_load: bool) -> int:
    """Check a group's block ids.

    Returns how many are blocks, and not -1. This runs on the engine's thread, so one sort serves all.
    """
    ids = np.sort(ids)
    if ids.size and (ids[0] < valid.start or ids[-1] >= valid.stop):
        raise ValueError(
            f"group {group} has the blocks 0 to {valid.stop - 1}, and its ids span {ids[0]} to {ids[-1]}"
        )
    blocks = ids[ids.searchsorted(0) :]
    if is_load and np.count_nonzero(blocks[1:] == blocks[:-1]):
        raise ValueError(f"the block ids of group {group} repeat, so a load would overwrite itself")
    return len(blocks)


class Shard:
    """One rank's registered buffers, and which stored slices belong in them."""

    def __init__(
        self, space: Space, layers: Mapping[int, Buffer] | Sequence[Buffer], rank: int, ranks: int
    ) -> None:
        if whole_number("rank", rank, 0) >= whole_number("ranks", ranks):
            raise ValueError(f"rank must be below ranks, {ranks}, and is {rank}")
        self.space, groups = space, space.layout.groups
        if space.layout.recurrent and all(group.is_paged for group in groups):
            raise ValueError(
                "buffers cannot hold named state: declare it with kvcairn.Group.state or as a window"
            )
        group_of = [number for number, group in enumerate(groups) for _ in range(group.layers)]
        if not isinstance(layers, Mapping):
            if not isinstance(layers, Sequence) or len(layers) != len(group_of):
                raise ValueError(f"give a list of the layout's {len(group_of)} layers, or a dict of some")
            layers = dict(enumerate(layers))
        if not layers or not set(layers) <= set(range(len(group_of))):
            raise ValueError(f"give some of the layers from 0 to {len(group_of) - 1}, not {list(layers)}")
        self.buffers = dict(sorted(layers.items()))  # It also keeps their memory alive.
        in_group = np.repeat(np.arange(len(groups)), [group.slices for group in groups])
        sizes = [np.repeat(g.part_sizes, g.kv_heads) * ITEM_BYTES[g.item_dtype] for g in groups]
        row_bytes = np.concatenate([np.tile(each, g.layers) for each, g in zip(sizes, groups, strict=True)])
        stored = _StoredSlices(in_group, row_bytes, np.array([group.is_paged for group in groups])[in_group])
        self._blocks: dict[int, tuple[int, int]] = {}  # By group: slots in a block, and how many blocks.
        firsts = np.cumsum([0, *(groups[number].slices // groups[number].layers for number in group_of)])
        rows = []
        # Groups have block ids of their own, so only layers of different groups may share memory.
        owners: dict[tuple[int, int], int] = {}
        for layer, buffer in self.buffers.items():
            try:
                rows += self._describe(layer, buffer, group_of[layer], firsts[layer], rank, ranks)
            except (TypeError, ValueError) as error:
                raise type(error)(f"layer {layer}: {error}") from None
            other = owners.setdefault((group_of[layer], memory_of(buffer.tensor).address), layer)
            if other != layer:
                raise ValueError(f"layers {other} and {layer} are the same memory: give each its own")
        slices = np.array([row[3:] for row in rows], PAGED_SLICE)
        own = _OwnSlices(slices, *np.array([row[:3] for row in rows]).T)
        # A transfer then does no work for each slice in Python. There is a plan for each length of tail.
        self._plans = functools.lru_cache(_KEPT_PLANS)(functools.partial(_plan, own, stored))

    def _describe(
        self, layer: int, buffer: Buffer, number: int, first: int, rank: int, ranks: int
    ) -> list[tuple[int, ...]]:
        if not isinstance(buffer, Buffer):
            raise TypeError(f"it must be a kvcairn.Buffer, not {type(buffer).__name__}")
        group, memory = self.space.layout.groups[number], memory_of(buffer.tensor)
        heads, replicas = _heads_of(group, rank, ranks)
        blocks, block_stride, parts = parts_of(buffer, memory, group, len(heads))
        block, fewest = self._blocks.get(number, (buffer.block, blocks))
        if block != buffer.block:
            raise ValueError(f"a group's layers share block ids, and the others have blocks of {block}")
        self._blocks[number] = block, min(blocks, fewest)
        is_written = rank % replicas == layer % replicas  # Ranks that hold the same bytes take turns.
        return [
            (
                *(layer, first + at * group.kv_heads + head, is_written),
                memory.address + part.offset + own * part.head_stride,
                *(0, 0, part.row_bytes, part.row_stride),
                *(block, block_stride, 0, part.item_bytes, part.item_stride, part.interleave),
            )
            for at, part in enumerate(parts)
            for own, head in enumerate(heads)
        ]

    def _first_row(self, group: Group, length: int | None) -> int:
        """The slot at which the first page starts, or the checkpoint at `length`."""
        if group.kind == "state":
            return 0
        rows = 0 if length is None else page_format.checkpoint_slots(self.space, group, length)
        slots = (length or 0) // group.tokens_per_slot
        # A draft slot depends on the token after it, so it is stored with that token.
        return slots - rows - (group.kind == "draft")

    def tables(self, blocks: Any, length: int, checkpoint: int, stored_from: int | None) -> BlockIds:
        """Check a transfer's block ids, since the kernels trust them, and put them in one array.

        `checkpoint` is its bytes, and `stored_from` a store's first page.
        """
        space, groups = self.space, self.space.layout.groups
        if not hasattr(blocks, "__len__"):
            raise TypeError(f"blocks must be a list of block ids, not {type(blocks).__name__}")
        if not (len(blocks) and hasattr(blocks[0], "__len__") and getattr(blocks[0], "ndim", 1)):
            blocks = [blocks] * len(groups)
        if len(blocks) != len(groups):
            raise ValueError(f"give one list of block ids, or one for each of the {len(groups)} groups")
        tables, first_page = [], length // space.page_tokens
        for number, (group, given) in enumerate(zip(groups, blocks, strict=True)):
            if number not in self._blocks or not (checkpoint or group.is_paged):
                tables.append(np.empty(0, np.int32))
                continue
            ids = np.asarray(given.cpu() if is_torch(given) else given)
            if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
                raise ValueError(f"the block ids of group {number} must be a flat list of integers")
            block, count = self._blocks[number]
            per_page, end = page_format.page_slots(space, group), self._first_row(group, length)
            start = self._first_row(group, None) + (stored_from or 0) * per_page if per_page else end
            end += page_format.checkpoint_slots(space, group, length) if checkpoint else 0
            needed = -(-max(0, end) // block)
            if len(ids) < needed or (group.kind == "state" and len(ids) > 1):
                raise ValueError(
                    f"group {number} needs {needed} block ids for {length} tokens, not {len(ids)}"
                )
            used = ids[max(0, start) // block : needed] if end > max(0, start) else ids[:0]
            least = -1 if stored_from is None and group.kind != "state" else 0
            wanted = _check_ids(number, used, range(least, count), is_load=stored_from is None)
            if per_page and wanted and stored_from is None:
                skipped = int((used >= 0).argmax()) if wanted < len(used) else 0
                first_page = min(first_page, (skipped * block + (group.kind == "draft")) // per_page)
            tables.append(ids[:needed].astype(np.int32))
        starts = list(itertools.accumulate(map(len, tables[:-1]), initial=0))
        first_page = first_page if stored_from is None else stored_from
        return BlockIds(np.concatenate(tables), starts, first_page, checkpoint)

    def select(
        self, tables: BlockIds, layers: tuple[int, ...], length: int, to_store: bool
    ) -> list[Selection]:
        """Those layers' slices in the pages of `length` tokens and in their checkpoint, if either moves."""
        space, groups, chosen = self.space, self.space.layout.groups, []
        pages = length // space.page_tokens
        kinds = [(None, tables.first_page, pages), (length, pages, pages + bool(tables.checkpoint_bytes))]
        for at, first, end in (kind for kind in kinds if kind[1] < kind[2]):
            rows = tuple(
                page_format.page_slots(space, g) if at is None else page_format.checkpoint_slots(space, g, at)
                for g in groups
            )
            plan = self._plans(layers, rows, at is not None, to_store)
            slices = plan.slices.copy()
            slices["table"] = np.array(tables.starts)[plan.groups]
            slices["first_row"] = np.array([self._first_row(group, at) for group in groups])[plan.groups]
            sums = np.empty((end - first, len(slices)), np.uint32)
            piece = Piece(slices, tables.ids, first if at is None else 0, sums)
            size, count = plan.entry
            size = size if at is None else max(size, tables.checkpoint_bytes)
            chosen.append(Selection(first, at is not None, size, count, piece, plan.numbers, plan.ranges))
        return chosen
