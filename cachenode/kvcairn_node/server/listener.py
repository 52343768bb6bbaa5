"""A listening socket and its connections. Only one that has something to say takes a thread.

All idle threads wait on one epoll set. The one that is woken does the work itself, so nothing is handed over.
Connections that are ready together queue by their groups, which take turns.
"""

import contextlib
import errno
import ipaddress
import logging
import os
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Self, TypeAlias

from kvcairn.protocol.dialer import resolve
from kvcairn.util.address import Address
from kvcairn_node.config import StartError
from kvcairn_node.observe.refusals import Refusals

log = logging.getLogger("kvcairn.node")

FIRST_BYTE_SECONDS = 10.0
MAX_THREADS = 8192
# Past so many, a thread is added only when the others are stuck. For a crowd of short requests, more would
# only fight over the interpreter.
_FREE_THREADS, _STUCK_SECONDS = 32, 0.005
_LOOK_SECONDS = 1.0
_EVENTS_AT_ONCE = 1024
_ONCE = select.EPOLLIN | select.EPOLLONESHOT

# It yields to wait for its client: the socket, which TLS may have replaced; for how long; its group.
Wait: TypeAlias = tuple[socket.socket, float, str]
Session: TypeAlias = Generator[Wait, None, None]
# One that returns None has done all its work.
Handler: TypeAlias = Callable[[socket.socket], Session | None]


class Busy(Exception):
    """Raised in a waiting session that cannot have a thread. It is to tell its client, and end."""


@dataclass(eq=False, slots=True)
class _Accepted:
    """An accepted connection, with the session that serves it."""

    socket: socket.socket
    deadline: float
    session: Session | None = None
    group: str = ""


def bind(address: Address, flag: str, beyond_loopback: bool = True) -> socket.socket:
    """Listen on `address`, or say why `flag` cannot be followed."""
    try:
        numeric = resolve(address)[0]
        if not (beyond_loopback or ipaddress.ip_address(numeric.host).is_loopback):
            raise StartError(
                f"{flag} {address} is not loopback, and whoever reaches it could read the cache. "
                "Give --tenants with credentials, or say --allow-anonymous"
            )
        family = socket.AF_INET6 if ":" in numeric.host else socket.AF_INET
        return socket.create_server(numeric, family=family, backlog=4096, dualstack_ipv6=numeric.host == "::")
    except OSError as error:
        why = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {address}: {why}. Choose another address with {flag}") from error


def _in_http(why: str) -> bytes:
    return f"HTTP/1.0 503 Service Unavailable\r\nContent-Length: {len(why)}\r\n\r\n{why}".encode()


class Listener:
    """Accepts connections on one socket, and runs their sessions on a pool of threads."""

    def __init__(self, bound: socket.socket, address: Address, refusals: Refusals | None = None) -> None:
        self._socket = bound
        self.address = Address(address.host, self._socket.getsockname()[1])
        self.is_loopback = ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback
        self._refusals = refusals or Refusals()
        self._lock = threading.Lock()
        self._connections: set[_Accepted] = set()
        self._waiting: dict[int, _Accepted] = {}  # By descriptor.
        self._queues: dict[str, deque[int]] = {}  # Of descriptors, by group.
        self._threads = self._idle_threads = 0
        self._has_standby = False
        self._steps, self._stuck_at = 0, -1  # How many are done, and how many were when none last finished.
        self._next_look = 0.0
        self._closed = False

    @classmethod
    def open(
        cls, address: Address, flag: str, beyond_loopback: bool, refusals: Refusals | None = None
    ) -> Self:
        return cls(bind(address, flag, beyond_loopback), address, refusals)

    def serve(
        self, handle: Handler, why_full: Callable[[int], str], refusal: Callable[[str], bytes] = _in_http
    ) -> None:
        """Begin to accept connections.

        `why_full` says why, with so many connections, no more is taken. `refusal` puts that in bytes.
        """
        self._handle, self._why_full, self._refusal = handle, why_full, refusal
        self._poll, self._listening = select.epoll(), self._socket.fileno()
        self._socket.settimeout(0)
        self._poll.register(self._listening, _ONCE)
        self._bell = os.eventfd(0)  # Readable while any is queued.
        self._poll.register(self._bell, select.EPOLLIN)
        self._threads = self._idle_threads = 1
        threading.Thread(target=self._work, name="session", daemon=True).start()

    def _work(self) -> None:
        while True:
            events = self._poll.poll(_LOOK_SECONDS, _EVENTS_AT_ONCE)
            if time.monotonic() > self._next_look:
                self._end_the_silent()
            with self._lock:
                if self._closed or (not events and self._idle_threads > 1):
                    self._idle_threads -= 1
                    self._leave()
                    return
                ready = self._next(events)
                connection = None if ready is None else self._waiting.pop(ready, None)
                self._idle_threads -= bool(connection)
                is_last = not (self._idle_threads or self._has_standby)
                self._has_standby |= is_last
            if connection:
                self._step(connection, self._add_standby() if is_last else "")
            elif ready == self._listening:
                self._accept()

    def _next(self, events: list[tuple[int, int]]) -> int | None:
        """Queue those descriptors, and take the one whose turn it is."""
        was_ringing, ready = bool(self._queues), None
        for descriptor, _ in events:
            if descriptor != self._bell:
                group = waiting.group if (waiting := self._waiting.get(descriptor)) else ""
                self._queues.setdefault(group, deque()).append(descriptor)
        if self._queues:
            queue = self._queues.pop(group := next(iter(self._queues)))
            ready = queue.popleft()
            if queue:
                self._queues[group] = queue
        if self._queues and not was_ringing:
            os.eventfd_write(self._bell, 1)
        elif was_ringing and not self._queues:
            os.eventfd_read(self._bell)
        return ready

    def _leave(self) -> None:
        self._threads -= 1
        if not self._threads:
            self._poll.close()
            os.close(self._bell)

    def _add_standby(self) -> str:
        """Start a spare thread, since one must always be able to listen. Returns why not, or ""."""
        with self._lock:
            self._threads += 1
        why = f"the node has its limit of {MAX_THREADS} threads"
        try:
            if self._threads <= MAX_THREADS:
                threading.Thread(target=self._stand_by, name="session", daemon=True).start()
                return ""
        except RuntimeError:
            why = "the node may start no more threads (ulimit -u, pids.max)"
        with self._lock:
            self._threads, self._has_standby = self._threads - 1, False
        return self._refusals.note("threads", why)

    def _stand_by(self) -> None:
        while self._threads > _FREE_THREADS and (steps := self._steps) != self._stuck_at:
            time.sleep(_STUCK_SECONDS)
            with self._lock:
                if self._idle_threads or self._closed:
                    self._has_standby = False
                    self._leave()
                    return
                self._stuck_at = steps
        with self._lock:
            self._idle_threads, self._has_standby = self._idle_threads + 1, False
        self._work()

    def _accept(self) -> None:
        try:
            accepted, _ = self._socket.accept()
        except OSError as error:
            if error.errno in (errno.EMFILE, errno.ENFILE):
                self._refusals.note("open_files", "the node is at its limit of open files (ulimit -n)")
                time.sleep(0.05)
        else:
            connection = _Accepted(accepted, time.monotonic() + FIRST_BYTE_SECONDS)
            if why := self._why_full(len(self._connections)):
                self._refuse(connection, why)
            else:
                self._wait_for(connection, self._poll.register)
        with self._lock:
            if not self._closed:
                self._poll.modify(self._listening, _ONCE)

    def _refuse(self, connection: _Accepted, why: str) -> None:
        with connection.socket as refused, contextlib.suppress(OSError):
            refused.settimeout(0)
            refused.send(self._refusal(why))

    def _step(self, connection: _Accepted, busy: str) -> None:
        """Run a connection's session until it has to wait."""
        wait = None
        try:
            if connection.session and busy:
                connection.session.throw(Busy(busy))
            elif busy:
                self._refuse(connection, busy)
            elif session := connection.session or self._handle(connection.socket):
                connection.session, wait = session, next(session)
        except (StopIteration, OSError):  # The client has gone, or was too slow.
            pass
        except Exception:
            log.exception("a request failed")
        with self._lock:
            self._idle_threads, self._steps = self._idle_threads + 1, self._steps + 1
        if wait:
            connection.socket, seconds, connection.group = wait
            connection.deadline = time.monotonic() + seconds
            self._wait_for(connection, self._poll.modify)
        else:
            self._end(connection)

    def _wait_for(self, connection: _Accepted, watch: Callable[[int, int], None]) -> None:
        with self._lock:
            if is_kept := not self._closed:
                self._connections.add(connection)
                self._waiting[descriptor := connection.socket.fileno()] = connection
        try:
            if is_kept:
                watch(descriptor, _ONCE)
                return
        except OSError as error:
            with self._lock:
                if self._waiting.pop(descriptor, None) is not connection:  # `close` has ended it.
                    return
            self._refusals.note("connections", f"the node cannot watch another connection: {error.strerror}")
        self._end(connection)

    def _end(self, connection: _Accepted) -> None:
        if connection.session:
            connection.session.close()
        connection.socket.close()
        with self._lock:
            self._connections.discard(connection)

    def _end_the_silent(self) -> None:
        """Hang up on the connections that are past their deadlines.

        Each session then reads the end of its input.
        """
        with self._lock:
            self._next_look = (now := time.monotonic()) + _LOOK_SECONDS
            for connection in self._waiting.values():
                if connection.deadline < now:
                    hang_up(connection.socket)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for open_socket in (self._socket, *(connection.socket for connection in self._connections)):
                hang_up(open_socket)
            waiting, self._waiting = self._waiting, {}
        for connection in waiting.values():
            self._end(connection)
        self._socket.close()


def hang_up(connection: socket.socket) -> None:
    with contextlib.suppress(OSError):
        socket.socket.shutdown(connection, socket.SHUT_RDWR)  # Below TLS, which may be in use.


def at_most(connections: int) -> Callable[[int], str]:
    return lambda count: f"this port has its limit of {connections} connections" * (count >= connections)
