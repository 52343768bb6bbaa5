"""A record as one slot of the disk's table; docs/internals/formats.md gives the layout."""

import struct
from collections.abc import Callable
from functools import lru_cache

from kvcairn.model.identity import MAX_ORDER, Origin, as_label
from kvcairn_kernels import crc32c
from kvcairn_node.index.allocation.disk_space import RUNS_IN_HEADER
from kvcairn_node.index.allocation.extents import EXTENT_BYTES, RUN, Runs
from kvcairn_node.index.records import EntryRecord

_MAGIC = b"KVH1"
_BODY = struct.Struct("<4s??HIIQQ24s16s16s16s64s208sI")
_ORIGIN = struct.Struct("<d64s64s64sQ")
_LISTING = struct.Struct("<QI")
_BEYOND_ANY_FILE = 1 << 62
HEADER_BYTES = _BODY.size + 4


def listing_offset(runs: Runs) -> int | None:
    """Where in the data file these runs are to be listed, if a header cannot hold them."""
    first: int = RUN.unpack(runs[-RUN.size :])[0]
    return first * EXTENT_BYTES if len(runs) > RUNS_IN_HEADER * RUN.size else None


def pack(record: EntryRecord) -> bytes:
    origin, runs = record.origin, record.runs
    if (listing := listing_offset(runs)) is not None:
        runs = _LISTING.pack(listing, crc32c(runs))
    body = _BODY.pack(
        _MAGIC,
        record.is_checkpoint,
        record.is_first,
        len(record.runs) // RUN.size,
        record.length,
        min(record.hits, 0xFFFFFFFF),
        record.size,
        record.sequence,
        record.key,
        record.content_hash,
        record.version,
        record.parent_version,
        runs,
        _ORIGIN.pack(
            origin.time,
            *(as_label(text).encode() for text in (origin.run, origin.engine, origin.pod)),
            origin.order,
        ),
        record.packed_size,
    )
    return body + crc32c(body).to_bytes(4, "little")


@lru_cache(maxsize=256)  # The pages of one store share one object.
def _origin(packed: bytes) -> Origin:
    time, *texts, order = _ORIGIN.unpack(packed)
    run, engine, pod = (text.rstrip(b"\0").decode(errors="ignore") for text in texts)
    return Origin(run, engine, pod, time, min(order, MAX_ORDER))


def unpack(slot: int, header: bytes, read_data: Callable[[int, int], bytes]) -> EntryRecord | None:
    """Read a header, or return None if its slot is empty or damaged.

    `read_data` takes a size and an offset.
    """
    body = header[: _BODY.size]
    if not header.startswith(_MAGIC) or header[_BODY.size :] != crc32c(body).to_bytes(4, "little"):
        return None
    fields = _BODY.unpack(body)
    is_checkpoint, is_first, run_count, length, hits, size, sequence = fields[1:8]
    key, content_hash, version, parent, runs, packed_origin, packed_size = fields[8:]
    if run_count > RUNS_IN_HEADER:
        offset, checksum = _LISTING.unpack_from(runs)
        if offset >= _BEYOND_ANY_FILE:
            return None
        runs = read_data(run_count * RUN.size, offset)
        if crc32c(runs) != checksum:
            return None
    runs, origin = runs[: run_count * RUN.size], _origin(packed_origin)
    names = key, content_hash, version, parent
    counts = length, size, hits
    return EntryRecord(slot, runs, is_checkpoint, is_first, *names, *counts, origin, sequence, packed_size)
