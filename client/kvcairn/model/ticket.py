"""What lets any process take part in a load or a store."""

from typing import Self

import msgspec

from kvcairn.model.space import Space


class LoadFailed(Exception):
    """The hit could not be loaded whole, so recompute it. The first `length` tokens' pages were good."""

    def __init__(self, message: str, length: int = 0) -> None:
        super().__init__(message)
        self.length = length


# Stored tickets have these names.
_ENCODED = {name: f"_{name}" for name in ("space", "key", "checkpoint_bytes", "first", "base")}


class Ticket(msgspec.Struct, frozen=True, rename=_ENCODED):
    """The name of an open hit or write.

    With this, any process can load a hit or add to a write, while that is open. It pickles, too.
    """

    node: str
    incarnation: str
    lease: int
    length: int
    space: bytes
    key: bytes
    checkpoint_bytes: int
    first: int | None = None  # Of a write: the first entry that is needed.
    base: bytes = b""  # Of its space, without the adapter and the salt.

    def check(self, space: Space, for_store: bool, any_variant: bool = False) -> None:
        if self.space != space.digest and not (any_variant and self.base == space.base):
            raise ValueError("this ticket was issued for another space")
        if for_store != (self.first is not None):
            raise ValueError("a hit's ticket is for loads, and a write's for stores")

    def to_bytes(self) -> bytes:
        return msgspec.msgpack.encode(self)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            return msgspec.msgpack.decode(data, type=cls)
        except msgspec.DecodeError as error:
            raise ValueError(f"not a kvcairn ticket: {error}") from error
