"""The digests that name things in the cache. They are in the stored format (docs/internals/formats.md)."""

import struct

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

DIGEST_BYTES = 16
# blake3 gives up the GIL for any longer input. Beside a busy thread, getting it back can take 5 ms.
_MOST_BYTES_WITH_GIL = 2047


def digest(data: bytes) -> bytes:
    if len(data) <= _MOST_BYTES_WITH_GIL:
        return blake3(data).digest(DIGEST_BYTES)
    hasher = blake3()
    for at in range(0, len(data), _MOST_BYTES_WITH_GIL):
        hasher.update(data[at : at + _MOST_BYTES_WITH_GIL])
    return hasher.digest(DIGEST_BYTES)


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
    keys, hasher = [key := space], blake3()
    is_short = len(b"P" + space) + page_bytes <= _MOST_BYTES_WITH_GIL
    for end in range(page_bytes, len(tokens) + 1, page_bytes):
        if is_short:  # As `page_key`, with one hasher for the thousands of pages of a long prompt.
            hasher.reset()
            key = hasher.update(b"P" + key + tokens[end - page_bytes : end]).digest(DIGEST_BYTES)
        else:
            key = page_key(key, tokens[end - page_bytes : end])
        keys.append(key)
    return keys


def checkpoint_key(last_page_key: bytes, tail_tokens: bytes, media: bytes = b"") -> bytes:
    return digest(b"C" + last_page_key + struct.pack("<I", len(tail_tokens)) + tail_tokens + media)


def content_hashes(sums: NDArray[np.uint32]) -> list[bytes]:
    """The content hash of each page or checkpoint, from its row of checksums."""
    data, size = sums.tobytes(), sums.shape[1] * sums.itemsize
    return [digest(b"S" + data[row * size : (row + 1) * size]) for row in range(len(sums))]


def version(parent_version: bytes, key: bytes, content_hash: bytes) -> bytes:
    """The version of an entry, which stands for its bytes and for all that came before them."""
    return digest(b"V" + parent_version + key + content_hash)


def count_true_versions(versions: bytes, keys: bytes, hashes: list[bytes]) -> int:
    """How many leading entries have the version that is stated. `versions` begins with their parent's."""
    stated = split(versions)
    entries = zip(stated[:-1], split(keys), hashes, stated[1:], strict=True)
    for number, (parent, key, content_hash, own) in enumerate(entries):
        if version(parent, key, content_hash) != own:
            return number
    return len(hashes)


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
