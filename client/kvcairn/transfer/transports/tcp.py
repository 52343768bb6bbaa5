"""The connection itself, with or without TLS. The node knows where the bytes lie."""

from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kvcairn.transfer.transports.base import Link, Transport
from kvcairn_kernels.mover import Pieces, Spans, span_of

_NOWHERE: Spans = np.empty((0, 2), np.int64)


class Tcp(Transport):
    """Loads and stores over the connection itself."""

    name, title, stores = "tcp", "TCP", True

    @classmethod
    def open(cls, link: Link) -> Self | None:
        return cls(link, 0)

    def locate(self, extents: bytes, entry_bytes: int, entries: range, ranges: Spans) -> Spans:
        return _NOWHERE

    def read(self, sums: NDArray[Any], spans: Spans) -> None:
        self.link.connection.receive_bulk([span_of(sums)])

    def load(self, pieces: Pieces, spans: Spans) -> None:
        self.link.connection.receive_bulk(pieces, self.link.worker.mover)

    def store(self, pieces: Pieces, spans: Spans, may_lend: bool) -> None:
        self.link.connection.send_bulk(pieces, self.link.worker.mover, may_lend)
