"""The metadata log: the spaces that the entries are in, purge rules, pins, and the disks that go together.

Each line is a checksum and a JSON object, so damage costs one line.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Container
from pathlib import Path
from typing import Self

import msgspec

from kvcairn.protocol.admin_messages import Rule, TenantSpace
from kvcairn.protocol.messages import MAX_PIN_SECONDS
from kvcairn_kernels import crc32c
from kvcairn_node.index.quotas.shares import scope_of

_LEAST_LINES_TO_COMPACT = 1024


class PinRecord(msgspec.Struct):
    """A pin, as the log keeps it."""

    key: bytes
    version: bytes
    until: float
    seconds: float = MAX_PIN_SECONDS  # What it had left then, in case the clock is set back.


class Membership(msgspec.Struct):
    """A disk's place among the disks of one node, each of which has a random name."""

    own: str
    home: str  # The one whose log has the spaces, rules and pins of all.
    paths: dict[str, str]  # Where each was last given.
    left: list[str] = []  # The disks that it has gone on without.


class MetadataRecord(msgspec.Struct, omit_defaults=True):
    """One line of the log."""

    space: TenantSpace | None = None
    rule: Rule | None = None
    pin: PinRecord | None = None
    passed: dict[str, int] = {}  # By tenant, the order up to which all objects here have passed the deletes.
    membership: Membership | None = None


def _line(record: MetadataRecord) -> bytes:
    body = msgspec.json.encode(record)
    # The newline comes first, so that a torn line does not take the next one with it.
    return b"\n%08x %b" % (crc32c(body), body)


class MetadataLog:
    """The log's file, and what it holds now."""

    def __init__(self, path: Path) -> None:
        self.spaces: dict[bytes, TenantSpace] = {}  # By their roots' keys.
        self.rules: list[Rule] = []  # Those that were found at the start.
        self.pins: dict[tuple[bytes, bytes], PinRecord] = {}
        self.passed: dict[str, int] = {}
        self.membership: Membership | None = None
        self._path = path
        self._lock = threading.Lock()
        self._lines = self._compacted_lines = 0
        self._is_entered = False  # Whether a power cut would leave this very file in its directory.

    def read(self) -> Self:
        for line in self._path.read_bytes().split(b"\n") if self._path.exists() else []:
            checksum, _, body = line.partition(b" ")
            if body and checksum == b"%08x" % crc32c(body):
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    self._take(record := msgspec.json.decode(body, type=MetadataRecord))
                    self.rules += [record.rule] if record.rule else []
        return self

    def is_empty(self) -> bool:
        return not self._lines

    def emptied(self) -> "MetadataLog":
        self._path.unlink(missing_ok=True)
        return MetadataLog(self._path)

    def _take(self, record: MetadataRecord) -> None:
        self._lines += 1
        if record.space:
            self.spaces[scope_of(record.space.tenant) + record.space.space.digest] = record.space
        self.passed |= record.passed
        self.membership = record.membership or self.membership
        if record.pin:
            self.pins[record.pin.key, record.pin.version] = record.pin

    def add(self, *records: MetadataRecord) -> None:
        with self._lock:
            sync = any(record.rule or record.membership for record in records)
            self._write(self._path, os.O_APPEND, b"".join(map(_line, records)), sync)
            if sync and not self._is_entered:
                self._sync_directory()
            for record in records:
                self._take(record)

    def _sync_directory(self) -> None:
        directory = os.open(self._path.parent, os.O_RDONLY)
        try:
            os.fsync(directory)
        finally:
            os.close(directory)
        self._is_entered = True

    def needs_compacting(self) -> bool:
        return self._lines > max(_LEAST_LINES_TO_COMPACT, 2 * self._compacted_lines)

    def compact(self, live_spaces: Container[bytes], live_rules: Callable[[], list[Rule]]) -> None:
        with self._lock:
            spaces = {key: space for key, space in self.spaces.items() if key in live_spaces}
            pins = {key: pin for key, pin in self.pins.items() if pin.until > time.time()}
            records = [
                *map(MetadataRecord, spaces.values()),
                *(MetadataRecord(rule=r) for r in live_rules()),
                *([MetadataRecord(passed=self.passed)] if self.passed else []),
                *([MetadataRecord(membership=self.membership)] if self.membership else []),
                *(MetadataRecord(pin=p) for p in pins.values()),
            ]
            self._compacted_lines = self._lines  # After a failure, not again at once.
            if len(records) < self._lines:
                fresh = self._path.with_suffix(".new")
                try:
                    self._write(fresh, os.O_TRUNC, b"".join(map(_line, records)), sync=True)
                    fresh.replace(self._path)
                    self._is_entered = False
                except OSError:
                    return  # A longer log does no harm.
            self.spaces, self.pins = spaces, pins
            self._lines = self._compacted_lines = len(records)

    @staticmethod
    def _write(path: Path, mode: int, data: bytes, sync: bool) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | mode, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
