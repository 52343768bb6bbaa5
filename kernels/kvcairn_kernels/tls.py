"""TLS connections whose bulk bytes the C code moves without the GIL.

Python's ssl module takes the GIL for each record of 16 KiB, and does not share its connections. So we make
our own, with the public API of the OpenSSL that it has loaded, and give them the settings of a Python
context. Where Python has OpenSSL built in and hides it, that context makes the connections itself.
"""

import ctypes
import errno
import math
import os
import select
import socket
import ssl
import time
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kvcairn_kernels import openssl
from kvcairn_kernels.openssl import lib, require

# Or each record takes two system calls.
_READ_AHEAD_BYTES = 120 << 10
_RECORD_BYTES = 16 << 10


class Context:
    """The settings of one side. Make it with `client`, `unchecked_client` or `server`."""

    def __init__(self, settings: ssl.SSLContext) -> None:
        self.settings = settings
        self.handle = 0  # The SSL_CTX, if OpenSSL can be reached.
        if not lib:
            return
        self.handle = handle = require(lib.SSL_CTX_new(lib.TLS_method()))
        weakref.finalize(self, lib.SSL_CTX_free, handle).atexit = False
        ciphers = [each["name"] for each in settings.get_ciphers() if each["protocol"] != "TLSv1.3"]
        require(lib.SSL_CTX_set_cipher_list(handle, ":".join(ciphers).encode()))
        # The cipher bounds a transfer, and of those that the system allows this one is the fastest.
        suites = [each["name"] for each in settings.get_ciphers() if each["protocol"] == "TLSv1.3"]
        suites.sort(key=lambda name: name != "TLS_AES_128_GCM_SHA256")
        require(lib.SSL_CTX_set_ciphersuites(handle, ":".join(suites).encode()))
        oldest = max(settings.minimum_version, ssl.TLSVersion.TLSv1_2)
        require(lib.SSL_CTX_ctrl(handle, openssl.CTRL_SET_MIN_PROTO_VERSION, oldest, None))
        lib.SSL_CTX_set_security_level(handle, settings.security_level)
        lib.SSL_CTX_set_options(handle, settings.options)
        lib.SSL_CTX_set_verify(handle, settings.verify_mode != ssl.CERT_NONE, None)
        require(lib.X509_VERIFY_PARAM_set_flags(lib.SSL_CTX_get0_param(handle), settings.verify_flags))
        lib.SSL_CTX_set_num_tickets(handle, 0)
        lib.SSL_CTX_ctrl(handle, openssl.CTRL_MODE, openssl.MODE_PARTIAL_WRITES, None)
        lib.SSL_CTX_ctrl(handle, openssl.CTRL_SET_READ_AHEAD, 1, None)
        lib.SSL_CTX_set_default_read_buffer_len(handle, _READ_AHEAD_BYTES)

    def wrap(self, plain: socket.socket, server_name: str | None) -> socket.socket:
        """Take over `plain` and shake hands within its timeout. With no name to check, this is the server."""
        if not self.handle:
            return self.settings.wrap_socket(plain, server_name is None, server_hostname=server_name)
        secured = Socket(plain, self)
        try:
            secured.shake_hands(server_name)
        except BaseException:
            secured.close()
            raise
        return secured


def client(authorities: Path | str) -> Context:
    """Trusts only these authorities, given as a file or as PEM text."""
    if isinstance(authorities, str):
        with open(os.memfd_create("authorities"), "w", encoding="utf-8") as file:
            print(authorities, file=file, flush=True)
            return client(Path(f"/proc/self/fd/{file.fileno()}"))
    context = Context(ssl.create_default_context(cafile=authorities))
    if lib:
        require(lib.SSL_CTX_load_verify_locations(context.handle, bytes(authorities), None))
    return context


def unchecked_client() -> Context:
    """Encrypts, and takes any certificate."""
    settings = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    settings.check_hostname, settings.verify_mode = False, ssl.CERT_NONE
    return Context(settings)


def server(certificate: Path, key: Path) -> Context:
    """A key with a password is refused, and nobody is asked for one."""
    settings = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    settings.num_tickets = 0
    settings.load_cert_chain(certificate, key, password=lambda: "")
    context = Context(settings)
    if lib:
        lib.SSL_CTX_set_default_passwd_cb_userdata(context.handle, b"")
        require(lib.SSL_CTX_use_certificate_chain_file(context.handle, bytes(certificate)))
        require(lib.SSL_CTX_use_PrivateKey_file(context.handle, bytes(key), openssl.FILETYPE_PEM))
        require(lib.SSL_CTX_check_private_key(context.handle))
    return context


class Socket(socket.socket):
    """A socket under TLS, for one thread at a time. It always has a timeout, and ignores flags.

    Only `send`, `sendall`, `recv` and `recv_into` go through TLS. The SSL object lives as long as this one
    does, so closing the socket frees nothing that another thread still uses.
    """

    owner: "Socket | None" = None  # Of the SSL object, if that is another.

    def __init__(self, plain: socket.socket, context: Context) -> None:
        timeout = plain.gettimeout()
        super().__init__(fileno=plain.detach())
        self.settimeout(timeout)
        self.handle = require(lib.SSL_new(context.handle))
        weakref.finalize(self, lib.SSL_free, self.handle).atexit = False
        require(lib.SSL_set_fd(self.handle, self.fileno()))

    def shake_hands(self, server_name: str | None) -> None:
        if server_name is not None:
            self._expect(server_name.encode("idna"))
        if not self._call(lib.SSL_accept if server_name is None else lib.SSL_connect):
            raise ConnectionResetError("the other side closed the connection during the TLS handshake")

    def _expect(self, name: bytes) -> None:
        if not name or b"\0" in name:  # OpenSSL would check no name, or only its start.
            raise ValueError(f"{name!r} is no host name")
        checks = lib.SSL_get0_param(self.handle)
        if not lib.X509_VERIFY_PARAM_set1_ip_asc(checks, name):
            lib.X509_VERIFY_PARAM_set_hostflags(checks, openssl.NO_PARTIAL_WILDCARDS)
            require(lib.X509_VERIFY_PARAM_set1_host(checks, name, len(name)))
            require(lib.SSL_ctrl(self.handle, openssl.CTRL_SET_TLSEXT_HOSTNAME, 0, name))

    def _call(self, function: Callable[..., int], *arguments: object) -> int:
        """Repeat an OpenSSL call until it succeeds. Returns its result, or 0 if the connection has ended."""
        timeout = self.gettimeout()
        assert timeout is not None, "a call that blocks would keep the GIL"
        deadline = time.monotonic() + timeout
        while (descriptor := self.fileno()) >= 0:
            lib.ERR_clear_error()  # Another's would be taken for this call's.
            ctypes.set_errno(0)
            if (result := function(self.handle, *arguments)) > 0:
                return result
            if not (events := openssl.awaited_events(self.handle, result)):
                return 0
            if not timeout:
                raise ssl.SSLWantReadError if events == select.POLLIN else ssl.SSLWantWriteError
            (watch := select.poll()).register(descriptor, events)
            if (left := deadline - time.monotonic()) <= 0 or not watch.poll(math.ceil(left * 1000)):
                raise TimeoutError("timed out")
        raise OSError(errno.EBADF, os.strerror(errno.EBADF))

    def send(self, data: Any, flags: int = 0) -> int:
        record = bytes(memoryview(data)[:_RECORD_BYTES])
        if record and not (sent := self._call(lib.SSL_write, record, len(record))):
            raise BrokenPipeError("the other side closed the connection")
        return sent if record else 0

    def sendall(self, data: Any, flags: int = 0) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[self.send(rest) :]

    def recv_into(self, buffer: Any, nbytes: int = 0, flags: int = 0) -> int:
        room = memoryview(buffer)[: nbytes or None]
        start = ctypes.byref(ctypes.c_char.from_buffer(room))
        return self._call(lib.SSL_read, start, min(len(room), _RECORD_BYTES))

    def recv(self, size: int, flags: int = 0) -> bytes:
        return bytes((data := bytearray(size))[: self.recv_into(data)])


# The classes that `Context.wrap` returns.
SOCKETS = (Socket, ssl.SSLSocket)


def handle_of(connection: socket.socket) -> int:
    """The SSL object for `Packed.tls`, or 0 if the socket is closed or the C code cannot use it."""
    return connection.handle if isinstance(connection, Socket) and connection.fileno() >= 0 else 0


def take_over(connection: socket.socket) -> socket.socket:
    """A connection that `is_native`, in a new object. Closing the old one then does nothing."""
    heir = socket.socket.__new__(type(connection))
    socket.socket.__init__(heir, fileno=connection.detach())
    heir.settimeout(0)
    if isinstance(heir, Socket) and isinstance(connection, Socket):
        heir.handle, heir.owner = connection.handle, connection
    return heir


def is_native(connection: socket.socket) -> bool:
    """Whether the C code can move its bytes."""
    return type(connection) in (socket.socket, Socket)


def days_valid(connection: socket.socket) -> float:
    """Until the server's certificate expires; infinite without TLS."""
    if isinstance(connection, Socket):
        certificate = lib.OPENSSL_sk_value(require(lib.SSL_get_peer_cert_chain(connection.handle)), 0)
        days, seconds, end = ctypes.c_int(), ctypes.c_int(), lib.X509_get0_notAfter(certificate)
        require(lib.ASN1_TIME_diff(ctypes.byref(days), ctypes.byref(seconds), None, end))
        return days.value + seconds.value / 86400
    if isinstance(connection, ssl.SSLSocket) and (fields := connection.getpeercert()):
        return (ssl.cert_time_to_seconds(str(fields["notAfter"])) - time.time()) / 86400
    return math.inf
