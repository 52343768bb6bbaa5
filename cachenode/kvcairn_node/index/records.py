"""What is kept about an entry beside its bytes, so that the tree can be rebuilt after a restart."""

from collections.abc import Container

import msgspec

from kvcairn.model.identity import Origin
from kvcairn_node.index.allocation.extents import Runs
from kvcairn_node.index.quotas.shares import SCOPE_BYTES


class EntryRecord(msgspec.Struct, gc=False):
    """An entry's description outside the tree, as in a header on the disk."""

    slot: int
    runs: Runs
    is_checkpoint: bool
    is_first: bool  # Its parent is a space's root, whose version is the space's digest.
    key: bytes  # With its tenant's scope.
    content_hash: bytes
    version: bytes
    parent_version: bytes
    length: int
    size: int
    hits: int
    origin: Origin
    sequence: int = 0  # The order of writing.
    packed_size: int = 0  # On the disk, if it is compressed there.

    @property
    def scope(self) -> bytes:
        return self.key[:SCOPE_BYTES]


def resumable(records: list[EntryRecord], spaces: Container[bytes]) -> list[EntryRecord]:
    """The records whose space is known and whose ancestors are all there. Parents must come first."""
    versions: set[bytes] = set()
    kept = []
    for record in records:
        scope = record.scope
        parent, own = scope + record.parent_version, scope + record.version
        if parent in (spaces if record.is_first else versions) and own not in versions:
            versions.add(own)
            kept.append(record)
    return kept
