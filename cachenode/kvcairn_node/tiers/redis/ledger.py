"""What each tenant holds in Redis, over all nodes together. It is kept there, and costs only what is written.

A tenant's entries are a sorted set by last use. Their total is in the same set, so that the two are lost or
rolled back together, and each change copies it to a hash of all totals.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from kvcairn.model.hashing import DIGEST_BYTES
from kvcairn_node.index.quotas.shares import SCOPE_BYTES
from kvcairn_node.tiers.redis.entries import chunk_names
from kvcairn_node.tiers.redis.link import PREFIX, RedisLink
from kvcairn_node.tiers.shared import Entry

_TOTALS = PREFIX + b"{ledger}"
_AT_ONCE = 256
_KEY_END = SCOPE_BYTES + DIGEST_BYTES
_VERSION_END = _KEY_END + DIGEST_BYTES

# An entry costs its names and header, and its bytes as jemalloc rounds them up. The total is the score of the
# empty member, below zero. A use counts up from 1, and what was found comes before that, the deepest first.
_START = f"""
local set, total = KEYS[2], -1 - (redis.call('ZSCORE', KEYS[2], '') or -1)
local function cost(member)
  return 1024 + math.ceil(1.25 * (tonumber(member:sub({_VERSION_END + 1})) or 0))
end
local gone = {{}}
"""
_END = """
if total > 0 and redis.call('ZCOUNT', set, 0, '+inf') > 0 then
  redis.call('ZADD', set, -1 - total, '')
  redis.call('HSET', KEYS[1], ARGV[1], total)
else
  redis.call('UNLINK', set)
  redis.call('HDEL', KEYS[1], ARGV[1])
end
return gone
"""
_USE = """
local last = math.max(1, tonumber(redis.call('ZRANGE', set, -1, -1, 'WITHSCORES')[2] or 1))
for n = 2, #ARGV do total = total + cost(ARGV[n]) * redis.call('ZADD', set, last + n, ARGV[n]) end
"""
_FIND = """
for n = 2, #ARGV, 2 do
  total = total + cost(ARGV[n]) * redis.call('ZADD', set, 'NX', 1 / (1 + ARGV[n + 1]), ARGV[n])
end
"""
_FORGET = "for n = 2, #ARGV do total = total - cost(ARGV[n]) * redis.call('ZREM', set, ARGV[n]) end"
_TAKE = f"""
for _, member in ipairs(redis.call('ZRANGE', set, 1, {_AT_ONCE})) do
  if total <= tonumber(ARGV[2]) then break end
  total = total - cost(member) * redis.call('ZREM', set, member)
  table.insert(gone, member)
end
"""


class LedgerItem(NamedTuple):
    """An entry, as the ledger names it."""

    key: bytes
    version: bytes
    size: int

    @classmethod
    def of(cls, entry: Entry) -> "LedgerItem":
        return cls(entry.key, entry.version, entry.header.size)

    @classmethod
    def decode(cls, member: bytes) -> "LedgerItem":
        size = member[_VERSION_END:]
        return cls(member[:_KEY_END], member[_KEY_END:_VERSION_END], int(size) if size.isdigit() else 0)

    def encode(self) -> bytes:
        return b"%b%b%d" % self

    @property
    def chunks(self) -> list[bytes]:
        return chunk_names(*self)


def _set(tenant: str) -> bytes:
    return b"%b:%b" % (_TOTALS, tenant.encode())


class Ledger:
    """The account in Redis of each tenant's entries. Its calls raise TierFailed."""

    def __init__(self, link: RedisLink) -> None:
        self._link = link

    def totals(self) -> dict[str, int]:
        (totals,) = self._link.run([("HGETALL", _TOTALS)])
        return {name.decode(): int(n) for name, n in totals.items() if name.isascii() and n.isdigit()}

    def use(self, tenant: str, chain: Sequence[LedgerItem]) -> None:
        """Mark a sequence as used.

        Ancestors count as used later, so that a sequence is evicted from its end.
        """
        self._change(_USE, tenant, [item.encode() for item in reversed(chain)])

    def find(self, tenant: str, entries: Iterable[Entry]) -> None:
        """Enter the entries that it lacks, as the least recently used."""
        self._change(
            _FIND, tenant, [each for e in entries for each in (LedgerItem.of(e).encode(), e.header.length)]
        )

    def forget(self, tenant: str, items: Iterable[LedgerItem]) -> None:
        self._change(_FORGET, tenant, [item.encode() for item in items])

    def take(self, tenant: str, leaving_bytes: int) -> list[LedgerItem]:
        """Take out some of the least recently used.

        Nodes that do this at once take no more than one would.
        """
        return list(map(LedgerItem.decode, self._change(_TAKE, tenant, [leaving_bytes])))

    def some(self, tenant: str, cursor: int) -> tuple[int, list[LedgerItem]]:
        """One step of a scan through a tenant's items, from cursor 0 to cursor 0."""
        ((cursor, scored),) = self._link.run([("ZSCAN", _set(tenant), cursor, "COUNT", _AT_ONCE)])
        return cursor, [LedgerItem.decode(member) for member, _ in scored if member]

    def _change(self, script: str, tenant: str, arguments: list[Any]) -> list[bytes]:
        call, taken = ("EVAL", _START + script + _END, 2, _TOTALS, _set(tenant), tenant), []
        for at in range(0, len(arguments) or 1, _AT_ONCE):
            taken += self._link.run([(*call, *arguments[at : at + _AT_ONCE])])[0]
        return taken
