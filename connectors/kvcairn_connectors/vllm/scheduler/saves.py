"""Saves under way. Each pins its blocks in vLLM's pool, so its request may end or be preempted meanwhile."""

import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvcairn
from kvcairn.model.keys import Media
from kvcairn_connectors.gates import log
from kvcairn_connectors.vllm.internals.pool import VllmBlockPool
from kvcairn_connectors.vllm.internals.requests import finish_of, hints_of
from kvcairn_connectors.vllm.internals.tables import BlockTables
from kvcairn_connectors.vllm.messages import Blocks, Rollback, WorkerJob

# Past this part of vLLM's pool, a slow cache loses saves rather than the engine its memory.
_POOL_SHARE = 0.25
# A request that needs blocks waits this long for saves to free some, before another is preempted.
_PATIENCE_SECONDS = 0.5
_DISK_SECONDS = 5.0  # How long a node may keep a store waiting for its disk.


class Tokens:
    """A request's, with the media that some of them stand for."""

    def __init__(self, request: Any) -> None:
        self._request = request
        self.media: Media = ()

    def first(self, length: int) -> NDArray[np.uint32]:
        parts = self._request.prompt_token_ids, self._request.output_token_ids[:]
        return np.concatenate([np.array(part, np.uint32) for part in parts])[:length]


@dataclass(eq=False)
class _Save:
    """One save under way."""

    length: int
    checkpoint: bool
    blocks: Blocks
    rollback: Rollback | None
    pinned: list[int] = field(default_factory=list)
    made: float = field(default_factory=time.monotonic)
    write: kvcairn.Write | None = None
    deadline: float = math.inf  # For its ticket, and then for its end once every rank is done.
    ranks_left: int | None = None  # Once it has been handed to them.


@dataclass(eq=False)
class Run:
    """One computation of a request, from its admission to its end or preemption."""

    request: Any
    tokens: Tokens
    space: kvcairn.Space
    loaded: kvcairn.Hit | None  # What it goes on from.
    paged: int  # Tokens whose pages the cache has, or is getting.
    reach: int  # Where it can be resumed from the cache, once its saves are done.
    is_awaited: bool  # By the engine that it is handed over to.
    is_sound: Callable[[], bool | None]  # Whether its KV is what its space says. None until that is known.
    earlier: tuple[int, kvcairn.Write] | None = None
    # One at a time, or each would send the pages of the one before again.
    saves: deque[_Save] = field(default_factory=deque)


class Saves:
    """The saves under way."""

    def __init__(
        self,
        cache: kvcairn.Cache,
        pool: VllmBlockPool,
        tables: BlockTables,
        ranks: int,
        seconds: float,
        counts: Counter[str],
        on_stored: Callable[[Run, int], None],
    ) -> None:
        self._cache, self._pool, self._tables, self._ranks = cache, pool, tables, ranks
        self._seconds, self._counts, self._on_stored = seconds, counts, on_stored
        self._runs: dict[Run, None] = {}
        self._sending: dict[int, _Save] = {}
        self._numbers = itertools.count()

    def __bool__(self) -> bool:
        return bool(self._runs or self._sending)

    def will_free_soon(self) -> bool:
        since = time.monotonic() - _PATIENCE_SECONDS
        return any(save.pinned and save.made > since for run in self._runs for save in run.saves)

    def add(
        self,
        run: Run,
        length: int,
        checkpoint: bool,
        states: dict[int, int] | None = None,
        rollback: Rollback | None = None,
    ) -> bool:
        """Queue a save of tokens that are computed by the end of this step.

        Returns False if their blocks are gone.
        """
        page = run.space.page_tokens
        length -= 0 if checkpoint else length % page
        # The node may have declined what was offered while the request ran.
        offers_again = run.request.is_finished() and not run.space.layout.recurrent
        if length <= (0 if checkpoint or offers_again else run.paged):
            return True
        if (blocks := self._tables.at(run.request, length, checkpoint, states)) is None:
            return False
        run.saves.append(save := _Save(length, checkpoint, blocks, rollback))
        self._pin(save, blocks)
        run.paged = max(run.paged, length - length % page)
        if checkpoint or not run.space.layout.recurrent:
            run.reach = max(run.reach, length)
        self._runs[run] = None
        if run.is_awaited and len(run.saves) == 1:
            self._open(run, save)
        return True

    def _pin(self, save: _Save, blocks: Blocks) -> None:
        if blocks and save.rollback:
            blocks = [*blocks, list(save.rollback.blocks.values())]
        before, save.pinned = save.pinned, [number for ids in blocks for number in ids if number >= 0]
        self._pool.pin(save.pinned)
        self._pool.unpin(before)

    def _open(self, run: Run, save: _Save) -> None:
        after: kvcairn.Hit | kvcairn.Write | None = None
        if run.earlier and run.earlier[0] <= save.length:
            after = run.earlier[1]
        elif run.loaded and run.loaded.length <= save.length:
            after = run.loaded
        save.deadline = time.monotonic() + self._seconds
        try:
            # One that is handed over has only paused, and goes on in the other engine.
            finish = finish_of(run.request) if save is run.saves[-1] and not run.is_awaited else ""
            hints = hints_of(run.request)
            for session in hints.ended if finish else ():
                self._cache.end_session(session)
            save.write = self._cache.prepare(
                run.space,
                run.tokens.first(save.length),
                after=after,
                checkpoint=save.checkpoint,
                run=run.request.request_id,
                media=run.tokens.media,
                finish=finish,
                session=hints.session,
                keep_seconds=hints.keep_seconds if finish else None,
                running=not (finish or run.is_awaited or save.checkpoint),
            )
        except Exception:  # noqa: BLE001 - vLLM ends at any error from a connector.
            log.exception("kvcairn cannot save a request")
            self._drop(run, "failed")

    def advance(self) -> dict[int, WorkerJob]:
        """The saves that the ranks are to start now."""
        jobs: dict[int, WorkerJob] = {}
        for run in list(self._runs):
            save = run.saves[0]
            if not save.write:  # No sooner, or it would take the GIL from the step that gives a first token.
                self._open(run, save)
            elif save.write.stored.done():
                self._finish(run, save, save.write)
            elif save.ranks_left:
                continue
            elif (is_sound := run.is_sound()) is False:
                self._drop(run, "reset")
            elif save.ranks_left == 0 or not (is_sound and save.write.ticket.done()):
                if time.monotonic() > save.deadline:
                    self._drop(run, "timeout")
            elif ticket := save.write.ticket.result():
                # A page's first slots may lie in a block that began in the page before.
                self._pin(
                    save,
                    self._tables.beyond(save.blocks, (ticket.first or 0) * run.space.page_tokens, False),
                )
                if sum(len(other.pinned) for other in self._sending.values()) > _POOL_SHARE * len(self._pool):
                    self._drop(run, "busy")
                    continue
                save.ranks_left, number = self._ranks, next(self._numbers)
                self._sending[number], jobs[number] = save, WorkerJob(ticket, save.blocks, save.rollback)
        return jobs

    def _finish(self, run: Run, save: _Save, write: kvcairn.Write) -> None:
        run.saves.popleft()
        self._release(save)
        stored = write.stored.result()
        result = "outranked" if write.is_outranked else "stored" if stored else "failed"
        self._counts[f"saves:{result}"] += 1
        if stored:
            run.earlier = save.length, write
            if save.checkpoint or not run.space.layout.recurrent:
                self._on_stored(run, stored)
        if run.saves:
            self._open(run, run.saves[0])
        else:
            del self._runs[run]

    def _release(self, save: _Save) -> None:
        if not save.ranks_left:  # Or a rank may still be reading them.
            self._pin(save, [])

    def _drop(self, run: Run, why: str) -> None:
        del self._runs[run]
        while run.saves:
            save = run.saves.pop()
            if save.write:
                save.write.cancel()
            self._release(save)
            self._counts[f"saves:{why}"] += 1

    def drop_all(self) -> None:
        for run in list(self._runs):
            self._drop(run, "reset")

    def note_sent(self, ranks_done: Counter[int]) -> None:
        for number, ranks in ranks_done.items():
            save = self._sending[number]
            save.ranks_left = (save.ranks_left or 0) - ranks
            if not save.ranks_left:
                # A part may never have reached the node, and the run's later saves hold blocks meanwhile.
                save.deadline = time.monotonic() + self._seconds + _DISK_SECONDS
                self._release(self._sending.pop(number))
