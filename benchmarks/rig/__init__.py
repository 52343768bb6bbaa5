"""Real Redis and node processes on loopback, and ways to harm them. The tests use these too.

load.py          clients that verify what they load
certificates.py  TLS for nodes on loopback
"""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Self, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvcairn.util.address import parse_address

T = TypeVar("T")


class NotInstalled(Exception):
    """Only what uses Redis or certificates needs them, and a GPU host may have neither."""


def wait_for(condition: Callable[[], T], seconds: float = 60) -> T:
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError("the condition never came true")
        time.sleep(0.01)
    return result


_ports = iter(range(10_000 + os.getpid() % 100 * 200, 32_000))


def free_port() -> int:
    """Below those that the kernel hands out, so that no connection takes it while its server is down."""
    for port in _ports:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free")


def freeze(process: "subprocess.Popen[Any]") -> None:
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)


def thaw(process: "subprocess.Popen[Any]") -> None:
    process.send_signal(signal.SIGCONT)


class Redis:
    """With `tls`, a folder of ca.pem, cert.pem and key.pem, it speaks only TLS."""

    def __init__(
        self,
        folder: Path,
        *flags: object,
        password: str | None = None,
        tls: Path | None = None,
        ip: str = "127.0.0.1",
        launcher: Sequence[str] = (),
        program: str = "redis-server",
    ) -> None:
        if not (server := Path(sys.executable).with_name(program)).exists():
            raise NotInstalled(f"there is no {server}")
        self.ip, self.port = ip, free_port()
        self.url = f"{'rediss' if tls else 'redis'}://{ip}:{self.port}"
        folder.mkdir(parents=True, exist_ok=True)
        settings = ["--bind", ip, "--dir", folder, "--save", "", "--port", 0 if tls else self.port]
        settings += ["--maxmemory", "256mb", "--maxmemory-policy", "allkeys-lru"]
        if tls:
            settings += ["--tls-port", self.port, "--tls-auth-clients", "no", "--tls-cluster", "yes"]
            settings += ["--tls-cert-file", tls / "cert.pem", "--tls-key-file", tls / "key.pem"]
            settings += ["--tls-ca-cert-file", tls / "ca.pem"]
        if password:
            settings += ["--requirepass", password]
        self._command = [str(word) for word in (*launcher, server, *settings, *flags)]
        ca = str(tls / "ca.pem") if tls else None
        self.client: Any = redis.Redis(
            ip,
            self.port,
            password=password,
            ssl=bool(tls),
            ssl_ca_certs=ca,
            retry=Retry(NoBackoff(), 0),
        )
        self.start()

    def start(self) -> None:
        def answers() -> bool:
            with contextlib.suppress(redis.ConnectionError):
                return bool(self.client.ping())
            return False

        self.process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_for(answers)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.client.close()
        self.kill()


class Wire:
    """A relay to `target`. While it is cut, nothing passes in either direction and nobody is told."""

    def __init__(self, target: str, record: bool = False) -> None:
        self.address = f"127.0.0.1:{free_port()}"
        self.seen = bytearray()
        self._target, self._record = parse_address(target), record
        self._listener = socket.create_server(parse_address(self.address), backlog=8)
        self._whole = threading.Event()
        self._whole.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self) -> None:
        self._whole.clear()

    def restore(self) -> None:
        self._whole.set()

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while self._whole.wait():  # Once the backlog is full, the kernel drops attempts to connect, too.
                threading.Thread(target=self._relay, args=[self._listener.accept()[0]], daemon=True).start()

    def _relay(self, near: socket.socket) -> None:
        with contextlib.suppress(OSError), near, socket.create_connection(self._target) as far:
            back = threading.Thread(target=self._pass, args=[far, near], daemon=True)
            back.start()
            self._pass(near, far)
            back.join()

    def _pass(self, source: socket.socket, sink: socket.socket) -> None:
        with contextlib.suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(1 << 18)) and self._whole.wait():
                if self._record:
                    self.seen += data
                sink.sendall(data)
        self._whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.restore()
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
