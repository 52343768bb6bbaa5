"""Recent checkpoints that stay on the model's device, so that resuming one loads nothing.

One is used only if the cache's hit is that very version. So histories never mix, and purges reach here too.
"""

import resource
import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path

import torch

from kvcairn_engine.model.snapshots import Snapshot

_MOST_ON_A_CPU = 1 << 30
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def default_budget(device: torch.device) -> int:
    """The pool's bytes: a quarter of what the warm-up's peak has left. Running sequences need the rest."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] // 4  # torch keeps its peak reserved.
    peak, spare = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, 4 * _MOST_ON_A_CPU
    for file in _LIMITS:
        with suppress(OSError, ValueError):
            spare = min(spare, int(Path(file).read_text()) - peak)
    return max(0, spare) // 4


def _compact(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor in memory of its own, since a view would keep a whole batch's."""
    return tensor.clone() if tensor.untyped_storage().nbytes() > tensor.nbytes else tensor


class CheckpointPool:
    """The recent checkpoints on the device. Threads may share it."""

    def __init__(self, budget: int) -> None:
        self.budget, self.used = budget, 0
        self._entries: OrderedDict[Hashable, tuple[Snapshot, list[bytes], int]] = OrderedDict()
        self._lock = threading.Lock()

    def add(self, version: Hashable, snapshot: Snapshot, content_hashes: list[bytes]) -> None:
        size = sum(t.nbytes for tensors in (*snapshot.kv, snapshot.state.values()) for t in tensors)
        if size > self.budget:
            return
        kv = [(_compact(keys), _compact(values)) for keys, values in snapshot.kv]
        state = {name: _compact(tensor) for name, tensor in snapshot.state.items()}
        with self._lock:
            if version not in self._entries:
                self._entries[version] = Snapshot(snapshot.length, kv, state), content_hashes, size
                self.used += size
            while self.used > self.budget:
                self.used -= self._entries.popitem(last=False)[1][2]

    def get(self, version: Hashable) -> tuple[Snapshot, list[bytes]] | None:
        """A checkpoint and its pages' content hashes. Its state is a copy, since passes write into that."""
        with self._lock:
            if version not in self._entries:
                return None
            self._entries.move_to_end(version)
            snapshot, content_hashes, _ = self._entries[version]
        return snapshot._replace(
            state={name: tensor.clone() for name, tensor in snapshot.state.items()}
        ), content_hashes
