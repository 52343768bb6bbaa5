"""Each tenant's share of Redis.

Redis would evict the oldest keys, whoever's they are, so the nodes keep it from filling up. While there is
room, any tenant may use it. After that, the tenant that is furthest past its share gives way.
"""

import contextlib
import re
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile

from kvcairn_node.tiers.redis.entries import LENGTH, entries_in, hash_name, keys_in
from kvcairn_node.tiers.redis.ledger import Ledger, LedgerItem
from kvcairn_node.tiers.redis.link import PREFIX, RedisLink
from kvcairn_node.tiers.shared import Entry, TierFailed, TierSetup

_LEAST_HEADROOM = 16 << 20
_AUDITOR, _AUDITOR_SECONDS = PREFIX + b"auditor", 3
_LOADS_KEPT = 1024
_HINT_NAME = re.compile(PREFIX + rb"d:\{([0-9a-f]{16})[0-9a-f]{32}\}:(.{16})", re.DOTALL)
_RETIRED_SECONDS = 1800  # Nodes list their sequences three times as often.

# ARGV: a version. The lengths of the checkpoints on a page go with its last version.
_EVICT = f"""
redis.call('HDEL', KEYS[1], ARGV[1])
for _, field in ipairs(redis.call('HKEYS', KEYS[1])) do
  if field:sub(1, {len(LENGTH)}) ~= '{LENGTH.decode()}' then return end
end
redis.call('UNLINK', KEYS[1])
"""


def usable(max_bytes: int) -> int:
    """The bytes that tenants may use.

    The rest is for the directory, Redis's buffers, and a Cluster's uneven shards.
    """
    return max_bytes - min(max(max_bytes // 5, _LEAST_HEADROOM), max_bytes // 2)


def _retire_hints(link: RedisLink, names: list[bytes]) -> None:
    """Shorten the lives of hints.

    A hint that does not lead into the Redis tier need last only until its node lists it again.
    """
    hints = [found for found in map(_HINT_NAME.fullmatch, names) if found]
    in_tier = link.run([("EXISTS", hash_name(bytes.fromhex(hint[1].decode()) + hint[2])) for hint in hints])
    others = [hint[0] for hint, exists in zip(hints, in_tier, strict=True) if not exists]
    lasting = zip(others, link.run([("TTL", name) for name in others]), strict=True)
    link.run([("EXPIRE", name, _RETIRED_SECONDS) for name, seconds in lasting if seconds > _RETIRED_SECONDS])


def _tenant(entry: Entry) -> str:
    return entry.header.tenant


class RedisShares:
    """Keeps each tenant to its share of Redis. Its calls raise TierFailed."""

    def __init__(self, link: RedisLink, setup: TierSetup) -> None:
        self.used: dict[str, int] = {}  # By tenant, as last seen.
        self._link, self._locked, self._incarnation = link, setup.locked, setup.incarnation.encode()
        self._ledger = Ledger(link)
        self._loads: deque[list[Entry]] = deque(maxlen=_LOADS_KEPT)
        self._audits: list[Iterator[None]] = [iter(()), iter(())]

    def admit(self, chain: list[Entry]) -> list[Entry]:
        """Make room for a sequence. Returns as much of it as fits."""
        self.note_use(chain)
        taken = self._make_room()
        return list(takewhile(lambda entry: LedgerItem.of(entry) not in taken, chain))

    def note_use(self, chain: list[Entry]) -> None:
        if chain:
            self._ledger.use(_tenant(chain[0]), list(map(LedgerItem.of, chain)))

    def note_lease(self, chain: list[Entry]) -> None:
        """Count a sequence as used later, so that no lookup waits for the ledger."""
        self._loads.append(chain)

    def forget(self, entries: Iterable[Entry]) -> None:
        for tenant, own in groupby(sorted(entries, key=_tenant), _tenant):
            self._ledger.forget(tenant, map(LedgerItem.of, own))

    def _make_room(self) -> set[LedgerItem]:
        with contextlib.suppress(IndexError):
            for _ in range(len(self._loads)):
                self.note_use(self._loads.popleft())
        taken: set[LedgerItem] = set()
        while victim := self._victim():
            if not (items := self._ledger.take(*victim)):
                continue  # Another node was first, or the total was out of date and has now been set right.
            self._link.run(
                [("EVAL", _EVICT, 1, hash_name(item.key), item.version) for item in items]
                + [("UNLINK", chunk) for item in items for chunk in item.chunks]
            )
            taken.update(items)
        return taken

    def _victim(self) -> tuple[str, int] | None:
        """Who is to give way, and down to how many bytes."""
        self.used = used = self._ledger.totals()
        room = usable(self._link.max_bytes or 0)
        if not room or (over := sum(used.values()) - room) <= 0:
            return None
        with self._locked() as index:
            parts = {tenant: index.shares.part_of(tenant) for tenant in used}
            pool = {tenant for tenant in used if index.shares.named(tenant).quota is None}
        in_pool = sum(used[tenant] for tenant in pool)
        excess = {t: (in_pool if t in pool else used[t]) - int(parts[t] * room) for t in used if used[t]}
        tenant = max(excess, key=lambda tenant: (excess[tenant], used[tenant]))
        return (tenant, used[tenant] - min(over, excess[tenant])) if excess[tenant] > 0 else None

    def audit(self) -> None:
        """Compare a part of the ledger with what Redis holds. One node at a time does this."""
        with contextlib.suppress(TierFailed):
            self._make_room()
            claim = ("SET", _AUDITOR, self._incarnation, "NX", "EX", _AUDITOR_SECONDS)
            if self._link.run([claim, ("GET", _AUDITOR)])[1] != self._incarnation:
                return
            self._link.run([("EXPIRE", _AUDITOR, _AUDITOR_SECONDS)])
            for number, start in enumerate((self._audit_keys, self._audit_ledger)):
                if next(self._audits[number], True):
                    self._audits[number] = start()
                    next(self._audits[number], None)

    def _audit_keys(self) -> Iterator[None]:
        """Enter what the ledger has lost, or never had."""
        for names in self._link.scan(PREFIX + b"[hd]:*"):
            _retire_hints(self._link, names)
            keys = keys_in(names)
            hashes = self._link.run([("HGETALL", hash_name(key)) for key in keys])
            entries = [entry for pair in zip(keys, hashes, strict=True) for entry in entries_in(*pair)]
            missing = set(self._missing(list(map(LedgerItem.of, entries))))
            entries = [entry for entry in entries if LedgerItem.of(entry) not in missing]
            for tenant, own in groupby(sorted(entries, key=_tenant), _tenant):
                self._ledger.find(tenant, own)
            yield

    def _audit_ledger(self) -> Iterator[None]:
        """Strike out what Redis has lost."""
        for tenant in list(self.used):
            cursor = None
            while cursor != 0:
                cursor, items = self._ledger.some(tenant, cursor or 0)
                self._ledger.forget(tenant, self._missing(items))
                yield

    def _missing(self, items: list[LedgerItem]) -> list[LedgerItem]:
        """The items of which no byte is left. To Redis, EXISTS is no use of a key."""
        counts = self._link.run([("EXISTS", *(item.chunks or [hash_name(item.key)])) for item in items])
        return [item for item, count in zip(items, counts, strict=True) if not count]
