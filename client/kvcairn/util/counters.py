"""What a client has done, and why it could not."""

import threading
from collections import Counter


class Counters:
    """Named counts that threads may share."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._counts: Counter[str] = Counter()

    def add(self, name: str, amount: int = 1) -> int:
        with self._lock:
            self._counts[name] += amount
            return self._counts[name]

    def snapshot(self) -> Counter[str]:
        with self._lock:
            return self._counts.copy()
