"""The engine's side of the cache: restoring a prompt's prefix, and capturing checkpoints."""

import dataclasses
import logging
import secrets
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import NamedTuple

import kvcairn
from kvcairn.interfaces.engine import take_as_loaded, version_of_hit, version_of_own
from kvcairn.model.keys import Media
from kvcairn.protocol.messages import Source
from kvcairn.util.prefill_rate import PrefillRate
from kvcairn_engine.metrics import EngineMetrics
from kvcairn_engine.model.model import Model
from kvcairn_engine.model.snapshots import HIDDEN, Snapshot, Snapshots, empty_kv
from kvcairn_engine.scheduling.pool import CheckpointPool

log = logging.getLogger("kvcairn.engine")

# How long a lookup waits for this engine's own capture of its prefix, which is far cheaper than recomputing.
OWN_CAPTURE_SECONDS = 2.0


class Resume(NamedTuple):
    """Where one request stands with the cache."""

    space: kvcairn.Space
    run: str
    hit: kvcairn.Hit | None  # The hit that it continues.
    fork: int
    media: Media
    source: Source = "computed"
    session: str | None = None
    finish: str | None = None  # Once it has ended.


class Checkpoints:
    """Restores prefixes from the cache, and stores captures in it."""

    def __init__(
        self,
        model: Model,
        cache: kvcairn.Cache,
        page_tokens: int,
        slots: int,
        metrics: EngineMetrics,
        snapshots: Snapshots,
        draft: kvcairn.Group | None = None,
        pool: CheckpointPool | None = None,
    ) -> None:
        self.snapshots, self.pool, self._drafts = snapshots, pool or CheckpointPool(0), bool(draft)
        groups = [*snapshots.layout.groups, *filter(None, [draft])]
        layout = kvcairn.Layout(groups=groups, recurrent=snapshots.layout.recurrent)
        self.space = kvcairn.Space(
            model.weights,
            layout,
            page_tokens,
            draft=model.weights if draft else None,
            settings=model.settings(),
        )
        self._cache = cache
        self.prefill_rate = PrefillRate()
        self._slots = slots
        self._metrics = metrics
        self._lock = threading.Lock()
        self._capturing: dict[Future[bool], tuple[kvcairn.Space, list[int]]] = {}  # One for each slot in use.
        self._sender = ThreadPoolExecutor(1, "capture")

    def restore(
        self, prompt: list[int], salt: str | None, run: str = "", media: Media = ()
    ) -> tuple[Resume, Snapshot | None]:
        """The longest usable prefix. This waits on the cache, so keep it off the model's thread."""
        space = self.space if salt is None else dataclasses.replace(self.space, salt=salt)
        with self._lock:
            own = [
                f
                for f, (s, tokens) in self._capturing.items()
                if s == space and prompt[: len(tokens)] == tokens
            ]
        wait(own, OWN_CAPTURE_SECONDS)
        with self._cache.match(space, prompt, request_id=run, media=media) as hit:
            snapshot, source = self._fetch(space, hit, len(prompt))
            resume = Resume(space, run or secrets.token_hex(8), None, hit.fork, media, source)
        if snapshot and HIDDEN not in snapshot.state and (hit.length == len(prompt) or self._drafts):
            # Whole pages alone give no logits and no draft, so the last token runs again.
            return resume, snapshot._replace(length=hit.length - 1) if hit.length > 1 else None
        return resume._replace(hit=hit if snapshot else None), snapshot

    def _fetch(self, space: kvcairn.Space, hit: kvcairn.Hit, prompt: int) -> tuple[Snapshot | None, Source]:
        if not hit.length:
            return None, "computed"
        if resident := self.pool.get(version_of_hit(hit)):
            take_as_loaded(hit, resident[1])
            self._metrics.restores.labels("pool").inc()
            return resident[0], "engine" if 2 * hit.length >= prompt else "computed"
        try:
            kv, state = hit.load(empty_kv(space.layout, hit.length), as_torch=True)
        except kvcairn.LoadFailed as error:
            log.warning("recomputing a prompt: %s", error)
            return None, "computed"
        self._metrics.restores.labels("cache").inc()
        return Snapshot(hit.length, kv, state), "cache"

    def report_first_token(self, resume: Resume, seconds: float, restored: int) -> None:
        """Report a request's time to its first token. For the model's thread only."""
        saved = self.prefill_rate.seconds_for(restored) if resume.source == "cache" else 0.0
        self._cache.report_first_token(resume.space, seconds, resume.source, saved)

    def capture(
        self, place: str, resume: Resume, tokens: list[int], take: Callable[[], Snapshot]
    ) -> Future[bool] | None:
        """Store a snapshot of `tokens` in the background, if a slot is free. For the model's thread only."""
        if len(self._capturing) >= self._slots:
            self._metrics.captures.labels(place, "skipped").inc()
            return None
        future = self._sender.submit(self._send, place, resume, tokens, take())
        with self._lock:
            self._capturing[future] = (resume.space, tokens)
        future.add_done_callback(self._free_slot)
        return future

    def _free_slot(self, future: Future[bool]) -> None:
        with self._lock:
            del self._capturing[future]

    def _send(self, place: str, resume: Resume, tokens: list[int], snapshot: Snapshot) -> bool:
        try:
            if snapshot.state and self.pool.budget:
                version, content_hashes = version_of_own(
                    resume.space, tokens, resume.media, snapshot.kv, resume.hit, resume.run
                )
                self.pool.add(version, snapshot, content_hashes)
            stored = self._cache.store(
                resume.space,
                tokens,
                snapshot.kv,
                snapshot.state,
                after=resume.hit,
                run=resume.run,
                copy=False,
                media=resume.media,
                finish=resume.finish,
                session=resume.session,
            ).result()
        except Exception:
            log.exception("a capture failed")
            stored = 0
        self._metrics.captures.labels(place, "stored" if stored == len(tokens) else "dropped").inc()
        return stored == len(tokens)

    def close(self) -> None:
        self._sender.shutdown()
