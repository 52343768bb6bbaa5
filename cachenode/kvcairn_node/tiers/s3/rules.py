"""The purge rules in the bucket, beside the data that they are about. So they last as long as that does."""

import math
import threading
import time
from collections.abc import Callable, Sequence

import msgspec

from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.tiers.s3.bucket import Bucket, new_name
from kvcairn_node.tiers.s3.segments import sealed, unsealed
from kvcairn_node.tiers.shared import TierFailed

FOLDER = "rules/"
STALE_SECONDS = 15.0
MOST_OBJECTS = 32
_ATTEMPTS = 3


class BucketRules:
    """Keeps a node's rules the same as the bucket's. Deletes are left out, as S3 holds no plain objects."""

    def __init__(self, bucket: Bucket, purges: Purges, adopt: Callable[[Sequence[Rule]], object]) -> None:
        self._bucket, self._purges, self._adopt = bucket, purges, adopt
        self._stored: dict[str, list[Rule]] = {}  # By object.
        self._offered = 0  # The serial number up to which the node's rules are in the bucket.
        self._read_at = -math.inf
        self._lock = threading.Lock()

    @property
    def are_known(self) -> bool:
        return time.monotonic() < self._read_at + STALE_SECONDS

    def learn(self) -> None:
        """Adopt what is new in the bucket. Raises TierFailed."""
        with self._lock:
            for _ in range(_ATTEMPTS):
                started = time.monotonic()
                try:
                    self._read()
                except Gone:  # Another node has just merged them.
                    continue
                except TierFailed:
                    self._read_at = -math.inf
                    raise
                self._read_at = started
                return
            self._read_at = -math.inf
            raise TierFailed("it lists rules that it does not have")

    def _read(self) -> None:
        names = self._bucket.list(FOLDER)
        for name in self._stored.keys() - names.keys():
            del self._stored[name]
            self._offered = 0
        new = [name for name, size in names.items() if size and name not in self._stored]
        found = dict(zip(new, self._bucket.each(self._rules_in, new), strict=True))
        self._adopt([rule for rules in found.values() for rule in rules])
        self._stored |= found

    def _rules_in(self, name: str) -> list[Rule]:
        try:
            return msgspec.json.decode(unsealed(self._bucket.get(name)), type=list[Rule])
        except ValueError as error:  # Without it, purged KV could be served.
            raise TierFailed(f"{name} is damaged ({error}): delete it, and repeat any purge") from error

    def offer(self) -> None:
        """Add what the bucket lacks, and merge its objects if they are many. Raises TierFailed."""
        with self._lock:
            merged = list(self._stored) if len(self._stored) >= MOST_OBJECTS else []
            rules, serial = [], 0 if merged else self._offered
            while serial < self._purges.serial:
                some, serial = self._purges.after(serial)
                rules += [rule for rule in some if rule.kind != "delete"]
            if rules and not merged:
                there = {rule for some in self._stored.values() for rule in some}
                rules = [rule for rule in rules if rule not in there]
            if rules:
                # It sorts after all that it replaces, so a listing in pages cannot miss both them and it.
                name = FOLDER + new_name(max([time.time(), *(_time_of(old) + 1 for old in merged)]))
                self._bucket.put(name, sealed(msgspec.json.encode(rules)))
                self._stored[name] = rules
            self._offered = serial
            for name in self._bucket.each(self._bucket.delete, merged):
                del self._stored[name]


def _time_of(name: str) -> float:
    try:
        return int(name.removeprefix(FOLDER).partition("-")[0], 16) / 1000
    except ValueError:
        return 0.0
