"""Parts of an entry, as ranges of its bytes."""

from collections.abc import Iterable, Iterator

Ranges = list[tuple[int, int]]  # Of (offset, length), ascending and apart.


def total(ranges: Iterable[tuple[int, int]]) -> int:
    return sum(length for _, length in ranges)


def cut(pieces: Iterable[tuple[int, int]], ranges: Ranges) -> Iterator[tuple[int, int]]:
    """Where the ranges lie, if their entry lies in these pieces."""
    pieces, start, end, place = iter(pieces), 0, 0, 0
    for offset, length in ranges:
        while length:
            while offset >= end:
                place, size = next(pieces)
                start, end = end, end + size
            taken = min(length, end - offset)
            yield place + offset - start, taken
            offset, length = offset + taken, length - taken
