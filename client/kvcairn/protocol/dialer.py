"""Opening a connection to a node: TLS, the protocol version, and the proof of a credential."""

import os
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from kvcairn.model import hashing
from kvcairn.model.identity import as_label
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import Channel, ProtocolError, seconds_until
from kvcairn.util.address import Address
from kvcairn.util.files import Reloading, read_secret
from kvcairn_kernels import has_input, tls
from kvcairn_kernels.tls import Context as TlsContext


def resolve(address: Address) -> list[Address]:
    """A name's IPv4 addresses, or else its IPv6 ones: a node with both must not count twice."""
    found = socket.getaddrinfo(*address, type=socket.SOCK_STREAM)
    preferred = [entry for entry in found if entry[0] == socket.AF_INET] or found
    return list(dict.fromkeys(Address(str(entry[4][0]), address.port) for entry in preferred))


@dataclass(frozen=True)
class Dialer:
    """Who a client is. The credential and the trusted authorities may change from one call to the next."""

    engine: str = ""
    credential: Callable[[], str] = lambda: ""
    tls: Callable[[], TlsContext | None] = lambda: None
    refresh: Callable[[], object] = lambda: None
    tls_if_wanted: Callable[[], TlsContext | None] = lambda: None  # For a node that refuses us without.
    zone: Callable[[], str] = lambda: ""
    streams: int | None = None  # For a large transfer. By default, as many as help.
    # `kubectl kvcairn` has its own way to the nodes.
    resolve: Callable[[Address], list[Address]] = resolve
    connect: Callable[[Address, float], socket.socket] = socket.create_connection


def trusting(authorities: str) -> TlsContext | None:
    """A TLS context for certificates as a Secret holds them, where none means no TLS."""
    return tls.client(authorities) if authorities.strip() else None


def trust(ca_file: Path) -> Reloading[TlsContext]:
    def load() -> TlsContext:
        try:
            return tls.client(Path(ca_file))
        except OSError as error:
            raise ValueError(f"cannot read certificates from {ca_file}: {error.strerror}") from error

    return Reloading(load, ca_file).read()


def dialer_from(engine: str, credential: str, credential_file: Path | None, ca_file: Path | None) -> Dialer:
    secret = (
        Reloading(lambda: read_secret(credential_file), credential_file).read() if credential_file else None
    )
    context = trust(ca_file) if ca_file else None
    return Dialer(
        engine,
        lambda: secret.value if secret else credential,
        lambda: context.value if context else None,
        lambda: [watched.refresh() for watched in (secret, context) if watched],
    )


def dialer_in(engine: str, folder: Path) -> Dialer:
    """A dialer for a mounted Secret, which may come after the engine has started, or never."""
    files = folder / "credential", folder / "ca.crt"

    def load() -> tuple[str, TlsContext | None]:
        return read_secret(files[0]), trusting(files[1].read_text())

    access = Reloading[tuple[str, TlsContext | None]](load, *files).read(until_then=("", None))

    def credential() -> str:
        if not access.value[0]:  # Without it we do not know whether to use TLS, so nothing is sent.
            raise ProtocolError(f"{folder} does not hold a credential and a ca.crt yet", "unauthorized")
        return access.value[0]

    return Dialer(engine, credential, lambda: access.value[1], access.refresh)


def in_zone(dialer: Dialer, zone: str, zone_file: Path | None) -> Dialer:
    """The dialer with a zone.

    The file counts if no zone is given. A pod learns its zone only once it has a machine.
    """
    if zone or not zone_file:
        return replace(dialer, zone=lambda: zone)
    read = Reloading(
        lambda: zone_file.read_text("utf-8-sig").strip() if zone_file.exists() else "", zone_file
    ).read()
    return replace(dialer, zone=lambda: read.value, refresh=lambda: (dialer.refresh(), read.refresh()))


class Connection(Channel):
    """A client's connection to a numeric address.

    A certificate must be for `name`, the host as the user gave it.
    """

    welcome: wire.Welcome

    def __init__(
        self, sock: socket.socket, dialer: Dialer, credential: str, context: TlsContext | None
    ) -> None:
        super().__init__(sock)
        self.last_used = self.last_transfer = 0.0
        self.width = 0  # What `Peer.connection` finds its stripe by.
        self._dialer, self._credential, self._tls = dialer, credential, context

    @classmethod
    def open(cls, address: Address, name: str, dialer: Dialer, seconds: float) -> "Connection":
        """Connect and shake hands within so many seconds. Raises OSError."""
        deadline, credential, usual = time.monotonic() + seconds, dialer.credential(), dialer.tls()

        def attempt(context: TlsContext | None) -> Connection:
            connection = cls(dialer.connect(address, seconds_until(deadline)), dialer, credential, usual)
            connection.deadline = deadline
            return connection._shake_hands(name, context)

        try:
            return attempt(usual)
        except ProtocolError as error:
            if str(error) != wire.WANTS_TLS or not (context := dialer.tls_if_wanted()):
                raise
            return attempt(context)

    def _shake_hands(self, name: str, context: TlsContext | None) -> Self:
        try:
            if context:
                self.socket.settimeout(self.seconds_left())
                self.socket = context.wrap(self.socket, name)
            self.welcome = self._greet()
        except OSError as error:
            self.socket.close()
            if getattr(error, "reason", "") in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
                raise ProtocolError("the node has no TLS, or is at its limit of connections") from error
            raise
        return self

    def _greet(self) -> wire.Welcome:
        self.send(wire.Hello([wire.VERSION], self._dialer.engine), preamble=wire.MAGIC)
        answer = self.receive(wire.Welcome, wire.Challenge)
        if isinstance(answer, wire.Challenge):
            if not self._credential:
                raise ProtocolError("the node wants a credential, and none was given", "unauthorized")
            mac = hashing.proof(self._credential, answer.nonce)
            answer = self.ask(wire.Proof(mac, hashing.fingerprint(self._credential)), wire.Welcome)
        assert isinstance(answer, wire.Welcome)
        return answer

    def is_usable(self) -> bool:
        """An idle connection with something to read was closed by the node."""
        fresh = time.monotonic() - self.last_used < wire.IDLE_SECONDS / 2
        is_current = self._credential == self._dialer.credential() and self._tls is self._dialer.tls()
        return fresh and is_current and not any(has_input(each.fileno()) for each in self.sockets)


def dialer_for(
    engine: str, credential: str | None, credential_file: str | Path | None, ca_file: str | Path | None
) -> Dialer:
    """A dialer with this credential and these authorities. What is not given comes from the environment."""
    if credential is not None and credential_file is not None:
        raise ValueError("give either credential or credential_file, not both")
    folder = os.environ.get("KVCAIRN_CONNECTION_DIR")
    if folder and credential is None and credential_file is None and ca_file is None:
        return dialer_in(as_label(engine), Path(folder))
    if credential is None:
        credential_file = credential_file or os.environ.get("KVCAIRN_CREDENTIAL_FILE")
        credential = os.environ.get("KVCAIRN_CREDENTIAL", "")
    ca_file = os.environ.get("KVCAIRN_CA_FILE") if ca_file is None else ca_file
    secret, authorities = (Path(file) if file else None for file in (credential_file, ca_file))
    return dialer_from(as_label(engine), credential.strip(), secret, authorities)
