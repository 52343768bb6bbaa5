"""Matches, leases and writes over the tree."""

import secrets
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

from kvcairn import _digests
from kvcairn import _protocol as wire
from kvcairn_node.config import Config, WritePolicy
from kvcairn_node.index.conversations import Conversations, Heritage
from kvcairn_node.index.extents import EXTENT_BYTES, RUN, Extents, Runs, extents_for
from kvcairn_node.index.policy import LeastRecentlyUsed, Policy
from kvcairn_node.index.records import Record
from kvcairn_node.index.residency import DiskSpace, Residency
from kvcairn_node.index.tree import CHECKPOINT, NONE, PAGE, ROOT, Tree

MAX_LEASES = 1 << 16


class Gone(Exception):
    """What a lease or a write stood on is no longer there."""


@dataclass(slots=True)
class Lease:
    chain: list[int]
    generation: int  # Of the last entry, which goes before any other.
    deadline: float


@dataclass(slots=True)
class Write:
    """A store under way. Its entries count from 0: the pages, then the checkpoint."""

    request: wire.Prepare
    keys: list[bytes]
    tip: int  # The last entry that is in the tree. It is held.
    generation: int
    next: int
    end: int
    heritage: Heritage
    to_disk: bool
    cut: str  # Why `end` is short of what was offered.

    @property
    def pages(self) -> int:
        return len(self.keys) - 1

    def size(self, position: int) -> int:
        checkpoint = self.request.checkpoint
        return checkpoint.size if checkpoint and position == self.pages else self.request.page_bytes


class Index:
    def __init__(
        self,
        config: Config,
        disk_extents: int = 0,
        disk_slots: int = 0,
        records: Sequence[Record] = (),
        policy: Callable[[Tree], Policy] = LeastRecentlyUsed,
    ) -> None:
        """`records` are what the disk holds, each after its parent."""
        self.tree = Tree()
        self.leases: dict[int, Lease] = {}  # In order of their deadlines.
        self._config = config
        self._policy = policy(self.tree)
        self._conversations = Conversations(self.tree)
        disk = None
        if disk_extents:
            used = (run for record in records for run in RUN.iter_unpack(record.runs))
            disk = DiskSpace(Extents(disk_extents, used), disk_slots, {record.slot for record in records})
        host = Extents(config.host_bytes // EXTENT_BYTES)
        write_back = config.write_policy == WritePolicy.BACK
        self.residency = Residency(
            self.tree, self._policy, host, disk, write_back, self._conversations.forget
        )
        self._recover(records)

    # Reading

    def match(self, chain: list[bytes], recurrent: bool) -> wire.Found:
        # A page outlives its descendants, so the keys that are present come first.
        present = bisect_left(chain, True, key=lambda key: self.tree.newest(key) == NONE)
        lengths: list[int] = []
        for key in reversed(chain[:present]):
            if here := self.tree.checkpoint_lengths(key):
                lengths += here
                # A checkpoint with no tail fits for certain, so none before it can be the longest.
                if here[-1] == self.tree.length[self.tree.newest(key)] or len(lengths) >= wire.MAX_CANDIDATES:
                    break
            if not recurrent:
                break
        return wire.Found(max(present - 1, 0), lengths[: wire.MAX_CANDIDATES])

    def acquire(self, keys: list[bytes], now: float) -> wire.Leased:
        """Lease the first of `keys` that is present."""
        tree, entry = self.tree, self._first_present(keys)
        if entry == NONE or len(self.leases) >= MAX_LEASES:
            return wire.Leased()
        chain = tree.chain(entry)
        if extents_for(max(tree.size[chain[0]], tree.size[entry])) > self.residency.host.capacity:
            return wire.Leased()  # Written under a larger host tier; it cannot pass through this one.
        self.residency.hold(entry)
        self._policy.touch(chain)
        self._conversations.hit(entry)
        if self._deserves_disk(self._conversations.hits(entry)):
            self.residency.save(entry)
        lease = secrets.randbits(62) + 1
        self.leases[lease] = Lease(chain, tree.generation[entry], now + self._config.lease_seconds)
        checkpoint_bytes = tree.size[entry] if tree.kind[entry] == CHECKPOINT else 0
        return wire.Leased(lease, tree.length[entry], checkpoint_bytes, self._origins(chain))

    def renew(self, lease_id: int, now: float) -> list[int]:
        """The entries of a lease, whose time starts again."""
        lease = self.leases.get(lease_id)
        if lease is None or lease.deadline <= now:
            raise Gone("the lease has expired or was given back")
        if self.tree.generation[lease.chain[-1]] != lease.generation:
            raise Gone("part of the sequence was damaged and has been dropped")
        lease.deadline = now + self._config.lease_seconds
        self.leases[lease_id] = self.leases.pop(lease_id)
        return lease.chain

    def release(self, lease_id: int) -> None:
        if lease := self.leases.pop(lease_id, None):
            self._unhold(lease.chain[-1], lease.generation)

    def expire(self, now: float) -> int:
        expired = []
        for lease_id, lease in self.leases.items():
            if lease.deadline > now:
                break
            expired.append(lease_id)
        for lease_id in expired:
            self.release(lease_id)
        return len(expired)

    def _first_present(self, keys: list[bytes]) -> int:
        entries = map(self.tree.newest, keys)
        return next((entry for entry in entries if entry != NONE and self.tree.kind[entry] != ROOT), NONE)

    def _origins(self, chain: list[int]) -> wire.Origins:
        origin, length = self.tree.origin, self.tree.length
        ends = [entry for entry, after in pairwise(chain) if origin[entry] != origin[after]]
        return [(length[entry], origin[entry]) for entry in [*ends, chain[-1]]]

    def _unhold(self, entry: int, generation: int) -> None:
        if self.tree.generation[entry] == generation:
            self.residency.unhold(entry)

    def _deserves_disk(self, hits: int) -> bool:
        if self._config.write_policy == WritePolicy.SELECTIVE:
            return hits >= self._config.hit_threshold
        return self._config.write_policy == WritePolicy.THROUGH

    # Writing

    def prepare(self, request: wire.Prepare) -> Write:
        """Skip what is here already. The caller must `finish` the write."""
        keys, seals = _digests.split(request.chain), _digests.split(request.seals)
        root = self._root(keys[0])
        self.residency.hold(root)
        offered = len(keys) - 1 + (request.checkpoint is not None)
        write = Write(request, keys, root, self.tree.generation[root], 0, offered, Heritage(0, 0), False, "")
        tip = root
        while write.next < offered:
            entry = self._existing(write, tip, seals[write.next] if write.next < len(seals) else b"")
            if entry == NONE:
                break
            tip, write.next = entry, write.next + 1
        self._advance(write, tip)
        if write.next < offered:
            self._fit(write)
            earlier = self._first_present(_digests.split(request.earlier))
            continued = tip if earlier == NONE else earlier
            write.heritage = (
                self._conversations.begin() if continued == root else self._conversations.claim(continued)
            )
            write.to_disk |= self._deserves_disk(write.heritage.hits)
        return write

    def publish(self, write: Write, reserved: Runs, seal: bytes) -> None:
        """Make the write's next entry visible. Unless this raises, `reserved` is taken care of."""
        tree, request, size = self.tree, write.request, write.size(write.next)
        if tree.generation[write.tip] != write.generation:
            raise Gone("the start of the sequence was damaged and has been dropped")
        if request.checkpoint and write.next == write.pages:
            kind, key, length = CHECKPOINT, request.checkpoint.key, request.checkpoint.length
        else:
            kind, key, length = PAGE, write.keys[write.next + 1], (write.next + 1) * request.page_tokens
        entry = self._existing(write, write.tip, seal)
        if entry != NONE:  # Another writer was faster.
            self.residency.unreserve(reserved, size)
        elif kind == CHECKPOINT and not self.residency.trim_checkpoints(self._config.max_checkpoints - 1):
            self.residency.unreserve(reserved, size)
            write.end, write.cut = write.next, "no_room"
            return
        else:
            version = _digests.version(tree.version[write.tip], key, seal)
            span = min(
                bisect_left(request.origins, length, key=lambda span: span[0]), len(request.origins) - 1
            )
            entry = tree.add(kind, write.tip, key, version, length, size, request.origins[span][1])
            self._policy.touch([entry])
            self.residency.add_to_host(entry, reserved)
            for superseded in self._conversations.add(entry, write.heritage):
                self._policy.supersede(superseded)
                self.residency.reconsider(superseded)
        self._advance(write, entry)
        write.next += 1
        if write.to_disk:
            self.residency.save(entry)

    def finish(self, write: Write) -> wire.Stored:
        if self.tree.generation[write.tip] != write.generation:
            return wire.Stored(0, "damaged")
        self._policy.touch(self.tree.chain(write.tip))
        if write.to_disk:
            self.residency.save(write.tip)
        useless = write.cut and write.request.recurrent
        stored = wire.Stored(0 if useless else self.tree.length[write.tip], write.cut)
        self.residency.unhold(write.tip)
        return stored

    def _root(self, space: bytes) -> int:
        root = self.tree.newest(space)
        if root == NONE:
            root = self.tree.add_root(space)
            self.residency.add_root(root)
        elif self.tree.kind[root] != ROOT:
            raise Gone("a chain of keys must start at a space")
        return root

    def _existing(self, write: Write, parent: int, seal: bytes) -> int:
        """The entry that already serves for the write's next one, or NONE."""
        tree, checkpoint = self.tree, write.request.checkpoint
        if checkpoint and write.next == write.pages:
            key, seal = checkpoint.key, checkpoint.seal
        else:
            key = write.keys[write.next + 1]
        # In a mixed space the first version serves all, but a checkpoint of another size holds other state.
        entry = NONE if write.request.strict else tree.newest(key)
        if entry != NONE and tree.parent[entry] == parent and tree.size[entry] == write.size(write.next):
            return entry
        return tree.find(key, _digests.version(tree.version[parent], key, seal))

    def _advance(self, write: Write, entry: int) -> None:
        self.residency.hold(entry)
        self.residency.unhold(write.tip)
        write.tip, write.generation = entry, self.tree.generation[entry]

    def _fit(self, write: Write) -> None:
        """Cut a write to what the tiers can hold, before it evicts anything in vain."""
        host, disk = self.residency.host.capacity, self.residency.disk
        page = extents_for(write.request.page_bytes)
        last = extents_for(write.size(write.end - 1))
        total = (write.end - 1) * page + last
        if total <= host:
            return
        # Loads and stores pass through the host tier an entry at a time.
        fitting = min(write.pages, host // page)
        if disk and page <= host:
            fitting = max(fitting, min(write.pages, disk.slots, disk.extents.capacity // page))
            if last <= host and write.end <= disk.slots and total <= disk.extents.capacity:
                fitting = write.end
        if fitting < write.end:
            write.cut = "too_large"
            write.end = write.next if write.request.recurrent else max(write.next, fitting)
        # Part of it has to go down whatever the policy, and a part alone could not be resumed there.
        write.to_disk = write.end > max(write.next, host // page) or not write.cut

    # The disk's table

    def record(self, entry: int) -> Record:
        tree, parent = self.tree, self.tree.parent[entry]
        return Record(
            slot=self.residency.slot[entry],
            runs=self.residency.disk_runs[entry],
            is_checkpoint=tree.kind[entry] == CHECKPOINT,
            is_first=tree.kind[parent] == ROOT,
            key=tree.key[entry],
            version=tree.version[entry],
            parent_version=tree.version[parent],
            length=tree.length[entry],
            size=tree.size[entry],
            hits=self._conversations.hits(entry),
            origin=tree.origin[entry],
        )

    def _recover(self, records: Sequence[Record]) -> None:
        entries: dict[bytes, int] = {}
        for r in records:
            parent = self._root(r.parent_version) if r.is_first else entries[r.parent_version]
            kind = CHECKPOINT if r.is_checkpoint else PAGE
            entries[r.version] = self.tree.add(kind, parent, r.key, r.version, r.length, r.size, r.origin)
        for r in sorted(records, key=lambda record: record.sequence):
            entry = entries[r.version]
            self._policy.touch([entry])
            self._conversations.add(entry, self._conversations.begin(r.hits))
            self.residency.add_to_disk(entry, r.slot, r.runs)
        self.residency.trim_checkpoints(self._config.max_checkpoints)
