"""The interface of a shared tier: one outside the nodes, which each of them writes to and reads through.

A subclass stores entries under their keys and versions. Matching, purging and retention are done here, from
what it finds. It may lose any entry at any time, so a match checks the whole chain.
"""

import math
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, ClassVar, NamedTuple, Self, TypeAlias

import msgspec

from kvcairn.model.hashing import DIGEST_BYTES, digest
from kvcairn.model.identity import MAX_CANDIDATES, Digest, Origin
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.config import Config
from kvcairn_node.index.allocation.ranges import Ranges
from kvcairn_node.index.index import Index
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.tiers.descent import Descendant, deepest_first

if TYPE_CHECKING:
    from kvcairn_node.tiers.redis.link import RedisLink

MAX_ENTRY_BYTES = 1 << 34
KEYS_AT_ONCE = 256
# More matches at once would only share the interpreter, until all were too late.
MATCHES_AT_ONCE = 16
# A lease follows its match at once, and need not walk the chain again.
_WALK_SECONDS = 2.0
_EXPIRY_SECONDS = 60.0

# Gives the bytes of the entry at this position of a sequence, for as long as the block lasts.
BytesOf: TypeAlias = Callable[[int], AbstractContextManager[list[memoryview]]]


class TierFailed(Exception):
    """The shared tier did not do what was asked. For an engine that is a miss."""


class TierSlow(TierFailed):
    """A lookup got no answer in time. The next may."""


class Header(msgspec.Struct, gc=False, omit_defaults=True):
    """What is stored about an entry beside its bytes. It is part of the stored format."""

    parent_version: Digest
    is_checkpoint: bool
    length: wire.Count
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_ENTRY_BYTES)]
    tenant: str
    model: str
    origin: Origin
    term: bytes = b""  # Of an object: see `SharedTier.term_of`.
    content_hash: bytes = b""  # A node needs it to take the entry back. Format 1 has none.
    tier: str = ""  # Where it was found, if there are several. This alone is never stored.


class Entry(NamedTuple):
    """One version of a page or checkpoint in a shared tier."""

    key: bytes  # With its tenant's scope.
    version: bytes
    header: Header

    @property
    def for_rules(self) -> tuple[str, str, Origin, bytes]:
        """The arguments of `Purges.cover`. Objects of format 1 have no mark but their length."""
        header = self.header
        may_be_object = header.length == 1 and not header.is_checkpoint
        return header.tenant, header.model, header.origin, self.key if may_be_object else b""


class Listing(NamedTuple):
    """What a tier has under one key."""

    entries: list[Entry]  # Those whose bytes are all there, the newest first.
    lengths: list[int]  # Of the checkpoints on this page.


class TierSetup(NamedTuple):
    """The parts of its node that a shared tier may use."""

    config: Config
    purges: Purges
    metrics: NodeMetrics
    locked: Callable[[], AbstractContextManager[Index]]
    incarnation: str
    redis: "RedisLink | None"
    adopt: Callable[[Sequence[Rule]], object]  # Has the node take up rules that the tier keeps.


@dataclass
class _Walk:
    """How far a chain of keys was found."""

    pages: dict[bytes, Entry] = field(default_factory=dict)  # By version, deepest last.
    lengths: list[list[int]] = field(default_factory=list)  # For the space, and then for each page.
    timed_out: bool = False


class SharedTier(ABC):
    """A shared tier. Any thread may call it, and any call may raise TierFailed."""

    name: ClassVar[str]  # In hits and metrics.

    def __init__(self, purges: Purges) -> None:
        self.purges = purges
        self.takes_writes = True
        self.knows_rules = True  # It is not read while the node may lack a rule that is kept with it.
        self.oldest = 0  # The lowest order that the last sweep left.
        self._matching = threading.Semaphore(MATCHES_AT_ONCE)
        self._walks: dict[bytes, tuple[float, _Walk]] = {}  # By the last key found, with when it is stale.
        self._next_expiry = 0.0

    # What a tier must do

    @classmethod
    @abstractmethod
    def open(cls, setup: TierSetup) -> Self | None:
        """The tier, or None if this node is not set up to use it."""

    @abstractmethod
    def find(self, keys: Sequence[bytes]) -> list[Listing]:
        """What it has under each key, without what `is_purged`. An engine waits for this."""

    @abstractmethod
    def read(self, entries: list[Entry], wanted: list[Ranges]) -> Iterator[tuple[list[Entry], list[bytes]]]:
        """The entries in batches, each of pages or of the checkpoint, with pieces that join to their bytes.

        `wanted` are the ranges of a page and of the checkpoint. The last range of each is its checksums,
        and those of a whole batch come before its other ranges.
        """

    @abstractmethod
    def write(self, entries: list[Entry], bytes_of: BytesOf, last_page: bytes) -> list[Entry]:
        """Store what it lacks of a sequence, parents first. Returns the leading entries that had room.

        A checkpoint's length is to be listed under the key `last_page`.
        """

    @abstractmethod
    def remove(self, entries: Sequence[Entry]) -> int:
        """Remove the entries. Returns how many were still there."""

    @abstractmethod
    def scan(self) -> Iterator[Entry]:
        """Every entry, in any order, at least once."""

    # What a tier may do

    @property
    def is_up(self) -> bool:
        return True

    @property
    def is_writable(self) -> bool:
        """While it is not, sequences wait for it, and no eviction does."""
        return self.is_up

    @property
    def parts(self) -> "list[SharedTier]":
        """The tiers that it is made of."""
        return [self]

    def source_of(self, entries: Sequence[Entry]) -> str:
        """The tier that a hit on these entries counts for."""
        return self.name

    def close(self) -> None:  # noqa: B027
        """End its threads and connections."""

    @property
    def terms(self) -> list[bytes]:
        """A value that changes when the tier may have gone back in time, as in a failover."""
        return []

    def term_of(self, key: bytes) -> bytes:
        """The term in which an object written now is valid. Without one, the tier takes no objects."""
        return b""

    def objects(self, keys: Sequence[bytes]) -> list[Entry | None]:
        """Each object's newest copy that is whole and of this term."""
        return [None] * len(keys)

    def delete(self, keys: list[bytes]) -> None:  # noqa: B027
        """Remove what the rules cover of these objects."""

    def note_lease(self, entries: list[Entry]) -> None:  # noqa: B027
        """Count this sequence as used, without waiting."""

    def expire(self) -> None:
        """Remove what is past its retention time. It is called twice a second while there is one."""
        if time.monotonic() > self._next_expiry:
            self._next_expiry = time.monotonic() + _EXPIRY_SECONDS
            self.sweep()

    # What is done with those

    def is_purged(self, entry: Entry) -> bool:
        return self.purges.cover(*entry.for_rules)

    def match(self, chain: list[bytes], recurrent: bool, deadline: float) -> wire.Found:
        """How many of these pages it has, and the lengths of the checkpoints on them."""
        if not self._matching.acquire(timeout=max(0.0, deadline - time.monotonic())):
            return wire.Found(timed_out=True)
        try:
            walk = self._walk(chain, deadline)
        finally:
            self._matching.release()
        pages = max(0, len(walk.lengths) - 1)
        self._walks[chain[pages]] = time.monotonic() + _WALK_SECONDS, walk
        usable = walk.lengths if recurrent else walk.lengths[-1:]
        lengths = sorted((length for some in usable for length in some), reverse=True)
        return wire.Found(pages, lengths[:MAX_CANDIDATES], timed_out=walk.timed_out)

    def _walk(self, chain: list[bytes], deadline: float) -> _Walk:
        """Follow the chain for as long as each page has its parent, and the time allows."""
        walk, parents = _Walk(), {chain[0][-DIGEST_BYTES:]}
        for at in range(0, len(chain), KEYS_AT_ONCE):
            try:
                if at and time.monotonic() > deadline:
                    raise TierSlow
                found = self.find(chain[at : at + KEYS_AT_ONCE])
            except TierSlow:
                walk.timed_out = True
                break
            for entries, lengths in found:
                if walk.lengths:
                    attached = {
                        e.version: e
                        for e in reversed(entries)
                        if e.header.parent_version in parents and not e.header.is_checkpoint
                    }
                    if not attached:
                        return walk
                    walk.pages |= attached
                    parents = set(attached)
                walk.lengths.append(lengths)
        return walk

    def forget_walks(self) -> None:
        now = time.monotonic()
        for key, (stale_at, _) in list(self._walks.items()):
            if stale_at < now:
                self._walks.pop(key, None)

    def best(self, chain: list[bytes], checkpoints: list[bytes], recurrent: bool) -> list[Entry]:
        """The entries of the longest hit, in order."""
        _, walk = self._walks.get(chain[-1], (0, None))
        if not walk and (walk := self._walk(chain, math.inf)).timed_out:
            raise TierSlow
        pages, root = walk.pages, chain[0][-DIGEST_BYTES:]
        if len(chain) == 2 and any(page.header.term for page in pages.values()):
            return list(filter(None, self.objects(chain[1:])))
        found = (
            e
            for entries, _ in self.find(checkpoints)
            for e in entries
            if e.header.parent_version == root or e.header.parent_version in pages
        )
        entry = next(found, None) or (None if recurrent else next(reversed(pages.values()), None))
        entries: list[Entry] = []
        while entry and len(entries) <= len(chain):
            entries.append(entry)
            entry = pages.get(entry.header.parent_version)
        return entries[::-1]

    def sifted(self, purges: Purges) -> Iterator[tuple[Entry, bool]]:
        """Each entry, children first, with whether these rules cover it or what it was computed on."""
        encode, decode = msgspec.msgpack.encode, msgspec.msgpack.Decoder(Entry).decode

        def described(entry: Entry) -> Descendant:
            header, tenant = entry.header, entry.header.tenant.encode()
            name, parent = digest(entry.version + tenant), digest(header.parent_version + tenant)
            depth = 2 * header.length + header.is_checkpoint
            return Descendant(name, parent, depth, purges.cover(*entry.for_rules), encode(entry))

        try:
            for packed, is_covered in deepest_first(map(described, self.scan())):
                yield decode(packed), is_covered
        except OSError as error:
            raise TierFailed(f"the node cannot list its entries: {error}") from error

    def sweep(self) -> int:
        """Remove what the node's rules cover. Returns how many entries that were.

        Children go first, so that a sweep that is cut short still finds the rest.
        """
        batch, removed, oldest = list[Entry](), 0, self.purges.highest
        for entry, is_covered in self.sifted(self.purges):
            if is_covered:
                batch.append(entry)
            else:
                oldest = min(oldest, entry.header.origin.order)
            if len(batch) == KEYS_AT_ONCE:
                removed, batch = removed + self.remove(batch), []
        removed += self.remove(batch) if batch else 0
        self.oldest = oldest
        return removed
