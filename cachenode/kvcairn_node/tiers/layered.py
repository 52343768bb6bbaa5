"""Several shared tiers as one. Each gets every sequence, and an entry is read from the first that has it."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Self

from msgspec.structs import replace

from kvcairn_node.index.allocation.ranges import Ranges
from kvcairn_node.tiers.shared import BytesOf, Entry, Listing, SharedTier, TierFailed, TierSetup


def _found_in(part: SharedTier, entry: Entry) -> Entry:
    return Entry(entry.key, entry.version, replace(entry.header, tier=part.name))


class LayeredTier(SharedTier):
    """Shared tiers, the fastest first. One that fails leaves the others at work.

    Only the first holds plain objects.
    """

    name = "shared"

    def __init__(self, parts: Sequence[SharedTier]) -> None:
        super().__init__(parts[0].purges)
        self._parts = {part.name: part for part in parts}
        self._first = parts[0]
        self.takes_writes = any(part.takes_writes for part in parts)

    @classmethod
    def open(cls, setup: TierSetup) -> Self | None:
        """It is made of tiers that are open."""
        return None

    @property
    def parts(self) -> list[SharedTier]:
        return list(self._parts.values())

    @property
    def is_up(self) -> bool:
        return any(part.is_up for part in self.parts)

    @property
    def is_writable(self) -> bool:
        return any(part.takes_writes and part.is_writable for part in self.parts)

    @property
    def terms(self) -> list[bytes]:
        return [term for part in self.parts for term in part.terms]

    def find(self, keys: Sequence[bytes]) -> list[Listing]:
        merged, failures = [Listing([], []) for _ in keys], []
        for part in self.parts:
            try:
                found = self._usable(part).find(keys)
            except TierFailed as error:
                failures.append(error)
                continue
            for (entries, lengths), more in zip(merged, found, strict=True):
                known = {entry.version for entry in entries}
                entries += [_found_in(part, e) for e in more.entries if e.version not in known]
                entries.sort(key=lambda entry: entry.header.origin.time, reverse=True)
                lengths += set(more.lengths).difference(lengths)
        if len(failures) == len(self._parts):
            raise failures[0]
        return merged

    def _usable(self, part: SharedTier) -> SharedTier:
        if not part.knows_rules:
            raise TierFailed(f"the purge rules of the {part.name} tier are not known")
        return part

    def _part_of(self, entry: Entry) -> SharedTier:
        return self._parts.get(entry.header.tier, self._first)

    def source_of(self, entries: Sequence[Entry]) -> str:
        """The slowest tier that any of them is in."""
        names = {self._part_of(entry).name for entry in entries}
        return next(name for name in reversed(self._parts) if name in names)

    def read(self, entries: list[Entry], wanted: list[Ranges]) -> Iterator[tuple[list[Entry], list[bytes]]]:
        for part, some in groupby(entries, self._part_of):
            yield from part.read(list(some), wanted)

    def write(self, entries: list[Entry], bytes_of: BytesOf, last_page: bytes) -> list[Entry]:
        written, failure = [], TierFailed("no shared tier takes writes")
        for part in (part for part in self.parts if part.takes_writes):
            try:
                written.append(part.write(entries, bytes_of, last_page))
            except TierFailed as error:
                failure = error
        if not written:
            raise failure
        return max(written, key=len)

    def remove(self, entries: Sequence[Entry]) -> int:
        """From where they were found, and those that were not found from every tier."""
        return sum(
            part.remove([e for e in entries if e.header.tier in ("", part.name)]) for part in self.parts
        )

    def scan(self) -> Iterator[Entry]:
        return (_found_in(part, entry) for part in self.parts for entry in part.scan())

    def term_of(self, key: bytes) -> bytes:
        return self._first.term_of(key) if self._first.takes_writes else b""

    def objects(self, keys: Sequence[bytes]) -> list[Entry | None]:
        return self._usable(self._first).objects(keys)

    def delete(self, keys: list[bytes]) -> None:
        self._first.delete(keys)

    def note_lease(self, entries: list[Entry]) -> None:
        for part in self.parts:
            if own := [entry for entry in entries if self._part_of(entry) is part]:
                part.note_lease(own)

    def expire(self) -> None:
        for part in self.parts:
            with contextlib.suppress(TierFailed):
                part.expire()
