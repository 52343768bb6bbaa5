"""Taking up purge and delete rules: dropping what they cover, and writing them to the disk."""

import contextlib
import logging
import threading
import time
from collections.abc import Sequence
from typing import NamedTuple

from kvcairn._admin import Rule
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.notes import Note

log = logging.getLogger("kvcairn.node")

_RULES_AT_ONCE = 256  # Under the lock.
_DISK_SECONDS = 2.0


class Dropped(NamedTuple):
    entries: int = 0
    oldest: int = 0  # No entry that is left has a lower order.


class Purging:
    def __init__(self, storage: Storage) -> None:
        self.error = ""  # Why some rules are not on the disk.
        self.kept: int | None = None  # The serial number up to which the operator keeps them.
        self.has_kept = False  # It has all that the operator keeps, from that or from a peer.
        self._storage, self._purges = storage, storage.purges
        self._saved = 0
        self._walk, self._saving = threading.Lock(), threading.Lock()
        if disk := storage.disk:
            found, disk.notes.rules = disk.notes.rules, []
            self.drop(found)
            self._saved = self._purges.serial

    def drop(self, rules: Sequence[Rule]) -> Dropped:
        """Once it returns, nothing that they cover is found here. `save` makes that last."""
        # One purge at a time, or one that a peer has just taught would be confirmed before its walk is over.
        with self._walk if any(rule.kind == "purge" for rule in rules) else contextlib.nullcontext():
            if not self._take(rules):
                return Dropped()
            entries, oldest = 0, self._purges.highest
            for ids in self._storage.id_ranges():
                with self._storage.locked() as index:
                    count, lowest = index.apply_purges(ids)
                entries, oldest = entries + count, min(oldest, lowest)
            return Dropped(entries, oldest)

    def _take(self, rules: Sequence[Rule]) -> bool:
        """Returns whether all entries have to be looked at."""
        wide = False
        for first in range(0, len(rules), _RULES_AT_ONCE):
            with self._storage.locked() as index:
                for rule in index.purges.adopt(rules[first : first + _RULES_AT_ONCE], time.monotonic()):
                    if rule.key:
                        index.apply_delete(rule)
                    wide |= not rule.key and rule.kind != "tenant"
        return wide

    def save(self) -> None:
        """See `error` for how it went."""
        disk = self._storage.disk
        if not disk or self._saved == self._purges.serial:
            return
        if not self._saving.acquire(timeout=_DISK_SECONDS):
            self.error = "the disk hangs"
            return
        try:
            while self._saved < self._purges.serial:
                rules, serial = self._purges.after(self._saved)
                disk.notes.add(*(Note(rule=rule) for rule in rules))
                self._saved = serial
            self.error = ""
        except OSError as error:
            if not self.error:
                log.error("cannot write a purge rule to the disk, and will try again: %s", error.strerror)
            self.error = error.strerror or str(error)
        finally:
            self._saving.release()
