"""How an entry lies in Redis.

Its bytes are cut into chunks. A hash for each key holds a header for each of its versions, and the lengths of
the checkpoints on it.
"""

import re
from typing import Annotated, NamedTuple

import msgspec

from kvcairn.model.identity import Digest, Origin
from kvcairn.protocol import messages as wire
from kvcairn_kernels import crc32c
from kvcairn_node.tiers.redis.link import PREFIX

# Redis serves one command at a time, so no value is large.
CHUNK_BYTES = 256 << 10
MAX_ENTRY_BYTES = 1 << 34
LENGTH = b"length:"
_HASH_NAME = re.compile(PREFIX + rb"h:\{([0-9a-f]{48})\}")
_LENGTH_FIELD = re.compile(LENGTH + rb"([0-9]{1,9})")


class Header(msgspec.Struct, gc=False, omit_defaults=True):
    parent_version: Digest
    is_checkpoint: bool
    length: wire.Count
    size: Annotated[int, msgspec.Meta(ge=0, le=MAX_ENTRY_BYTES)]
    tenant: str
    model: str
    origin: Origin
    term: bytes = b""  # Of an object: the marker of the term in which it was written.


_decode = msgspec.msgpack.Decoder(Header).decode


class Entry(NamedTuple):
    key: bytes  # With its tenant's scope.
    version: bytes
    header: Header

    @property
    def chunks(self) -> list[bytes]:
        return chunk_names(self.key, self.version, self.header.size)

    @property
    def for_rules(self) -> tuple[str, str, Origin, bytes]:
        """What `Purges.cover` takes. Objects from before there were terms have no mark but their length."""
        header = self.header
        may_be_object = header.length == 1 and not header.is_checkpoint
        return header.tenant, header.model, header.origin, self.key if may_be_object else b""


def hash_name(key: bytes) -> bytes:
    return b"%bh:{%b}" % (PREFIX, key.hex().encode())


def keys_in(names: list[bytes]) -> list[bytes]:
    """Of those that are names of hashes."""
    return [bytes.fromhex(found[1].decode()) for found in map(_HASH_NAME.fullmatch, names) if found]


def chunk_names(key: bytes, version: bytes, size: int) -> list[bytes]:
    stem = b"%bc:{%b}:%b:" % (PREFIX, key.hex().encode(), version.hex().encode())
    return [b"%b%d" % (stem, number) for number in range(-(-size // CHUNK_BYTES))]


def with_checksum(key: bytes, version: bytes, header: bytes) -> bytes:
    return crc32c(key + version + header).to_bytes(4, "little") + header


def entries_in(key: bytes, fields: dict[bytes, bytes]) -> list[Entry]:
    """The newest first. Other fields are lengths, or damage."""
    entries = []
    for version, value in fields.items():
        if value == with_checksum(key, version, header := value[4:]):
            try:
                entries.append(Entry(key, version, _decode(header)))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                continue
    if len(entries) > 1:
        entries.sort(key=lambda entry: entry.header.origin.time, reverse=True)
    return entries


def lengths_in(fields: dict[bytes, bytes]) -> list[int]:
    return [int(found[1]) for found in map(_LENGTH_FIELD.fullmatch, fields) if found]
