"""What the device tier holds: the most valuable of what was lately stored or read.

An entry comes to the device from the host tier. On a node without a disk, the write policy then says whether
the host tier keeps its copy: always, after some hits, or only again when the device evicts it. With a disk
the policy is the disk's, and the device holds copies only.
"""

from collections.abc import Callable, Sequence
from itertools import islice

from kvcairn_node.config import Config, WritePolicy
from kvcairn_node.index.allocation.extents import extents_for
from kvcairn_node.index.eviction.policy import Policy
from kvcairn_node.index.quotas.shares import Shares
from kvcairn_node.index.residency import states
from kvcairn_node.index.residency.residency import Residency
from kvcairn_node.index.tree import NONE, Tree

_AT_ONCE = 32


class Swaps:
    """Chooses what is copied to the device tier, and what leaves it."""

    def __init__(
        self, config: Config, tree: Tree, policy: Policy, shares: Shares, residency: Residency
    ) -> None:
        self._config, self._tree, self._policy = config, tree, policy
        self._shares, self._residency = shares, residency
        self._promised = 0  # Device extents that will be free once their entries are in the host tier.

    def consider(self, chain: Sequence[int], hits: int) -> None:
        """Queue for the device a sequence that has been stored or read."""
        config, residency = self._config, self._residency
        backed_up = bool(residency.disk) or config.write_policy.copies(hits, config.hit_threshold)
        for entry in chain:
            if not residency.on_device[entry] or (backed_up and residency.state[entry] == states.DEVICE):
                residency.swap_queue[entry] = backed_up
            elif not backed_up:
                residency.leave_to_device(entry)

    def begin(self, fetch: Callable[[int], bool]) -> list[tuple[int, bool]]:
        """The entries to copy to the device now, each with whether it stays in the host tier too.

        `fetch` starts to copy one the other way, if there is room. Those that wait for that stay queued.
        """
        residency, arrivals, self._promised = self._residency, [], 0
        for entry in list(islice(residency.swap_queue, _AT_ONCE)):
            if entry not in residency.swap_queue:  # Making room for another has dropped it.
                continue
            if residency.state[entry] == states.DEVICE:
                if residency.swap_queue[entry]:  # Or it was only queued again while on its way there.
                    fetch(entry)
            elif residency.state[entry] in states.READABLE and not residency.device_runs[entry]:
                residency.attach(entry)
                has_room = self._make_room(entry, fetch)
                if has_room and self._take_room(entry):
                    arrivals.append((entry, residency.swap_queue[entry]))
                else:
                    residency.detach(entry)
                    if has_room:
                        continue
            residency.swap_queue.pop(entry, None)
        return arrivals

    def _take_room(self, entry: int) -> bool:
        """Take room on the device for an entry that is attached, until `end`."""
        residency = self._residency
        assert residency.device
        residency.device_runs[entry] = residency.device.take(extents_for(self._tree.size[entry])) or b""
        return bool(residency.device_runs[entry])

    def end(self, entry: int, copied: bool, backed_up: bool) -> None:
        residency = self._residency
        if not copied:
            residency.free_device(entry)
        residency.on_device[entry] = copied
        residency.detach(entry)
        if not backed_up:
            residency.leave_to_device(entry)

    def end_fetch(self, entry: int, copied: bool) -> None:
        """Finish a load from the device."""
        residency = self._residency
        if not copied and residency.state[entry] == states.LOADING:  # The disk still has it.
            residency.free_device(entry)
            residency.cancel_load(entry)
        else:
            residency.end_load(entry, copied)

    def _make_room(self, entry: int, fetch: Callable[[int], bool]) -> bool:
        """Whether there is room, now or soon. Nothing more valuable goes for it."""
        residency, rank = self._residency, self._policy.rank
        assert residency.device
        needed = extents_for(self._tree.size[entry])
        while residency.device.free + self._promised < needed <= residency.device.capacity:
            victim = residency.device_victims.first_of_all(lambda other: rank(other) < rank(entry))
            if victim == NONE:
                return False
            may_drop = residency.is_loose_end(victim) and self._shares.of(victim).quota is None
            if residency.state[victim] != states.DEVICE:
                residency.free_device(victim)
            elif not (may_drop and self._config.write_policy == WritePolicy.SELECTIVE) and fetch(victim):
                self._promised += extents_for(self._tree.size[victim])
                continue
            elif may_drop:
                residency.remove(victim, "evicted")
            else:
                return False
            residency.evictions["device"] += 1
        if needed > residency.device.free:
            self._promised = max(0, self._promised - needed)
        return needed <= residency.device.capacity and residency.state[entry] != states.DELETING
