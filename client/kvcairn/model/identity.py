"""What nodes know of stored KV: which space it is in, and who computed it."""

from typing import Annotated, TypeAlias

import msgspec

MAX_PAGES = 1 << 18
MAX_CANDIDATES = 512
ORIGIN_TEXT_BYTES = 64
MAX_TEXT = 256
MAX_ORDER = 1 << 62
Digest: TypeAlias = Annotated[bytes, msgspec.Meta(min_length=16, max_length=16)]
# Of a purge or a delete among all others. An entry has that of the latest which came before it.
Order: TypeAlias = Annotated[int, msgspec.Meta(ge=0, le=MAX_ORDER)]
Text: TypeAlias = Annotated[str, msgspec.Meta(max_length=MAX_TEXT)]
Label: TypeAlias = Annotated[str, msgspec.Meta(max_length=ORIGIN_TEXT_BYTES)]


def as_label(value: str) -> str:
    """As much of `value` as an origin keeps."""
    return value.encode(errors="replace")[:ORIGIN_TEXT_BYTES].decode(errors="ignore")


def as_text(value: str) -> str:
    return value[:MAX_TEXT].encode(errors="replace").decode()


class Origin(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """Who computed some tokens, and when (seconds since the epoch).

    A new one has `born`, its engine's monotonic clock. The node that takes it gives it an `order` instead.
    """

    run: Label
    engine: Label
    pod: Label
    time: float
    order: Order = 0
    born: float = 0.0


class SpaceInfo(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a node knows of a space: enough to derive its keys, purge it, and say how another differs."""

    digest: Digest
    model: Text
    page_tokens: Annotated[int, msgspec.Meta(ge=1, le=1 << 16)]
    recurrent: bool = False
    strict: bool = False
    objects: bool = False  # Its entries are plain objects, each the one page of its sequence.
    fields: Annotated[dict[Text, Text], msgspec.Meta(max_length=64)] = {}

    def is_of(self, wanted_model: str) -> bool:
        return names_model(wanted_model, self.model)


def without_revision(model: str) -> str:
    return model.rpartition("@")[0] or model


def names_model(name: str, model: str) -> bool:
    """Whether `name` selects this model.

    A name without a revision stands for all revisions, and an empty one for all models.
    """
    return name in ("", model, without_revision(model))
