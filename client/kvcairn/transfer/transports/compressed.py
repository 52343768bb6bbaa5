"""Loads over a slow link, in compressed blocks. Each block's sizes go over the connection, and its bytes over
the stripe if there is one.
"""

import math
import struct
from collections.abc import Iterator
from typing import Self

import numpy as np

from kvcairn.protocol import compression
from kvcairn.protocol.channel import Channel, ProtocolError, is_within_host
from kvcairn.transfer.transports.base import Link
from kvcairn.transfer.transports.striped import Striped
from kvcairn_kernels.mover import UNSTAGED, Mover, Packed, Pieces, Spans, span_of, view_of, within

BLOCK_BYTES = 1 << 20
_SIZES = struct.Struct("<II")  # As it is sent, and as it was. They are equal if it is not compressed.


def send_compressed(channel: Channel, spans: Spans) -> None:
    """The node's side: send spans of memory, by address."""
    plain, packed, ends = (
        np.empty(BLOCK_BYTES, np.uint8),
        np.empty(BLOCK_BYTES, np.uint8),
        np.cumsum(spans[:, 1]),
    )
    for start in range(0, total := int(spans[:, 1].sum()), BLOCK_BYTES):
        block = plain[: total - start]
        UNSTAGED.read(block, Packed(math.inf, 0, within(spans, ends, start, block.size)))
        sent = packed[:size] if (size := compression.compress_into(block.data, packed.data)) else block
        channel.write(memoryview(_SIZES.pack(sent.size, block.size)))
        if channel.stripe:
            channel.stripe.copy(span_of(sent), True, channel.seconds_left())
        else:
            channel.send_bulk([span_of(sent)])


class Compressed(Striped):
    """Loads in compressed blocks, while the link is slow."""

    name, title, stores = "compressed", "compression", False

    @classmethod
    def open(cls, link: Link) -> Self | None:
        is_slow = link.peer.speed.gains_by_compression and not is_within_host(link.connection.socket)
        return cls(link, 0) if is_slow and compression.is_available() else None

    def begin(self) -> None:
        """Its blocks end anywhere, so there is nothing to align."""

    def _blocks(self) -> Iterator[memoryview]:
        connection, mover = self.link.connection, Mover(stagings=0)
        plain, packed = np.empty(BLOCK_BYTES, np.uint8), np.empty(BLOCK_BYTES, np.uint8)
        while True:
            sent, size = _SIZES.unpack(connection.read(_SIZES.size))
            if not 0 < sent <= size <= BLOCK_BYTES:
                raise ProtocolError(f"the node sent a block of {size} bytes in {sent}")
            if connection.stripe:
                self._move([span_of(packed[:sent])], mover, sending=False)
            else:
                connection.receive_bulk([span_of(packed[:sent])])
            if sent < size:
                compression.decompress_into(packed[:sent].data, plain[:size].data)
            self.link.worker.counters.add("bytes_saved_by_compression", size - sent)
            yield (plain if sent < size else packed)[:size].data

    def load(self, pieces: Pieces, spans: Spans) -> None:
        blocks, rest = self._blocks(), memoryview(b"")

        def fill(address: int, size: int) -> None:
            nonlocal rest
            room = view_of(address, size)
            while room:
                rest = rest or next(blocks)
                count = min(len(room), len(rest))
                room[:count] = rest[:count]
                room, rest = room[count:], rest[count:]

        try:
            self.link.worker.mover.move(pieces, Packed(self.link.connection.seconds_left(), call=fill), False)
        except compression.DamagedBlock as error:
            raise ProtocolError(str(error)) from error
