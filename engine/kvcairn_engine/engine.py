"""A model, its cache, and the one thread on which its requests take turns."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import kvcairn
from kvcairn_engine.checkpoints import Checkpoints
from kvcairn_engine.errors import ShuttingDown, Uncacheable
from kvcairn_engine.generation import Generation, Request, Step
from kvcairn_engine.metrics import ClientCollector, Metrics
from kvcairn_engine.model import Model

log = logging.getLogger("kvcairn.engine")

MAX_RUNNING = 8
# The end of a response waits this long for its checkpoint, so that the next turn can go to any engine.
LAST_CAPTURE_SECONDS = 0.1


class Engine:
    def __init__(
        self, model: Model, cache: kvcairn.Cache | None, page_tokens: int = 64, capture_slots: int = 16
    ) -> None:
        self.model = model
        self.metrics = Metrics()
        self.checkpoints: Checkpoints | None = None
        self._thread = ThreadPoolExecutor(1, "model")
        # Such a rope keeps the length on the model, where requests that took turns would share it.
        self._running = asyncio.Semaphore(1 if model.rope_follows_length else MAX_RUNNING)
        self.stop_at = math.inf  # On the monotonic clock, once the server is shutting down.
        self._thread.submit(model.forward, [0, 0], 0, None).result()  # The first pass is slow.
        if cache:
            try:
                arguments = (model, cache, page_tokens, capture_slots, self.metrics)
                self.checkpoints = self._thread.submit(Checkpoints, *arguments).result()
                cache.announce(self.checkpoints.space)
            except Uncacheable as why:
                cache.announce(level="uncached", why=str(why))
                log.warning("serving this model without the cache: %s", why)
            self.metrics.registry.register(ClientCollector(cache))
        self.metrics.caching.set(self.checkpoints is not None)

    def start(self, request: Request) -> Generation:
        return Generation(request, self.model, self.checkpoints, self.metrics)

    @contextlib.asynccontextmanager
    async def running(self, request: Request) -> AsyncIterator[Generation]:
        """Leaving the block before the last step aborts the generation."""
        async with self._running:
            generation = await asyncio.to_thread(self.start, request)
            try:
                yield generation
            finally:
                self._thread.submit(generation.close)
        if generation.last_capture:
            await asyncio.wait([asyncio.wrap_future(generation.last_capture)], timeout=LAST_CAPTURE_SECONDS)

    async def step(self, generation: Generation) -> Step:
        if time.monotonic() > self.stop_at:
            raise ShuttingDown("the engine is shutting down")
        return await asyncio.wrap_future(self._thread.submit(generation.step))

    def close(self) -> None:
        """Finish the captures in hand."""
        self._thread.shutdown()
        if self.checkpoints:
            self.checkpoints.close()
