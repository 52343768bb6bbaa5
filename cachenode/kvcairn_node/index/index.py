"""The index's parts, and reading from it: matches, leases, purges, and what outlives a restart."""

from array import array
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from kvcairn.model.identity import MAX_CANDIDATES, SpaceInfo
from kvcairn.protocol import messages as wire
from kvcairn.protocol.admin_messages import Rule, TenantSpace
from kvcairn_node.config import Config
from kvcairn_node.index.allocation.disk_space import DiskSpace
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, Extents, extents_for
from kvcairn_node.index.eviction.conversations import Conversations, Lineage
from kvcairn_node.index.eviction.policy import POLICIES
from kvcairn_node.index.eviction.sessions import Sessions
from kvcairn_node.index.eviction.sizing import SizingEstimator
from kvcairn_node.index.eviction.turns import Fingerprints, fingerprints_of
from kvcairn_node.index.leases import Gone, Leases
from kvcairn_node.index.losses import LossLog
from kvcairn_node.index.quotas.shares import SCOPE_BYTES, Share, Shares, scope_of
from kvcairn_node.index.records import EntryRecord
from kvcairn_node.index.residency import states
from kvcairn_node.index.residency.churn import Churn
from kvcairn_node.index.residency.copies import Copies, is_shared
from kvcairn_node.index.residency.outbox import Outbox
from kvcairn_node.index.residency.pins import Pins
from kvcairn_node.index.residency.residency import Residency
from kvcairn_node.index.residency.room import HostRoom
from kvcairn_node.index.residency.saves import DiskSaves
from kvcairn_node.index.residency.swaps import Swaps
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.index.rules.retention import Retention
from kvcairn_node.index.tree import CHECKPOINT, NONE, PAGE, ROOT, Tree

# A space of this model is the node's own, and is neither listed nor copied anywhere.
PROBE_MODEL = "kvcairn/probe@1"


class Held(NamedTuple):
    """The entries that a lease holds."""

    chain: Sequence[int]
    generation: int  # Of the last entry, which goes before any other.


class DiskContents(NamedTuple):
    """The disks' room and contents. Records are in the order of writing; spaces are by their roots' keys."""

    extents: int
    slots: int
    records: Sequence[EntryRecord] = ()
    spaces: Mapping[bytes, TenantSpace] = {}
    disks: int = 1  # Each has an equal part of the extents and slots.


class Index:
    """All that a node knows of its entries. Keys here have their tenant's scope in front."""

    def __init__(self, config: Config, contents: DiskContents | None = None, now: float = 0.0) -> None:
        self.config = config
        self.now = now  # The wall clock, as its owner last set it.
        self.tree = tree = Tree()
        self.policy = POLICIES[config.policy](tree, lambda: self.now)
        self.conversations = Conversations(tree)
        self.sessions = Sessions(tree, self.policy)
        host, disk = Extents(config.host_bytes // EXTENT_BYTES), None
        self.capacity = contents.extents if contents else host.capacity
        self.shares = Shares(tree, self.capacity, host.capacity)
        self.history = LossLog()
        self.churn = Churn()
        self.purges = Purges(Retention(lambda: self.now, config.retention_seconds))
        self.spaces: dict[int, TenantSpace] = {}  # By root.
        self.leases = Leases[Held](config.lease_seconds, self.shares.leases)
        self.outbox = Outbox(tree, config.hit_threshold, self.is_probe)
        if contents:
            used = [(record.slot, record.runs) for record in contents.records]
            disk = DiskSpace(contents.disks, contents.extents, contents.slots, used)
        device = Extents(config.device_bytes // EXTENT_BYTES) if config.device_bytes else None
        self.residency = Residency(
            tree, self.policy, host, disk, device, config.write_policy, self.shares, self._on_remove
        )
        self.room = HostRoom(
            tree,
            self.policy,
            self.shares,
            self.residency,
            self.outbox,
            config.write_policy,
            self._revoke_lease,
        )
        self.saves = disk and DiskSaves(
            tree, self.shares, self.residency, config.write_policy, self._revoke_lease
        )
        self.swaps = Swaps(config, tree, self.policy, self.shares, self.residency) if device else None
        # What lookups have yet to teach the policy, in order. It takes longer than answering them does.
        self.backlog: deque[Callable[[], None]] = deque()
        self.streamed: set[int] = set()  # Ends of sequences that are being read straight from the disk.
        self.pins = Pins(tree, self.residency, self.shares)
        self.copies = Copies(tree, self.policy, self.residency, self.shares, self.pins)
        self.sizing = SizingEstimator(self.policy, self.capacity, lambda: self.now)
        if contents:
            self._recover(contents)

    # Entries

    def space_of(self, entry: int) -> TenantSpace:
        return self.spaces[self.tree.root[entry]]

    def is_probe(self, entry: int) -> bool:
        return self.space_of(entry).space.model == PROBE_MODEL

    def root(self, share: Share, space: SpaceInfo) -> int:
        """The root of a space, which is made if it is new.

        A root goes with its last child, so the caller must give it one or hold it.
        """
        root = self.tree.newest(share.scope + space.digest)
        if root == NONE:
            root = self.tree.add_root(share.scope + space.digest, space.digest)
            self.shares.owner[root] = share.number
            self.spaces[root] = TenantSpace(share.tenant, space)
            self.residency.add_root(root)
        elif self.tree.kind[root] != ROOT:
            raise Gone("a chain of keys must start at a space")
        return root

    def register(self, line: list[int], lineage: Lineage) -> None:
        """Record entries of one sequence that are new in the tree, before they are given a tier."""
        owner, share = self.shares.owner, self.shares.of(self.tree.root[line[0]])
        for entry in line:
            owner[entry] = share.number
        share.checkpoints += self.tree.kind[line[-1]] == CHECKPOINT
        self.policy.add(line)
        for superseded in self.conversations.add(line, lineage):
            self.policy.supersede(superseded)
            self.residency.reconsider(superseded)
            self.sizing.forget(int(self.fingerprint_of(superseded)[0]))

    def end_session(self, tenant: str, session: bytes) -> list[int]:
        """Let what only this session has stored go first. Call it until it returns no more entries."""
        self.note_given_up(entries := self.sessions.end(scope_of(tenant) + session))
        return entries

    def tokens_in(self, entries: list[int]) -> int:
        return sum(self.tree.length[entry] - self.tree.length[self.tree.parent[entry]] for entry in entries)

    def note_given_up(self, entries: list[int]) -> None:
        """Act on the new rank of entries that no conversation needs any more."""
        tree = self.tree
        for entry in entries:
            self.residency.reconsider(entry)
        if entries:
            keys = b"".join([tree.key[entry][SCOPE_BYTES:] for entry in entries])
            for name in fingerprints_of(tree.key[entries[0]][:SCOPE_BYTES], keys).tolist():
                self.sizing.forget(name)

    def fingerprint_of(self, entry: int) -> Fingerprints:
        key = self.tree.key[entry]
        return fingerprints_of(key[:SCOPE_BYTES], key[SCOPE_BYTES:])

    def _on_remove(self, subtree: list[int], cause: str) -> None:
        tree, is_lost = self.tree, cause != "moved" and not self.is_probe(subtree[0])
        if tree.kind[subtree[0]] == ROOT:
            del self.spaces[subtree[0]]
            subtree = subtree[1:]
        self.outbox.forget(subtree)
        self.sessions.removing(subtree)
        self.streamed.difference_update(subtree)
        for entry in subtree:
            if entry in self.pins.until:
                self.pins.forget(entry)
            if entry in self.copies.ends:
                self.copies.forget(entry)
            if is_lost:
                self.history.lost(tree.key[entry], cause, self.now)
            if tree.kind[entry] == CHECKPOINT:
                self.shares.of(entry).checkpoints -= 1
                if is_lost:
                    self.history.lost_checkpoint(tree.key[tree.parent[entry]], tree.length[entry])

    def first_present(self, keys: Iterable[bytes]) -> int:
        entries = map(self.tree.newest, keys)
        return next((entry for entry in entries if entry != NONE and self.tree.kind[entry] != ROOT), NONE)

    def live(self, ids: range) -> list[int]:
        """The pages and checkpoints among these ids. Long walks take a range at a time."""
        state = self.residency.state
        return [entry for entry in ids[: max(0, len(state) - ids.start)] if state[entry] in states.LIVE]

    # Reading

    def match(self, chain: list[bytes], recurrent: bool) -> wire.Found:
        tree = self.tree
        present = tree.count_present(chain)
        pages = max(present - 1, 0)
        usable = chain[0 if recurrent else pages : pages + 1][::-1]
        lengths: list[int] = []
        for key in tree.with_checkpoints(usable):
            lengths += tree.checkpoint_lengths(key)
            # A checkpoint with no tail fits for certain, so none before it can be the longest.
            if lengths[-1] == tree.length[tree.newest(key)] or len(lengths) >= MAX_CANDIDATES:
                break
        gone = self.history.lost_lengths(usable)
        shared = bool(present) and is_shared(tree, tree.newest(chain[pages]))
        return wire.Found(pages, lengths[:MAX_CANDIDATES], gone[:MAX_CANDIDATES], shared)

    def note_lookup(self, chain: list[bytes], digests: bytes, own_pages: int = 0) -> None:
        """Queue a lookup for the policy to learn from. `digests` are the same keys as a client sends them."""
        self.backlog.append(partial(self._learn_from_lookup, chain, digests, own_pages))

    def _learn_from_lookup(self, chain: list[bytes], digests: bytes, own_pages: int) -> None:
        pages = max(self.tree.count_present(chain) - 1, 0)
        fingerprints = fingerprints_of(chain[0][:SCOPE_BYTES], digests)[1:]
        running_grade = self.policy.looked_up(fingerprints, pages, self.tree.newest(chain[pages]))
        self.sizing.looked_up(fingerprints, own_pages, running_grade)

    def acquire(
        self, checkpoints: list[bytes], last_page: bytes, recurrent: bool, now: float | None
    ) -> wire.Leased:
        """Lease the first checkpoint that is present, or else the page. Without `now`, only describe it."""
        tree, residency = self.tree, self.residency
        entry = self.first_present(checkpoints if recurrent else [*checkpoints, last_page])
        if entry == NONE:
            return wire.Leased()
        chain, lease = tree.chain(entry), 0
        if extents_for(max(tree.size[chain[0]], tree.size[entry])) > residency.host.capacity:
            return wire.Leased()  # Written under a larger host tier; it cannot pass through this one.
        if residency.reads_hang and any(residency.state[e] in (states.DISK, states.LOADING) for e in chain):
            return wire.Leased()
        origins, tenant = self.origins(chain), self.shares.of(entry).tenant
        if any(self.purges.retention.is_over(tenant, origin) for _, origin in origins):
            return wire.Leased()
        if now is not None:
            held = Held(array("i", chain), tree.generation[entry])  # A ninth of a list's size.
            lease = self.leases.grant(tenant, held, now)
            if not lease:
                return wire.Leased()
            residency.hold(entry)
            self.backlog.append(partial(self._count_hit, held, bool(checkpoints) and not recurrent))
        return wire.Leased(
            lease=lease,
            length=tree.length[entry],
            checkpoint_bytes=tree.size[entry] if tree.kind[entry] == CHECKPOINT else 0,
            origins=origins,
            tier=self._slowest_tier(chain[0], entry),
            history=self.history_of(entry),
            other_history=recurrent and self._parts_from(tree.newest(last_page), tree.parent[entry]),
        )

    def _count_hit(self, held: Held, had_tail: bool) -> None:
        if self.tree.is_current(entry := held.chain[-1], held.generation):
            self.policy.touch(held.chain)
            self.copies.demote(entry)
            if had_tail:
                self.policy.offered_tail(taken=self.tree.kind[entry] == CHECKPOINT)
            self.conversations.hit(entry)
            self.copy_down(entry, self.conversations.hits(entry))

    def catch_up(self) -> None:
        while self.backlog:
            self.backlog.popleft()()

    def _slowest_tier(self, *entries: int) -> str:
        others = [self.residency.state[entry] for entry in entries if not self.residency.on_device[entry]]
        return "disk" if states.DISK in others else "host" if others else "device"

    def tiers_of(self, keys: list[bytes]) -> list[str]:
        """The tier of each page or checkpoint, or "" for one that is not here."""
        entries = [self.first_present([key]) for key in keys]
        return ["" if entry == NONE else self._slowest_tier(entry) for entry in entries]

    def history_of(self, end: int) -> wire.History:
        page = self.tree.parent[end] if self.tree.kind[end] == CHECKPOINT else end
        pages = self.tree.length[page] // self.space_of(end).space.page_tokens
        return wire.History(pages, self.tree.version[page])

    def copy_up(self, chain: Sequence[int]) -> None:
        """Offer the device tier a sequence that has just been stored or read."""
        if self.swaps and chain and not self.is_probe(chain[-1]):
            self.swaps.consider(chain, self.conversations.hits(chain[-1]))

    def _parts_from(self, page: int, ancestor: int) -> bool:
        while page != NONE and self.tree.length[page] > self.tree.length[ancestor]:
            page = self.tree.parent[page]
        return page not in (NONE, ancestor)

    def copy_down(self, entry: int, hits: int) -> None:
        """Queue a sequence for each lower tier whose write policy wants it now."""
        if self.config.write_policy.copies(hits, self.config.hit_threshold):
            self.residency.save(entry)
        self.outbox.consider(entry, hits)

    def origins(self, chain: list[int]) -> wire.Origins:
        runs = groupby(chain, self.tree.origin.__getitem__)
        return [(self.tree.length[list(entries)[-1]], origin) for origin, entries in runs]

    def names(self, entries: Sequence[int]) -> tuple[bytes, bytes]:
        """The keys of these consecutive entries, and their versions after that of their parent."""
        tree = self.tree
        keys = np.frombuffer(b"".join([tree.key[entry] for entry in entries]), np.uint8)
        versions = tree.version[tree.parent[entries[0]]] + tree.version.join(entries)
        return keys.reshape(len(entries), -1)[:, SCOPE_BYTES:].tobytes(), versions

    def renew(self, tenant: str | None, lease: int, now: float) -> Sequence[int]:
        """Start a lease's time again, and return its entries."""
        held = self.leases.renew(tenant, lease, now)
        if not self.tree.is_current(held.chain[-1], held.generation):
            raise Gone("part of the sequence was damaged or purged, and has been dropped")
        return held.chain

    def let_go(self, ended: list[Held]) -> int:
        for held in ended:
            if self.tree.is_current(held.chain[-1], held.generation):
                self.residency.unhold(held.chain[-1])
        return len(ended)

    # Budgets and purges

    def _revoke_lease(self) -> bool:
        return bool(self.let_go(self.leases.end_oldest(lambda tenant: self.shares.named(tenant).excess > 0)))

    def set_quotas(self, quota_bytes: dict[str, int]) -> None:
        """Set the tenants' quotas. That evicts nothing, so a mistake can be put right."""
        self.shares.set_quotas(quota_bytes)
        self.residency.budgets.apply_quotas()

    def is_purged(self, entry: int) -> bool:
        home = self.space_of(entry)
        key = self.tree.key[entry] if home.space.objects else b""
        return self.purges.cover(home.tenant, home.space.model, self.tree.origin[entry], key)

    def apply_delete(self, rule: Rule) -> None:
        entry = self.tree.newest(scope_of(rule.tenant) + rule.key)
        if entry != NONE and self.tree.kind[entry] == PAGE and self.is_purged(entry):
            self.residency.remove(entry, "deleted")

    def raise_objects(self, ids: range, orders: Mapping[str, int]) -> None:
        """Raise each tenant's objects to its order here, since they have passed every delete up to that."""
        for entry in self.live(ids):
            home, origin = self.space_of(entry), self.tree.origin[entry]
            if home.space.objects and origin.order < orders.get(home.tenant, 0):
                self.tree.origin[entry] = replace(origin, order=orders[home.tenant])

    def apply_purges(self, ids: range) -> tuple[int, int]:
        """Remove what the rules cover among these ids, with what follows it.

        Returns how many entries went, and the lowest order left.
        """
        tree, oldest, spared = self.tree, self.purges.highest, None
        before = tree.count[PAGE] + tree.count[CHECKPOINT]
        for entry in self.live(ids):
            # The pages of one store lie together, and fare alike.
            alike = tree.origin[entry], tree.root[entry]
            if alike == spared or self.residency.state[entry] not in states.LIVE:
                continue
            if self.is_purged(entry):
                is_old = self.purges.retention.is_over(self.space_of(entry).tenant, tree.origin[entry])
                self.residency.remove(entry, "expired" if is_old else "purged")
            else:
                oldest = min(oldest, tree.origin[entry].order)
                spared = None if self.space_of(entry).space.objects else alike
        return before - tree.count[PAGE] - tree.count[CHECKPOINT], oldest

    # The disk's table

    def record(self, entry: int) -> EntryRecord:
        tree, parent = self.tree, self.tree.parent[entry]
        return EntryRecord(
            slot=self.residency.slot[entry],
            runs=self.residency.disk_runs[entry],
            is_checkpoint=tree.kind[entry] == CHECKPOINT,
            is_first=tree.kind[parent] == ROOT,
            key=tree.key[entry],
            content_hash=tree.content_hash[entry],
            version=tree.version[entry],
            parent_version=tree.version[parent],
            length=tree.length[entry],
            size=tree.size[entry],
            hits=self.conversations.hits(entry),
            origin=tree.origin[entry],
            packed_size=self.residency.packed_size[entry],
        )

    def _recover(self, contents: DiskContents) -> None:
        named: dict[bytes, int] = {}
        entries = []
        for r in contents.records:
            scope = r.scope
            parent = scope + r.parent_version
            if r.is_first:
                home = contents.spaces[parent]
                named[parent] = self.root(self.shares.named(home.tenant), home.space)
            kind, above = CHECKPOINT if r.is_checkpoint else PAGE, named[parent]
            entry = self.tree.add(kind, above, r.key, r.version, r.content_hash, r.length, r.size, r.origin)
            named[scope + r.version] = entry
            entries.append(entry)
        self.purges.observe(max((r.origin.order for r in contents.records), default=0))
        # Only now is it known which entries are ends.
        for entry, r in zip(entries, contents.records, strict=True):
            self.register([entry], Lineage(r.hits))
            self.residency.add_to_disk(entry, r.slot, r.runs, r.packed_size)
