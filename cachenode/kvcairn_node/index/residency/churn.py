"""How fast engines are filling a node."""

import math

_MEMORY_SECONDS = 600.0


class Churn:
    """What engines have lately stored on a node, in multiples of its capacity."""

    def __init__(self) -> None:
        self._sum = self._time = 0.0

    def at(self, now: float) -> float:
        return self._sum * math.exp(-max(0.0, now - self._time) / _MEMORY_SECONDS)

    def add(self, amount: float, now: float) -> None:
        self._sum, self._time = self.at(now) + amount, now
