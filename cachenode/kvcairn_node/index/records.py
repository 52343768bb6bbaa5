"""What is kept about an entry beside its bytes, so that the tree can be rebuilt after a restart."""

import msgspec

from kvcairn._protocol import Origin
from kvcairn_node.index.extents import Runs


class Record(msgspec.Struct, gc=False):
    slot: int
    runs: Runs
    is_checkpoint: bool
    is_first: bool  # Its parent is a space's root, whose version is the space's digest.
    key: bytes
    version: bytes
    parent_version: bytes
    length: int
    size: int
    hits: int
    origin: Origin
    sequence: int = 0  # The order of writing.


def resumable(records: list[Record]) -> list[Record]:
    """Those whose ancestors are all there, each after its parent."""
    versions: set[bytes] = set()
    kept = []
    for record in sorted(records, key=lambda r: (r.length, r.is_checkpoint, r.sequence)):
        if (record.is_first or record.parent_version in versions) and record.version not in versions:
            versions.add(record.version)
            kept.append(record)
    return kept
