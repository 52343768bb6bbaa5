"""Whether the link to a node is so slow that compressing a load would make it faster."""

import time
from collections import deque

# One core codes at least twice this, so it keeps ahead of such a link.
SLOW_BYTES_PER_SECOND = 250e6
LEAST_TIMED_BYTES = 8 << 20  # Less is mostly what the sockets had buffered.
_MEMORY_SECONDS = 60.0  # Then a plain load measures the link again.


class LinkSpeed:
    """The speeds of the latest large batches from one node, plain and compressed."""

    def __init__(self) -> None:
        self._speeds = {kind: deque[tuple[float, float]](maxlen=8) for kind in (False, True)}

    def note(self, size: int, seconds: float, compressed: bool) -> None:
        if size >= LEAST_TIMED_BYTES and seconds > 0:
            self._speeds[compressed].append((time.monotonic(), size / seconds))

    def _best(self, compressed: bool) -> float:
        since = time.monotonic() - _MEMORY_SECONDS
        return max((speed for when, speed in self._speeds[compressed].copy() if when > since), default=0.0)

    @property
    def gains_by_compression(self) -> bool:
        plain, compressed = self._best(False), self._best(True)
        return 0 < plain < SLOW_BYTES_PER_SECOND and not 0 < compressed < plain
