"""The engine's side of the cache: restoring a prompt's prefix, and capturing checkpoints."""

import dataclasses
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import kvcairn
from kvcairn_engine.metrics import Metrics
from kvcairn_engine.model import Model
from kvcairn_engine.snapshots import HIDDEN, Snapshot, Snapshots

log = logging.getLogger("kvcairn.engine")

# How long a lookup waits for this engine's own capture of its prefix, which is far cheaper than recomputing.
OWN_CAPTURE_SECONDS = 2.0


class Resume(NamedTuple):
    """Where one request stands with the cache."""

    space: kvcairn.Space
    run: str
    hit: kvcairn.Hit | None  # The hit that it continues.
    fork: int


class Checkpoints:
    """Raises Uncacheable if the model's cache cannot be stored."""

    def __init__(
        self, model: Model, cache: kvcairn.Cache, page_tokens: int, slots: int, metrics: Metrics
    ) -> None:
        self.snapshots = Snapshots(model)
        self.space = kvcairn.Space(
            model.weights, self.snapshots.layout, page_tokens, settings=model.settings()
        )
        self._cache = cache
        self._slots = slots
        self._metrics = metrics
        self._lock = threading.Lock()
        self._capturing: dict[Future[None], tuple[kvcairn.Space, list[int]]] = {}  # One for each slot in use.
        self._sender = ThreadPoolExecutor(1, "capture")

    def restore(self, prompt: list[int], salt: str | None, run: str = "") -> tuple[Resume, Snapshot | None]:
        """The longest usable prefix. This waits on the cache, so keep it off the model's thread."""
        space = self.space if salt is None else dataclasses.replace(self.space, salt=salt)
        with self._lock:
            own = [
                f
                for f, (s, tokens) in self._capturing.items()
                if s == space and prompt[: len(tokens)] == tokens
            ]
        wait(own, OWN_CAPTURE_SECONDS)
        with self._cache.match(space, prompt, request_id=run) as hit:
            resume = Resume(space, run or secrets.token_hex(8), None, hit.fork)
            if not hit.length:
                return resume, None
            try:
                kv, state = hit.load(self.snapshots.empty_kv(hit.length), as_torch=True)
            except kvcairn.LoadFailed as error:
                log.warning("recomputing a prompt: %s", error)
                return resume, None
        if hit.length == len(prompt) and HIDDEN not in state:
            # Whole pages alone give no logits, so the last token runs again.
            return resume, Snapshot(hit.length - 1, kv, state) if hit.length > 1 else None
        return resume._replace(hit=hit), Snapshot(hit.length, kv, state)

    def capture(
        self, place: str, resume: Resume, tokens: list[int], take: Callable[[], Snapshot]
    ) -> Future[None] | None:
        """Store a snapshot of `tokens` in the background, if a slot is free. For the model's thread only."""
        if len(self._capturing) >= self._slots:
            self._metrics.captures.labels(place, "skipped").inc()
            return None
        future = self._sender.submit(self._send, place, resume, tokens, take())
        with self._lock:
            self._capturing[future] = (resume.space, tokens)
        future.add_done_callback(self._free_slot)
        return future

    def _free_slot(self, future: Future[None]) -> None:
        with self._lock:
            del self._capturing[future]

    def _send(self, place: str, resume: Resume, tokens: list[int], snapshot: Snapshot) -> None:
        try:
            stored = self._cache.store(
                resume.space,
                tokens,
                snapshot.kv,
                snapshot.state,
                after=resume.hit,
                run=resume.run,
                copy=False,
            ).result()
        except Exception:
            log.exception("a capture failed")
            stored = 0
        self._metrics.captures.labels(place, "stored" if stored == len(tokens) else "dropped").inc()

    def close(self) -> None:
        self._sender.shutdown()
