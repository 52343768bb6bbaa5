"""The prefix tree: a root for each space, pages below it, and checkpoints as leaves.

An entry is one version of a page or checkpoint. It is an integer id into flat columns, since a million Python
objects would make every garbage collection slow. Ids are reused; a generation tells their lives apart.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from kvcairn.model.hashing import DIGEST_BYTES
from kvcairn.model.identity import Origin

NONE = -1
ROOT, PAGE, CHECKPOINT = range(3)

_NO_ORIGIN = Origin("", "", "", 0.0)
_GROWTH = 1024
_DIGEST = struct.Struct(f"{DIGEST_BYTES}s")


class Digests:
    """A column of digests, which as objects would take four times the room."""

    def __init__(self, cells: bytearray) -> None:
        self._cells = cells

    def __getitem__(self, entry: int) -> bytes:
        digest: bytes = _DIGEST.unpack_from(self._cells, entry * DIGEST_BYTES)[0]
        return digest

    def join(self, entries: Sequence[int]) -> bytes:
        return np.frombuffer(self._cells, f"V{DIGEST_BYTES}").take(entries).tobytes()

    def __setitem__(self, entry: int, digest: bytes) -> None:
        assert len(digest) == DIGEST_BYTES
        _DIGEST.pack_into(self._cells, entry * DIGEST_BYTES, digest)


class Tree:
    """The prefix tree, as columns with one cell for each entry."""

    def __init__(self) -> None:
        self._columns: list[tuple[Any, Any]] = []
        self._capacity = 0
        self._unused: list[int] = []
        # By a key's last byte, and then by the key: one large table would stop the node while it grows.
        self._newest: list[dict[bytes, int]] = [{} for _ in range(256)]
        # How many checkpoints of each length hang on the versions of a page, by that page's key.
        self._checkpoint_lengths: dict[bytes, dict[int, int]] = {}
        self.count = {ROOT: 0, PAGE: 0, CHECKPOINT: 0}

        self.kind = self.numbers("b")
        self.generation = self.numbers("q")
        self.length = self.numbers("I")  # Tokens up to the entry's end.
        self.size = self.numbers("q")
        self.key = self.blobs()  # With its tenant's scope in front, so that tenants share nothing.
        self.version = Digests(self._column(bytearray(), bytes(DIGEST_BYTES)))
        self.content_hash = Digests(self._column(bytearray(), bytes(DIGEST_BYTES)))
        self.origin: list[Origin] = self._column([], [_NO_ORIGIN])
        self.parent = self.numbers("i")
        self.root = self.numbers("i")
        self.first_child = self.numbers("i")
        self._next_sibling = self.numbers("i")
        self._previous_sibling = self.numbers("i")
        self._older = self.numbers("i")  # The next version with the same key.

    def numbers(self, typecode: str) -> "array[int]":
        """A new column that grows with the tree. Its owner resets a cell when an id is reused."""
        column: array[int] = self._column(array(typecode), array(typecode, [0]))
        return column

    def blobs(self) -> list[bytes]:
        column: list[bytes] = self._column([], [b""])
        return column

    def _column(self, column: Any, blank: Any) -> Any:
        column.extend(blank * self._capacity)
        self._columns.append((column, blank))
        return column

    def newest(self, key: bytes) -> int:
        return self._newest[key[-1]].get(key, NONE)

    def count_present(self, chain: list[bytes]) -> int:
        """How many of a chain's keys are here.

        A page outlives its descendants, so the keys that are present come first.
        """
        return bisect_left(chain, True, key=lambda key: self.newest(key) == NONE)

    def find(self, key: bytes, version: bytes) -> int:
        entry = self._newest[key[-1]].get(key, NONE)
        while entry != NONE and self.version[entry] != version:
            entry = self._older[entry]
        return entry

    def versions(self, key: bytes) -> Iterator[int]:
        entry = self.newest(key)
        while entry != NONE:
            yield entry
            entry = self._older[entry]

    def with_checkpoints(self, page_keys: Iterable[bytes]) -> Iterator[bytes]:
        return filter(self._checkpoint_lengths.__contains__, page_keys)

    def checkpoint_lengths(self, page_key: bytes) -> list[int]:
        return sorted(self._checkpoint_lengths[page_key], reverse=True)

    def chain(self, entry: int) -> list[int]:
        """The entries from the first page down to `entry`."""
        chain, parents = [], self.parent
        while (parent := parents[entry]) != NONE:
            chain.append(entry)
            entry = parent
        chain.reverse()
        return chain

    def children(self, entry: int) -> Iterator[int]:
        child = self.first_child[entry]
        while child != NONE:
            yield child
            child = self._next_sibling[child]

    def subtree(self, entry: int) -> list[int]:
        """`entry` and all below it, each before its children."""
        entries, first_child, next_sibling = [entry], self.first_child, self._next_sibling
        for member in entries:
            child = first_child[member]
            while child != NONE:
                entries.append(child)
                child = next_sibling[child]
        return entries

    def childless(self) -> list[int]:
        """The entries without children. Unused ids may be among them."""
        entries: list[int] = np.flatnonzero(np.array(self.first_child) == NONE).tolist()
        return entries

    def add_root(self, key: bytes, space: bytes) -> int:
        return self.add(ROOT, NONE, key, space, bytes(DIGEST_BYTES), 0, 0, _NO_ORIGIN)

    def add(
        self,
        kind: int,
        parent: int,
        key: bytes,
        version: bytes,
        content_hash: bytes,
        length: int,
        size: int,
        origin: Origin,
    ) -> int:
        if not self._unused:
            for column, blank in self._columns:
                column.extend(blank * _GROWTH)
            self._capacity += _GROWTH
            self._unused = list(range(self._capacity - 1, self._capacity - _GROWTH - 1, -1))
        entry = self._unused.pop()
        self.kind[entry], self.length[entry], self.size[entry] = kind, length, size
        self.key[entry], self.version[entry], self.origin[entry] = key, version, origin
        self.content_hash[entry], self.parent[entry] = content_hash, parent
        self.root[entry] = entry if parent == NONE else self.root[parent]
        self.first_child[entry] = self._previous_sibling[entry] = NONE
        self._older[entry] = self._newest[key[-1]].get(key, NONE)
        self._newest[key[-1]][key] = entry
        self.count[kind] += 1
        if parent != NONE:
            sibling = self._next_sibling[entry] = self.first_child[parent]
            self.first_child[parent] = entry
            if sibling != NONE:
                self._previous_sibling[sibling] = entry
        if kind == CHECKPOINT:
            lengths = self._checkpoint_lengths.setdefault(self.key[parent], {})
            lengths[length] = lengths.get(length, 0) + 1
        return entry

    def unlink(self, entry: int) -> None:
        """Make a childless entry unfindable. Its id stays taken until `recycle`."""
        assert self.first_child[entry] == NONE, "a page outlives its descendants"
        self.generation[entry] += 1
        self.count[self.kind[entry]] -= 1
        self._unlink_key(entry)
        parent = self.parent[entry]
        if parent == NONE:
            return
        before, after = self._previous_sibling[entry], self._next_sibling[entry]
        if before == NONE:
            self.first_child[parent] = after
        else:
            self._next_sibling[before] = after
        if after != NONE:
            self._previous_sibling[after] = before
        if self.kind[entry] == CHECKPOINT:
            lengths, length = self._checkpoint_lengths[self.key[parent]], self.length[entry]
            lengths[length] -= 1
            if not lengths[length]:
                del lengths[length]
            if not lengths:
                del self._checkpoint_lengths[self.key[parent]]

    def _unlink_key(self, entry: int) -> None:
        key, older = self.key[entry], self._older[entry]
        newer = self._newest[key[-1]][key]
        if newer != entry:
            while self._older[newer] != entry:
                newer = self._older[newer]
            self._older[newer] = older
        elif older != NONE:
            self._newest[key[-1]][key] = older
        else:
            del self._newest[key[-1]][key]

    def is_current(self, entry: int, generation: int) -> bool:
        """Whether the id still stands for the entry that it did in that generation."""
        return self.generation[entry] == generation

    def is_end(self, entry: int) -> bool:
        """Whether a sequence ends at this live entry."""
        return self.kind[entry] != ROOT and self.first_child[entry] == NONE

    def has_siblings(self, entry: int) -> bool:
        return self._next_sibling[entry] != NONE or self._previous_sibling[entry] != NONE

    def recycle(self, entries: list[int]) -> None:
        self._unused += reversed(entries)
