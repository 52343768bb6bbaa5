"""A bounded memory of what has left and of what was stored where, for explaining misses."""

import struct
from collections import OrderedDict

from kvcairn.model.identity import SpaceInfo
from kvcairn.protocol.admin_messages import Loss
from kvcairn.util.latest import remember

MAX_LOSSES = 1 << 17
MAX_OPENINGS = 1 << 14
_PER_KEY = 8
# A key's hash, which is salted and so not a client's to choose; a cause's number; a time.
_HASH, _LOSS = struct.Struct("=q"), struct.Struct("=qBd")
_BUCKETS = MAX_LOSSES // 64
_BUCKET_BYTES = 64 * _LOSS.size


class LossLog:
    """Which keys have lately left the node and why, and in which spaces prompts were stored."""

    def __init__(self) -> None:
        # Each bucket has its newest loss first. As objects in a dictionary they take ten times the memory.
        self._losses = bytearray(_BUCKETS * _BUCKET_BYTES)
        self._causes: dict[str, int] = {}
        self._lost_lengths: OrderedDict[bytes, tuple[int, ...]] = OrderedDict()
        self._openings: OrderedDict[bytes, tuple[SpaceInfo, ...]] = OrderedDict()

    def lost(self, key: bytes, cause: str, now: float) -> None:
        table = self._losses
        start, at = self._find(key)
        dropped = start + _BUCKET_BYTES - _LOSS.size if at is None else at
        table[start + _LOSS.size : dropped + _LOSS.size] = table[start:dropped]
        _LOSS.pack_into(table, start, hash(key), self._causes.setdefault(cause, len(self._causes)), now)

    def outranked(self, key: bytes, now: float) -> None:
        """Note a key that got no room. An earlier eviction keeps its time, to explain the misses since."""
        last = self._last_loss(key)
        self.lost(key, "evicted", last.time if last and last.cause == "evicted" else now)

    def lost_checkpoint(self, page_key: bytes, length: int) -> None:
        others = [other for other in self._lost_lengths.get(page_key, ()) if other != length]
        remember(self._lost_lengths, page_key, (length, *others)[:_PER_KEY], MAX_OPENINGS)

    def lost_lengths(self, page_keys: list[bytes]) -> list[int]:
        known = filter(None, map(self._lost_lengths.get, page_keys))
        return [length for lengths in known for length in lengths]

    def losses(self, keys: list[bytes], before: float) -> list[Loss]:
        return [loss for key in keys if (loss := self._last_loss(key)) and loss.time <= before]

    def _find(self, key: bytes) -> tuple[int, int | None]:
        """Where its bucket starts, and where its loss is, if it has one."""
        start = hash(key) % _BUCKETS * _BUCKET_BYTES
        at = self._losses.find(_HASH.pack(hash(key)), start, start + _BUCKET_BYTES)
        return start, (None if at < 0 or at % _LOSS.size else at)

    def _last_loss(self, key: bytes) -> Loss | None:
        _, at = self._find(key)
        if at is None:
            return None
        _, cause, time = _LOSS.unpack_from(self._losses, at)
        return Loss(list(self._causes)[cause], time)

    def stored(self, opening: bytes, space: SpaceInfo) -> None:
        others = [other for other in self.spaces(opening) if other.digest != space.digest]
        remember(self._openings, opening, (space, *others)[:_PER_KEY], MAX_OPENINGS)

    def spaces(self, opening: bytes) -> tuple[SpaceInfo, ...]:
        return self._openings.get(opening, ())
