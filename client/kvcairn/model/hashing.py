"""Every digest that names something in the cache. They are part of the stored format (docs/formats.md)."""

import struct

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

import kvcairn_kernels as kernels

DIGEST_BYTES = 16


def digest(data: bytes) -> bytes:
    return blake3(data).digest(DIGEST_BYTES)


def split(digests: bytes) -> list[bytes]:
    return [digests[at : at + DIGEST_BYTES] for at in range(0, len(digests), DIGEST_BYTES)]


def encode(value: object) -> bytes:
    """A tagged, length-prefixed encoding: no two values share one, and no process differs."""
    match value:
        case None:
            tag, body = b"n", b""
        case bool():
            tag, body = b"t", bytes([value])
        case int():
            tag, body = b"i", b"%d" % value
        case float():
            tag, body = b"f", struct.pack("<d", value)
        case str():
            tag, body = b"s", value.encode(errors="surrogatepass")
        case bytes():
            tag, body = b"b", value
        case list() | tuple():
            tag, body = b"l", b"".join(map(encode, value))
        case dict():
            tag, body = b"d", b"".join(sorted(encode(name) + encode(item) for name, item in value.items()))
        case _:
            raise TypeError(
                f"a space holds None, numbers, text, bytes, lists and dicts, not {type(value).__name__}"
            )
    return tag + struct.pack("<Q", len(body)) + body


def page_key(previous_key: bytes, tokens: bytes) -> bytes:
    return digest(b"P" + previous_key + tokens)


def page_keys(space: bytes, tokens: bytes, page_bytes: int) -> list[bytes]:
    """The space's digest, then each whole page's key."""
    keys = np.empty(len(tokens) // page_bytes + 1, f"V{DIGEST_BYTES}")
    keys[0] = space
    kernels.chain_keys(keys, tokens, page_bytes)
    chain: list[bytes] = keys.tolist()
    return chain


def checkpoint_key(last_page_key: bytes, tail_tokens: bytes, media: bytes = b"") -> bytes:
    return digest(b"C" + last_page_key + struct.pack("<I", len(tail_tokens)) + tail_tokens + media)


def content_hashes(sums: NDArray[np.uint32]) -> list[bytes]:
    """The content hash of each page or checkpoint, from its row of checksums."""
    kernels.content_hash(sums, made := np.empty(len(sums), f"V{DIGEST_BYTES}"))
    listed: list[bytes] = made.tolist()
    return listed


def version(parent_version: bytes, key: bytes, content_hash: bytes) -> bytes:
    """The version of an entry, which stands for its bytes and for all that came before them."""
    return digest(b"V" + parent_version + key + content_hash)


def opening(first_tokens: bytes) -> bytes:
    """The hash of a prompt's start in any space, by which a miss is traced to a space that differs."""
    return digest(b"O" + first_tokens)


def object_key(space: bytes, name: bytes) -> bytes:
    return digest(b"K" + space + name)


def proof(credential: str, nonce: bytes) -> bytes:
    key = blake3(credential.encode(), derive_key_context="kvcairn credential 1").digest()
    return blake3(nonce, key=key).digest()


def fingerprint(credential: str) -> int:
    """A short hash that is enough to know a credential again, and too little to guess it by."""
    return int.from_bytes(digest(b"R" + credential.encode())[:4])
