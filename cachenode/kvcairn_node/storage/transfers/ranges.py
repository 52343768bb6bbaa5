"""The parts of an entry that a client names, as arrays of (offset, length)."""

import numpy as np

from kvcairn.protocol.channel import ProtocolError
from kvcairn_kernels.mover import Spans, range_bytes, spans_in
from kvcairn_node.index.allocation.extents import EXTENT_BYTES


def parse(packed: bytes, size: int) -> tuple[Spans, int]:
    """Check a client's ranges, and return them with their total bytes."""
    if (total := range_bytes(packed, size)) < 0:
        raise ProtocolError(f"ranges are pairs of 64-bit numbers, in order, within the entry's {size} bytes")
    return spans_in(packed), total


def widen(ranges: Spans) -> tuple[Spans, Spans]:
    """The whole extents that hold the ranges, and where the ranges lie once those are packed together."""
    used = ranges[:, 1] > 0
    offsets, lengths = ranges[used].T
    starts, ends = offsets - offsets % EXTENT_BYTES, offsets + lengths + -(offsets + lengths) % EXTENT_BYTES
    opens = starts > np.append(-1, ends[:-1])[: len(starts)]
    wide_starts, sizes = starts[opens], ends[np.roll(opens, -1)] - starts[opens]
    within = np.zeros_like(ranges)
    within[used, 0] = offsets + (np.cumsum(sizes) - sizes - wide_starts)[np.cumsum(opens) - 1]
    within[:, 1] = ranges[:, 1]
    within[~used, 0] = np.maximum.accumulate(within.sum(axis=1))[~used]
    return np.column_stack([wide_starts, sizes]), within
