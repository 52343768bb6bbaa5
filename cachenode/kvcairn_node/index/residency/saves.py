"""Places on the disk for the entries that are queued for it, and what leaves the disk to make them."""

from collections.abc import Callable, Mapping
from itertools import islice

from kvcairn_node.config import WritePolicy
from kvcairn_node.index.allocation.extents import extents_for
from kvcairn_node.index.quotas.shares import Shares
from kvcairn_node.index.residency.residency import Residency
from kvcairn_node.index.residency.states import BOTH, HOST, ON_DISK, ROOT, SAVING
from kvcairn_node.index.tree import NONE, Tree


class DiskSaves:
    """Takes entries from the queue of saves to the disk, a batch at a time."""

    def __init__(
        self,
        tree: Tree,
        shares: Shares,
        residency: Residency,
        write_policy: WritePolicy,
        revoke_lease: Callable[[], bool],
    ) -> None:
        assert residency.disk
        self._tree, self._shares, self._residency, self._disk = tree, shares, residency, residency.disk
        self._write_back, self._revoke_lease = write_policy == WritePolicy.BACK, revoke_lease

    def next_batch(self, most_bytes: int, most_entries: int) -> list[int]:
        """The entries at the head of the queue that make one batch, of at least one."""
        batch: list[int] = []
        for entry in islice(self._residency.save_queue, most_entries):
            if (most_bytes := most_bytes - self._tree.size[entry]) < 0 and batch:
                break
            batch.append(entry)
        return batch

    def begin(self, packed_sizes: Mapping[int, int]) -> list[int]:
        """Give these entries from the head of the queue their places on disk, and return those that got one.

        An entry that is not compressed has the size 0 here. Batches go one at a time, and end all alike.
        """
        residency, begun = self._residency, list[int]()
        for entry, packed_size in packed_sizes.items():
            if entry not in residency.save_queue:
                continue
            parent_state = residency.state[self._tree.parent[entry]]
            has_parent = parent_state in (ROOT, SAVING) or parent_state in ON_DISK
            placed = has_parent and self._place_on_disk(entry, packed_size, may_revoke=not begun)
            if begun and not placed:  # It may yet take the room of one of those.
                break
            del residency.save_queue[entry]
            if placed:
                residency.attach(entry)
                begun.append(entry)
            else:
                residency.failed_saves.add(entry)
            residency.move(entry, SAVING if placed else HOST)
        return begun

    def end(self, entry: int, saved: bool) -> None:
        residency = self._residency
        if residency.state[entry] == SAVING:
            if not saved:
                residency.free_disk(entry)
                residency.failed_saves.add(entry)
            residency.move(entry, BOTH if saved else HOST)
        residency.detach(entry)

    def _place_on_disk(self, entry: int, packed_size: int, may_revoke: bool) -> bool:
        residency, size = self._residency, packed_size or self._tree.size[entry]
        if extents_for(size) > self._disk.extents_each:
            return False
        while (place := self._disk.take(size)) is None:
            victim = residency.disk_victims.first_of_all(lambda other: self._shares.of(other).excess > 0)
            if victim == NONE:
                if may_revoke and not self._shares.of(entry).excess and self._revoke_lease():
                    continue
                return False
            # Under write-back the host tier would send it down again, and push out the next of its batch.
            would_return = (
                self._write_back and residency.is_loose_end(victim) and victim not in residency.attached
            )
            if residency.state[victim] == BOTH and not would_return:
                residency.free_disk(victim)
                residency.move(victim, HOST)
            else:
                residency.remove(victim, "evicted")
            residency.evictions["disk"] += 1
        residency.put_on_disk(entry, *place, packed_size)
        return True
