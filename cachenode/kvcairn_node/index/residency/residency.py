"""Which tier holds each entry, and whether it may leave.

Two rules keep everything that can be found resumable: an entry exists only while its parent does, and it is
on disk only while its parent is. So a lease need hold only its last entry.
"""

from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence

from kvcairn_node.config import WritePolicy
from kvcairn_node.index.allocation.disk_space import DiskSpace
from kvcairn_node.index.allocation.extents import Extents, Runs, extents_for
from kvcairn_node.index.eviction.policy import Policy
from kvcairn_node.index.eviction.victims import Victims
from kvcairn_node.index.quotas.shares import Share, Shares
from kvcairn_node.index.residency.budgets import Budgets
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

_SHRINK_EXTENTS = 1 << 16  # The most that a tenant gives up in one call of `shrink`.


class Residency:
    """Each entry's state and extents in the device, host and disk tiers, and each tier's victims."""

    def __init__(
        self,
        tree: Tree,
        policy: Policy,
        host: Extents,
        disk: DiskSpace | None,
        device: Extents | None,
        write_policy: WritePolicy,
        shares: Shares,
        on_remove: Callable[[list[int], str], None],
    ) -> None:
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
        self._tiers_add_up = write_policy != WritePolicy.THROUGH
        self.capacity = (disk.extents.capacity if disk else 0) + host.capacity * (
            not disk or self._tiers_add_up
        )
        self._on_remove = on_remove
        self._disk_children = tree.numbers("i")
        self._host_only = tree.numbers("b")
        self._shares = shares
        self.passed_over: set[int] = set()  # Host victims that are hidden for a look at the next ones.
        self.host_victims = Victims(tree, policy, shares.owner, self._may_leave_host)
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

    def free_host(self, entry: int) -> None:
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
            self.host_victims.offer(entry)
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
            self.host_victims.offer(entry)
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

    # What is spare, and what may leave the host tier

    def spare(self, entries: int = 1) -> int:
        """The extents that the node can take, in so many entries, without losing anything."""
        if not (self.disk and self.disk_works):
            return self.host.free
        if self._tree.count[PAGE] + self._tree.count[CHECKPOINT] + entries > self.disk.slots:
            return 0
        used = sum(share.used for share in self._shares.by_tenant.values()) - self.extents_gained
        return max(0, min(self.capacity - used, self.disk.extents.free + self.host.free * self._tiers_add_up))

    def is_loose_end(self, entry: int) -> bool:
        return self._tree.first_child[entry] == NONE and entry not in self.held

    def _may_leave_host(self, entry: int) -> bool:
        state = self.state[entry]
        if entry in self.passed_over:
            return False
        if state == SAVING:  # Worth a wait: the next in line is more valuable.
            return self.disk_works and self.is_loose_end(entry)
        if entry in self.attached:
            return False
        stays = state == BOTH or self.device_suffices(entry)
        return stays or (state in (HOST, QUEUED) and self.is_loose_end(entry))

    # Between host and device

    def leave_to_device(self, entry: int) -> None:
        if self.device_suffices(entry) and entry not in self.attached:
            self.free_host(entry)
            self.move(entry, DEVICE)

    def free_device(self, entry: int) -> None:
        if self.device:
            self.device.give_back(self.device_runs[entry])
            self.device_runs[entry], self.on_device[entry] = b"", False

    def device_suffices(self, entry: int) -> bool:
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

    def can_be_saved(self, entry: int) -> bool:
        return self.disk_works and not (
            entry in self.failed_saves or (self._host_only[entry] and self.state[entry] == HOST)
        )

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

    def cancel_load(self, entry: int) -> None:
        if self.state[entry] == LOADING:
            self.free_host(entry)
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
        self.budgets.shrink_to(share, share.used - min(extents, _SHRINK_EXTENTS))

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
