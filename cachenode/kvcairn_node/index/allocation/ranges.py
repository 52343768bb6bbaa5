"""Parts of an entry, as ranges of its bytes."""

from collections.abc import Iterable, Iterator

Ranges = list[tuple[int, int]]  # Of (offset, length), ascending and apart.


def total(ranges: Iterable[tuple[int, int]]) -> int:
    return sum(length for _, length in ranges)


def joined(pieces: Iterable[tuple[int, int]]) -> Ranges:
    """The same bytes in the same order, with each piece joined to the one that it follows."""
    whole: Ranges = []
    end = -1
    for offset, length in pieces:
        if offset == end:
            whole[-1] = whole[-1][0], whole[-1][1] + length
        elif length:
            whole.append((offset, length))
        else:
            continue
        end = offset + length
    return whole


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
