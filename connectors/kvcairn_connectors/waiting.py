"""How long a scheduler may wait for lookups.

A request whose answer comes later loses a whole step, and its prefill then costs all others one step more.
"""

from concurrent.futures import Future, wait
from time import monotonic
from typing import Any

LOOKUP_SECONDS = 0.01  # For one,
BURST_SECONDS = 0.05  # for many in a row,
SHARE = 0.05  # and of the engine's time in the long run.


class WaitBudget:
    """The time that a scheduler may still spend waiting for lookups."""

    def __init__(self) -> None:
        self._seconds, self._at = BURST_SECONDS, monotonic()
        self._overdue: Future[Any] | None = None

    def wait_for(self, answer: Future[Any]) -> bool:
        """Whether it has come. While one is overdue, the next would be too."""
        started = monotonic()
        self._seconds = min(BURST_SECONDS, self._seconds + (started - self._at) * SHARE)
        if self._seconds >= LOOKUP_SECONDS and not (self._overdue and not self._overdue.done()):
            self._overdue = None if wait([answer], LOOKUP_SECONDS).done else answer
        self._at = monotonic()
        self._seconds -= self._at - started
        return answer.done()
