"""Secrets that change on disk while a process runs."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, Self, TypeVar

log = logging.getLogger("kvcairn")

T = TypeVar("T")


class Reloading(Generic[T]):
    """A value that is read from files, and again when they change. After a bad edit, the last one stays."""

    value: T

    def __init__(self, load: Callable[[], T], *paths: Path) -> None:
        self.error = ""  # Why the files, as they are now, are not in use.
        self._load = load
        self._paths = paths
        self._seen: object = None

    def read(self, until_then: T | None = None) -> Self:
        """Read the first value. An error is raised, unless there is one to use until the files are good."""
        self._seen = self._stamp()
        try:
            self.value = self._load()
        except (OSError, ValueError) as error:
            if until_then is None:
                raise
            log.warning("going on without the cache for now: %s", error)
            self.value = until_then
        return self

    def _stamp(self) -> object:
        try:
            return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in map(os.stat, self._paths)]
        except OSError:
            return None

    def refresh(self) -> bool:
        """Read the files again if they have changed. Returns whether there is a new value."""
        stamp = self._stamp()
        if stamp == self._seen:
            return False
        self._seen = stamp
        try:
            self.value, self.error = self._load(), ""
        except (OSError, ValueError) as error:
            self.error = f"{self._paths[0]}: {error}"
            log.error("keeping what %s held before: %s", self._paths[0], error)
            return False
        return True


def read_secret(path: Path) -> str:
    try:
        secret = path.read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        raise ValueError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from error
    if not secret:
        raise ValueError(f"{path} is empty")
    return secret
