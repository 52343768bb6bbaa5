"""How entries lie in an object. A segment is a checksum, a table, and then the bytes of each entry.

Its entries follow one another in one sequence and have one origin, so a rule covers all of them or none, and
no segment is ever rewritten. Its name ends in the size of its checksum and table, which one GET then fetches.
"""

import re
import struct
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import msgspec

from kvcairn.model.identity import Digest, Origin
from kvcairn.protocol import compression
from kvcairn_kernels import crc32c
from kvcairn_node.tiers.s3.bucket import new_name
from kvcairn_node.tiers.shared import Entry, Header

FOLDER = "segments/"
SEGMENT_BYTES = 32 << 20  # Unless it is one entry.
SEGMENT_ENTRIES = 256
MAX_ENTRY_BYTES = 1 << 30  # A node has all of an entry in memory to write or read it.
RAW, COMPRESSED = 0, 1
_NAME = re.compile(FOLDER + r"[0-9a-f]{12}-[0-9a-f]{16}-([1-9][0-9]{0,5})")
_ROW = struct.Struct("<16s17pIIIIB")


class TableRow(NamedTuple):
    """One entry in a table."""

    version: bytes
    content_hash: bytes
    length: int
    size: int
    offset: int  # After the table.
    stored_size: int
    codec: int


class Table(msgspec.Struct, gc=False):
    """What a segment holds. Every node has all tables in memory, so the rows stay packed."""

    tenant: str
    model: str
    origin: Origin
    parent_key: bytes  # Empty if it starts a sequence.
    parent_version: Digest
    last_page: bytes  # If it ends in a checkpoint: the key under which that is listed.
    keys: Annotated[list[bytes], msgspec.Meta(min_length=1, max_length=SEGMENT_ENTRIES)]
    rows: bytes


@dataclass(slots=True, eq=False)
class Segment:
    """An object in the bucket."""

    name: str
    size: int
    table: Table

    def row(self, number: int) -> TableRow:
        return TableRow(*_ROW.unpack_from(self.table.rows, number * _ROW.size))

    def row_of(self, key: bytes) -> TableRow:
        return self.row(self.table.keys.index(key))

    @property
    def last_row(self) -> TableRow:
        return self.row(len(self.table.keys) - 1)

    def entry(self, number: int) -> Entry:
        table, row = self.table, self.row(number)
        parent = self.row(number - 1).version if number else table.parent_version
        is_checkpoint = bool(table.last_page) and number == len(table.keys) - 1
        owner = table.tenant, table.model, table.origin
        header = Header(parent, is_checkpoint, row.length, row.size, *owner, content_hash=row.content_hash)
        return Entry(table.keys[number], row.version, header)

    def entries(self) -> list[Entry]:
        return list(map(self.entry, range(len(self.table.keys))))


def table_bytes(name: str) -> int:
    """Where the entries of the segment with this name start, or 0 if the object is not ours."""
    return int(found[1]) if (found := _NAME.fullmatch(name)) else 0


def sealed(data: bytes) -> bytes:
    return crc32c(data).to_bytes(4, "little") + data


def unsealed(data: bytes) -> bytes:
    """Raises ValueError."""
    if data != sealed(data[4:]):
        raise ValueError("it fails its checksum")
    return data[4:]


def pack(
    entries: Sequence[Entry], contents: Sequence[bytes], parent_key: bytes, last_page: bytes, compress: bool
) -> tuple[Segment, bytes]:
    """A new segment of these entries, and its object."""
    rows, parts, offset = [], [], 0
    for (_, version, header), content in zip(entries, contents, strict=True):
        smaller = compression.compress(content) if compress else None
        parts.append(stored := smaller or content)
        place = offset, len(stored), COMPRESSED if smaller else RAW
        rows.append(_ROW.pack(version, header.content_hash, header.length, header.size, *place))
        offset += len(stored)
    first, keys = entries[0].header, [entry.key for entry in entries]
    last_page = last_page if entries[-1].header.is_checkpoint else b""
    owner = first.tenant, first.model, first.origin
    table = Table(*owner, parent_key, first.parent_version, last_page, keys, b"".join(rows))
    head = sealed(msgspec.msgpack.encode(table))
    name = f"{FOLDER}{new_name(time.time())}-{len(head)}"
    return Segment(name, len(head) + offset, table), b"".join([head, *parts])


def parse(name: str, size: int, head: bytes) -> Segment:
    """The segment whose object starts with `head`. Raises ValueError if that is damaged."""
    table = msgspec.msgpack.decode(unsealed(head), type=Table)
    segment = Segment(name, size, table)
    if len(table.rows) != len(table.keys) * _ROW.size or len(set(table.keys)) != len(table.keys):
        raise ValueError("its rows do not fit its keys")
    if len(head) + segment.last_row.offset + segment.last_row.stored_size != size:
        raise ValueError("it has another size than its table says")
    return segment


def unpacked(row: TableRow, stored: memoryview) -> memoryview:
    """An entry's bytes, which their reader verifies. Raises ValueError if they cannot be had."""
    if row.codec == RAW and len(stored) == row.size:
        return stored
    if row.codec != COMPRESSED or row.size > MAX_ENTRY_BYTES:
        raise ValueError(f"codec {row.codec} does not make {row.size} bytes of {len(stored)}")
    compression.decompress_into(stored, whole := memoryview(bytearray(row.size)))
    return whole
