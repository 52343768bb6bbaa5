"""A stream that is cut into chunks, which take turns over several lanes. stripe.c moves them.

A lane is a socket with a thread at each end. On one host it is a thread of the node, which copies to and
from a ring that only the node and one client have mapped.
"""

import socket
import time
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from kvcairn_kernels import _native, cuda, tls
from kvcairn_kernels._native import STRIPE_LANES, STRIPE_MARKS_BYTES
from kvcairn_kernels.mover import Mover, Packed, Pieces, Reach, Spans

_TIMED_BYTES = 256 << 20  # Far more than the sockets' buffers take at once.
_FIELDS = "position lanes chunk_bytes patience_ms connection ring ring_bytes shared file file_address"
_STRIPE = np.dtype(
    [*((name, np.int64) for name in _FIELDS.split()), ("sockets", np.int64, (STRIPE_LANES, 2))]
)


def least_ring_bytes(lanes: int, chunk_bytes: int) -> int:
    """The smallest ring in which each lane can work on one chunk while the slices have another."""
    return lanes * chunk_bytes * max(2, -(-8 // lanes))


def shared_bytes(lanes: int, chunk_bytes: int, ring_bytes: int) -> int:
    """The size of the memory for a shared ring of about `ring_bytes`."""
    return max(ring_bytes, least_ring_bytes(lanes, chunk_bytes)) + STRIPE_MARKS_BYTES


class Stripe:
    """One side of a stripe beside `connection`, for one thread at a time. After an error it is of no use.

    A move fails if the other side takes `patience` seconds over one chunk.
    """

    def __init__(self, connection: socket.socket, lanes: int, chunk_bytes: int, patience: float) -> None:
        self.lanes, self.chunk_bytes = lanes, chunk_bytes
        self.sockets: Sequence[socket.socket] = ()
        self.is_shared = False
        self.speed = 0.0  # Of the last large `copy`, in bytes a second.
        self._struct = np.zeros((), _STRIPE)
        self._set(lanes=lanes, chunk_bytes=chunk_bytes, connection=connection.fileno())
        self._set(patience_ms=int(1000 * patience), file=-1)
        self._memory: NDArray[np.uint8] | None = None
        self._registered: list[cuda.Handle] = []

    def _set(self, **fields: int) -> None:
        for name, value in fields.items():
            self._struct[name] = value

    def _use_ring(self, memory: NDArray[np.uint8]) -> None:
        self._set(
            ring=memory.ctypes.data, ring_bytes=memory.size - memory.size % (self.lanes * self.chunk_bytes)
        )

    def over_sockets(self, sockets: Sequence[socket.socket]) -> "Stripe":
        """Take one for each lane. They must not block."""
        self.sockets = sockets
        self._struct["sockets"][: self.lanes] = [(each.fileno(), tls.handle_of(each)) for each in sockets]
        return self

    def over_memory(self, shared: memoryview) -> "Stripe":
        """Take a ring of `shared_bytes` that the other side has mapped too."""
        self.is_shared, self._memory = True, np.frombuffer(shared, np.uint8)
        self._use_ring(self._memory[:-STRIPE_MARKS_BYTES])
        self._set(shared=self._memory[-STRIPE_MARKS_BYTES:].ctypes.data)
        return self

    def register(self, device: cuda.Gpu) -> None:
        """Bring a shared ring within reach of the GPUs. Raises DeviceError."""
        pieces = cuda.registered_pieces(int(self._struct["ring"]), int(self._struct["ring_bytes"]))
        self._registered = [device.register(*piece) for piece in pieces]

    def align(self) -> None:
        """Go on from the start of a chunk. Both sides do so at the same points in the stream."""
        self._struct["position"] += -self._struct["position"] % self.chunk_bytes

    def copy(
        self, spans: Spans, sending: bool, seconds: float, file: int = -1, file_address: int = 0
    ) -> None:
        """The node's side: move spans of host memory, by address. Raises OSError.

        Given the file that is mapped there, plain sockets send from that, and read it until it is received.
        """
        self._set(file=file, file_address=file_address)
        started = time.monotonic()
        _native.copy_striped(self._struct.ctypes.data, spans, sending, seconds)
        if (size := int(spans[:, 1].sum())) >= _TIMED_BYTES:
            self.speed = size / (time.monotonic() - started)

    def move(self, pieces: Pieces, mover: Mover, sending: bool, seconds: float) -> None:
        """The client's side: `Mover.move`, through a ring."""
        reach = Reach.REGISTERED if self._registered else Reach.OUT_OF_REACH
        if not self.is_shared:
            ring, reach = mover.ring(least_ring_bytes(self.lanes, self.chunk_bytes))
            self._use_ring(ring)
        mover.move(pieces, Packed(seconds, reach=reach, stripe=self._struct.ctypes.data), sending)

    def close(self) -> None:
        for piece in self._registered:
            piece.close()
        for lane in self.sockets:
            lane.close()
        self._memory = None
