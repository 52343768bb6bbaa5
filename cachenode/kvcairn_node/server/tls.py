"""A node's certificate, taken up again whenever its files change."""

import contextlib
import socket
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from kvcairn.util.files import Reloading
from kvcairn_kernels import tls
from kvcairn_node.config import StartError

HANDSHAKE_SECONDS = 10.0
_TLS_HANDSHAKE = b"\x16"


class ServerTls:
    """The node's certificate, and whether clients must use TLS."""

    def __init__(self, cert: Path | None, key: Path | None, allow_plain_file: Path | None = None) -> None:
        if (cert is None) != (key is None):
            raise StartError("--tls-cert and --tls-key go together")

        def load() -> tls.Context:
            assert cert and key
            try:
                return tls.server(cert, key)
            except OSError as error:
                raise ValueError(
                    f"cannot use the certificate {cert} with the key {key}: {error.strerror}"
                ) from error

        self._context = Reloading(load, cert, key) if cert and key else None
        self.offered = self.required = self._context is not None
        self._allow_plain_file = allow_plain_file

    def read(self) -> Self:
        """Read the files for the first time. Raises StartError."""
        try:
            if self._context:
                self._context.read()
        except ValueError as error:
            raise StartError(str(error)) from error
        self.refresh()
        return self

    @property
    def error(self) -> str:
        return self._context.error if self._context else ""

    def refresh(self) -> None:
        if self._context:
            self._context.refresh()
            self.required = not (self._allow_plain_file and self._allow_plain_file.exists())

    @contextlib.contextmanager
    def accept(self, connection: socket.socket) -> Iterator[socket.socket]:
        """The connection with TLS if the client starts it. A plain client is told later what is wrong."""
        connection.settimeout(HANDSHAKE_SECONDS)
        if self._context and connection.recv(1, socket.MSG_PEEK) == _TLS_HANDSHAKE:
            connection = self._context.value.wrap(connection, None)
        with connection:
            yield connection
