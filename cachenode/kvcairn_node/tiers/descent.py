"""Which of a shared tier's entries were computed on covered ones.

That is known only once all have been seen. As objects they would take a kibibyte each, which the interpreter
does not give back, so they wait packed in memory files.
"""

import os
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

_ROW = struct.Struct("=16s16sq?qq")
_COLUMNS = np.dtype(
    {
        "names": ["name", "parent", "depth", "is_covered", "start", "size"],
        "formats": ["S16", "S16", "i8", "?", "i8", "i8"],
    }
)


class Descendant(NamedTuple):
    """An entry. Names have 16 bytes, and a parent is less deep than its children."""

    name: bytes
    parent: bytes
    depth: int
    is_covered: bool
    packed: bytes


def deepest_first(entries: Iterable[Descendant]) -> Iterator[tuple[bytes, bool]]:
    """Each entry once, as it was packed, with whether it or one of its ancestors is covered."""
    with open(os.memfd_create("kvcairn-sweep"), "w+b") as file:
        rows, start = bytearray(), 0
        for *row, packed in entries:
            rows += _ROW.pack(*row, start, len(packed))
            start += file.write(packed)
        file.flush()
        table = np.frombuffer(rows, _COLUMNS)
        table = table[np.argsort(~table["is_covered"], kind="stable")]  # Of two copies, a covered one counts.
        names, firsts = np.unique(table["name"], return_index=True)
        table = table[firsts]
        parents = np.searchsorted(names, table["parent"]).clip(max=len(names) - 1)
        has_parent, covered = names[parents] == table["parent"], table["is_covered"]
        order = np.argsort(table["depth"])
        for at in order[has_parent[order]]:
            covered[at] |= covered[parents[at]]
        for row in table[order[::-1]]:
            yield os.pread(file.fileno(), row["size"], row["start"]), bool(row["is_covered"])
