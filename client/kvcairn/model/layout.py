"""A model's layers, and the shape of their KV."""

import operator
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from kvcairn.util.tensors import ITEM_BYTES, dtype_name


def whole_number(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


KINDS = ("attention", "mla", "draft", "window", "chunk", "state")
NVFP4 = "nvfp4"
_SCALED_TOGETHER = 16  # NVFP4 values that share a one-byte scale.


@dataclass(frozen=True)
class Group:
    """Consecutive layers whose KV has one shape. docs/reference/python.md explains the kinds.

    `value_size` is V's size where it differs from K's; 0 means that the layer has one tensor only.
    """

    layers: int
    kv_heads: int
    head_size: int
    dtype: Any
    _: KW_ONLY
    value_size: int | None = None
    kind: Literal["attention", "mla", "draft", "window", "chunk", "state"] = "attention"
    window: int | None = None
    tokens_per_slot: int = 1
    replicated: bool = False

    def __post_init__(self) -> None:
        for name in ("layers", "kv_heads", "head_size", "tokens_per_slot"):
            object.__setattr__(self, name, whole_number(name, getattr(self, name)))
        if self.kind not in KINDS:
            raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {self.kind!r}")
        default = 0 if self.kind == "state" else self.head_size
        value_size = default if self.value_size is None else whole_number("value_size", self.value_size, 0)
        object.__setattr__(self, "value_size", value_size)
        is_nvfp4 = isinstance(self.dtype, str) and self.dtype == NVFP4
        object.__setattr__(self, "dtype", NVFP4 if is_nvfp4 else dtype_name(self.dtype))
        if is_nvfp4 and (self.head_size % _SCALED_TOGETHER or value_size != self.head_size):
            raise ValueError("nvfp4 needs K and V of one size, which is a multiple of 16")
        if (self.kind in ("window", "chunk")) != (self.window is not None):
            raise ValueError("kind='window' or 'chunk' and window=TOKENS go together")
        if self.window is not None:
            object.__setattr__(self, "window", whole_number("window", self.window))
        if self.tokens_per_slot > 1 and self.kind not in ("attention", "mla"):
            raise ValueError(f"a {self.kind} group has one token in each slot")
        if self.kind == "state" and value_size:
            raise ValueError("a state is one run of bytes, and has no value_size")
        if self.replicated and (self.kind, self.kv_heads) != ("state", 1):
            raise ValueError("replicated is for a state of one shard")

    @classmethod
    def state(cls, layers: int, size: int, shards: int = 1, *, replicated: bool = False) -> "Group":
        """Recurrent state: `size` opaque bytes for each layer, on each of `shards` tensor-parallel ranks.

        A `replicated` state is one shard, which every rank holds.
        """
        shards, size = whole_number("shards", shards), whole_number("size", size)
        return cls(layers, shards, size, "uint8", kind="state", replicated=replicated)

    @property
    def part_sizes(self) -> tuple[int, ...]:
        """A layer's parts, in items of `item_dtype`: K and V, each followed by its scales if it has any."""
        if self.dtype == NVFP4:
            return (self.head_size // 2, self.head_size // _SCALED_TOGETHER) * 2
        return (self.head_size, self.value_size) if self.value_size else (self.head_size,)

    @property
    def item_dtype(self) -> str:
        return "uint8" if self.dtype == NVFP4 else str(self.dtype)

    @property
    def is_paged(self) -> bool:
        """Whether its KV is stored in pages. That of other groups is in checkpoints only."""
        return self.kind not in ("window", "chunk", "state")

    def slots(self, tokens: int) -> int:
        """How many slots are kept after so many tokens."""
        if self.kind == "state":
            return min(tokens, 1)
        if not self.window:
            return tokens // self.tokens_per_slot
        return tokens % self.window if self.kind == "chunk" else min(tokens, self.window)

    @property
    def slot_bytes(self) -> int:
        return self.layers * sum(self.part_sizes) * self.kv_heads * ITEM_BYTES[self.item_dtype]

    @property
    def slices(self) -> int:
        """Its number of slices: one for each layer, part and head."""
        return self.layers * len(self.part_sizes) * self.kv_heads

    @property
    def identity(self) -> tuple[object, ...]:
        more = [(n, v) for n, v in (("window", self.window), ("slot", self.tokens_per_slot)) if v and v != 1]
        return (self.kind, self.layers, self.kv_heads, self.part_sizes, self.dtype, *more)


@dataclass(frozen=True, init=False)
class Layout:
    """A model's layers: `groups`, or the four keywords as shorthand for one group.

    `recurrent` says that the model also has state, such as a recurrence or a sliding window, without which
    it cannot resume. A window, chunk or state group implies it.
    """

    groups: tuple[Group, ...]
    recurrent: bool

    def __init__(
        self,
        layers: int | None = None,
        kv_heads: int | None = None,
        head_size: int | None = None,
        dtype: Any = None,
        recurrent: bool = False,
        *,
        groups: Sequence[Group] | None = None,
    ) -> None:
        if groups is None:
            if layers is None or kv_heads is None or head_size is None or dtype is None:
                raise ValueError("a layout needs layers, kv_heads, head_size and dtype, or groups")
            groups = [Group(layers, kv_heads, head_size, dtype)]
        elif any(value is not None for value in (layers, kv_heads, head_size, dtype)):
            raise ValueError("give either groups or layers, kv_heads, head_size and dtype, not both")
        if not all(isinstance(group, Group) for group in groups):
            raise TypeError("groups must be a list of kvcairn.Group")
        if not groups and not recurrent:
            raise ValueError("a layout with no groups must be recurrent, or there is nothing to store")
        object.__setattr__(self, "groups", tuple(groups))
        object.__setattr__(self, "recurrent", bool(recurrent) or not all(g.is_paged for g in groups))
