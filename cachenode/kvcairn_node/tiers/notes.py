"""What a disk keeps besides entries: the spaces that they are in, purge rules, and pins.

It is a log of lines, each a checksum and a JSON object, so damage costs one line.
"""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Container
from pathlib import Path

import msgspec

from kvcairn._admin import Rule, TenantSpace
from kvcairn._protocol import MAX_PIN_SECONDS
from kvcairn_kernels import crc32c
from kvcairn_node.index.shares import scope_of

_LEAST_LINES_TO_COMPACT = 1024


class PinNote(msgspec.Struct):
    key: bytes
    version: bytes
    until: float
    seconds: float = MAX_PIN_SECONDS  # What it had left then, in case the clock is set back.


class Note(msgspec.Struct, omit_defaults=True):
    space: TenantSpace | None = None
    rule: Rule | None = None
    pin: PinNote | None = None
    passed: dict[str, int] = {}  # By tenant, the order up to which all objects here have passed the deletes.


def _line(note: Note) -> bytes:
    body = msgspec.json.encode(note)
    # The newline comes first, so that a torn line does not take the next one with it.
    return b"\n%08x %b" % (crc32c(body), body)


class Notes:
    def __init__(self, path: Path) -> None:
        self.spaces: dict[bytes, TenantSpace] = {}  # By their roots' keys.
        self.rules: list[Rule] = []  # Those that were found at the start.
        self.pins: dict[tuple[bytes, bytes], PinNote] = {}
        self.passed: dict[str, int] = {}
        self._path = path
        self._lock = threading.Lock()
        self._lines = self._compacted_lines = 0
        self._is_entered = False  # Whether a power cut would leave this very file in its directory.
        for line in path.read_bytes().split(b"\n") if path.exists() else []:
            checksum, _, body = line.partition(b" ")
            if body and checksum == b"%08x" % crc32c(body):
                with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    self._take(note := msgspec.json.decode(body, type=Note))
                    self.rules += [note.rule] if note.rule else []

    def _take(self, note: Note) -> None:
        self._lines += 1
        if note.space:
            self.spaces[scope_of(note.space.tenant) + note.space.space.digest] = note.space
        self.passed |= note.passed
        if note.pin:
            self.pins[note.pin.key, note.pin.version] = note.pin

    def add(self, *notes: Note) -> None:
        with self._lock:
            sync = any(note.rule for note in notes)
            self._write(self._path, os.O_APPEND, b"".join(map(_line, notes)), sync)
            if sync and not self._is_entered:
                self._sync_directory()
            for note in notes:
                self._take(note)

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
            notes = [
                *map(Note, spaces.values()),
                *(Note(rule=r) for r in live_rules()),
                *([Note(passed=self.passed)] if self.passed else []),
                *(Note(pin=p) for p in pins.values()),
            ]
            self._compacted_lines = self._lines  # After a failure, not again at once.
            if len(notes) < self._lines:
                fresh = self._path.with_suffix(".new")
                try:
                    self._write(fresh, os.O_TRUNC, b"".join(map(_line, notes)), sync=True)
                    fresh.replace(self._path)
                    self._is_entered = False
                except OSError:
                    return  # A longer log does no harm.
            self.spaces, self.pins = spaces, pins
            self._lines = self._compacted_lines = len(notes)

    @staticmethod
    def _write(path: Path, mode: int, data: bytes, sync: bool) -> None:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | mode, 0o600), "wb") as file:
            file.write(data)
            file.flush()
            if sync:
                os.fsync(file.fileno())
