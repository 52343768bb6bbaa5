"""How an entry lies in Redis.

Its bytes are cut into chunks. A hash for each key holds a header for each of its versions, and the lengths of
the checkpoints on it.
"""

import re

import msgspec

from kvcairn_kernels import crc32c
from kvcairn_node.tiers.redis.link import PREFIX
from kvcairn_node.tiers.shared import Entry, Header

# Redis serves one command at a time, so no value is large.
CHUNK_BYTES = 256 << 10
LENGTH = b"length:"
_HASH_NAME = re.compile(PREFIX + rb"h:\{([0-9a-f]{48})\}")
_LENGTH_FIELD = re.compile(LENGTH + rb"([0-9]{1,9})")


_decode = msgspec.msgpack.Decoder(Header).decode


def hash_name(key: bytes) -> bytes:
    return b"%bh:{%b}" % (PREFIX, key.hex().encode())


def keys_in(names: list[bytes]) -> list[bytes]:
    """The keys behind those of these names that are of hashes."""
    return [bytes.fromhex(found[1].decode()) for found in map(_HASH_NAME.fullmatch, names) if found]


def chunk_names(key: bytes, version: bytes, size: int) -> list[bytes]:
    stem = b"%bc:{%b}:%b:" % (PREFIX, key.hex().encode(), version.hex().encode())
    return [b"%b%d" % (stem, number) for number in range(-(-size // CHUNK_BYTES))]


def chunks_of(entry: Entry) -> list[bytes]:
    return chunk_names(entry.key, entry.version, entry.header.size)


def with_checksum(key: bytes, version: bytes, header: bytes) -> bytes:
    return crc32c(key + version + header).to_bytes(4, "little") + header


def entries_in(key: bytes, fields: dict[bytes, bytes]) -> list[Entry]:
    """The entries in a key's hash, the newest first. Its other fields are lengths, or damage."""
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
