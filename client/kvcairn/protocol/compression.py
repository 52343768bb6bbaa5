"""Lossless compression of stored KV bytes, whatever their dtype. docs/internals/formats.md has the layout.

KV hardly repeats itself, but few of its exponents are common. So the even and the odd bytes are coded apart,
which in a 16-bit float parts the exponents from the noise, and zstd is set to do little but Huffman coding.
Any thread may call these functions, which hold the GIL only for a checksum.
"""

import functools
import importlib
import struct
import threading
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from kvcairn_kernels import crc32c

Block: TypeAlias = bytes | bytearray | memoryview
_Plane: TypeAlias = NDArray[np.uint8]

_MAGIC = b"KVZ1"
_START = struct.Struct("<4sQ")  # The magic, and the size of the original.
_CHECKSUM = struct.Struct("<I")  # Of the rest of its chunk.
_LENGTHS = struct.Struct("<II")  # Of a chunk's two planes. One that has its full length is not coded.
_CHUNK_BYTES = 1 << 20  # Its planes stay in a core's cache.
_WINDOW_LOG = 17
_SAMPLES = 2048
# So many samples of noise show 7.9 bits a byte. A plane with more than this is not worth decoding.
_MOST_BITS = 7.6
_LEAST_SAVING = 1 / 32

_of_thread = threading.local()


class DamagedBlock(ValueError):
    """These are not the bytes that `compress` gave, or not for a target of this size."""


@functools.cache
def is_available() -> bool:
    """Whether zstandard is installed, which the other functions need. The first call imports it."""
    try:
        importlib.import_module("zstandard")
    except ImportError:
        return False
    return True


def compress(block: Block) -> bytes | None:
    """The block in fewer bytes, or None if there is next to nothing to gain."""
    target = np.empty(memoryview(block).nbytes, np.uint8).data
    size = compress_into(block, target)
    return bytes(target[:size]) if size else None


def compress_into(block: Block, target: bytearray | memoryview) -> int:
    """As `compress`, but returns how many bytes of `target` it took: 0 if it gains nothing or has no room."""
    source, coder = np.frombuffer(block, np.uint8), _coder()
    room = np.frombuffer(target, np.uint8)[: int(len(source) * (1 - _LEAST_SAVING))]
    chunks = [source[at : at + _CHUNK_BYTES] for at in range(0, len(source), _CHUNK_BYTES)]
    hopes = [(_is_skewed(chunk[0::2]), _is_skewed(chunk[1::2])) for chunk in chunks]
    if not any(map(any, hopes)):
        return 0
    end = _START.size
    for chunk, hopeful in zip(chunks, hopes, strict=True):
        planes = coder.encode(chunk, hopeful)
        start, body = end, end + _CHECKSUM.size
        end = body + _LENGTHS.size
        if end + sum(map(len, planes)) > len(room):
            return 0
        _LENGTHS.pack_into(room.data, body, *map(len, planes))
        for plane in planes:
            room[end : end + len(plane)] = plane
            end += len(plane)
        _CHECKSUM.pack_into(room.data, start, crc32c(room[body:end]))
    _START.pack_into(room.data, 0, _MAGIC, len(source))
    return end


def decompress_into(packed: Block, target: bytearray | memoryview) -> None:
    """Fill `target`, which has the original's size, from all of `packed`. Raises DamagedBlock."""
    source, whole, coder = np.frombuffer(packed, np.uint8), np.frombuffer(target, np.uint8), _coder()
    magic, size = _START.unpack_from(_part(source, 0, _START.size).data)
    if magic != _MAGIC:
        raise DamagedBlock(f"a compressed block starts with {_MAGIC!r}, and this one with {magic!r}")
    if size != len(whole):
        raise DamagedBlock(f"a compressed block holds {size} bytes where {len(whole)} belong")
    end = _START.size
    for at in range(0, size, _CHUNK_BYTES):
        (checksum,) = _CHECKSUM.unpack_from(_part(source, end, _CHECKSUM.size).data)
        start = end + _CHECKSUM.size
        even, odd = _LENGTHS.unpack_from(_part(source, start, _LENGTHS.size).data)
        body = _part(source, start, _LENGTHS.size + even + odd)
        if crc32c(body) != checksum:
            raise DamagedBlock(f"a compressed block fails its checksum after byte {end}")
        planes = body[_LENGTHS.size :]
        coder.decode(planes[:even], planes[even:], whole[at : at + _CHUNK_BYTES])
        end = start + len(body)
    if end != len(source):
        raise DamagedBlock(f"a compressed block is followed by {len(source) - end} bytes")


def _part(source: _Plane, start: int, size: int) -> _Plane:
    if start + size > len(source):
        raise DamagedBlock(f"a compressed block is cut short at {len(source)} bytes")
    return source[start : start + size]


def _is_skewed(plane: _Plane) -> bool:
    """Whether some values are common enough to be worth coding, judged by a sample."""
    if len(plane) < _SAMPLES // 8:  # Too short for a code table.
        return False
    sample = plane[:: len(plane) // _SAMPLES | 1]  # An odd step does not keep to one channel.
    counts = np.bincount(sample)
    shares = counts[counts > 0] / len(sample)
    return bool(-(shares * np.log2(shares)).sum() < _MOST_BITS)


class _Coder:
    """One thread's zstd contexts, and its room for the two planes of a chunk."""

    def __init__(self, zstd: Any) -> None:
        # The smallest table and the longest matches, since chance matches cost both time and bytes.
        settings = zstd.ZstdCompressionParameters(
            strategy=zstd.STRATEGY_FAST, window_log=_WINDOW_LOG, hash_log=6, min_match=7, compression_level=1
        )
        self._compressor = zstd.ZstdCompressor(compression_params=settings)
        self._decompressor = zstd.ZstdDecompressor(max_window_size=1 << _WINDOW_LOG)
        self._error = zstd.ZstdError
        self._planes = np.empty((2, _CHUNK_BYTES // 2), np.uint8)

    def encode(self, chunk: _Plane, hopeful: tuple[bool, bool]) -> list[_Plane]:
        """Its two planes, each coded if that is shorter. They last until the next call."""
        planes = []
        for first, is_hopeful in enumerate(hopeful):
            rest = chunk[first:]
            plane, pairs = self._planes[first, : (len(rest) + 1) // 2], len(rest) // 2
            # Narrowing words is several times as fast as copying every other byte.
            np.copyto(plane[:pairs], rest[: 2 * pairs].view("<u2"), casting="unsafe")
            plane[pairs:] = rest[2 * pairs :]
            coded = np.frombuffer(self._compressor.compress(plane), np.uint8) if is_hopeful else plane
            planes.append(coded if len(coded) < len(plane) * (1 - _LEAST_SAVING) else plane)
        return planes

    def decode(self, even: _Plane, odd: _Plane, chunk: _Plane) -> None:
        pairs = len(chunk) // 2
        even = self._expand(even, self._planes[0, : len(chunk) - pairs])
        odd = self._expand(odd, self._planes[1, :pairs])
        words = chunk[: 2 * pairs].view("<u2")
        np.multiply(odd, np.uint16(256), out=words, dtype=np.uint16)
        np.bitwise_or(words, even[:pairs], out=words)
        chunk[2 * pairs :] = even[pairs:]

    def _expand(self, stored: _Plane, room: _Plane) -> _Plane:
        if len(stored) == len(room):
            return stored
        try:
            # Unlike `decompress`, this allocates nothing by what the frame says of itself.
            with self._decompressor.stream_reader(stored.data) as reader:
                if reader.readinto(room) == len(room):
                    return room
        except self._error as error:
            raise DamagedBlock(f"a compressed block cannot be decoded: {error}") from error
        raise DamagedBlock(f"a compressed block has a plane of fewer than {len(room)} bytes")


def _coder() -> _Coder:
    coder: _Coder | None = getattr(_of_thread, "coder", None)
    if not coder:
        if not is_available():
            raise ModuleNotFoundError("compression needs the zstandard package: pip install zstandard")
        coder = _of_thread.coder = _Coder(importlib.import_module("zstandard"))
    return coder
