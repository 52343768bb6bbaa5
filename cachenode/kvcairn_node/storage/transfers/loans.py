"""Whole sequences, kept in place for readers on this host. A lease's ranks share one loan."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvcairn.model.identity import MAX_PAGES
from kvcairn.protocol import messages as wire
from kvcairn_node.index.index import Index
from kvcairn_node.index.leases import Gone
from kvcairn_node.index.residency import states
from kvcairn_node.index.tree import CHECKPOINT
from kvcairn_node.storage.storage import Storage

_Name = tuple[int, str, str]


@dataclass(eq=False)
class Loan:
    """One sequence that is kept in place for its readers."""

    name: _Name  # Its lease, and its readers' transports for the device and the host tier.
    entries: Sequence[int]
    size: int
    batches: list[wire.Batch]
    users: int = 0


class Loans:
    """The open loans."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._loans: dict[_Name, Loan] = {}  # Guarded by the index's lock.

    def take(self, owner: str | None, leases: list[int], transports: dict[str, str]) -> list[Loan | None]:
        """Lend each lease's sequence.

        It is None if the lease is gone, or one of its entries would have to move.
        """
        loans: list[Loan | None] = []
        # The rest of the host tier must stay free to move, and the answer must fit a frame.
        room, names = self._storage.host_bytes // 2, MAX_PAGES + 1
        with self._storage.locked(urgent=True) as index:
            for lease in leases:
                try:
                    entries = index.renew(owner, lease, time.monotonic())
                except Gone:
                    entries = []
                name = lease, transports.get("device", ""), transports.get("host", "")
                loan = self._loans.get(name) if entries else None
                if entries and not loan and len(entries) <= names:
                    loan = self._make(index, name, entries, room)
                if loan and len(entries) <= names:
                    loan.users += 1
                    room, names = (
                        room - loan.size * (loan.batches[0].transport == name[2]),
                        names - len(entries),
                    )
                    loans.append(loan)
                else:
                    loans.append(None)
        return loans

    def _make(self, index: Index, name: _Name, entries: Sequence[int], room: int) -> Loan | None:
        tree, residency, (_, from_device, from_host) = index.tree, index.residency, name
        ids = np.asarray(entries)
        size = int(np.asarray(tree.size)[ids].sum())
        if from_device and np.asarray(residency.on_device)[ids].all():
            transport, column = from_device, residency.device_runs
        elif (
            from_host
            and size <= room
            and states.READABLE.issuperset(np.asarray(residency.state)[ids].tolist())
        ):
            transport, column = from_host, residency.host_runs
        else:
            return None
        pages = len(entries) - (tree.kind[entries[-1]] == CHECKPOINT)
        batches = [
            wire.Batch(*index.names(some), tree.size[some[0]], transport, b"".join([column[e] for e in some]))
            for some in (entries[:pages], entries[pages:])
            if some
        ]
        residency.attach_all(entries)
        self._loans[name] = loan = Loan(name, entries, size, batches)
        return loan

    def give_back(self, loans: list[Loan | None]) -> None:
        with self._storage.locked() as index:
            for loan in filter(None, loans):
                loan.users -= 1
                if not loan.users:
                    del self._loans[loan.name]
                    index.residency.detach_all(loan.entries)
