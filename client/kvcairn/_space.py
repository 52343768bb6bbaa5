"""Layouts and spaces: everything besides the tokens that decides the cached bytes."""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, Literal

from kvcairn import _digests
from kvcairn import _protocol as wire
from kvcairn._arrays import ITEM_BYTES, dtype_name

MAX_PAGE_TOKENS = 1 << 16


def _count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, not {value!r}")
    return operator.index(value)


@dataclass(frozen=True)
class Group:
    """Consecutive layers whose KV has one shape and is kept for every token.

    `value_size` is V's size where it differs from K's; 0 means that the layer has one tensor only.
    """

    layers: int
    kv_heads: int
    head_size: int
    dtype: Any
    _: KW_ONLY
    value_size: int | None = None
    kind: Literal["attention", "mla"] = "attention"

    def __post_init__(self) -> None:
        for name in ("layers", "kv_heads", "head_size"):
            object.__setattr__(self, name, _count(name, getattr(self, name)))
        value_size = self.head_size if self.value_size is None else _count("value_size", self.value_size, 0)
        object.__setattr__(self, "value_size", value_size)
        object.__setattr__(self, "dtype", dtype_name(self.dtype))
        if self.kind not in ("attention", "mla"):
            raise ValueError(f"kind must be 'attention' or 'mla', not {self.kind!r}")

    @property
    def _sizes(self) -> tuple[int, ...]:
        return (self.head_size, self.value_size) if self.value_size else (self.head_size,)


@dataclass(frozen=True, init=False)
class Layout:
    """A model's paged layers: `groups`, or the four keywords as shorthand for one group.

    `recurrent` says that the model also has state, such as a recurrence or a sliding window, without which
    it cannot resume.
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
        object.__setattr__(self, "recurrent", bool(recurrent))

    @cached_property
    def _slices(self) -> int:
        """How many slices a page has: one for each layer, K or V, and head."""
        return sum(group.layers * len(group._sizes) * group.kv_heads for group in self.groups)

    @cached_property
    def _token_bytes(self) -> int:
        return sum(g.layers * sum(g._sizes) * g.kv_heads * ITEM_BYTES[g.dtype] for g in self.groups)


@dataclass(frozen=True)
class Space:
    """Sequences share cached bytes only within one space.

    `model` and `adapter` must change whenever the weights do: give a revision or a content digest, never a
    name alone. `strict` keeps computation histories apart; it defaults to `layout.recurrent`.
    """

    model: str
    layout: Layout
    page_tokens: int = 64
    adapter: str | None = None
    salt: str | bytes | None = None
    _: KW_ONLY
    draft: str | None = None
    settings: Mapping[str, Any] = field(default_factory=dict, compare=False)
    strict: bool | None = None
    digest: bytes = field(init=False, repr=False)
    _info: wire.SpaceInfo = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise ValueError(f"model must name the weights, as in 'org/name@revision', not {self.model!r}")
        if not isinstance(self.layout, Layout):
            raise TypeError(f"layout must be a kvcairn.Layout, not {type(self.layout).__name__}")
        object.__setattr__(self, "page_tokens", _count("page_tokens", self.page_tokens))
        if self.page_tokens > MAX_PAGE_TOKENS:
            raise ValueError(f"page_tokens can be at most {MAX_PAGE_TOKENS}, not {self.page_tokens}")
        object.__setattr__(
            self, "strict", self.layout.recurrent if self.strict is None else bool(self.strict)
        )
        fields = {
            "model": self.model,
            "groups": [(g.kind, g.layers, g.kv_heads, g._sizes, g.dtype) for g in self.layout.groups],
            "recurrent": self.layout.recurrent,
            "page_tokens": self.page_tokens,
            "adapter": self.adapter,
            "salt": self.salt,
            "draft": self.draft,
            "settings": dict(self.settings),
            "strict": self.strict,
        }
        object.__setattr__(self, "digest", _digests.digest(b"kvcairn space 1" + _digests.encode(fields)))
        info = wire.SpaceInfo(
            self.digest,
            wire.text(self.model),
            self.page_tokens,
            self.layout.recurrent,
            bool(self.strict),
            fields=_describe(fields),
        )
        object.__setattr__(self, "_info", info)


def _describe(fields: dict[str, Any]) -> dict[str, str]:
    """Each field in a few words. The salt, which may be a secret, and long values become digests."""
    settings = sorted(fields["settings"].items(), key=lambda item: str(item[0]))[:32]
    described = {}
    for name, value in [*fields.items(), *((f"settings.{key}", value) for key, value in settings)]:
        words = repr(value)
        if len(words) > 100 or isinstance(value, dict) or (name == "salt" and value is not None):
            words = f"digest {_digests.digest(_digests.encode(value)).hex()[:12]}"
        described[wire.text(name)] = words
    return described
