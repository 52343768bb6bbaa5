"""Which tier holds each entry, and what leaves to make room.

Two rules keep everything that can be found resumable: an entry exists only while its parent does, and it is
on disk only while its parent is. So a lease need hold only its last entry.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from kvcairn.protocol.messages import Arrival
from kvcairn_node.config import WritePolicy
from kvcairn_node.index.allocation.disk_space import DiskSpace
from kvcairn_node.index.allocation.extents import Extents, Runs, extents_for
from kvcairn_node.index.eviction.policy import Policy, Rank
from kvcairn_node.index.eviction.victims import Victims
from kvcairn_node.index.quotas.shares import Share, Shares
from kvcairn_node.index.residency.budgets import Budgets
from kvcairn_node.index.residency.outbox import Outbox
from kvcairn_node.index.residency.states import (
    BOTH,
    BOUND_FOR_DISK,
    DELETING,
    DEVICE,
    DISK,
    FETCHING,
    FREE,
    HOST,
    LIVE,
    LOADING,
    NEXT,
    QUEUED,
    ROOT,
    SAVING,
    EntryState,
)
from kvcairn_node.index.tree import CHECKPOINT, NONE, PAGE, Tree

# Under write-back, this part of the host tier is sent down at a time, up to so many extents and sequences.
_BATCH_PART, _BATCH_EXTENTS, _BATCH_SEQUENCES = 16, 1 << 16, 256


class Residency:
    """Each entry's state and extents in the device, host and disk tiers, and the eviction that makes room."""

    def __init__(
        self,
        tree: Tree,
        policy: Policy,
        host: Extents,
        disk: DiskSpace | None,
        device: Extents | None,
        write_policy: WritePolicy,
        shares: Shares,
        outbox: Outbox,
        on_remove: Callable[[list[int], str], None],
        revoke_lease: Callable[[], bool],
    ) -> None:
        """`revoke_lease` ends one lease of a tenant that is past its guarantee, if there is one."""
        self._revoke_lease = revoke_lease
        self.host = host
        self.disk = disk
        self.device = device
        self.disk_works = disk is not None  # While it does not, nothing waits for it.
        self.reads_hang = False  # Nothing that is only on disk is offered meanwhile.
        self.evictions: Counter[str] = Counter()
        self.state = tree.numbers("b")
        self.host_runs = tree.blobs()
        self.disk_runs = tree.blobs()
        self.device_runs = tree.blobs()
        self.on_device = tree.numbers("b")  # Its bytes have arrived in those runs.
        self.slot = tree.numbers("i")
        self.packed_size = tree.numbers("I")  # On the disk, if it is compressed there.
        self.extents_gained = 0  # What compression has saved of the disk.
        self.held: Counter[int] = Counter()  # Entries that must stay findable, in some tier.
        self.attached: Counter[int] = Counter()  # Entries whose bytes in memory are in use.
        self.incoming = 0  # Host extents that are reserved, and not yet an entry's.
        self.save_queue: OrderedDict[int, None] = OrderedDict()
        self.failed_saves: set[int] = set()  # No room is to be had by saving these, until that is cleared.
        self.swap_queue: OrderedDict[int, bool] = OrderedDict()  # With whether the host tier backs it up.
        self.device_victims = Victims(tree, policy, shares.owner, self._may_leave_device)
        self._tree = tree
        self._policy = policy
        self._write_back = write_policy == WritePolicy.BACK
        self._tiers_add_up = write_policy != WritePolicy.THROUGH
        self.capacity = (disk.extents.capacity if disk else 0) + host.capacity * (
            not disk or self._tiers_add_up
        )
        self._on_remove = on_remove
        self._disk_children = tree.numbers("i")
        self._host_only = tree.numbers("b")
        self._shares = shares
        self._outbox = outbox
        self._passed_over: set[int] = set()  # Victims that are hidden for a look at the next ones.
        self._host_victims = Victims(tree, policy, shares.owner, self._may_leave_host)
        self.disk_victims = Victims(tree, policy, shares.owner, self._may_leave_disk)
        self.budgets = Budgets(tree, policy, shares, self._may_go, self._evict_for)

    # Arriving and leaving

    def add_root(self, entry: int) -> None:
        self.move(entry, ROOT)

    def add_to_host(self, line: list[int], reserved: list[Runs], host_only: bool) -> None:
        """Put in the host tier some new entries of one size, each the parent of the next.

        The last is held, so none may leave yet.
        """
        for entry, runs in zip(line, reserved, strict=True):
            self.state[entry], self.host_runs[entry], self._host_only[entry] = HOST, runs, host_only
        self.incoming -= len(line) * extents_for(self._tree.size[line[0]])

    def add_to_disk(self, entry: int, slot: int, runs: Runs, packed_size: int) -> None:
        self.put_on_disk(entry, slot, runs, packed_size)
        self._shares.of(entry).used += extents_for(self._tree.size[entry])
        self._host_only[entry] = False
        self.move(entry, DISK)

    def remove(self, entry: int, cause: str) -> None:
        """Drop `entry` and all that follows it, from every tier."""
        tree = self._tree
        parent, members = tree.parent[entry], tree.subtree(entry)
        self._on_remove(members, cause)
        self._shares.of(entry).used -= sum(
            [extents_for(tree.size[member]) for member in members[parent == NONE :]]
        )
        for member in reversed(members):
            tree.unlink(member)
            self.move(member, DELETING)
        for waiting in (self.save_queue, self.swap_queue, self.held):
            for member in members if waiting else ():
                waiting.pop(member, None)
        self.failed_saves.difference_update(members)
        self._free([member for member in members if member not in self.attached])
        if parent != NONE:
            self.reconsider(parent)

    def _free(self, deleting: list[int]) -> None:
        self.host.give_back(b"".join([self.host_runs[entry] for entry in deleting]))
        for entry in deleting:
            self.state[entry], self.host_runs[entry] = FREE, b""
        for entry in deleting if self.disk or self.device else ():
            self.free_disk(entry)
            self.free_device(entry)
        self._tree.recycle(deleting)

    def _free_host(self, entry: int) -> None:
        self.host.give_back(self.host_runs[entry])
        self.host_runs[entry] = b""

    def put_on_disk(self, entry: int, slot: int, runs: Runs, packed_size: int) -> None:
        self.slot[entry], self.disk_runs[entry], self.packed_size[entry] = slot, runs, packed_size
        self.extents_gained += self._gain(entry)

    def _gain(self, entry: int) -> int:
        packed_size = self.packed_size[entry]
        return packed_size and extents_for(self._tree.size[entry]) - extents_for(packed_size)

    def free_disk(self, entry: int) -> None:
        if self.disk and self.disk_runs[entry]:
            self.disk.give_back(self.slot[entry], self.disk_runs[entry])
            self.extents_gained -= self._gain(entry)
            self.disk_runs[entry], self.packed_size[entry] = b"", 0

    def move(self, entry: int, state: EntryState) -> None:
        previous = self.state[entry]
        assert state in NEXT[previous], f"{EntryState(previous).name} cannot become {state.name}"
        self.state[entry] = state
        if change := (state in BOUND_FOR_DISK) - (previous in BOUND_FOR_DISK):
            parent = self._tree.parent[entry]
            self._disk_children[parent] += change
            if change < 0:
                self.disk_victims.offer(parent)
        if state in LIVE:
            self.reconsider(entry)

    def reconsider(self, entry: int) -> None:
        """Offer an entry for eviction again, since something that kept it in place has changed."""
        if self.state[entry] == ROOT:
            if self.is_loose_end(entry):
                self.remove(entry, "empty")
            return
        is_end = self._tree.first_child[entry] == NONE
        # Any other entry has only the one copy, which must stay.
        if is_end or self.state[entry] == BOTH or self.device:
            self._host_victims.offer(entry)
            self.disk_victims.offer(entry)
        if is_end:
            self.budgets.offer(entry)
        if self.device:
            self.device_victims.offer(entry)

    # Holding an entry, and attaching to its bytes

    def hold(self, entry: int) -> None:
        self.held[entry] += 1

    def unhold(self, entry: int) -> None:
        if _count_down(self.held, entry):
            self.reconsider(entry)

    def attach(self, entry: int) -> None:
        self.attached[entry] += 1

    def detach(self, entry: int) -> None:
        if not _count_down(self.attached, entry):
            return
        if self.state[entry] == DELETING:
            self._free([entry])
        else:
            self._host_victims.offer(entry)
            self.device_victims.offer(entry)

    def attach_all(self, entries: Sequence[int]) -> None:
        self.attached.update(entries)

    def detach_all(self, entries: Sequence[int]) -> None:
        attached, state, first_child = self.attached, self.state, self._tree.first_child
        for entry in entries:
            # Most are within a sequence and have only this copy, so they are no victims and need no offer.
            if (
                state[entry] == HOST
                and first_child[entry] != NONE
                and attached[entry] == 1
                and not self.device
            ):
                attached.pop(entry)
            else:
                self.detach(entry)

    # Room in the host tier

    def reserve(
        self, size: int, share: Share, most: int = 1, arrival: Arrival = "", rank: Rank | None = None
    ) -> list[Runs]:
        """Reserve host extents for up to `most` entries of this size, until `add_to_host` or `unreserve`.

        If they are fewer, waiting helps if `in_motion`. Nothing leaves the node for a copy or a move, and
        with a `rank` nothing that `outranks` it.
        """
        count = extents_for(size)
        most = min(most, self.host.capacity // count)
        # What displaces has made its room, and evicts again only if an engine's store has taken that.
        if spare_only := arrival in ("copy", "move"):
            most = min(most, self.spare() // count)
        # A tenant past its quota makes room among its own first, so it never takes another's, even briefly.
        elif share.quota is not None and not arrival:
            # One whose quota was lowered only stops growing.
            limit = max(share.quota, share.limit, share.used)
            self.budgets.shrink_to(share, limit - most * count)
            most = min(most, (limit - share.used) // count)
        places: list[Runs] = []
        # The first goes alone: once a write has some room, it waits for the disk and revokes no lease.
        for wanted in filter(None, (min(1, most), max(0, most - 1))):
            share.used += wanted * count
            self._make_room(wanted * count, share, spare_only, rank)
            places += (more := self.host.take_each(count, wanted))
            self.incoming += len(more) * count
            share.used -= (wanted - len(more)) * count
        return places

    def outranks(self, rank: Rank) -> bool:
        """Whether the host tier's next victim is worth more than a store of this rank."""
        victim = self._host_victims.first_of_all(lambda entry: self._shares.of(entry).excess > 0)
        return victim != NONE and self._policy.rank(victim) > rank

    def spare(self, entries: int = 1) -> int:
        """The extents that the node can take, in so many entries, without losing anything."""
        if not (self.disk and self.disk_works):
            return self.host.free
        if self._tree.count[PAGE] + self._tree.count[CHECKPOINT] + entries > self.disk.slots:
            return 0
        used = sum(share.used for share in self._shares.by_tenant.values()) - self.extents_gained
        return max(0, min(self.capacity - used, self.disk.extents.free + self.host.free * self._tiers_add_up))

    def reach(self, share: Share) -> int:
        """The most host extents that a tenant can get. Without a disk, what is guaranteed or pinned stays."""
        others = [] if self.disk or self.device else self._shares.by_tenant.values()
        kept = (o.pinned if o is share else max(o.pinned, o.used - o.excess) for o in others)
        return self.host.capacity - sum(kept)

    def unreserve(self, reserved: Runs, size: int, share: Share) -> None:
        self.incoming -= extents_for(size)
        share.used -= extents_for(size)
        self.host.give_back(reserved)

    def borrow(self, size: int, share: Share) -> Runs | None:
        """Take host extents that bytes only pass through, until `give_back`."""
        runs = self._take_from_host(extents_for(size), share)
        self.incoming += extents_for(size) if runs else 0
        return runs

    def give_back(self, borrowed: Runs) -> None:
        free = self.host.free
        self.host.give_back(borrowed)
        self.incoming -= self.host.free - free

    def in_motion(self) -> bool:
        return bool(self.incoming or self.is_making_room())

    def is_making_room(self) -> bool:
        return bool(self.attached or (self.disk_works and self.save_queue) or self._outbox.busy())

    def _take_from_host(self, count: int, share: Share) -> Runs | None:
        self._make_room(count, share)
        return self.host.take(count)

    def _make_room(
        self, count: int, taker: Share, spare_only: bool = False, rank: Rank | None = None
    ) -> None:
        while self.host.free < count <= self.host.capacity and self._evict_from_host(
            count, taker, spare_only, rank
        ):
            pass

    def _evict_from_host(self, wanted: int, taker: Share, spare_only: bool, rank: Rank | None) -> bool:
        def spare(entry: int) -> bool:
            stays = self.state[entry] == BOTH or self._device_suffices(entry) or self._can_be_saved(entry)
            return stays or self._shares.of(entry).excess > 0

        victim = self._host_victims.first_of_all(spare)
        if victim == NONE:
            # All that is left is in use or guaranteed. What is in use can stay findable by going down a tier.
            for entry in self.held:
                if self._can_be_saved(entry):
                    self.save(entry)
            if spare_only or (self.disk_works and self.in_motion()):
                return False
            if not taker.excess and self._revoke_lease():
                return True
            # Only a disk that fails to keep its part of a guarantee makes a tenant lose its own.
            victim = self._host_victims.first(taker.number) if self.disk else NONE
            if victim == NONE:
                return False
        state, is_new = self.state[victim], self.state[victim] == HOST and not self._outbox.has(victim)
        bound_for_redis = self._outbox.wants_before_eviction(victim)
        if state == BOTH:
            self._free_host(victim)
            self.move(victim, DISK)
        elif self._device_suffices(victim):
            self.leave_to_device(victim)
        elif spare_only:
            if state == HOST and self._can_be_saved(victim) and self.fits_on_disk(victim):
                self.save(victim)
            return False
        elif self._goes_to_disk(victim) or bound_for_redis:
            if is_new:
                self._send_down(wanted - self.host.free, spare)
            if self._goes_to_disk(victim):
                self.save(victim)
            return False
        elif rank and self._policy.rank(victim) > rank:
            return False
        else:
            tail = self._tail_up_to(victim, min(wanted - self.host.free, self._shares.of(victim).excess))
            self.remove(tail[-1], "evicted")
            self.evictions["host"] += len(tail) - 1
        self.evictions["host"] += 1
        return True

    def _goes_to_disk(self, victim: int) -> bool:
        kept = self._write_back or not self._shares.of(victim).excess or self.on_device[victim]
        return self._can_be_saved(victim) and bool(kept or self.state[victim] != HOST)

    def _send_down(self, wanted: int, spare: Callable[[int], bool]) -> None:
        """Queue the next victims too, or a store would wait for the lower tier once for each."""
        wanted = max(wanted, min(self.host.capacity // _BATCH_PART, _BATCH_EXTENTS))
        while wanted > 0 and len(self._passed_over) < _BATCH_SEQUENCES:
            if (victim := self._host_victims.first_of_all(spare)) == NONE:
                break
            self._passed_over.add(victim)
            self._outbox.wants_before_eviction(victim)
            goes = self.state[victim] == HOST and self._goes_to_disk(victim)
            line = self.save(victim) if goes else self._tail_up_to(victim, wanted)
            wanted -= sum(extents_for(self._tree.size[entry]) for entry in line)
        while self._passed_over:
            self._host_victims.offer(self._passed_over.pop())

    def _tail_up_to(self, victim: int, extents: int) -> list[int]:
        """The victim, and the pages before it that would go next, until they free so many extents."""
        tree, tail, alike = self._tree, [victim], self._can_be_saved(victim)
        while not self.device and (extents := extents - extents_for(tree.size[tail[-1]])) > 0:
            page = tree.parent[tail[-1]]
            if (
                self.state[page] != HOST
                or page in self.held
                or page in self.attached
                or tree.has_siblings(tail[-1])
                or not self._policy.goes_right_after(tail[-1], page)
                or self._can_be_saved(page) != alike
            ):
                break
            tail.append(page)
        return tail

    def _can_be_saved(self, entry: int) -> bool:
        return self.disk_works and not (
            entry in self.failed_saves or (self._host_only[entry] and self.state[entry] == HOST)
        )

    def is_loose_end(self, entry: int) -> bool:
        return self._tree.first_child[entry] == NONE and entry not in self.held

    def _may_leave_host(self, entry: int) -> bool:
        state = self.state[entry]
        if entry in self._passed_over:
            return False
        if state == SAVING:  # Worth a wait: the next in line is more valuable.
            return self.disk_works and self.is_loose_end(entry)
        if entry in self.attached:
            return False
        stays = state == BOTH or self._device_suffices(entry)
        return stays or (state in (HOST, QUEUED) and self.is_loose_end(entry))

    # Between host and device

    def leave_to_device(self, entry: int) -> None:
        if self._device_suffices(entry) and entry not in self.attached:
            self._free_host(entry)
            self.move(entry, DEVICE)

    def free_device(self, entry: int) -> None:
        if self.device:
            self.device.give_back(self.device_runs[entry])
            self.device_runs[entry], self.on_device[entry] = b"", False

    def _device_suffices(self, entry: int) -> bool:
        """Whether the device's copy lets the host's go.

        With a disk it never does: a save starts from the host tier, and needs all ancestors there.
        """
        return bool(self.on_device[entry] and self.state[entry] == HOST and not self.disk)

    def _may_leave_device(self, entry: int) -> bool:
        return bool(self.on_device[entry]) and entry not in self.attached

    # Between host and disk

    def save(self, entry: int) -> list[int]:
        """Queue `entry` for the disk, after those of its ancestors that are not there. Returns them all."""
        if not self.disk or self._host_only[entry]:
            return []
        missing = []
        while self.state[entry] == HOST:
            missing.append(entry)
            entry = self._tree.parent[entry]
        for entry in reversed(missing):
            self.save_queue[entry] = None
            self.failed_saves.discard(entry)
            self.move(entry, QUEUED)
        return missing

    def fits_on_disk(self, entry: int, more: int = 0) -> bool:
        """Whether it, what is queued and so many more extents could be saved without an eviction."""
        waiting = list(self.save_queue)
        while self.state[entry] == HOST:
            waiting.append(entry)
            entry = self._tree.parent[entry]
        extents = more + sum(extents_for(self._tree.size[each]) for each in waiting)
        return bool(self.disk and extents <= self.disk.extents.free)

    def _may_leave_disk(self, entry: int) -> bool:
        state = self.state[entry]
        if state == BOTH:
            return not self._disk_children[entry] and entry not in self.held
        return state == DISK and self.is_loose_end(entry)

    def begin_load(self, entry: int) -> bool:
        """Give an entry that is on disk or on the device room in the host tier."""
        runs = self._take_from_host(extents_for(self._tree.size[entry]), self._shares.of(entry))
        if runs is None:
            return False
        self.host_runs[entry] = runs
        self.attach(entry)
        self.move(entry, LOADING if self.state[entry] == DISK else FETCHING)
        return True

    def cancel_load(self, entry: int) -> None:
        if self.state[entry] == LOADING:
            self._free_host(entry)
            self.move(entry, DISK)
        self.detach(entry)

    def end_load(self, entry: int, loaded: bool) -> None:
        if self.state[entry] in (LOADING, FETCHING):
            if loaded:
                self.move(entry, BOTH if self.state[entry] == LOADING else HOST)
            else:
                self.remove(entry, "damaged")
        self.detach(entry)

    # A tenant's budgets, over all tiers

    def shrink(self, share: Share, extents: int) -> None:
        self.budgets.shrink_to(share, share.used - min(extents, _BATCH_EXTENTS))

    def make_room_for_checkpoint(self, share: Share, budget: int) -> bool:
        # A budget that was lowered only stops the growth, as a quota does.
        return self.budgets.free_checkpoint(share, max(budget, share.checkpoints))

    def _may_go(self, entry: int) -> bool:
        return self.state[entry] in LIVE and self.is_loose_end(entry)

    def _evict_for(self, budget: str, victim: int) -> None:
        self.remove(victim, "evicted")
        self.evictions[budget] += 1


def _count_down(counts: Counter[int], entry: int) -> bool:
    """Returns whether the count has reached zero."""
    counts[entry] -= 1
    if counts[entry]:
        return False
    counts.pop(entry)
    return True
