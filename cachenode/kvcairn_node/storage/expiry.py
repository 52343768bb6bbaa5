"""Removing from every tier what is past its retention time."""

import contextlib
import math
import time

from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.shared import SharedTier, TierFailed

# No lookup finds what has expired. It is removed within this part of its time, and within so many seconds.
_PART, _MOST_SECONDS = 20, 60


class Expiry:
    """The periodic removal of what is past its retention time."""

    def __init__(self, storage: Storage, shared: SharedTier | None) -> None:
        self._storage, self._shared = storage, shared
        self._walked = -math.inf

    def remove_expired(self) -> None:
        storage, retention = self._storage, self._storage.purges.retention
        if retention.shortest == math.inf:
            self._walked = -math.inf
            return
        if self._walked == -math.inf:  # What left the disk before now has not been overwritten.
            with storage.locked() as index:
                if disk := index.residency.disk:
                    disk.stale_runs.append(disk.extents.free_runs())
        if time.monotonic() > self._walked + min(_MOST_SECONDS, retention.shortest / _PART):
            self._walked = time.monotonic()
            for ids in storage.id_ranges():
                with storage.locked() as index:
                    index.apply_purges(ids)
        if self._shared:
            with contextlib.suppress(TierFailed):
                self._shared.expire()
