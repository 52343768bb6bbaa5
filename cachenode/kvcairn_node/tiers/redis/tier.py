"""The Redis tier: the same entries as on disk, readable through any node."""

import functools
import math
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn, Self

import msgspec

from kvcairn.protocol.compression import DamagedBlock
from kvcairn_node.index.allocation.ranges import Ranges, cut, total
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.tiers.redis.entries import (
    CHUNK_BYTES,
    LENGTH,
    chunks_of,
    entries_in,
    hash_name,
    keys_in,
    lengths_in,
    with_checksum,
)
from kvcairn_node.tiers.redis.link import BULK_SECONDS, LOOKUP_SECONDS, PREFIX, RedisLink
from kvcairn_node.tiers.redis.packing import ChunkPacker, unpack_into
from kvcairn_node.tiers.redis.primary import Command
from kvcairn_node.tiers.redis.shares import RedisShares
from kvcairn_node.tiers.shared import (
    KEYS_AT_ONCE,
    BytesOf,
    Entry,
    Listing,
    SharedTier,
    TierSetup,
)

MAX_VERSIONS = 16
_PIPELINE_BYTES = 4 << 20
_RECHECK_SECONDS = 60
_RETENTION = PREFIX + b"retention"  # The times by which all its entries expire.


def _removal(entries: Sequence[Entry]) -> list[Command]:
    return [("HDEL", hash_name(e.key), e.version) for e in entries] + [
        ("UNLINK", c) for e in entries for c in chunks_of(e)
    ]


class RedisTier(SharedTier):
    """The shared tier in Redis. With tenants, `shares` keeps each to its part of it."""

    name = "redis"

    def __init__(
        self, link: RedisLink, purges: Purges, metrics: NodeMetrics, shares: RedisShares | None = None
    ) -> None:
        super().__init__(purges)
        self.shares, self._packer = shares, ChunkPacker(False)
        self._link, self._metrics = link, metrics
        self._applied_retention: object = None

    @classmethod
    def open(cls, setup: TierSetup) -> Self | None:
        if not (link := setup.redis):
            return None
        shares = RedisShares(link, setup) if setup.config.tenants and setup.config.redis_tier else None
        tier = cls(link, setup.purges, setup.metrics, shares)
        tier.takes_writes = setup.config.redis_tier
        tier._packer = ChunkPacker(setup.config.compression)
        return tier

    @property
    def is_up(self) -> bool:
        return self._link.up

    @property
    def terms(self) -> list[bytes]:
        return self._link.terms

    def term_of(self, key: bytes) -> bytes:
        return self._link.term_of(hash_name(key)).marker

    def note_lease(self, entries: list[Entry]) -> None:
        if self.shares:
            self.shares.note_lease(entries)

    def _are_whole(self, entries: list[Entry], seconds: float) -> list[bool]:
        """Whether each entry has all its chunks.

        Asking also counts as a use, which keeps ancestors from being evicted before what follows them.
        """
        chunks = [chunks_of(entry) for entry in entries]
        every = [] if self._link.is_sharded else [name for names in chunks for name in names]
        if every and self._link.run([("TOUCH", *every)], seconds) == [len(every)]:
            return [True] * len(entries)
        counts = iter(self._link.run([("TOUCH", *names) for names in chunks if names], seconds))
        return [not names or next(counts) == len(names) for names in chunks]

    def find(self, keys: Sequence[bytes]) -> list[Listing]:
        hashes = self._link.run([("HGETALL", hash_name(key)) for key in keys], LOOKUP_SECONDS)
        cover = functools.cache(self.purges.cover)  # Many pages have one origin.
        versions = [
            [e for e in entries_in(*pair) if not cover(*e.for_rules)]
            for pair in zip(keys, hashes, strict=True)
        ]
        whole = iter(self._are_whole([entry for entries in versions for entry in entries], LOOKUP_SECONDS))
        return [
            Listing([e for e in own if next(whole)], lengths_in(fields) if len(fields) > len(own) else [])
            for own, fields in zip(versions, hashes, strict=True)
        ]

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

    def read(self, entries: list[Entry], wanted: list[Ranges]) -> Iterator[tuple[list[Entry], list[bytes]]]:
        if entries and entries[0].header.term:
            yield from (([entry], self._read_object(entry, wanted[0])) for entry in entries)
            return
        at = 0
        while at < len(entries):
            own = wanted[entries[at].header.is_checkpoint]
            # The chunks lie a byte apart here, so that no piece spans two.
            in_chunks = [(n * (CHUNK_BYTES + 1), CHUNK_BYTES) for n in range(len(chunks_of(entries[at])))]
            others = list(cut(in_chunks, own[:-1]))
            pieces = [*others, *cut(in_chunks, own[-1:])]
            batch = entries[at : at + max(1, _PIPELINE_BYTES // max(total(own), 4096 * len(pieces), 1))]
            if len(batch) > 1 and batch[-1].header.is_checkpoint:
                batch.pop()
            places = [(*divmod(offset, CHUNK_BYTES + 1), length) for offset, length in pieces]
            values = self._link.run(
                [
                    ("GETRANGE", chunks[number], start, start + length - 1)
                    for chunks in (chunks_of(entry) for entry in batch)
                    for number, start, length in places
                ]
            )
            if (size := sum(map(len, values))) != total(own) * len(batch):
                self._give_up(batch)
            self._metrics.redis_bytes.labels("read").inc(size)
            of_each = [values[n * len(pieces) : (n + 1) * len(pieces)] for n in range(len(batch))]
            last = b"".join(value for each in of_each for value in each[len(others) :])
            yield batch, [last, *(value for each in of_each for value in each[: len(others)])]
            at += len(batch)

    def _read_object(self, entry: Entry, wanted: Ranges) -> list[bytes]:
        whole, names = memoryview(bytearray(entry.header.size)), chunks_of(entry)
        for first in range(0, len(names), step := _PIPELINE_BYTES // CHUNK_BYTES):
            values = self._link.run([("GETRANGE", name, 0, -1) for name in names[first : first + step]])
            self._metrics.redis_bytes.labels("read").inc(sum(map(len, values)))
            try:
                for number, value in enumerate(values, first):
                    unpack_into(value, whole[number * CHUNK_BYTES :][:CHUNK_BYTES])
            except DamagedBlock:
                self._give_up([entry])
        return [bytes(whole[at : at + size]) for at, size in (*wanted[-1:], *wanted[:-1])]

    def _give_up(self, entries: list[Entry]) -> NoReturn:
        if not all(self._link.run([("EXISTS", chunk) for entry in entries for chunk in chunks_of(entry)])):
            raise Gone("Redis has evicted part of it")
        self.remove(entries)
        raise Gone("part of it was damaged in Redis")

    def write(self, entries: list[Entry], bytes_of: BytesOf, last_page: bytes) -> list[Entry]:
        last, entries = entries[-1], self.shares.admit(entries) if self.shares else entries
        for first in range(0, len(entries), KEYS_AT_ONCE):
            batch = entries[first : first + KEYS_AT_ONCE]
            pending: list[Command] = []
            for position, whole in enumerate(self._are_whole(batch, BULK_SECONDS), first):
                if not whole:
                    self._write_chunks(bytes_of, position, entries[position], pending)
            self._send(pending)
            self._write_headers(batch)
        if self.shares:  # Again, since an audit may have struck out what was not there yet.
            self.shares.note_use(entries)
        if last.header.is_checkpoint and last in entries[-1:]:
            self._link.run([("HSET", hash_name(last_page), b"%b%d" % (LENGTH, last.header.length), b"")])
        return entries

    def _write_chunks(self, bytes_of: BytesOf, position: int, entry: Entry, pending: list[Command]) -> None:
        with bytes_of(position) as views:
            data = memoryview(b"".join(views))
        expiry = ("EX", seconds) if (seconds := self._seconds_left(entry)) else ()
        for number, name in enumerate(chunks_of(entry)):
            chunk = data[number * CHUNK_BYTES : (number + 1) * CHUNK_BYTES]
            pending.append(("SET", name, self._packer.packed(chunk) if entry.header.term else chunk, *expiry))
            if len(pending) * CHUNK_BYTES >= _PIPELINE_BYTES:
                self._send(pending)

    def _send(self, pending: list[Command]) -> None:
        started, size = time.monotonic(), sum(len(command[2]) for command in pending)
        self._link.run(pending)
        self._packer.note_transfer(size, time.monotonic() - started)
        self._metrics.redis_bytes.labels("written").inc(size)
        pending.clear()

    def _seconds_left(self, entry: Entry) -> int | None:
        """An entry's time to live. Redis itself ends it, so that it goes with no node running too."""
        seconds = self.purges.retention.seconds_left(entry.header.tenant, entry.header.origin)
        return max(1, math.ceil(seconds)) if seconds < math.inf else None

    def _expire_hashes(self, entries: Sequence[Entry]) -> list[Command]:
        """Commands that give each hash a whole retention time, since it may list newer versions too."""
        times = ((entry, self.purges.retention.of(entry.header.tenant)) for entry in entries)
        return [
            ("EXPIRE", hash_name(e.key), math.ceil(seconds)) for e, seconds in times if seconds < math.inf
        ]

    def expire(self) -> None:
        if (times := self.purges.retention.by_tenant) != self._applied_retention:
            self._limit_lifetimes()
            self._applied_retention = times

    def _limit_lifetimes(self) -> None:
        """Set the expiry of what was written under other retention times. Only one node need do it."""
        retention = self.purges.retention
        times = msgspec.json.encode([retention.usual, retention.by_tenant], order="sorted")
        if self._link.run([("GET", _RETENTION)]) == [times]:
            return
        for names in self._link.scan(PREFIX + b"h:{*}"):
            entries = self._versions(keys_in(names))
            lives = [(entry, seconds) for entry in entries if (seconds := self._seconds_left(entry))]
            commands: list[Command] = [("EXPIRE", c, seconds) for e, seconds in lives for c in chunks_of(e)]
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
        if not entries:
            return 0
        removed = sum(self._link.run(_removal(entries))[: len(entries)])
        if self.shares:
            self.shares.forget(entries)
        return int(removed)

    def _versions(self, keys: list[bytes]) -> list[Entry]:
        hashes = self._link.run([("HGETALL", hash_name(key)) for key in keys])
        return [entry for pair in zip(keys, hashes, strict=True) for entry in entries_in(*pair)]

    def delete(self, keys: list[bytes]) -> None:
        self.remove(list(filter(self.is_purged, self._versions(keys))))

    def scan(self) -> Iterator[Entry]:
        for names in self._link.scan(PREFIX + b"h:{*}"):
            yield from self._versions(keys_in(names))
