"""A model, its cache, and the one thread on which the scheduler runs its requests."""

import asyncio
import contextlib
import logging
import math
import queue
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import kvcairn
from kvcairn_engine.errors import SHUTTING_DOWN, ModelError, ShuttingDown, Uncacheable
from kvcairn_engine.metrics import ClientCollector, EngineMetrics
from kvcairn_engine.model.batches import can_batch
from kvcairn_engine.model.drafts import Drafter
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.snapshots import Snapshots
from kvcairn_engine.roles import Role
from kvcairn_engine.scheduling.checkpoints import Checkpoints
from kvcairn_engine.scheduling.generation import Generation, News, Request, TokenStep
from kvcairn_engine.scheduling.pool import CheckpointPool, default_budget
from kvcairn_engine.scheduling.scheduler import Scheduler

log = logging.getLogger("kvcairn.engine")

# The end of a response waits this long for its checkpoint, so that the next turn can go to any engine.
LAST_CAPTURE_SECONDS = 0.1
HAND_OVER_SECONDS = 30.0
_WHOLE_WARM_UP_TOKENS = 1024


@dataclass(frozen=True)
class Options:
    """An engine's settings."""

    role: Role = Role.COMBINED
    page_tokens: int = 64
    chunk_tokens: int = 512  # A multiple of the page, or 0.
    draft_tokens: int = 0
    max_running: int = 16
    pool_bytes: int | None = None
    capture_slots: int = 16  # Checkpoints that may be on their way to the cache at once.


class Engine:
    """A model with its cache, and the thread that runs its requests."""

    def __init__(self, model: Model, cache: kvcairn.Cache | None, options: Options | None = None) -> None:
        self.model, self.options, self.metrics = model, options or Options(), EngineMetrics()
        self.checkpoints: Checkpoints | None = None
        self.stop_at = math.inf  # On the monotonic clock, once the server is shutting down.
        # Such a rope keeps the length on the model, where requests that took turns would share it.
        most = 1 if model.rope_follows_length else self.options.max_running
        self._room = asyncio.Semaphore(most)
        self._restorers = ThreadPoolExecutor(most, "restore")
        # Each generation with whether it is to run; None ends the thread.
        self._inbox: queue.SimpleQueue[tuple[Generation, bool] | None] = queue.SimpleQueue()
        self._thread = ThreadPoolExecutor(1, "model")
        self._thread.submit(self._prepare, cache).result()
        self._started = threading.Lock()

    def _prepare(self, cache: kvcairn.Cache | None) -> None:
        model, options, snapshots = self.model, self.options, None
        try:
            snapshots = Snapshots(model)
        except Uncacheable as why:
            if options.role != Role.COMBINED or options.draft_tokens:
                raise ModelError(f"this model can have no role and no drafts: {why}") from why
            if cache:
                cache.announce(level="uncached", why=str(why))
            log.warning("serving this model with no chunks, no batches and without the cache: %s", why)
        self._drafter = Drafter(model, options.draft_tokens) if options.draft_tokens else None
        chunk, batching = options.chunk_tokens if snapshots else 0, bool(snapshots and can_batch(model))
        if snapshots and not batching:
            log.warning("decoding one request at a time: this model's code gives other logits in a batch")
        recurrent = bool(snapshots and snapshots.layout.recurrent)
        self.scheduler = Scheduler(
            model, self.metrics, options.role, chunk, options.page_tokens, recurrent, batching, self._drafter
        )
        self._warm_up(chunk)
        if cache and snapshots:
            pool = CheckpointPool(
                default_budget(model.module.device) if options.pool_bytes is None else options.pool_bytes
            )
            # A hand-over must find a slot, whatever else the running requests have on its way.
            slots = options.capture_slots + 4 * options.max_running * (options.role == Role.PREFILL)
            draft = self._drafter.group if self._drafter else None
            self.checkpoints = Checkpoints(
                model, cache, options.page_tokens, slots, self.metrics, snapshots, draft, pool
            )
            cache.announce(self.checkpoints.space)
        if cache:
            self.metrics.registry.register(ClientCollector(cache))
        self.metrics.caching.set(self.checkpoints is not None)

    def _warm_up(self, chunk: int) -> None:
        """Run the first pass, which is slow.

        It is as large as a request's, so the pool's budget leaves that room.
        """
        length = min(chunk or _WHOLE_WARM_UP_TOKENS, self.model.context or 1 << 30)
        self.model.forward([0] * (2 if self.model.rope_follows_length else length), 0, None)

    def start(self, request: Request, tell: Callable[[News], None]) -> Generation:
        """Make a request's generation, which waits for the cache."""
        return Generation(request, self.model, self.checkpoints, self._drafter, self.metrics, tell)

    def _serve(self) -> None:
        running: list[Generation] = []
        while True:
            # It blocks only with nothing to do, and a request wakes it at once.
            while not (running and self._inbox.empty()):
                if (message := self._inbox.get()) is None:
                    for generation in running:
                        self.scheduler.abort(generation)
                    return
                generation, runs = message
                if runs:
                    running.append(generation)
                else:
                    self.scheduler.abort(generation)
                    running = [other for other in running if other is not generation]
                self.metrics.running.set(len(running))
            if time.monotonic() > self.stop_at:
                for generation in running:
                    self.scheduler.abort(generation, ShuttingDown(SHUTTING_DOWN))
            else:
                self.scheduler.step(running)
            running = [generation for generation in running if not generation.closed]
            self.metrics.running.set(len(running))

    @contextlib.asynccontextmanager
    async def running(self, request: Request) -> AsyncIterator[tuple[Generation, asyncio.Queue[News]]]:
        """Run a request. Leaving the block before the generation's end aborts it."""
        if self._started.acquire(blocking=False):
            self._thread.submit(self._serve)
        loop, news = asyncio.get_running_loop(), asyncio.Queue[News]()

        def arrive(item: News) -> None:
            news.put_nowait(item)
            if not isinstance(item, TokenStep):  # Its room is free, however slowly its client reads.
                self._room.release()

        def tell(item: News) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(arrive, item)

        await self._room.acquire()
        try:
            generation = await loop.run_in_executor(self._restorers, self.start, request, tell)
        except BaseException:
            self._room.release()
            raise
        self._inbox.put((generation, True))
        try:
            yield generation, news
        finally:
            self._inbox.put((generation, False))
        if generation.last_capture:
            seconds = HAND_OVER_SECONDS if self.options.role == Role.PREFILL else LAST_CAPTURE_SECONDS
            await asyncio.wait([asyncio.wrap_future(generation.last_capture)], timeout=seconds)

    def close(self) -> None:
        """Finish the captures in hand."""
        self._inbox.put(None)
        self._thread.shutdown()
        self._restorers.shutdown()
        if self.checkpoints:
            self.checkpoints.close()
