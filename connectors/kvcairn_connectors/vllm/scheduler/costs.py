"""Whether a load would be slower than computing its tokens, going by the latest of both."""

import statistics
import time
from collections import deque

_SAMPLES, _ENOUGH = 8, 3
# With no new loads the old ones are forgotten, so the cache gets another chance.
_MEMORY_SECONDS = 30.0
# A load as short as this costs a busy engine less than any prefill, which holds up its other requests.
_HARMLESS_SECONDS = 0.05


class Costs:
    """The engine's recent speeds of loading and of prefill."""

    def __init__(self) -> None:
        self._loads: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)  # When, and seconds for each byte.
        self._prefills: deque[float] = deque(maxlen=_SAMPLES)  # Seconds for each token.

    def note_load(self, size: int, seconds: float) -> None:
        self._loads.append((time.monotonic(), seconds / max(1, size)))

    def note_prefill(self, tokens: int, seconds: float) -> None:
        self._prefills.append(seconds / max(1, tokens))

    def load_is_slower(self, size: int, tokens: int) -> bool:
        since = time.monotonic() - _MEMORY_SECONDS
        loads = [pace for when, pace in self._loads if when > since]
        if len(loads) < _ENOUGH or not self._prefills:
            return False
        # The best load, since the small ones are mostly round trips.
        return size * min(loads) > max(_HARMLESS_SECONDS, tokens * statistics.median(self._prefills))
