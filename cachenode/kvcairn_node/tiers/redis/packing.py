"""Compressing the chunks of plain objects, where the link to Redis is slower than decoding them.

Pages are never compressed: each rank reads only its own slices of them, and would have to fetch all.
"""

from collections import deque

from kvcairn.protocol import compression

# Decoding takes a third of a nanosecond a byte and spares a third of them, so it pays below 1 GB/s.
SLOW_BYTES_PER_SECOND = 0.5e9
_LEAST_SAMPLE_BYTES = 1 << 20  # The time of a smaller one is mostly its round trip.


class ChunkPacker:
    """Learns the link's speed from what crosses it, and compresses while that is low."""

    def __init__(self, is_allowed: bool) -> None:
        self._is_allowed = is_allowed
        self._speeds: deque[float] = deque(maxlen=16)

    def note_transfer(self, size: int, seconds: float) -> None:
        if size >= _LEAST_SAMPLE_BYTES:
            self._speeds.append(size / max(seconds, 1e-9))

    def packed(self, chunk: memoryview) -> bytes | memoryview:
        """The best recent speed counts, so that a busy moment is not taken for a slow link."""
        is_slow = max(self._speeds.copy(), default=SLOW_BYTES_PER_SECOND) < SLOW_BYTES_PER_SECOND
        is_worth_it = self._is_allowed and is_slow and compression.is_available()
        return (is_worth_it and compression.compress(chunk)) or chunk


def unpack_into(value: bytes, chunk: memoryview) -> None:
    """A value that is shorter than its chunk is compressed. Raises DamagedBlock."""
    if len(value) == len(chunk):
        chunk[:] = value
    else:
        compression.decompress_into(value, chunk)
