"""Taking up purge and delete rules: dropping what they cover, and writing them to the disk."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.index.rules.purges import REMOVING
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.disk.metadata_log import MetadataRecord

log = logging.getLogger("kvcairn.node")

MAX_DELETES = 200_000
_RULES_AT_ONCE = 256  # Under the lock.
_DISK_SECONDS = 2.0


class Dropped(NamedTuple):
    """What some rules removed from the node."""

    entries: int = 0
    oldest: int = 0  # No entry that is left has a lower order.


class Purging:
    """Applies purge and delete rules to the index, and writes them to the disk."""

    def __init__(self, storage: Storage) -> None:
        self.error = ""  # Why some rules are not on the disk.
        self.kept: int | None = None  # The serial number up to which the operator keeps them.
        self.has_kept = False  # It has all that the operator keeps, from that or from a peer.
        self._storage, self._purges = storage, storage.purges
        self.on_departure: Callable[[], None] = lambda: None
        self._saved = 0
        self._passed: dict[str, int] = {}  # As in a note.
        self._walk, self._saving = threading.Lock(), threading.Lock()
        if disk := storage.disk:
            found, disk.metadata.rules = disk.metadata.rules, []
            self._raise_objects(disk.metadata.passed)
            self.drop(found)
            self._saved = self._purges.serial

    def drop(self, rules: Sequence[Rule]) -> Dropped:
        """Adopt rules. Once it returns, nothing that they cover is found here. `save` makes that last."""
        self._take([rule for rule in rules if rule.key or rule.kind not in REMOVING])
        dropped = self._apply([rule for rule in rules if not rule.key and rule.kind in REMOVING])
        if any(rule.kind == "departure" for rule in rules):
            self.on_departure()
        return dropped

    def end_old_deletes(self) -> None:
        """While there are too many deletes, replace old ones by one rule for a tenant's older objects."""
        while self._purges.counts["delete"] > MAX_DELETES and self._purges.is_news(
            wide := self._purges.in_place_of_old_deletes()
        ):
            self._apply([wide])

    def _apply(self, rules: list[Rule]) -> Dropped:
        # One at a time, or a purge that a peer has just taught would be confirmed before its walk is over.
        with self._walk if rules else contextlib.nullcontext():
            for rule in (rule for rule in rules if rule.kind == "delete" and self._purges.is_news(rule)):
                # A node that has missed none of the deletes that this ends has no object that should go.
                if rule.replaces == self._purges.checksum_of_deletes(rule.tenant, rule.order):
                    self._raise_objects({rule.tenant: rule.order})
                    self._passed = self._passed | {rule.tenant: rule.order}
            if not self._take(rules):
                return Dropped()
            entries, oldest, is_untidy = 0, self._purges.highest, True
            for ids in self._storage.id_ranges():
                with self._storage.locked() as index:
                    count, lowest = index.apply_purges(ids)
                entries, oldest = entries + count, min(oldest, lowest)
            while is_untidy:
                with self._storage.locked():
                    is_untidy = self._purges.tidy(_RULES_AT_ONCE)
                time.sleep(0)  # Python's locks are not fair.
            return Dropped(entries, oldest)

    def _raise_objects(self, orders: dict[str, int]) -> None:
        for ids in self._storage.id_ranges() if orders else ():
            with self._storage.locked() as index:
                index.raise_objects(ids, orders)

    def _take(self, rules: list[Rule]) -> bool:
        """Add rules to the index. Returns whether any was new."""
        news = []
        for first in range(0, len(rules), _RULES_AT_ONCE):
            with self._storage.locked() as index:
                news += (some := index.purges.adopt(rules[first : first + _RULES_AT_ONCE], time.monotonic()))
                for rule in (rule for rule in some if rule.key):
                    index.apply_delete(rule)
        return bool(news)

    def save(self) -> None:
        """Write the new rules to the disk. `error` says how it went."""
        disk = self._storage.disk
        if not disk or self._saved == self._purges.serial:
            return
        if not self._saving.acquire(timeout=_DISK_SECONDS):
            self.error = "the disk hangs"
            return
        try:
            while self._saved < self._purges.serial:
                rules, serial = self._purges.after(self._saved)
                is_news = self._passed.items() - disk.metadata.passed.items()
                passed = [MetadataRecord(passed=self._passed)] if is_news else []
                disk.metadata.add(*passed, *(MetadataRecord(rule=rule) for rule in rules))
                self._saved = serial
            self.error = ""
        except OSError as error:
            if not self.error:
                log.error("cannot write a purge rule to the disk, and will try again: %s", error.strerror)
            self.error = error.strerror or str(error)
        finally:
            self._saving.release()
