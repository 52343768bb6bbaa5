"""A space: everything besides the tokens that decides the cached bytes."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from kvcairn.model import hashing
from kvcairn.model.identity import SpaceInfo, as_text
from kvcairn.model.layout import Layout, whole_number

MAX_PAGE_TOKENS = 1 << 16


@dataclass(frozen=True)
class Space:
    """All that decides the KV of a sequence besides its tokens.

    Sequences share cached bytes only within one space.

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
    base: bytes = field(init=False, repr=False, compare=False)
    info: SpaceInfo = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not isinstance(self.model, str) or not self.model:
            raise ValueError(f"model must name the weights, as in 'org/name@revision', not {self.model!r}")
        if not isinstance(self.layout, Layout):
            raise TypeError(f"layout must be a kvcairn.Layout, not {type(self.layout).__name__}")
        object.__setattr__(self, "page_tokens", whole_number("page_tokens", self.page_tokens))
        if self.page_tokens > MAX_PAGE_TOKENS:
            raise ValueError(f"page_tokens can be at most {MAX_PAGE_TOKENS}, not {self.page_tokens}")
        for group in self.layout.groups:
            if self.page_tokens % group.tokens_per_slot:
                raise ValueError(
                    f"page_tokens must be a multiple of tokens_per_slot, {group.tokens_per_slot}"
                )
        strict = self.layout.recurrent if self.strict is None else bool(self.strict)
        object.__setattr__(self, "strict", strict)
        fields = {
            "model": self.model,
            "groups": [group.identity for group in self.layout.groups],
            "recurrent": self.layout.recurrent,
            "page_tokens": self.page_tokens,
            "adapter": self.adapter,
            "salt": self.salt,
            "draft": self.draft,
            "settings": dict(self.settings),
            "strict": self.strict,
        }
        object.__setattr__(self, "digest", hashing.digest(b"kvcairn space 1" + hashing.encode(fields)))
        base = hashing.encode(fields | {"adapter": None, "salt": None})
        object.__setattr__(self, "base", hashing.digest(base))
        model, recurrent = as_text(self.model), self.layout.recurrent
        info = SpaceInfo(self.digest, model, self.page_tokens, recurrent, strict, fields=_describe(fields))
        object.__setattr__(self, "info", info)


def _describe(fields: dict[str, Any]) -> dict[str, str]:
    """Each field in a few words. The salt, which may be a secret, and long values become digests."""
    settings = sorted(fields["settings"].items(), key=lambda item: str(item[0]))[:32]
    described = {}
    for name, value in [*fields.items(), *((f"settings.{key}", value) for key, value in settings)]:
        words = repr(value)
        if len(words) > 100 or isinstance(value, dict) or (name == "salt" and value is not None):
            words = f"digest {hashing.digest(hashing.encode(value)).hex()[:12]}"
        described[as_text(name)] = words
    return described
