"""Purge and delete rules in Redis: a stream that each node follows, and adds its own to.

A node that no longer finds its place in the stream knows that Redis has lost data or gone back in time.
"""

import contextlib
import threading
from collections.abc import Iterable

import msgspec

from kvcairn.protocol.admin_messages import RULES_AT_ONCE, Rule
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.storage.purging import Purging
from kvcairn_node.tiers.redis.link import PREFIX, RedisLink
from kvcairn_node.tiers.redis.tier import RedisTier
from kvcairn_node.tiers.shared import SharedTier, TierFailed

_STREAM = PREFIX + b"rules"
_FORMAT_1_HASH = PREFIX + b"purges"


def _decoded(values: Iterable[bytes]) -> list[Rule]:
    rules = []
    for value in values:
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            rules.append(msgspec.json.decode(value, type=Rule))
    return rules


class SharedRules:
    """Keeps a node's purge and delete rules the same as those in Redis."""

    def __init__(self, link: RedisLink, tier: SharedTier, purges: Purges, purging: Purging) -> None:
        self.swept = 0  # Entries that purges have removed from Redis.
        self._link, self._purges, self._purging = link, purges, purging
        self._parts, self._tier = tier.parts, next(p for p in tier.parts if isinstance(p, RedisTier))
        self._tier.knows_rules = False
        self._lock, self._is_sweeping = threading.Lock(), False
        self._start_over()

    @property
    def are_known(self) -> bool:
        """Whether the last look at them worked, or another shared tier can be read without them."""
        return any(part.knows_rules for part in self._parts)

    def _start_over(self) -> None:
        self._place = b""  # The id of the last item that was read.
        self._offered = 0  # The serial number up to which the node's rules are in Redis.
        self._ids: dict[Rule, bytes] = {}
        self._repeats: list[bytes] = []

    def share(self) -> None:
        """Learn what is new in Redis, and add what it lacks. Raises TierFailed."""
        with self._lock:
            try:
                self._read()
            except TierFailed:
                self._tier.knows_rules = False
                raise
            self._tier.knows_rules = True
            if self._offered < self._purges.serial:
                self._write()
                self._read()
            if len(self._ids) + len(self._repeats) > 2 * self._purges.counts.total() + RULES_AT_ONCE:
                self._trim()

    def share_unless_busy(self) -> None:
        """`share`, unless a sweep is under way. That can take long, and shares what came meanwhile."""
        if not self._is_sweeping:
            self.share()

    def _read(self) -> None:
        while True:
            (items,) = self._link.run([("XRANGE", _STREAM, self._place or "-", "+", "COUNT", RULES_AT_ONCE)])
            if not self._place:
                self._offered = 0
                self._purging.drop(_decoded(self._link.run([("HVALS", _FORMAT_1_HASH)])[0]))
            elif not items or items.pop(0)[0] != self._place:
                self._start_over()
                continue
            found = [(rule, name) for name, fields in items for rule in _decoded(fields.values())]
            self._purging.drop([rule for rule, _ in found])
            self._repeats += [name for rule, name in found if self._ids.setdefault(rule, name) != name]
            self._place = items[-1][0] if items else self._place
            if len(items) < RULES_AT_ONCE - 1:
                return

    def _write(self) -> None:
        missing, serial = [], self._offered
        while serial < self._purges.serial:
            rules, serial = self._purges.after(serial)
            missing += [rule for rule in rules if rule not in self._ids]
        if any(rule.kind == "purge" for rule in missing):
            self._is_sweeping = True
            try:
                self.swept += self._tier.sweep()  # First, so that a sweep that is cut short is done again.
            finally:
                self._is_sweeping = False
        for first in range(0, len(missing), RULES_AT_ONCE):
            some = missing[first : first + RULES_AT_ONCE]
            self._link.run([("XADD", _STREAM, "*", "rule", msgspec.json.encode(rule)) for rule in some])
        self._offered = serial

    def _trim(self) -> None:
        """Remove the rules that have ended from the stream.

        Of a rule that is there twice, every node leaves the first.
        """
        spare = self._repeats + [name for rule, name in self._ids.items() if rule not in self._purges]
        self._link.run([("XDEL", _STREAM, *spare[at : at + 512]) for at in range(0, len(spare), 512)])
        self._start_over()
