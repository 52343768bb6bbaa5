"""What one sender or reader has of some entries."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kvcairn.model.page_format import SUM_BYTES
from kvcairn_kernels.mover import Piece, Spans, range_bytes


class Selection(NamedTuple):
    """Some slices of consecutive pages, or of the checkpoint."""

    first: int  # Entries count from 0: the pages, then the checkpoint.
    is_checkpoint: bool
    entry_bytes: int
    entry_slices: int
    piece: Piece
    numbers: NDArray[np.uint32]  # Of its slices in a stored entry,
    ranges: Spans  # and where their bytes lie there.

    @classmethod
    def whole(cls, first: int, is_checkpoint: bool, entry_bytes: int, piece: Piece) -> Self:
        count = len(piece.slices)
        ranges = np.array([[0, entry_bytes - count * SUM_BYTES]], np.int64)
        return cls(first, is_checkpoint, entry_bytes, count, piece, np.arange(count, dtype=np.uint32), ranges)

    @property
    def end(self) -> int:
        return self.first + len(self.piece.sums)

    @property
    def size(self) -> int:
        return range_bytes(self.ranges) * len(self.piece.sums)
