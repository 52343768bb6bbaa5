"""Tells routers, in KV events, which of this engine's saves the cache can resume, and how near they are."""

from collections import defaultdict
from typing import Any

import kvcairn
from kvcairn.interfaces.engine import Whereabouts
from kvcairn_connectors.vllm.internals.events import HashedBlocks, Publisher


def medium_of(where: Whereabouts) -> str:
    """The name that llm-d's router has for a medium of about this speed."""
    if where.is_on_this_host and where.tier in ("device", "host"):
        return "CPU"
    return "OBJECT_STORE" if where.tier == "s3" else "SHARED_STORAGE"


class _Medium:
    """The blocks that are announced in one medium.

    Routers count events, so a block that several sequences share must be stored once and removed once. Its
    count is of the blocks that follow it and the sequences that end at it, so no prefix is walked twice.
    """

    def __init__(self) -> None:
        self._counts: dict[bytes, int] = {}

    def hold(self, blocks: HashedBlocks, end: int) -> int:
        """Returns the first block that is new."""
        for at in reversed(range(end)):
            self._counts[blocks.hashes[at]] = count = self._counts.get(blocks.hashes[at], 0) + 1
            if count > 1:
                return at + 1
        return 0

    def release(self, blocks: HashedBlocks, end: int) -> int:
        """Returns the first block that is gone."""
        for at in reversed(range(end)):
            if count := self._counts.pop(blocks.hashes[at]) - 1:
                self._counts[blocks.hashes[at]] = count
                return at + 1
        return 0


class Announcer:
    """Turns what a watch sees into events."""

    def __init__(self, config: Any, cache: kvcairn.Cache, block: int) -> None:
        self._block = block
        self._media: dict[str, _Medium] = defaultdict(_Medium)
        self._announced: dict[HashedBlocks, Whereabouts] = {}
        self._publisher = Publisher(config, self._start_again)
        self.watch = cache.watch(self._on_change)

    def add(self, request: Any, write: kvcairn.Write) -> None:
        self.watch.add(write.keys, HashedBlocks(request, write.keys, self._block))

    def _on_change(self, blocks: HashedBlocks, before: Whereabouts, now: Whereabouts) -> None:
        with self._publisher.lock:
            # Stored comes first: a router forgets a hash that is in no medium, and drops what follows it.
            self._publisher.publish(self._hold(blocks, now) + self._release(blocks, before))
            self._announced[blocks] = now
            if not now.tokens:
                del self._announced[blocks]

    def _end(self, blocks: HashedBlocks, where: Whereabouts) -> int:
        return min(where.tokens // self._block, len(blocks.hashes))

    def _hold(self, blocks: HashedBlocks, where: Whereabouts) -> list[Any]:
        medium, end = medium_of(where), self._end(blocks, where)
        first = self._media[medium].hold(blocks, end)
        return [blocks.stored(first, end, medium)] if first < end else []

    def _release(self, blocks: HashedBlocks, where: Whereabouts) -> list[Any]:
        medium, end = medium_of(where), self._end(blocks, where)
        first = self._media[medium].release(blocks, end)
        return [blocks.removed(first, end, medium)] if first < end else []

    def _start_again(self) -> list[Any]:
        self._media.clear()
        return [event for blocks, where in self._announced.items() for event in self._hold(blocks, where)]
