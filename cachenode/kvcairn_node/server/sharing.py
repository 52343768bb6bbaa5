"""The ways to a node's bytes besides a client's connection: its memory, rings, and a second NIC."""

import contextlib
import errno
import fcntl
import ipaddress
import secrets
import select
import socket
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from kvcairn.interfaces.node import TRANSPORTS, NodeMemory
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import socket_address
from kvcairn_node.config import Config, StartError
from kvcairn_node.storage.storage import Storage

MAX_SHARERS = 256
_TOKEN_BYTES = 16
_SIOCGIFADDR = 0x8915


def address_of(interface: str, listening_on: str) -> str:
    """The address at which a node that listens on all of them is reached through this interface."""
    flag, names = f"--transfer-interface {interface}", [name for _, name in socket.if_nameindex()]
    if listening_on not in ("0.0.0.0", "::"):
        raise StartError(f"{flag} needs --listen on 0.0.0.0 or [::], and not only on {listening_on}")
    if interface not in names:
        raise StartError(f"{flag}: there is no such interface here, only {', '.join(names)}")
    with contextlib.suppress(OSError), socket.socket() as any_socket:
        return socket.inet_ntoa(
            fcntl.ioctl(any_socket, _SIOCGIFADDR, interface.encode().ljust(40, b"\0"))[20:24]
        )
    for line in Path("/proc/net/if_inet6").read_text().splitlines() if listening_on == "::" else ():
        address = ipaddress.IPv6Address(int(line.split()[0], 16))
        if line.split()[-1] == interface and not address.is_link_local:
            return str(address)
    raise StartError(f"{flag}: it has no address that --listen {listening_on} covers")


def _claim(directory: Path, own_socket: str) -> None:
    """Remove the sockets of nodes that have gone, and refuse if one is still there.

    An engine could hold a lock even through a read-only mount, but cannot put a socket there.
    """
    for path in directory.glob("kvcairn-*"):
        if path.name == own_socket or not path.is_socket():
            continue
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM) as probe:
            probe.setblocking(False)
            if probe.connect_ex(str(path)) in (0, errno.EAGAIN):  # A frozen node's backlog may be full.
                raise OSError("another node is using it; give each its own --shared-memory-dir")
        path.unlink(missing_ok=True)


@dataclass
class Joining:
    """The lanes that have come for one connection. Each must be like it in whose it is, and in its TLS."""

    identity: object
    socket_type: type[socket.socket]
    lanes: int
    sockets: dict[int, socket.socket] = field(default_factory=dict)  # By lane.
    lock: threading.Lock = field(default_factory=threading.Lock)


class Sharing:
    """What a node offers its clients, and the Unix socket at which those on its host fetch memory."""

    def __init__(self, config: Config) -> None:
        self.transfer_host = ""  # Its address on the second NIC.
        self.joining: dict[bytes, Joining] = {}  # By token.
        self._config = config
        self._name = f"kvcairn-{secrets.token_hex(16)}"
        self._files: dict[bytes, list[int]] = {}  # By token.
        self._lock = threading.Lock()
        self._listener: socket.socket | None = None

    def open(self) -> Self:
        """Listen, unless the node shares no memory. Raises StartError."""
        config, directory = self._config, self._config.shared_memory_dir
        if config.transfer_interface:
            self.transfer_host = address_of(config.transfer_interface, config.listen.host)
        if config.shared_memory is False:
            return self
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            listener.bind(socket_address(self._name, directory))
            listener.listen()
            if directory:
                (directory / self._name).chmod(0o666)  # Engines run as any user; tokens are what guards it.
                _claim(directory, self._name)  # Once it listens, so that two that start together meet.
        except OSError as error:
            listener.close()
            raise StartError(f"cannot share memory through {directory}: {error.strerror or error}") from error
        self._listener = listener
        self._serving = threading.Thread(target=self._serve, args=[listener], name="sharing", daemon=True)
        self._serving.start()
        return self

    def offer(self, storage: Storage) -> wire.Offer:
        """What each client is told. A transport that is named in it reaches all of the node's memory."""
        config, offer = self._config, wire.Offer(self._name if self._listener else "")
        files: list[int] = []
        # With --shared-memory or --nixl it has only one tenant.
        if self._listener and (config.shared_memory or not config.tenants):
            with contextlib.suppress(OSError):  # It is shared only if its size can be fixed.
                seals = fcntl.F_SEAL_SHRINK | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SEAL
                fcntl.fcntl(storage.arena.file, fcntl.F_ADD_SEALS, seals)
                files = [storage.disk.open_to_read()] if config.nixl and storage.disk else []
                offer.arena_token = secrets.token_bytes(_TOKEN_BYTES)
                self._files[offer.arena_token] = [storage.arena.file, *files]
        if offer.arena_token or config.nixl or not config.tenants:
            self._memory = NodeMemory(
                storage.arena.address,
                storage.arena.size,
                is_mapped=bool(offer.arena_token),
                has_file=bool(files),
                device_handle=storage.device.export() if storage.device and offer.arena_token else b"",
                device_bytes=config.device_bytes,
                nixl=config.nixl,
            )
            offers = {kind.name: kind.offer(self._memory) for kind in TRANSPORTS}
            offer.transports = {name: details for name, details in offers.items() if details is not None}
        return offer

    @contextlib.contextmanager
    def lending(self, file: int) -> Iterator[bytes]:
        """A token for which this file is handed out, until the block ends."""
        token = secrets.token_bytes(_TOKEN_BYTES)
        self._files[token] = [file]
        try:
            yield token
        finally:
            with self._lock:
                del self._files[token]

    def _serve(self, listener: socket.socket) -> None:
        """Hand out the files. Each connection stays open, so that its end tells the client to unmap."""
        unheard: dict[int, socket.socket] = {}
        served: dict[int, socket.socket] = {}
        poller = select.poll()
        poller.register(listener, select.POLLIN)

        def drop(fd: int) -> None:
            poller.unregister(fd)
            (unheard.pop(fd, None) or served.pop(fd)).close()

        while self._listener:
            # One at a time, since a descriptor that is closed may be reused before its event is looked at.
            (fd, _), *_ = sorted(poller.poll(), key=lambda event: event[0] == listener.fileno())
            if fd in unheard and len(served) < MAX_SHARERS and self._hand_out(unheard[fd]):
                served[fd] = unheard.pop(fd)
            elif fd != listener.fileno():
                drop(fd)
            else:
                if len(unheard) >= MAX_SHARERS:
                    drop(next(iter(unheard)))
                with contextlib.suppress(OSError):
                    client = listener.accept()[0]
                    client.setblocking(False)
                    unheard[client.fileno()] = client
                    poller.register(client, select.POLLIN)
        for open_socket in (listener, *unheard.values(), *served.values()):
            open_socket.close()

    def _hand_out(self, client: socket.socket) -> bool:
        with contextlib.suppress(OSError, KeyError), self._lock:
            socket.send_fds(client, [b"A"], self._files[client.recv(_TOKEN_BYTES)], socket.MSG_NOSIGNAL)
            return True
        return False

    def close(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            with contextlib.suppress(OSError):
                listener.shutdown(socket.SHUT_RDWR)
            self._serving.join()
