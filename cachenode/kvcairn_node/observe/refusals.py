"""The limits that a node has met lately. Each is logged once, counted, and shown by `kvcairn doctor`."""

import logging
import time
from collections.abc import Callable

log = logging.getLogger("kvcairn.node")

LATELY_SECONDS = 600.0


class Refusals:
    """The limits for which the node has lately refused clients."""

    def __init__(self, count: Callable[[str], object] = len) -> None:
        self._count = count
        self._last: dict[str, tuple[float, str]] = {}

    def note(self, limit: str, why: str) -> str:
        """Count a refusal, and return `why`."""
        self._count(limit)
        if not self._is_recent(limit):
            log.warning("refusing clients: %s", why)
        self._last[limit] = time.monotonic(), why
        return why

    def lately(self) -> list[str]:
        return [why for limit, (_, why) in list(self._last.items()) if self._is_recent(limit)]

    def _is_recent(self, limit: str) -> bool:
        return limit in self._last and time.monotonic() < self._last[limit][0] + LATELY_SECONDS
