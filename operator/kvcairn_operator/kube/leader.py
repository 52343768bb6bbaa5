"""Leader election on a Lease, as in client-go.

The Python client's own has no deadline on its requests, goes by the wall clock, and cannot give a Lease up.
"""

import logging
import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime

from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.resources.models import Object
from kvcairn_operator.resources.settings import Settings

log = logging.getLogger("kvcairn.operator")

# Of a Lease's duration. The rest is for writes that are on their way when the leader stops.
_TRUSTED_PART = 0.75


class Election:
    """This replica's part in the leader election."""

    def __init__(
        self,
        api: Api,
        settings: Settings,
        may_lead: Callable[[], bool],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.won = False  # It stays so: a replica leads once, and ends when it no longer does.
        self._api, self._settings, self._may_lead, self._clock = api, settings, may_lead, clock
        self._lock = threading.Lock()
        self._resigned = False
        self._until = 0.0
        self._seen: tuple[Object | None, float] = None, 0.0  # The Lease's spec, and since when.

    def is_leading(self) -> bool:
        return self.won and not self._resigned and self._clock() < self._until

    def campaign(self) -> None:
        """Takes the Lease if it is free, or renews it."""
        with self._lock:
            if self._resigned or (self.won and not self.is_leading()):
                return
            started, lease = self._clock(), self._read()
            if self.won and lease and not self._is_ours(lease):
                self._until = 0.0
            elif self.won or (self._is_free(lease) and self._may_lead()):
                self._write(lease)
                self._until = started + _TRUSTED_PART * self._settings.lease_seconds
                if not self.won:
                    log.info("%s leads", self._settings.pod)
                self.won = True

    def resign(self) -> None:
        """Stop leading. From here on it does not lead, whatever the Lease says."""
        self._resigned = True

    def release(self) -> None:
        """Give the Lease up after `resign`, so that the next leader need not wait for it to run out."""
        with self._lock:
            try:
                if (lease := self._read()) and self._is_ours(lease):
                    self._api.replace(lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
            except ApiError as error:
                log.warning("the Lease is left to run out: %s", error)

    def _read(self) -> Object | None:
        return self._api.get("Lease", self._settings.namespace, self._settings.name)

    def _is_ours(self, lease: Object) -> bool:
        """Whether this pod holds the Lease, also through its last process, which has ended."""
        return bool(lease["spec"].get("holderIdentity") == self._settings.pod)

    def _is_free(self, lease: Object | None) -> bool:
        """Whether the Lease has run out.

        That goes by how long it has not changed, since the holder's clock may differ from ours.
        """
        spec = lease["spec"] if lease else None
        if spec and spec != self._seen[0]:  # One that was deleted still has its holder.
            self._seen = spec, self._clock()
        spec, since = self._seen
        if not spec or spec.get("holderIdentity", "") in ("", self._settings.pod):
            return True
        return bool(self._clock() - since > spec.get("leaseDurationSeconds", 0))

    def _write(self, lease: Object | None) -> None:
        """Write the Lease. That is refused if another replica was quicker."""
        settings, now = self._settings, f"{datetime.now(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        spec = {"holderIdentity": settings.pod, "leaseDurationSeconds": settings.lease_seconds}
        spec |= {"renewTime": now} | ({} if self.won else {"acquireTime": now})
        if lease:
            self._api.replace(lease | {"spec": lease["spec"] | spec})
        else:
            metadata = {"namespace": settings.namespace, "name": settings.name}
            head = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata}
            self._api.create(head | {"spec": spec})
