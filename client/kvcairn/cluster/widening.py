"""Giving a connection a stripe for large transfers: more connections, or on one host a shared ring."""

import logging
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

from kvcairn.cluster.shared_arena import connect_on_host
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import ProtocolError, is_within_host, seconds_until
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn.util.address import Address
from kvcairn.util.threads import submit
from kvcairn_kernels import tls
from kvcairn_kernels.mapping import map_shared, reserve
from kvcairn_kernels.stripe import Stripe, shared_bytes

log = logging.getLogger("kvcairn")

LEAST_BYTES = 8 << 20  # A smaller transfer is over before its threads would have paid off.
CHUNK_BYTES = 512 << 10
# A core takes about 3 GB/s from a plain stream. Under TLS more streams would only wait for cores.
PLAIN_STREAMS, OTHER_STREAMS = 12, 8
# After a failure, transfers do without a stripe for a time that doubles from the first to the second.
_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 600.0


def usual_lanes(is_plain: bool, is_on_this_host: bool) -> int:
    """The lanes that a stripe has by default. Within a host both ends share 16 cores, or have fewer lanes."""
    lanes, cores = PLAIN_STREAMS if is_plain else OTHER_STREAMS, len(os.sched_getaffinity(0))
    return max(1, lanes * min(16, cores) // 16) if is_on_this_host else lanes


class Widener:
    """Makes the stripes to one node, and holds back from those that fail."""

    def __init__(self, address: Address, name: str, dialer: Dialer, timeout: float, may_share: bool) -> None:
        self._address, self._name, self._dialer, self._timeout = address, name, dialer, timeout
        self._may_share = may_share
        self._pause = _PAUSE_SECONDS
        self._resume_at = 0.0
        # Until when the ring, and the node's second NIC, are passed over.
        self._avoided = {"ring": 0.0, "second NIC": 0.0}
        self._way = ""  # Which of those the last stripe took.

    def is_worth(self, size: int) -> bool:
        """Whether a transfer of so many bytes should have a stripe."""
        return size >= LEAST_BYTES and time.monotonic() >= self._resume_at

    def note_success(self) -> None:
        self._pause = _PAUSE_SECONDS

    def note_failure(self, error: OSError) -> None:
        now, way = time.monotonic(), self._way or "stripe"
        if now < self._resume_at:  # Transfers that were under way together have failed together.
            return
        if self._pause > _PAUSE_SECONDS and way in self._avoided:
            self._avoided[way], self._pause = now + _LONGEST_PAUSE_SECONDS, _PAUSE_SECONDS
        self._resume_at, self._pause = now + self._pause, min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
        log.warning("the %s to %s failed, so one connection is used for now: %s", way, self._address, error)

    def _may_use(self, way: str) -> bool:
        return time.monotonic() >= self._avoided[way]

    def widen(self, connection: Connection, ring_bytes: int) -> None:
        """Give it a stripe if that can be had. Raises OSError only if the connection itself has failed."""
        name, local = connection.welcome.offer.host_socket, None
        if name and self._may_share and self._may_use("ring"):
            local = connect_on_host(name, self._timeout / 2)
        is_plain = not (local or isinstance(connection.socket, tls.SOCKETS))
        lanes = self._dialer.streams or usual_lanes(
            is_plain, bool(local) or is_within_host(connection.socket)
        )
        if local:
            with local:
                self._ask(connection, wire.Widen(lanes, CHUNK_BYTES, ring_bytes), local)
        elif lanes > 1 and tls.is_native(connection.socket):
            self._ask(connection, wire.Widen(lanes, CHUNK_BYTES), None)

    def _ask(self, connection: Connection, request: wire.Widen, local: socket.socket | None) -> None:
        before = connection.deadline
        patience = self._timeout + wire.BATCH_BYTES / wire.SLOWEST_BYTES_PER_SECOND
        stripe = Stripe(connection.socket, request.lanes, request.chunk_bytes, patience)
        started, self._way = time.monotonic(), ""
        connection.allow(self._timeout)
        try:
            widening = connection.ask(request, wire.Widening)
            try:
                self._fetch_ring(stripe, request, widening, local) if local else self._dial(stripe, widening)
            except OSError as error:
                self.note_failure(error)
            connection.allow(self._timeout)
            connection.ask(wire.Widened(stripe.is_shared or bool(stripe.sockets)), wire.Done)
            connection.stripe = stripe
        except ProtocolError as error:
            if error.code != wire.NO_STRIPE:
                raise
            self.note_failure(error)
        finally:
            connection.deadline = before + time.monotonic() - started
            if not connection.stripe:
                stripe.close()

    def _fetch_ring(
        self, stripe: Stripe, request: wire.Widen, widening: wire.Widening, local: socket.socket
    ) -> None:
        self._way = "ring"
        local.sendall(widening.token)
        if not (files := socket.recv_fds(local, 1, 1)[1]):
            raise ConnectionResetError("the node gave no ring")
        try:
            size = shared_bytes(request.lanes, request.chunk_bytes, request.ring_bytes)
            if os.fstat(files[0]).st_size != size:
                raise ProtocolError("the node gave a ring of another size")
            memory = map_shared(files[0])
            reserve(files[0], memory)  # So it counts as our memory, and not the node's.
        finally:
            os.close(files[0])
        stripe.over_memory(memory)

    def _dial(self, stripe: Stripe, widening: wire.Widening) -> None:
        address, deadline = self._address, time.monotonic() + self._timeout / 2
        if (second := address._replace(host=widening.host)).is_numeric and self._may_use("second NIC"):
            address, self._way = second, "second NIC"

        def join(number: int) -> socket.socket:
            lane = Connection.open(address, self._name, self._dialer, seconds_until(deadline))
            try:
                lane.ask(wire.Join(widening.token, number), wire.Done)
            except OSError:
                lane.close()
                raise
            return lane.socket

        with ThreadPoolExecutor(stripe.lanes, "kvcairn-dial") as threads:
            lanes = [submit(threads, join, number) for number in range(stripe.lanes)]
        if errors := [error for lane in lanes if (error := lane.exception())]:
            for lane in (lane for lane in lanes if not lane.exception()):
                lane.result().close()
            raise errors[0]
        stripe.over_sockets([lane.result() for lane in lanes])
