"""The threads that move a rank's transfers in one direction."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from kvcairn.memory.shard import BlockIds
from kvcairn.model.ticket import LoadFailed, Ticket
from kvcairn.protocol import messages as wire
from kvcairn.transfer.transports.base import Worker
from kvcairn.util.threads import submit
from kvcairn_kernels import cuda

log = logging.getLogger("kvcairn")

MAX_TRANSFERS = 1024
# Past this, a batch's first request would wait longer for the others than a request of its own takes.
_BATCH_BYTES = 128 << 20


@dataclass(eq=False)
class Job:
    """One load or store of a rank, waiting or under way."""

    ticket: Ticket
    tables: BlockIds
    passes: dict[tuple[int, ...], Future[None]]  # By their layers.
    size: int  # Of its entries, whole.
    ready: cuda.Event | None = None  # After this, the engine has left the blocks to us.
    alone: bool = False

    @property
    def is_over(self) -> bool:
        return all(future.done() for future in self.passes.values())

    def end(self, error: Exception | None = None) -> None:
        for future in [future for future in self.passes.values() if not future.done()]:
            future.set_exception(error) if error else future.set_result(None)


class WorkerPool:
    """The threads that run a rank's jobs in one direction.

    Small jobs for the same node are given to `run` as one batch. If it raises, they all `fail`.

    Those that it returns are given again one by one, so that they are spread over the threads.
    """

    def __init__(
        self,
        name: str,
        workers: list[Worker],
        run: Callable[[list[Job], Worker], list[Job]],
        fail: Callable[[Job, object], None],
    ) -> None:
        self._spare, self._run, self._fail = workers, run, fail
        self._threads = ThreadPoolExecutor(len(workers), f"kvcairn-{name}")
        self._lock, self._waiting = threading.Lock(), deque[Job]()

    def add(self, job: Job) -> None:
        with self._lock:
            if has_room := len(self._waiting) < MAX_TRANSFERS:
                self._waiting.append(job)
        if has_room:
            submit(self._threads, self._work)
        else:
            self._fail(job, f"{MAX_TRANSFERS} transfers are waiting already")

    def _work(self) -> None:
        with self._lock:
            if not (self._waiting and self._spare):
                return
            worker = self._spare.pop()
        while jobs := self._next(worker):
            try:
                if jobs[0].ready:
                    jobs[0].ready.wait()
                if not jobs[0].alone:
                    self._fill_batch(jobs)
                self._put_back(self._run(jobs, worker))
            except Exception as error:  # Whatever it was, the engine must get its blocks back.
                if not isinstance(error, OSError | LoadFailed):
                    log.exception("a transfer failed")
                for job in jobs:
                    self._fail(job, error)

    def _put_back(self, jobs: list[Job]) -> None:
        with self._lock:
            for job in reversed(jobs):
                job.alone = True
                self._waiting.appendleft(job)
        if jobs:
            submit(self._threads, self._work)

    def _next(self, worker: Worker) -> list[Job]:
        with self._lock:
            if self._waiting:
                return [self._waiting.popleft()]
            self._spare.append(worker)
            return []

    def _fill_batch(self, jobs: list[Job]) -> None:
        size, node = jobs[0].size, jobs[0].ticket.incarnation
        with self._lock:
            for job in list(itertools.islice(self._waiting, wire.MAX_TOGETHER - 1)):
                if job.alone or job.ticket.incarnation != node:
                    continue
                if (size := size + job.size) > _BATCH_BYTES or (job.ready and not job.ready.has_happened()):
                    return
                self._waiting.remove(job)
                jobs.append(job)

    def close(self) -> None:
        self._threads.shutdown()
