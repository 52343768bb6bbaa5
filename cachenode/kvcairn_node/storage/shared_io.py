"""Copying sequences to the shared tier, and leasing what a match found there."""

import contextlib
import time
from collections.abc import Callable
from itertools import pairwise

from kvcairn.protocol import messages as wire
from kvcairn_node.config import Config
from kvcairn_node.index.leases import Gone, Leases
from kvcairn_node.index.tree import NONE
from kvcairn_node.storage.export import End, exporting
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.shared import MAX_ENTRY_BYTES, Entry, Header, SharedTier, TierFailed


class SharedIO:
    """Joins a node's index to its shared tier. `on_copied` is told of each sequence that has gone there."""

    def __init__(
        self, tier: SharedTier, storage: Storage, config: Config, on_copied: Callable[[End], object]
    ) -> None:
        self.tier = tier
        # They hold nothing in the tier, only what a match found there. The index's lock guards them.
        self.leases = Leases[list[Entry]](config.lease_seconds, storage.shares.leases)
        self._storage, self._on_copied = storage, on_copied
        self._owed_sweeps: set[SharedTier] = set()
        with storage.locked() as index:
            index.outbox.policy = (
                (config.redis_write_policy or config.write_policy) if tier.takes_writes else None
            )

    def keep_time(self) -> None:
        """End the leases that are over, and tell the index whether the tier is up."""
        self.tier.forget_walks()
        with self._storage.locked() as index:
            index.outbox.works = self.tier.is_writable
            self.leases.expire(time.monotonic())

    def sweep(self, part: SharedTier) -> int:
        """Remove what the node's rules cover. If that raises TierFailed, `sweep_again` tries again."""
        try:
            return part.sweep()
        except TierFailed:
            self._owed_sweeps.add(part)
            raise

    def sweep_again(self) -> None:
        for part in [part for part in list(self._owed_sweeps) if part.is_writable]:
            self._owed_sweeps.remove(part)
            with contextlib.suppress(TierFailed):
                self.sweep(part)

    def lease(self, tenant: str, entries: list[Entry], peek: bool) -> wire.Leased:
        """Lease these entries, or with `peek` only describe them. Where none is granted, it is a miss."""
        lease = 0
        if entries and not peek:
            self.tier.note_lease(entries)
            with self._storage.locked():
                if self._storage.grants_leases:
                    lease = self.leases.grant(tenant, entries, time.monotonic())
        if not (lease or (entries and peek)):
            return wire.Leased()
        headers, last = [entry.header for entry in entries], entries[-1].header
        ends = [header for header, after in pairwise(headers) if header.origin != after.origin]
        origins = [(header.length, header.origin) for header in [*ends, last]]
        return wire.Leased(
            lease, last.length, last.size if last.is_checkpoint else 0, origins, self.tier.source_of(entries)
        )

    def copy_next(self, wait_seconds: float) -> None:
        """Copy one sequence from the outbox, if one is waiting or comes."""
        if not self._storage.wait_for_outbox(wait_seconds):
            return
        with self._storage.locked() as index:
            if (entry := index.outbox.take()) == NONE:
                return
            end = End(entry, index.tree.generation[entry])
        tier, terms = self.tier, self.tier.terms
        try:
            with contextlib.suppress(Gone, TierFailed):
                self.copy(end)
        finally:
            with self._storage.locked() as index:
                index.outbox.works = tier.is_writable
                index.outbox.done(again=not tier.is_writable or tier.terms != terms)

    def copy(self, end: End) -> None:
        """Copy one sequence now. Raises Gone or TierFailed unless all of it is there afterwards."""
        tier = self.tier
        with exporting(self._storage, end) as export:
            records, owner = export.records, (export.tenant, export.space.model)
            if max(record.size for record in records) > MAX_ENTRY_BYTES:
                raise Gone("it has an entry that is too large for the shared tier")
            term = tier.term_of(records[0].key) if export.space.objects else b""
            if export.space.objects and not term:
                raise Gone("the shared tier takes no objects: Redis needs INFO, or SCRIPT LOAD and EXISTS")
            offered = [
                Entry(
                    r.key,
                    r.version,
                    Header(
                        r.parent_version,
                        r.is_checkpoint,
                        r.length,
                        r.size,
                        *owner,
                        r.origin,
                        term,
                        r.content_hash,
                    ),
                )
                for r in records
            ]
            written = tier.write(offered, export.bytes_of, records[0].scope + export.chain[-1])
            if not export.exists():  # Deleted or purged while it was on its way.
                tier.remove([entry for entry in written if tier.is_purged(entry) or entry is offered[-1]])
            self._on_copied(end)
        if len(written) < len(offered):
            raise Gone("it is larger than its tenant's part of the shared tier")
