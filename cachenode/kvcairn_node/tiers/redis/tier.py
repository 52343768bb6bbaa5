"""The Redis tier: the same entries as on disk, readable through any node.

Redis may evict any key, so a match checks the whole chain.
"""

import functools
import math
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import msgspec

from kvcairn.model import hashing
from kvcairn.model.identity import MAX_CANDIDATES
from kvcairn.protocol import messages as wire
from kvcairn_node.index.allocation.ranges import Ranges, cut, total
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.storage.export import Export
from kvcairn_node.tiers.redis.entries import (
    CHUNK_BYTES,
    LENGTH,
    MAX_ENTRY_BYTES,
    Entry,
    Header,
    entries_in,
    hash_name,
    keys_in,
    lengths_in,
    with_checksum,
)
from kvcairn_node.tiers.redis.link import BULK_SECONDS, LOOKUP_SECONDS, PREFIX, RedisLink, RedisSlow
from kvcairn_node.tiers.redis.primary import Command
from kvcairn_node.tiers.redis.shares import RedisShares

MAX_VERSIONS = 16
_PIPELINE_BYTES = 4 << 20
_KEYS_AT_ONCE = 256
_RECHECK_SECONDS = 60
_RETENTION = PREFIX + b"retention"  # The times by which all its entries expire.
# A lease follows its match at once, and need not walk the chain again.
_WALK_SECONDS = 2.0
# More matches at once would only share the interpreter, until all were too late.
MATCHES_AT_ONCE = 16


@dataclass
class _Walk:
    pages: dict[bytes, Entry] = field(
        default_factory=dict
    )  # By version, deepest last. No ancestor is missing.
    fields: list[dict[bytes, bytes]] = field(default_factory=list)  # Of each depth's hash.
    timed_out: bool = False


def _removal(entries: Sequence[Entry]) -> list[Command]:
    return [("HDEL", hash_name(e.key), e.version) for e in entries] + [
        ("UNLINK", c) for e in entries for c in e.chunks
    ]


def leased(chain: list[Entry], lease: int) -> wire.Leased:
    headers = [entry.header for entry in chain]
    ends = [header for header, after in pairwise(headers) if header.origin != after.origin]
    last = headers[-1]
    origins = [(header.length, header.origin) for header in [*ends, last]]
    return wire.Leased(lease, last.length, last.size if last.is_checkpoint else 0, origins, "redis")


class RedisTier:
    """Its calls raise RedisFailed."""

    def __init__(
        self, link: RedisLink, purges: Purges, metrics: NodeMetrics, shares: RedisShares | None = None
    ) -> None:
        self.oldest = 0  # The lowest order that the last sweep left.
        self._matching = threading.Semaphore(MATCHES_AT_ONCE)
        self._link = link
        self._purges = purges
        self._metrics = metrics
        self._shares = shares
        self._walks: dict[bytes, tuple[float, _Walk]] = {}  # By the last key found, with when it is stale.

    def is_purged(self, entry: Entry) -> bool:
        return self._purges.cover(*entry.for_rules)

    def _are_whole(self, entries: list[Entry], seconds: float) -> list[bool]:
        """Asking also counts as a use, which keeps ancestors from being evicted before what follows them."""
        chunks = [entry.chunks for entry in entries]
        every = [] if self._link.is_sharded else [name for names in chunks for name in names]
        if every and self._link.run([("TOUCH", *every)], seconds) == [len(every)]:
            return [True] * len(entries)
        counts = iter(self._link.run([("TOUCH", *names) for names in chunks if names], seconds))
        return [not names or next(counts) == len(names) for names in chunks]

    def _whole(self, keys: Sequence[bytes]) -> list[tuple[list[Entry], dict[bytes, bytes]]]:
        """For each key, its versions that are all there, and its hash."""
        hashes = self._link.run([("HGETALL", hash_name(key)) for key in keys], LOOKUP_SECONDS)
        cover = functools.cache(self._purges.cover)  # Many pages have one origin.
        versions = [
            [e for e in entries_in(*pair) if not cover(*e.for_rules)]
            for pair in zip(keys, hashes, strict=True)
        ]
        whole = iter(self._are_whole([entry for entries in versions for entry in entries], LOOKUP_SECONDS))
        return [
            ([e for e in own if next(whole)], fields) for own, fields in zip(versions, hashes, strict=True)
        ]

    def _walk(self, chain: list[bytes], deadline: float) -> _Walk:
        """As far as Redis has the chain, or as the time allows."""
        walk, parents = _Walk(), {chain[0][-hashing.DIGEST_BYTES :]}
        for at in range(0, len(chain), _KEYS_AT_ONCE):
            try:
                if at and time.monotonic() > deadline:
                    raise RedisSlow
                found = self._whole(chain[at : at + _KEYS_AT_ONCE])
            except RedisSlow:
                walk.timed_out = True
                break
            for entries, fields in found:
                if walk.fields:
                    attached = {
                        e.version: e
                        for e in reversed(entries)
                        if e.header.parent_version in parents and not e.header.is_checkpoint
                    }
                    if not attached:
                        return walk
                    walk.pages |= attached
                    parents = set(attached)
                walk.fields.append(fields if len(fields) > len(entries) else {})
        return walk

    def match(self, chain: list[bytes], recurrent: bool, deadline: float) -> wire.Found:
        if not self._matching.acquire(timeout=max(0.0, deadline - time.monotonic())):
            return wire.Found(timed_out=True)
        try:
            walk = self._walk(chain, deadline)
        finally:
            self._matching.release()
        pages = max(0, len(walk.fields) - 1)
        self._walks[chain[pages]] = time.monotonic() + _WALK_SECONDS, walk
        hashes = filter(None, walk.fields if recurrent else walk.fields[-1:])
        lengths = sorted((length for fields in hashes for length in lengths_in(fields)), reverse=True)
        return wire.Found(pages, lengths[:MAX_CANDIDATES], timed_out=walk.timed_out)

    def forget_walks(self) -> None:
        now = time.monotonic()
        for key, (stale_at, _) in list(self._walks.items()):
            if stale_at < now:
                self._walks.pop(key, None)

    def best(self, chain: list[bytes], checkpoints: list[bytes], recurrent: bool) -> list[Entry]:
        """The entries of the longest hit, in order."""
        _, walk = self._walks.get(chain[-1], (0, None))
        if not walk and (walk := self._walk(chain, math.inf)).timed_out:
            raise RedisSlow
        pages = walk.pages
        if len(chain) == 2 and any(page.header.term for page in pages.values()):
            return list(filter(None, self.objects(chain[1:])))
        root = chain[0][-hashing.DIGEST_BYTES :]
        found = (
            e
            for entries, _ in self._whole(checkpoints)
            for e in entries
            if e.header.parent_version == root or e.header.parent_version in pages
        )
        entry = next(found, None) or (None if recurrent else next(reversed(pages.values()), None))
        entries: list[Entry] = []
        while entry and len(entries) <= len(chain):
            entries.append(entry)
            entry = pages.get(entry.header.parent_version)
        return entries[::-1]

    def objects(self, keys: Sequence[bytes]) -> list[Entry | None]:
        """Each one's newest copy, if it is whole. One of an earlier term may have been deleted since."""
        hashes = self._link.run_in_terms([("HGETALL", hash_name(key)) for key in keys], LOOKUP_SECONDS)
        newest = [
            next(
                (e for e in entries_in(key, fields) if term.covers(e.header.term) and not self.is_purged(e)),
                None,
            )
            for key, (fields, term) in zip(keys, hashes, strict=True)
        ]
        whole = iter(self._are_whole(list(filter(None, newest)), LOOKUP_SECONDS))
        return [entry if entry and next(whole) else None for entry in newest]

    def batches(
        self, entries: list[Entry], wanted: list[Ranges]
    ) -> Iterator[tuple[list[Entry], bytes, list[bytes]]]:
        """Pages or the checkpoint, a bounded amount at a time.

        Of the ranges `wanted` of each kind, they come with all their last, and then with the others.
        """
        at = 0
        while at < len(entries):
            own = wanted[entries[at].header.is_checkpoint]
            # The chunks lie a byte apart here, so that no piece spans two.
            in_chunks = [(n * (CHUNK_BYTES + 1), CHUNK_BYTES) for n in range(len(entries[at].chunks))]
            others = list(cut(in_chunks, own[:-1]))
            pieces = [*others, *cut(in_chunks, own[-1:])]
            batch = entries[at : at + max(1, _PIPELINE_BYTES // max(total(own), 4096 * len(pieces), 1))]
            if len(batch) > 1 and batch[-1].header.is_checkpoint:
                batch.pop()
            places = [(*divmod(offset, CHUNK_BYTES + 1), length) for offset, length in pieces]
            values = self._link.run(
                [
                    ("GETRANGE", chunks[number], start, start + length - 1)
                    for chunks in (entry.chunks for entry in batch)
                    for number, start, length in places
                ]
            )
            if (size := sum(map(len, values))) != total(own) * len(batch):
                if not all(self._link.run([("EXISTS", chunk) for entry in batch for chunk in entry.chunks])):
                    raise Gone("Redis has evicted part of it")
                self.remove(batch)
                raise Gone("part of it was damaged in Redis")
            self._metrics.redis_bytes.labels("read").inc(size)
            of_each = [values[n * len(pieces) : (n + 1) * len(pieces)] for n in range(len(batch))]
            last = b"".join(value for each in of_each for value in each[len(others) :])
            yield batch, last, [value for each in of_each for value in each[: len(others)]]
            at += len(batch)

    def write(self, export: Export) -> bool:
        """Write what Redis lacks of a sequence, and refresh the rest. Returns whether all of it had room."""
        if max(record.size for record in export.records) > MAX_ENTRY_BYTES:
            raise Gone("it has an entry that is too large for Redis")
        term = self._link.term_of(hash_name(export.records[0].key)).marker if export.space.objects else b""
        if export.space.objects and not term:
            raise Gone("objects need INFO, or from Redis 7 SCRIPT LOAD and SCRIPT EXISTS")
        owner = export.tenant, export.space.model
        offered = [
            Entry(
                r.key,
                r.version,
                Header(r.parent_version, r.is_checkpoint, r.length, r.size, *owner, r.origin, term),
            )
            for r in export.records
        ]
        entries = self._shares.admit(offered) if self._shares else offered
        for first in range(0, len(entries), _KEYS_AT_ONCE):
            batch = entries[first : first + _KEYS_AT_ONCE]
            pending: list[Command] = []
            for position, whole in enumerate(self._are_whole(batch, BULK_SECONDS), first):
                if not whole:
                    self._write_chunks(export, position, entries[position], pending)
            self._link.run(pending)
            self._write_headers(batch)
        if self._shares:  # Again, since an audit may have struck out what was not there yet.
            self._shares.note_use(entries)
        is_whole = len(entries) == len(offered)
        if export.checkpoint and is_whole:
            page = entries[0].key[: -hashing.DIGEST_BYTES] + export.chain[-1]
            self._link.run([("HSET", hash_name(page), b"%b%d" % (LENGTH, export.length), b"")])
        if not export.exists():  # Deleted or purged while it was on its way.
            self.remove([entry for entry in entries if self.is_purged(entry) or entry is offered[-1]])
        return is_whole

    def _write_chunks(self, export: Export, position: int, entry: Entry, pending: list[Command]) -> None:
        with export.bytes_of(position) as views:
            data = memoryview(b"".join(views))
        expiry = ("EX", seconds) if (seconds := self._seconds_left(entry)) else ()
        for number, name in enumerate(entry.chunks):
            pending.append(("SET", name, data[number * CHUNK_BYTES : (number + 1) * CHUNK_BYTES], *expiry))
            if len(pending) * CHUNK_BYTES >= _PIPELINE_BYTES:
                self._link.run(pending)
                pending.clear()
        self._metrics.redis_bytes.labels("written").inc(entry.header.size)

    def _seconds_left(self, entry: Entry) -> int | None:
        """Redis itself ends what has a retention time, so that it goes with no node running too."""
        seconds = self._purges.retention.seconds_left(entry.header.tenant, entry.header.origin)
        return max(1, math.ceil(seconds)) if seconds < math.inf else None

    def _expire_hashes(self, entries: Sequence[Entry]) -> list[Command]:
        """One may list newer versions too."""
        times = ((entry, self._purges.retention.of(entry.header.tenant)) for entry in entries)
        return [
            ("EXPIRE", hash_name(e.key), math.ceil(seconds)) for e, seconds in times if seconds < math.inf
        ]

    def limit_lifetimes(self) -> None:
        """Of what was written under other retention times, or none. The first node to know them does it."""
        retention = self._purges.retention
        times = msgspec.json.encode([retention.usual, retention.by_tenant], order="sorted")
        if self._link.run([("GET", _RETENTION)]) == [times]:
            return
        for names in self._link.scan(PREFIX + b"h:{*}"):
            entries = self._versions(keys_in(names))
            lives = [(entry, seconds) for entry in entries if (seconds := self._seconds_left(entry))]
            commands: list[Command] = [("EXPIRE", c, seconds) for e, seconds in lives for c in e.chunks]
            self._link.run(commands + self._expire_hashes(entries))
        self._link.run([("SET", _RETENTION, times, "EX", _RECHECK_SECONDS)])

    def _write_headers(self, entries: list[Entry]) -> None:
        commands: list[Command] = []
        for entry in entries:
            header = with_checksum(entry.key, entry.version, msgspec.msgpack.encode(entry.header))
            commands += [
                ("HSET", hash_name(entry.key), entry.version, header),
                ("HGETALL", hash_name(entry.key)),
            ]
        hashes = self._link.run(commands + self._expire_hashes(entries))[1 : len(commands) : 2]
        # A popular page is computed again and again, and its hash must not grow with each time.
        for entry, fields in zip(entries, hashes, strict=True):
            if len(fields) > MAX_VERSIONS:
                self.remove(
                    [
                        old
                        for old in entries_in(entry.key, fields)[MAX_VERSIONS:]
                        if old.version != entry.version
                    ]
                )

    def remove(self, entries: Sequence[Entry]) -> int:
        """Returns how many were still there."""
        if not entries:
            return 0
        removed = sum(self._link.run(_removal(entries))[: len(entries)])
        if self._shares:
            self._shares.forget(entries)
        return int(removed)

    def _versions(self, keys: list[bytes]) -> list[Entry]:
        hashes = self._link.run([("HGETALL", hash_name(key)) for key in keys])
        return [entry for pair in zip(keys, hashes, strict=True) for entry in entries_in(*pair)]

    def delete(self, keys: list[bytes]) -> None:
        """What the rules cover of these objects. A put may have come since."""
        self.remove(list(filter(self.is_purged, self._versions(keys))))

    def sweep(self) -> int:
        """Remove what the purge rules cover, and all that was computed on it."""
        entries = [e for names in self._link.scan(PREFIX + b"h:{*}") for e in self._versions(keys_in(names))]
        purged: dict[tuple[str, bytes], Entry] = {}
        for entry in sorted(entries, key=lambda entry: (entry.header.length, entry.header.is_checkpoint)):
            if self.is_purged(entry) or (entry.header.tenant, entry.header.parent_version) in purged:
                purged[entry.header.tenant, entry.version] = entry
        left = (e for e in entries if (e.header.tenant, e.version) not in purged)
        self.oldest = min((entry.header.origin.order for entry in left), default=self._purges.highest)
        # Descendants first, so that a sweep that is cut short still finds the rest.
        doomed = list(reversed(purged.values()))
        return sum(
            self.remove(doomed[at : at + _KEYS_AT_ONCE]) for at in range(0, len(doomed), _KEYS_AT_ONCE)
        )
