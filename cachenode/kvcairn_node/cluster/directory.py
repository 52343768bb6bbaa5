"""The directory: for some of each sequence's keys, the nodes that stored it last. It is only a hint.

A value is a flag byte for the Redis tier, a few incarnations, and a bitmap of the tail lengths of the
checkpoints on that page. The epoch is a random value that goes when Redis is emptied; a node tells clients
under which epoch it has listed all that it holds, and they ask it directly under any other.
"""

import contextlib
import secrets
import time
from collections.abc import Callable

from kvcairn.model import hashing
from kvcairn.model.identity import MAX_CANDIDATES
from kvcairn.protocol import directory_sampling
from kvcairn.protocol import messages as wire
from kvcairn_node.index.index import Index
from kvcairn_node.index.quotas.shares import SCOPE_BYTES, scope_of
from kvcairn_node.index.tree import CHECKPOINT
from kvcairn_node.storage.export import End, ends
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.redis.link import EPOCH, LOOKUP_SECONDS, PREFIX, RedisLink
from kvcairn_node.tiers.redis.primary import Command
from kvcairn_node.tiers.shared import TierFailed, TierSlow

INCARNATION_CHARS = 16
# Redis may evict hints, so a node lists everything again this often.
RELIST_SECONDS = 600
_EXPIRY_SECONDS = 7 * 86400
_LISTINGS_AT_ONCE = 64
_TAILS_AT = 1 + wire.HINTED_NODES * INCARNATION_CHARS

# ARGV: the node, or nothing for the Redis tier; the tail of a checkpoint on the first key's page, or nothing.
_LIST = f"""
for _, key in ipairs(KEYS) do
  if ARGV[1] == '' then
    redis.call('SETRANGE', key, 0, 'R')
  else
    local old, nodes = redis.call('GETRANGE', key, 1, {_TAILS_AT - 1}), ARGV[1]
    for node in string.gmatch(old, string.rep('%x', {INCARNATION_CHARS})) do
      if node ~= ARGV[1] and #nodes < {_TAILS_AT - 1} then nodes = nodes .. node end
    end
    redis.call('SETRANGE', key, 1, nodes)
  end
  redis.call('EXPIRE', key, {_EXPIRY_SECONDS})
end
if ARGV[2] ~= '' then redis.call('SETBIT', KEYS[1], {8 * _TAILS_AT} + ARGV[2], 1) end
"""


def _prefix(root_key: bytes) -> bytes:
    """The start of a space's names. It is one hash tag, so that one command reaches them all in a Cluster."""
    return b"%bd:{%b}:" % (PREFIX, root_key.hex().encode())


def listing(index: Index, end: End, node: str, fork: int = 0) -> list[Command]:
    """The commands that list a sequence for `node`, or with "" for the shared tier.

    `fork` is one more depth to list.
    """
    tree = index.tree
    if not tree.is_current(end.entry, end.generation) or not tree.length[end.entry]:
        return []
    if index.is_probe(end.entry) or index.space_of(end.entry).space.objects:
        return []
    chain = [tree.root[end.entry], *tree.chain(end.entry)]
    checkpoint = [chain.pop()] if tree.kind[end.entry] == CHECKPOINT else []
    forks = [fork] if 0 < fork < len(chain) else []
    depths = dict.fromkeys([*directory_sampling.pages_to_list(len(chain) - 1), *forks])
    prefix, listed = _prefix(tree.key[chain[0]]), [chain[depth] for depth in depths] + checkpoint
    keys = [prefix + tree.key[entry][SCOPE_BYTES:] for entry in listed]
    tail = tree.length[end.entry] - tree.length[chain[-1]] if checkpoint else ""
    return [("EVAL", _LIST, len(keys), *keys, node, tail)]


def _hint(position: int, value: bytes) -> wire.Hint:
    names = value[1:_TAILS_AT].rstrip(b"\0").decode("ascii", "replace")
    nodes = [names[at : at + INCARNATION_CHARS] for at in range(0, len(names), INCARNATION_CHARS)]
    marked = ((at, byte) for at, byte in enumerate(value[_TAILS_AT:]) if byte)
    tails = [8 * at + bit for at, byte in marked for bit in range(8) if byte << bit & 128]
    return wire.Hint(position, nodes, value.startswith(b"R"), tails[::-1][:MAX_CANDIDATES])


class Directory:
    """A node's reads and writes of the directory in Redis."""

    def __init__(self, link: RedisLink, storage: Storage, incarnation: str) -> None:
        self.listed = ""
        self._link = link
        self._storage = storage
        self._incarnation = incarnation
        self._failures = 0
        self._relist_at = 0.0

    def locate(self, tenant: str, request: wire.Locate) -> wire.Located:
        prefix = _prefix(scope_of(tenant) + request.space)
        keys = [prefix + key for key in hashing.split(request.keys)] or [prefix]
        try:
            epoch, values = self._link.run([("GET", EPOCH), ("MGET", *keys)], LOOKUP_SECONDS)
        except TierFailed as error:
            return wire.Located(timed_out=isinstance(error, TierSlow))
        hints = [_hint(position, value) for position, value in enumerate(values) if value]
        return wire.Located(epoch.decode("ascii", "replace") if epoch else "", hints[:32])

    def add(self, end: End, fork: int) -> None:
        """List a sequence for this node, before a store is answered, so that the next lookup finds it."""
        with self._storage.locked() as index:
            commands = listing(index, end, self._incarnation, fork)
        try:
            if commands:
                self._link.run(commands, LOOKUP_SECONDS)
        except TierFailed as error:
            self._failures += 1
            self.listed = ""
            if isinstance(error, TierSlow):  # The listing is late, and most likely not lost.
                return
            # A full Redis still deletes, and that tells every client at once.
            with contextlib.suppress(TierFailed):
                self._link.run([("UNLINK", EPOCH)], LOOKUP_SECONDS)

    def add_to_tier(self, end: End) -> None:
        """List a sequence as being in the shared tier. Raises TierFailed."""
        with self._storage.locked() as index:
            commands = listing(index, end, "")
        self._link.run(commands)

    def keep_listed(self, stopping: Callable[[], bool]) -> None:
        """List all that the node holds, whenever Redis may have lost that."""
        with contextlib.suppress(TierFailed):
            (epoch,) = self._link.run([("GET", EPOCH)])
            if epoch is None:
                self.listed = ""
                _, epoch = self._link.run([("SET", EPOCH, secrets.token_hex(8), "NX"), ("GET", EPOCH)])
            epoch = (epoch or b"").decode("ascii", "replace")
            if epoch == self.listed and time.monotonic() < self._relist_at:
                return
            failures = self._failures
            with self._storage.locked() as index:
                index.outbox.doubt_all()
            waiting = ends(self._storage)
            while waiting and not stopping():  # The most valuable last, so that they are the ones named.
                commands: list[Command] = []
                for end in reversed(waiting[-_LISTINGS_AT_ONCE:]):
                    with self._storage.locked() as index:
                        commands += listing(index, end, self._incarnation)
                del waiting[-_LISTINGS_AT_ONCE:]
                self._link.run(commands)
            if failures == self._failures:
                self.listed, self._relist_at = epoch, time.monotonic() + RELIST_SECONDS
