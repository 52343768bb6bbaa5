"""Naming images and sounds by their content.

vLLM's hash alone will not do: given any options for media, it makes that from a client's `uuid`. And its own
caches go by the hash, so once two contents have come under one, it is not known which any KV is of.
"""

from collections import OrderedDict
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from kvcairn.model.keys import Media
from kvcairn_connectors.gates import Gate
from kvcairn_connectors.vllm.internals.requests import MediaItem, digest_of, media_of

_REMEMBERED = 1 << 17  # Far more than vLLM's own caches hold.
_UNSURE = "media_without_hash", "an image or sound is not named by a hash of its content"


@dataclass(slots=True)
class _Hash:
    """What is known of one image's or sound's content."""

    digest: str = ""
    is_spoiled: bool = False
    given: int = 0  # The scheduler's thread counts its items here,
    read: int = 0  # and the reader's here.


class MediaNames:
    """Names the images and sounds of requests by their content."""

    def __init__(self) -> None:
        self._hashes = OrderedDict[str, _Hash]()
        self._reader = ThreadPoolExecutor(1, "kvcairn-media")

    def name(self, config: Any, request: Any) -> Future[Media]:
        """Begin to name a request's media.

        Call it for every request with media, also one that is not cached.
        """
        items = [(item, self._note(item.hash)) for item in media_of(config, request)]
        return self._reader.submit(self._read, items)

    def _note(self, name: str) -> _Hash:
        seen = self._hashes[name] = self._hashes.pop(name, _Hash())
        seen.given += 1
        if len(self._hashes) > _REMEMBERED:
            self._hashes.popitem(last=False)
        return seen

    def _read(self, items: list[tuple[MediaItem, _Hash]]) -> Media:
        for item, seen in items:
            digest = digest_of(item)
            seen.digest = seen.digest or digest
            seen.is_spoiled |= not digest or digest != seen.digest
            seen.read += 1
        if any(seen.is_spoiled for _, seen in items):
            raise Gate(*_UNSURE)
        return [
            (item.start, item.end, f"{item.hash} {seen.digest}")
            for item, seen in items
            if item.end > item.start
        ]

    def is_sound(self, media: Media) -> bool | None:
        """Whether nothing else has come under their hashes by now. None until that is known."""
        seen = [self._hashes.get(str(name).rpartition(" ")[0]) for _, _, name in media]
        if any(each and each.read < each.given for each in seen):
            return None
        return all(each and not each.is_spoiled for each in seen)

    def close(self) -> None:
        self._reader.shutdown(wait=False, cancel_futures=True)
