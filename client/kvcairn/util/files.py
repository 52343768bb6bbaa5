"""Secrets that change on disk while a process runs."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

log = logging.getLogger("kvcairn")

T = TypeVar("T")


class Reloading(Generic[T]):
    """What `load` makes of some files. When it fails, the last good value stays.

    If it fails at first, the error is raised, unless there is a value to use until then.
    """

    def __init__(self, load: Callable[[], T], *paths: Path, until_then: T | None = None) -> None:
        self.error = ""  # Why the files, as they are now, are not in use.
        self._load = load
        self._paths = paths
        self._seen = self._stamp()
        try:
            self.value = load()
        except (OSError, ValueError) as error:
            if until_then is None:
                raise
            log.warning("going on without the cache for now: %s", error)
            self.value = until_then

    def _stamp(self) -> object:
        try:
            return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in map(os.stat, self._paths)]
        except OSError:
            return None

    def refresh(self) -> bool:
        """Returns whether there is a new value."""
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
