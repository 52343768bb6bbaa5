"""Tasks as LMCache wants them: an id at once, and later a result, announced on a file descriptor."""

import itertools
import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

log = logging.getLogger("kvcairn")

MAX_PENDING = 256

T = TypeVar("T")
Work = Callable[[slice], list[bool]]


class Tasks(Generic[T]):
    """One kind of task. Each ends with a result, whatever goes wrong: LMCache would wait for ever.

    A task is worked through in steps of `step` objects, and none begins later than `seconds` after it came.
    """

    def __init__(self, name: str, threads: int, step: int, seconds: float) -> None:
        self.fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._name = name
        self._step = step
        self._seconds = seconds
        self._threads = ThreadPoolExecutor(threads, f"kvcairn-{name}")
        self._lock = threading.Lock()
        self._ids = itertools.count()
        self._pending = 0
        self._results: dict[int, T] = {}
        self._counts = Counter[str]()

    def submit(self, objects: int, work: Work, result: Callable[[list[bool]], T]) -> int:
        """Queue a task.

        `work` says for which of some objects it succeeded, and `result` puts that in LMCache's terms.
        """
        deadline = time.monotonic() + self._seconds
        with self._lock:
            task, admitted = next(self._ids), self._pending < MAX_PENDING
            self._pending += 1

        def finish(done: list[bool]) -> None:
            self._finish(task, result(done + [False] * (objects - len(done))), objects, sum(done))

        if admitted:
            self._threads.submit(lambda: finish(self._run(objects, work, deadline)))
        else:
            self._note_drop("queue_full")
            finish([])
        return task

    def take(self, task: int) -> T | None:
        with self._lock:
            return self._results.pop(task, None)

    def take_all(self) -> dict[int, T]:
        with self._lock:
            results, self._results = self._results, {}
        return results

    def status(self) -> dict[str, int]:
        with self._lock:
            return {"pending": self._pending, "asked": 0, "done": 0, **self._counts}

    def close(self) -> None:
        """Waits for the tasks, since LMCache frees their memory next."""
        self._threads.shutdown()
        fd, self.fd = self.fd, -1
        if fd >= 0:
            os.close(fd)

    def _run(self, objects: int, work: Work, deadline: float) -> list[bool]:
        done: list[bool] = []
        try:
            for first in range(0, objects, self._step):
                if time.monotonic() > deadline:
                    self._note_drop("late")
                    break
                done += work(slice(first, first + self._step))
        except Exception as error:  # noqa: BLE001
            self._note_drop("error", error)
        return done

    def _finish(self, task: int, result: T, asked: int, done: int) -> None:
        with self._lock:
            self._results[task] = result
            self._pending -= 1
            self._counts.update(asked=asked, done=done)
        os.eventfd_write(self.fd, 1)

    def _note_drop(self, why: str, error: Exception | None = None) -> None:
        with self._lock:
            self._counts[f"dropped_{why}"] += 1
            first = self._counts[f"dropped_{why}"] == 1
        if first:
            log.warning(
                "an LMCache %s was dropped (%s); /status counts the rest", self._name, why, exc_info=error
            )
