"""From tokens to keys. Nodes see only the keys."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcairn.model import hashing
from kvcairn.model.identity import MAX_CANDIDATES, MAX_PAGES, SpaceInfo
from kvcairn.model.signals import NO_SIGNALS
from kvcairn.util.latest import remember
from kvcairn.util.tensors import is_torch

TOKEN_BYTES = 4
OPENING_TOKENS = 32

Media: TypeAlias = Sequence[tuple[int, int, str | bytes]]


def _checked(media: Media) -> list[tuple[int, int, bytes]]:
    items = []
    for item in media:
        match item:
            case [int(start), int(end), str(content) | bytes(content)] if 0 <= start < end and content:
                items.append((start, end, content.encode() if isinstance(content, str) else content))
            case _:
                raise ValueError(f"each of media must be (start, end, content hash), not {item!r}")
    return sorted(items)


class Keys:
    """One token sequence in one space."""

    def __init__(self, space: SpaceInfo, tokens: Any, media: Media = ()) -> None:
        ids = np.asarray(tokens.cpu() if is_torch(tokens) else tokens)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu"):
            raise ValueError(f"tokens must be a flat list of integers, not {ids.dtype} of shape {ids.shape}")
        if ids.size and not 0 <= int(np.bitwise_or.reduce(ids)) < 1 << 32:
            raise ValueError(f"token ids must be from 0 to 2**32 - 1; these span {ids.min()} to {ids.max()}")
        self.space = space
        self.length = len(ids)
        self.pages = self.length // space.page_tokens
        if self.pages > MAX_PAGES:
            raise ValueError(f"a sequence can have {MAX_PAGES} pages, not {self.pages}: raise page_tokens")
        self._tokens = ids.astype("<u4", copy=False).tobytes()
        self._media = _checked(media)
        self.prompt_tokens = 0  # Of a store: the length of the lookup that it grew out of, if that is known.
        self.signals = NO_SIGNALS  # Of a store.

    @property
    def tokens(self) -> NDArray[np.uint32]:
        return np.frombuffer(self._tokens, "<u4")

    def _media_in(self, start: int, end: int) -> bytes:
        items = [item for item in self._media if max(start, item[0]) < min(end, item[1])]
        return hashing.encode(items) if items else b""

    @cached_property
    def chain(self) -> list[bytes]:
        """The space's digest, then each whole page's key: `chain[n]` names the first n pages."""
        page, page_bytes = self.space.page_tokens, self.space.page_tokens * TOKEN_BYTES
        plain = min(self.pages, self._media[0][0] // page) if self._media else self.pages
        chain = hashing.page_keys(self.space.digest, self._tokens[: plain * page_bytes], page_bytes)
        for number in range(plain, self.pages):
            tokens = self._tokens[number * page_bytes : (number + 1) * page_bytes]
            media = self._media_in(number * page, (number + 1) * page)
            chain.append(hashing.page_key(chain[-1], tokens + media))
        return chain

    @property
    def generated(self) -> int:
        return max(0, self.length - self.prompt_tokens) if self.prompt_tokens else 0

    @property
    def opening(self) -> bytes:
        return hashing.opening(self._tokens[: OPENING_TOKENS * TOKEN_BYTES])

    def checkpoint(self, length: int) -> bytes:
        pages, tail = divmod(length, self.space.page_tokens)
        tokens = self._tokens[(length - tail) * TOKEN_BYTES : length * TOKEN_BYTES]
        return hashing.checkpoint_key(self.chain[pages], tokens, self._media_in(length - tail, length))

    def checkpoints(self, lengths: Iterable[int]) -> bytes:
        fitting = [length for length in lengths if 0 < length <= self.length]
        return b"".join(map(self.checkpoint, fitting[:MAX_CANDIDATES]))

    def extends(self, other: "Keys", length: int) -> bool:
        """Whether both begin with the same `length` tokens, in the same space."""
        return (
            self.space.digest == other.space.digest
            and self._tokens.startswith(other._tokens[: length * TOKEN_BYTES])  # noqa: SLF001
            and self._media_in(0, length) == other._media_in(0, length)  # noqa: SLF001
        )


class RecentPrompts:
    """The lengths of the latest lookups, each by its last whole page."""

    _KEPT = 4096

    def __init__(self) -> None:
        self._lengths: OrderedDict[bytes, int] = OrderedDict()
        self._lock = threading.Lock()

    def remember(self, keys: Keys) -> None:
        last_page = keys.chain[-1]
        with self._lock:
            remember(self._lengths, last_page, keys.length, self._KEPT)

    def longest_in(self, keys: Keys) -> int:
        return next(filter(None, map(self._lengths.get, keys.chain[:0:-1])), 0)
