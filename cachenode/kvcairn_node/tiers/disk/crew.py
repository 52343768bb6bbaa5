"""Threads that help one other thread. A process can exit while they hang on a disk, unlike an executor's."""

import queue
import threading
from collections.abc import Callable, Sequence

_Job = Callable[[], object]
_Outcomes = queue.SimpleQueue[Exception | None]


def _attempt(job: _Job) -> Exception | None:
    try:
        job()
    except Exception as error:  # noqa: BLE001 (`run` raises it.)
        return error
    return None


class Crew:
    """Runs up to `size` jobs at once. Its threads start when they are first needed."""

    def __init__(self, size: int) -> None:
        self._size, self._helpers = size, 0
        self._jobs: queue.SimpleQueue[tuple[_Job, _Outcomes] | None] = queue.SimpleQueue()

    def run(self, jobs: Sequence[_Job]) -> None:
        """Do all the jobs, and only then raise the first error, so that no write is still in flight."""
        if len(jobs) == 1:
            jobs[0]()
            return
        while self._helpers < min(len(jobs), self._size):
            threading.Thread(target=self._help, name="disk_crew", daemon=True).start()
            self._helpers += 1
        outcomes: _Outcomes = queue.SimpleQueue()
        for job in jobs:
            self._jobs.put((job, outcomes))
        for error in [outcomes.get() for _ in jobs]:
            if error:
                raise error

    def _help(self) -> None:
        for job, outcomes in iter(self._jobs.get, None):
            outcomes.put(_attempt(job))

    def close(self) -> None:
        for _ in range(self._helpers):
            self._jobs.put(None)
