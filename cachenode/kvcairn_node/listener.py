"""A listening socket with a thread for each connection, up to a bound."""

import contextlib
import ipaddress
import os
import socket
import threading
from collections.abc import Callable

from kvcairn._address import Address
from kvcairn._dialer import resolve
from kvcairn_node.config import StartError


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
        return socket.create_server(numeric, family=family, backlog=1024)
    except OSError as error:
        why = error.strerror if isinstance(error, socket.gaierror) else os.strerror(error.errno or 0)
        raise StartError(f"cannot listen on {address}: {why}. Choose another address with {flag}") from error


class Listener:
    def __init__(self, address: Address, flag: str, max_connections: int, beyond_loopback: bool) -> None:
        self._socket = bind(address, flag, beyond_loopback)
        self.address = Address(address.host, self._socket.getsockname()[1])
        self.is_loopback = ipaddress.ip_address(self._socket.getsockname()[0]).is_loopback
        self._max_connections = max_connections
        self._lock = threading.Lock()
        self._connections: set[socket.socket] = set()
        self._closed = threading.Event()

    def serve(self, handle: Callable[[socket.socket], object]) -> None:
        threading.Thread(target=self._accept, args=[handle], name="accept", daemon=True).start()

    def _accept(self, handle: Callable[[socket.socket], object]) -> None:
        while not self._closed.is_set():
            try:
                connection, _ = self._socket.accept()
            except OSError:
                self._closed.wait(0.05)  # Closed, or out of descriptors for now.
                continue
            with self._lock:
                if len(self._connections) >= self._max_connections or self._closed.is_set():
                    connection.close()
                    continue
                self._connections.add(connection)
            threading.Thread(target=self._run, args=[handle, connection], name="session", daemon=True).start()

    def _run(self, handle: Callable[[socket.socket], object], connection: socket.socket) -> None:
        try:
            # OSError: the client has gone, or was too slow. TLS takes over its socket, so it gets a copy.
            with contextlib.suppress(OSError), connection.dup() as own:
                handle(own)
        finally:
            with self._lock:
                self._connections.remove(connection)
                connection.close()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            for open_socket in (self._socket, *self._connections):
                with contextlib.suppress(OSError):
                    open_socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()
