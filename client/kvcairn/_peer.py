"""The client's connections to one node."""

import contextlib
import logging
import select
import socket
import threading
import time
from collections.abc import Iterator

from kvcairn import _protocol as wire
from kvcairn._address import Address
from kvcairn._channel import Channel, ProtocolError
from kvcairn._shared import SharedArena

log = logging.getLogger("kvcairn")

MAX_IDLE_CONNECTIONS = 8


class Incompatible(ProtocolError):
    """The node and this client have no protocol version in common."""


class Connection(Channel):
    def __init__(self, address: Address, engine: str, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        super().__init__(socket.create_connection(address, seconds), wire.Reply)
        self.deadline = deadline
        self.last_used = 0.0
        try:
            self.send(wire.Hello(list(wire.VERSIONS), engine), preamble=wire.MAGIC)
            answer = self.receive(wire.Welcome, wire.Refused)
            if not isinstance(answer, wire.Welcome) or answer.version not in wire.VERSIONS:
                raise Incompatible(getattr(answer, "why", "the node chose a protocol version not offered"))
        except OSError:
            self.socket.close()
            raise
        self.welcome = answer

    def is_usable(self) -> bool:
        """An idle connection with something to read was closed by the node."""
        poller = select.poll()
        poller.register(self.socket, select.POLLIN)
        return time.monotonic() - self.last_used < wire.IDLE_SECONDS / 2 and not poller.poll(0)


class Peer:
    def __init__(self, address: Address, engine: str, timeout: float, shared_memory: bool) -> None:
        self.address = address
        self.timeout = timeout
        self._engine = engine
        self._shared_memory = shared_memory
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._arena_lock = threading.Lock()
        self._arena: tuple[str, SharedArena] | None = None
        self._silent = False
        self._failing = False
        self._closed = threading.Event()

    @contextlib.contextmanager
    def connection(self, seconds: float | None = None) -> Iterator[Connection]:
        """A connection with `seconds` allowed. It is reused only if the block ends without an error."""
        if self._silent:
            raise TimeoutError("it has stopped answering")
        seconds = self.timeout if seconds is None else seconds
        connection = self._reuse(seconds) or Connection(self.address, self._engine, seconds)
        try:
            yield connection
        except BaseException:
            connection.socket.close()
            raise
        connection.last_used = time.monotonic()
        with self._lock:
            if len(self._idle) < MAX_IDLE_CONNECTIONS and not self._closed.is_set():
                self._idle.append(connection)
                return
        connection.socket.close()

    def _reuse(self, seconds: float) -> Connection | None:
        while True:
            with self._lock:
                if not self._idle:
                    return None
                connection = self._idle.pop()
            if connection.is_usable():
                connection.allow(seconds)
                return connection
            connection.socket.close()

    def arena(self, connection: Connection) -> memoryview | None:
        """The arena behind this connection, if it can be mapped."""
        name = connection.welcome.arena_socket
        if not (self._shared_memory and name):
            return None
        with self._arena_lock:
            if self._arena is None or self._arena[0] != name:
                self._unmap()
                self._arena = (name, SharedArena(name, self.timeout))
            return self._arena[1].memory

    def _unmap(self) -> None:
        if self._arena:
            self._arena[1].close()
            self._arena = None

    def note_success(self) -> None:
        if self._failing:
            self._failing = False
            log.info("cache node %s answers again", self.address)

    def note_failure(self, error: OSError) -> None:
        """Log once for each outage. After a timeout, calls fail at once until the node answers a probe."""
        with self._lock:
            first, self._failing = not self._failing, True
            probe = isinstance(error, TimeoutError) and not self._silent
            self._silent |= probe
        if first:
            log.warning("cache node %s is unusable, going on without it: %s", self.address, error)
        if probe:
            threading.Thread(target=self._probe, name="kvcairn-probe", daemon=True).start()

    def _probe(self) -> None:
        while not self._closed.is_set():
            try:
                Connection(self.address, self._engine, self.timeout).socket.close()
            except TimeoutError:
                self._closed.wait(self.timeout / 10)
                continue
            except OSError:
                pass  # A prompt refusal delays nobody.
            break
        self._silent = False

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            idle, self._idle = self._idle, []
        for connection in idle:
            connection.socket.close()
        with self._arena_lock:
            self._unmap()
