"""One node as a client sees it: its connections, its last status, and its circuit breaker."""

import contextlib
import logging
import socket
import threading
import time
from collections.abc import Iterator

from kvcairn.cluster.link_speed import LinkSpeed
from kvcairn.cluster.shared_arena import OnArena, SharedArena, connect_on_host
from kvcairn.cluster.widening import Widener
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import M
from kvcairn.protocol.dialer import Connection, Dialer
from kvcairn.util.address import Address
from kvcairn.util.fork import after_fork

log = logging.getLogger("kvcairn")

MAX_IDLE_CONNECTIONS = 8  # Of each width.
# A stripe takes a few handshakes to make, so pings keep an idle one for this long.
KEEP_STRIPE_SECONDS = 600.0
# Transfers have long deadlines, so those with a node that misses this many pings in a row are broken off.
PINGS_TO_GIVE_UP = 2


class Peer:
    """One node, with a pool of connections to it."""

    def __init__(
        self, address: Address, name: str, dialer: Dialer, timeout: float, shared_memory: bool
    ) -> None:
        self.address = address
        self.timeout = timeout
        self.incarnation = ""  # The last that was seen.
        self.status: wire.Pong | None = None  # None unless it answered last time.
        self.error: OSError | None = None
        self.silent = False  # It timed out, and calls fail at once until it answers a ping.
        self.last_useful = 0.0
        self.is_on_this_host = False
        self.name = name
        self.dialer = dialer
        self._shared_memory = shared_memory
        self._lock = threading.Lock()
        self._idle: dict[int, list[Connection]] = {}  # By width.
        self._busy: set[Connection] = set()
        self._missed_pings = 0
        self._arena_lock = threading.Lock()
        self._arena: tuple[str, SharedArena] | None = None  # With its node's incarnation.
        self.broken_transports: set[tuple[str, str]] = set()  # By incarnation and name.
        self.widener = Widener(address, name, dialer, timeout, shared_memory)
        self.speed = LinkSpeed()
        self._closed = False
        after_fork(self, Peer._close_inherited)

    @contextlib.contextmanager
    def connection(
        self, seconds: float | None = None, even_if_silent: bool = False, width: int = 0
    ) -> Iterator[Connection]:
        """A connection with `seconds` allowed. It is reused only if the block ends without an error.

        It has a stripe if an idle one has this `width`.
        """
        if self._closed:
            raise ConnectionAbortedError("the client has disconnected from it")
        if self.silent and not even_if_silent:
            raise TimeoutError("it has stopped answering")
        seconds = self.timeout if seconds is None else max(seconds, 0.001)
        connection = (width and self._reuse(seconds, width)) or self._reuse(seconds, 0) or self._dial(seconds)
        connection.last_transfer = time.monotonic()
        with self._using(connection):
            yield connection

    @contextlib.contextmanager
    def _using(self, connection: Connection) -> Iterator[None]:
        with self._lock:
            self._busy.add(connection)
        keep = False
        try:
            yield
            keep = True
        finally:
            connection.last_used = time.monotonic()
            with self._lock:
                self._busy.remove(connection)
                idle = self._idle.setdefault(connection.width, [])
                if keep := keep and len(idle) < MAX_IDLE_CONNECTIONS and not self._closed:
                    idle.append(connection)
            if not keep:
                connection.close()

    def ask(self, request: wire.Message, expected: type[M], seconds: float | None = None) -> M:
        with self.connection(seconds) as connection:
            return connection.ask(request, expected)

    def tell(self, message: wire.Message, seconds: float | None = None) -> None:
        """Send a message that is not answered, and may be lost."""
        with contextlib.suppress(OSError), self.connection(seconds) as connection:
            connection.send(message)

    def _dial(self, seconds: float) -> Connection:
        started = time.monotonic()
        connection = Connection.open(self.address, self.name, self.dialer, min(seconds, self.timeout))
        connection.deadline = started + seconds
        if self.incarnation != connection.welcome.incarnation:
            name = connection.welcome.offer.host_socket
            if local := connect_on_host(name, 0) if name and self._shared_memory else None:
                local.close()
            self.is_on_this_host = bool(local)
        self.incarnation = connection.welcome.incarnation
        self._note_status(connection.welcome.status)
        return connection

    def _reuse(self, seconds: float, width: int) -> Connection | None:
        while True:
            with self._lock:
                if not self._idle.get(width):
                    return None
                connection = self._idle[width].pop()
            if connection.is_usable():
                connection.allow(seconds)
                return connection
            connection.close()

    def _keep_stripes(self) -> None:
        """Ping on the idle connections that have stripes, and close those that are no longer used."""
        now = time.monotonic()
        with self._lock:
            due = [c for c in self._all_idle() if c.width and c.last_used < now - wire.IDLE_SECONDS / 4]
            for connection in due:
                self._idle[connection.width].remove(connection)
        for connection in due:
            with contextlib.suppress(OSError), self._using(connection):
                if (
                    not (self.status and connection.is_usable())
                    or now > connection.last_transfer + KEEP_STRIPE_SECONDS
                ):
                    raise ConnectionAbortedError
                connection.allow(self.timeout)
                connection.ask(wire.Ping(), wire.Pong)

    def _all_idle(self) -> list[Connection]:
        return [connection for idle in self._idle.values() for connection in idle]

    def ping(self, engine: wire.EngineInfo | None, on_arena: OnArena | None = None) -> None:
        try:
            with self.connection(even_if_silent=True) as connection:
                status = connection.ask(wire.Ping(engine), wire.Pong)
                if on_arena and (arena := self.shared(connection)):
                    on_arena(arena)
        except OSError as error:
            self.note_failure(error)
            self.silent = isinstance(error, TimeoutError)  # A prompt refusal delays nobody.
            self._missed_pings = self._missed_pings + 1 if self.silent else 0
            if self._missed_pings >= PINGS_TO_GIVE_UP:
                self._break_off()
        else:
            self._missed_pings = 0
            self._note_status(status)
        self._keep_stripes()

    def _note_status(self, status: wire.Pong) -> None:
        if self.error:
            log.info("cache node %s answers again", self.address)
        self.status, self.error, self.silent = status, None, False

    def note_failure(self, error: OSError) -> None:
        """Mark the node as down. That is logged once for each outage."""
        # Its frames would keep the caller's arrays alive.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        with self._lock:
            first, self.error, self.status = self.error is None, error, None
            self.silent |= isinstance(error, TimeoutError)
        if first and not self._closed:
            log.warning("cache node %s is unusable, going on without it: %s", self.address, error)

    def _break_off(self) -> None:
        with self._lock:
            for connection in self._busy:
                with contextlib.suppress(OSError):
                    socket.socket.shutdown(connection.socket, socket.SHUT_RDWR)  # Below TLS, which is in use.

    @property
    def may_share(self) -> bool:
        """Whether the node's arena may be within reach of this process."""
        arena = self._arena
        return self._shared_memory and not (arena and arena[0] == self.incarnation and not arena[1].size)

    def shared(self, connection: Connection) -> SharedArena | None:
        """The arena behind this connection, if it is offered."""
        name, token = connection.welcome.offer.host_socket, connection.welcome.offer.arena_token
        if self._closed or not (self._shared_memory and token):
            return None
        with self._arena_lock:
            if self._arena is None or self._arena[0] != connection.welcome.incarnation:
                if self._arena:
                    self._arena[1].close(0)
                self._arena = connection.welcome.incarnation, SharedArena().attach(name, token, self.timeout)
            return self._arena[1]

    def _close_inherited(self) -> None:
        """Close the sockets in a forked child, or the node would not see the parent hang up.

        A shutdown would end the parent's connections too.
        """
        for connection in (*self._all_idle(), *self._busy):
            for each in connection.sockets:
                each.close()

    def close(self) -> None:
        with self._lock:
            self._closed = True
            idle, self._idle = self._all_idle(), {}
        for connection in idle:
            connection.close()
        with self._arena_lock:
            arena, self._arena = self._arena, None
        if arena:
            arena[1].close(self.timeout)
