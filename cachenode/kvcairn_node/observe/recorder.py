"""Lookups and stores on their way to `kvcairn record`: digests and sizes, never tokens or bytes."""

import threading
import time
from collections import OrderedDict, deque

from kvcairn.model import hashing
from kvcairn.model.identity import MAX_CANDIDATES
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Asked, Ended, Recorded, Wrote
from kvcairn.util.latest import remember
from kvcairn_node.index.leases import Gone

_ON_SECONDS = 5.0
_MOST_BYTES = 64 << 20
_MOST_PAGES = 1 << 18


def _size(use: Asked | Wrote | Ended) -> int:
    """The most bytes that it takes in a frame."""
    if isinstance(use, Ended):
        return 512
    return len(use.chain) + (32 * len(use.checkpoints) if isinstance(use, Asked) else len(use.earlier)) + 512


class Recorder:
    """The lookups and stores that wait for `kvcairn record` to fetch them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._uses: deque[Asked | Wrote | Ended] = deque()
        self._bytes = self._dropped = 0
        self._until, self._reader = 0.0, ""
        self._lengths = OrderedDict[tuple[str, bytes], tuple[int, ...]]()  # Of checkpoints, by page.

    @property
    def is_on(self) -> bool:
        return time.monotonic() < self._until

    def lengths_on(self, tenant: str, chain: bytes) -> list[int]:
        """The lengths of the recorded checkpoints on these pages.

        A larger cache might still have them, and only the client can tell whether they fit.
        """
        found = [n for key in hashing.split(chain) for n in self._lengths.get((tenant, key), ())]
        return found[-MAX_CANDIDATES:]

    def looked_up(self, tenant: str, report: wire.Report) -> None:
        if report.chain:
            shape = report.chain, report.space.page_tokens, report.space.recurrent
            self._add(Asked(time.time(), tenant, *shape, report.asked_tokens, report.checkpoints))

    def stored(self, tenant: str, store: wire.Prepare) -> None:
        if store.idle_seconds is None and not store.space.objects:
            shape = store.chain, store.space.page_tokens, store.space.recurrent, store.page_bytes
            rest = store.checkpoint, store.earlier, store.prompt_tokens, store.generated
            self._add(Wrote(time.time(), tenant, *shape, *rest, signals=store.signals))

    def ended(self, tenant: str, session: bytes) -> None:
        self._add(Ended(time.time(), tenant, session))

    def _add(self, use: Asked | Wrote | Ended) -> None:
        with self._lock:
            if not self.is_on:
                self._forget()
            elif self._bytes > _MOST_BYTES:
                self._dropped += 1
            else:
                self._uses.append(use)
                self._bytes += _size(use)
                if isinstance(use, Wrote) and use.checkpoint:
                    page = use.tenant, use.chain[-hashing.DIGEST_BYTES :]
                    lengths = {*self._lengths.get(page, ()), use.checkpoint.length}
                    remember(self._lengths, page, tuple(lengths)[:MAX_CANDIDATES], _MOST_PAGES)

    def _forget(self) -> None:
        self._uses.clear()
        self._lengths.clear()
        self._bytes = self._dropped = 0

    def fetch(self, reader: str) -> Recorded:
        with self._lock:
            if self.is_on and reader != self._reader:
                raise Gone(f"another recording is under way, or ended less than {_ON_SECONDS:g} s ago")
            if reader != self._reader:
                self._forget()
            self._reader = reader
            self._until = time.monotonic() + _ON_SECONDS
            answer, self._dropped = Recorded([], self._dropped), 0
            keep = self._bytes - wire.MAX_FRAME_BYTES // 2
            while self._uses and self._bytes > keep:
                answer.uses.append(self._uses.popleft())
                self._bytes -= _size(answer.uses[-1])
            return answer
