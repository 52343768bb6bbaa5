"""`kvcairn dashboard`: one read-only page on loopback."""

import contextlib
import functools
import json
import socket
import sys
import threading
import time
import webbrowser
from collections import deque
from http.server import BaseHTTPRequestHandler
from importlib import resources
from typing import Annotated, Any
from urllib.parse import unquote

import typer

from kvcairn.protocol import admin_messages
from kvcairn.protocol.admin_messages import savings_of
from kvcairn.util.address import Address
from kvcairn_cli.admin import explain, status
from kvcairn_cli.admin.remote import DEFAULT_CACHE, CacheAddress, Remote, reach
from kvcairn_cli.admin.views import misses, savings
from kvcairn_cli.common.options import CaFile, CredentialFile, Failure
from kvcairn_cli.common.signals import until_stopped
from kvcairn_cli.dashboard import panels
from kvcairn_node.server.listener import Listener, at_most

_PAUSE_SECONDS = 2.0
_POINTS = 150
_MISSES_SHOWN = 8
_MAX_CONNECTIONS = 32
REQUEST_SECONDS = 10.0
_EXPLAIN = "/explain?id="
_POLICY = (
    "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; "
    "connect-src 'self'; img-src data:"
)


class _Watch:
    """The dashboard's view of the cache. `data` is all that the page shows, as JSON."""

    def __init__(self, remote: Remote) -> None:
        self.data = b""
        self._remote = remote
        self._points: deque[dict[str, Any]] = deque(maxlen=_POINTS)
        self._last: tuple[float, dict[str, panels.Samples]] = (0.0, {})

    def look(self) -> None:
        states, readings, (then, before) = {}, {}, self._last
        with contextlib.suppress(Failure):  # They may come back.
            answers = self._remote.ask(admin_messages.Measure(), admin_messages.Measured)
            readings = {peer.incarnation: panels.parse(answer.metrics) for peer, answer in answers.items()}
        self._last = time.monotonic(), readings
        self._points.append({"time": time.time()} | panels.point(before, readings, self._last[0] - then))
        recent: list[dict[str, Any]] = []
        with contextlib.suppress(Failure):
            recent = misses.recent(self._remote, _MISSES_SHOWN)
            states = self._remote.states(models=True)
        nodes = [
            [
                address,
                state.progress.state,
                *(status.fill(state.tiers.get(tier)) for tier in ("device", "host", "disk")),
            ]
            for address, state in states.items()
        ]
        engines = [
            [e[name] for name in ("pod", "engine", "tenant", "level")] for e in status.engines_of(states)
        ]
        tables = {
            "savings": savings.rows(states.values()),
            "nodes": nodes,
            "engines": engines,
            "stored": status.model_rows(states),
            "quotas": status.tenant_rows(states),
            "causes": misses.by_cause(states.values()),
            "misses": list(map(misses.row, recent)),
        }
        shown = {
            "cache": self._remote.name,
            "window": savings.WINDOW,
            "headline": savings.headline(savings_of(states.values())),
            "tables": tables,
            "sizing": status.sizing_advice(states),
            "unreachable": self._remote.errors,
            "points": list(self._points),
        }
        self.data = json.dumps(shown).encode()

    def explain(self, request_id: str) -> str:
        try:
            return explain.in_words(explain.of_request(Remote(self._remote.cluster), request_id))
        except Failure as error:
            return str(error)


class _Routes(BaseHTTPRequestHandler):
    """The HTTP handler.

    Making one answers the request on `connection`. No route takes a body, and none is ever read.
    """

    def __init__(self, watch: _Watch, connection: socket.socket) -> None:
        self._watch = watch
        # A socket's own timeout would start again with each byte.
        deadline = threading.Timer(REQUEST_SECONDS, self._hang_up)
        deadline.daemon = True
        deadline.start()
        try:
            super().__init__(connection, ("", 0), None)  # type: ignore[arg-type]
        finally:
            deadline.cancel()

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self.request.shutdown(socket.SHUT_RDWR)

    def do_GET(self) -> None:
        # Another site could point its own name at loopback, and so read the page.
        if self.headers.get("Host", "").partition(":")[0] not in ("127.0.0.1", "localhost"):
            self.send_error(403, "open this page as 127.0.0.1 or localhost")
        elif self.path == "/":
            self._answer(
                "text/html; charset=utf-8", (resources.files(__package__) / "page.html").read_bytes()
            )
        elif self.path == "/data":
            self._answer("application/json", self._watch.data)
        elif self.path.startswith(_EXPLAIN):
            words = self._watch.explain(unquote(self.path.removeprefix(_EXPLAIN)))
            self._answer("application/json", json.dumps(words).encode())
        else:
            self.send_error(404)

    def _answer(self, content_type: str, body: bytes) -> None:
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Security-Policy", _POLICY)
        self.send_header("Cache-Control", "no-store")
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass


def _serve(watch: _Watch, connection: socket.socket) -> None:
    _Routes(watch, connection)


def dashboard(
    cache: CacheAddress = DEFAULT_CACHE,
    port: Annotated[int, typer.Option(min=0, max=65535, help="On loopback; 0 picks a free one.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page, if this is a terminal.")] = True,
    credential_file: CredentialFile = None,
    ca_file: CaFile = None,
) -> None:
    """Show savings, misses, models, quotas, latency, throughput and errors in a browser, live."""
    listener = Listener.open(Address("127.0.0.1", port), "--port", beyond_loopback=False)
    with contextlib.closing(listener), reach(cache, credential_file, ca_file, read_only=True) as remote:
        remote.states()  # A wrong address or credential is an error here, and not an empty page.
        watch = _Watch(remote)
        watch.look()
        listener.serve(functools.partial(_serve, watch), at_most(_MAX_CONNECTIONS))
        url = f"http://{listener.address}/"
        print(f"The dashboard is at {url} until you press Ctrl-C.", flush=True)
        if browser and sys.stdout.isatty():
            webbrowser.open(url)
        with until_stopped(interrupts=True) as stopped:
            while not stopped(_PAUSE_SECONDS):
                watch.look()
