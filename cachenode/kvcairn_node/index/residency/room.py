"""Room in the host tier for stores and loads, and what leaves it to make that."""

from collections.abc import Callable

from kvcairn.protocol.messages import Arrival
from kvcairn_node.config import WritePolicy
from kvcairn_node.index.allocation.extents import Runs, extents_for
from kvcairn_node.index.eviction.policy import Policy, Rank
from kvcairn_node.index.quotas.shares import Share, Shares
from kvcairn_node.index.residency.outbox import Outbox
from kvcairn_node.index.residency.residency import Residency
from kvcairn_node.index.residency.states import BOTH, DISK, FETCHING, HOST, LOADING
from kvcairn_node.index.tree import NONE, Tree

# Under write-back, this part of the host tier is sent down at a time, up to so many extents and sequences.
_BATCH_PART, _BATCH_EXTENTS, _BATCH_SEQUENCES = 16, 1 << 16, 256


class HostRoom:
    """Hands out the host tier's extents, and evicts or sends down its lowest entries to free them."""

    def __init__(
        self,
        tree: Tree,
        policy: Policy,
        shares: Shares,
        residency: Residency,
        outbox: Outbox,
        write_policy: WritePolicy,
        revoke_lease: Callable[[], bool],
    ) -> None:
        """`revoke_lease` ends one lease of a tenant that is past its guarantee, if there is one."""
        self._tree, self._policy, self._shares = tree, policy, shares
        self._residency, self._host, self._outbox = residency, residency.host, outbox
        self._write_back, self._revoke_lease = write_policy == WritePolicy.BACK, revoke_lease

    # Taking room, and giving it back

    def reserve(
        self, size: int, share: Share, most: int = 1, arrival: Arrival = "", rank: Rank | None = None
    ) -> list[Runs]:
        """Reserve host extents for up to `most` entries of this size, until `add_to_host` or `unreserve`.

        If they are fewer, waiting helps if `in_motion`. Nothing leaves the node for a copy or a move, and
        with a `rank` nothing that `outranks` it.
        """
        residency, count = self._residency, extents_for(size)
        most = min(most, self._host.capacity // count)
        # What displaces has made its room, and evicts again only if an engine's store has taken that.
        if spare_only := arrival in ("copy", "move"):
            most = min(most, residency.spare() // count)
        # A tenant past its quota makes room among its own first, so it never takes another's, even briefly.
        elif share.quota is not None and not arrival:
            # One whose quota was lowered only stops growing.
            limit = max(share.quota, share.limit, share.used)
            residency.budgets.shrink_to(share, limit - most * count)
            most = min(most, (limit - share.used) // count)
        places: list[Runs] = []
        # The first goes alone: once a write has some room, it waits for the disk and revokes no lease.
        for wanted in filter(None, (min(1, most), max(0, most - 1))):
            share.used += wanted * count
            self._make_room(wanted * count, share, spare_only, rank)
            places += (more := self._host.take_each(count, wanted))
            residency.incoming += len(more) * count
            share.used -= (wanted - len(more)) * count
        return places

    def unreserve(self, reserved: Runs, size: int, share: Share) -> None:
        self._residency.incoming -= extents_for(size)
        share.used -= extents_for(size)
        self._host.give_back(reserved)

    def borrow(self, size: int, share: Share) -> Runs | None:
        """Take host extents that bytes only pass through, until `give_back`."""
        runs = self._take_from_host(extents_for(size), share)
        self._residency.incoming += extents_for(size) if runs else 0
        return runs

    def give_back(self, borrowed: Runs) -> None:
        free = self._host.free
        self._host.give_back(borrowed)
        self._residency.incoming -= self._host.free - free

    def begin_load(self, entry: int) -> bool:
        """Give an entry that is on disk or on the device room in the host tier."""
        residency = self._residency
        runs = self._take_from_host(extents_for(self._tree.size[entry]), self._shares.of(entry))
        if runs is None:
            return False
        residency.host_runs[entry] = runs
        residency.attach(entry)
        residency.move(entry, LOADING if residency.state[entry] == DISK else FETCHING)
        return True

    # What is to be had

    def outranks(self, rank: Rank) -> bool:
        """Whether the host tier's next victim is worth more than a store of this rank."""
        victim = self._residency.host_victims.first_of_all(lambda entry: self._shares.of(entry).excess > 0)
        return victim != NONE and self._policy.rank(victim) > rank

    def reach(self, share: Share) -> int:
        """The most host extents that a tenant can get. Without a disk, what is guaranteed or pinned stays."""
        others = [] if self._residency.disk or self._residency.device else self._shares.by_tenant.values()
        kept = (o.pinned if o is share else max(o.pinned, o.used - o.excess) for o in others)
        return self._host.capacity - sum(kept)

    def in_motion(self) -> bool:
        return bool(self._residency.incoming or self.is_making_room())

    def is_making_room(self) -> bool:
        residency = self._residency
        is_saving = residency.disk_works and residency.save_queue
        return bool(residency.attached or is_saving or self._outbox.busy())

    # Making room

    def _take_from_host(self, count: int, share: Share) -> Runs | None:
        self._make_room(count, share)
        return self._host.take(count)

    def _make_room(
        self, count: int, taker: Share, spare_only: bool = False, rank: Rank | None = None
    ) -> None:
        while self._host.free < count <= self._host.capacity and self._evict_from_host(
            count, taker, spare_only, rank
        ):
            pass

    def _evict_from_host(self, wanted: int, taker: Share, spare_only: bool, rank: Rank | None) -> bool:
        residency = self._residency

        def spare(entry: int) -> bool:
            stays = (
                residency.state[entry] == BOTH
                or residency.device_suffices(entry)
                or residency.can_be_saved(entry)
            )
            return stays or self._shares.of(entry).excess > 0

        victim = residency.host_victims.first_of_all(spare)
        if victim == NONE:
            # All that is left is in use or guaranteed. What is in use can stay findable by going down a tier.
            for entry in residency.held:
                if residency.can_be_saved(entry):
                    residency.save(entry)
            if spare_only or (residency.disk_works and self.in_motion()):
                return False
            if not taker.excess and self._revoke_lease():
                return True
            # Only a disk that fails to keep its part of a guarantee makes a tenant lose its own.
            victim = residency.host_victims.first(taker.number) if residency.disk else NONE
            if victim == NONE:
                return False
        state = residency.state[victim]
        is_new = state == HOST and not self._outbox.has(victim)
        bound_for_redis = self._outbox.wants_before_eviction(victim)
        if state == BOTH:
            residency.free_host(victim)
            residency.move(victim, DISK)
        elif residency.device_suffices(victim):
            residency.leave_to_device(victim)
        elif spare_only:
            if state == HOST and residency.can_be_saved(victim) and residency.fits_on_disk(victim):
                residency.save(victim)
            return False
        elif self._goes_to_disk(victim) or bound_for_redis:
            if is_new:
                self._send_down(wanted - self._host.free, spare)
            if self._goes_to_disk(victim):
                residency.save(victim)
            return False
        elif rank and self._policy.rank(victim) > rank:
            return False
        else:
            tail = self._tail_up_to(victim, min(wanted - self._host.free, self._shares.of(victim).excess))
            residency.remove(tail[-1], "evicted")
            residency.evictions["host"] += len(tail) - 1
        residency.evictions["host"] += 1
        return True

    def _goes_to_disk(self, victim: int) -> bool:
        residency = self._residency
        kept = self._write_back or not self._shares.of(victim).excess or residency.on_device[victim]
        return residency.can_be_saved(victim) and bool(kept or residency.state[victim] != HOST)

    def _send_down(self, wanted: int, spare: Callable[[int], bool]) -> None:
        """Queue the next victims too, or a store would wait for the lower tier once for each."""
        residency = self._residency
        wanted = max(wanted, min(self._host.capacity // _BATCH_PART, _BATCH_EXTENTS))
        while wanted > 0 and len(residency.passed_over) < _BATCH_SEQUENCES:
            if (victim := residency.host_victims.first_of_all(spare)) == NONE:
                break
            residency.passed_over.add(victim)
            self._outbox.wants_before_eviction(victim)
            goes = residency.state[victim] == HOST and self._goes_to_disk(victim)
            line = residency.save(victim) if goes else self._tail_up_to(victim, wanted)
            wanted -= sum(extents_for(self._tree.size[entry]) for entry in line)
        while residency.passed_over:
            residency.host_victims.offer(residency.passed_over.pop())

    def _tail_up_to(self, victim: int, extents: int) -> list[int]:
        """The victim, and the pages before it that would go next, until they free so many extents."""
        residency = self._residency
        tree, tail, alike = self._tree, [victim], residency.can_be_saved(victim)
        while not residency.device and (extents := extents - extents_for(tree.size[tail[-1]])) > 0:
            page = tree.parent[tail[-1]]
            if (
                residency.state[page] != HOST
                or page in residency.held
                or page in residency.attached
                or tree.has_siblings(tail[-1])
                or not self._policy.goes_right_after(tail[-1], page)
                or residency.can_be_saved(page) != alike
            ):
                break
            tail.append(page)
        return tail
