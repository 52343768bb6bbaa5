"""The node's HTTP routes: metrics, probes, and the routes for routers."""

import json
import re
import socket
import threading
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler

import msgspec
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from kvcairn_kernels import tls
from kvcairn_node.observe import probes
from kvcairn_node.server.http import ending, locate
from kvcairn_node.server.listener import hang_up
from kvcairn_node.server.services import Services

MAX_BODY_BYTES = 16 << 20
REQUEST_SECONDS = 10.0
_PROBES = {"/healthz": probes.check_alive, "/readyz": probes.check_ready}
_TOKENS = '{"model": "...", "tokens": [...]}'
# Each route's body, an example of that, its handler and its status.
_POSTS: dict[str, tuple[type[msgspec.Struct], str, Callable[..., object], int]] = {
    "/v1/locate": (locate.Question, _TOKENS, locate.locate, 200),
    "/v1/prefetch": (locate.PrefetchOrder, _TOKENS, locate.prefetch, 202),
    "/v1/end": (ending.EndOrder, '{"session": "..."}', ending.end, 200),
}
_ROUTES = f"a kvcairn node serves GET /metrics, /healthz and /readyz, and POST {', '.join(_POSTS)}"


def serve(node: Services, connection: socket.socket) -> None:
    # A socket's timeout starts again with each byte, so a slow client could keep a thread from the probes.
    with connection.dup() as watched:
        watchdog = threading.Timer(REQUEST_SECONDS, hang_up, [watched])
        watchdog.start()
        try:
            with node.tls.accept(connection) as sock:
                _NodeRoutes(sock, node)
        finally:
            watchdog.cancel()
            watchdog.join()


class _NodeRoutes(BaseHTTPRequestHandler):
    """The HTTP handler. As with its base class, making one answers the request on `connection`."""

    def __init__(self, connection: socket.socket, node: Services) -> None:
        self._node = node
        self._encrypted = isinstance(connection, tls.SOCKETS)
        super().__init__(connection, connection.getpeername(), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(200, generate_latest(self._node.metrics.registry), CONTENT_TYPE_LATEST)
        elif path in _PROBES:
            try:
                _PROBES[path](self._node.cluster.all_peers()[0])
            except probes.Unhealthy as error:
                self._say(503, str(error))
            else:
                self._say(200, "ok")
        else:
            self._say(404, _ROUTES)

    def do_POST(self) -> None:
        tenants, length = self._node.tenants, self.headers.get("Content-Length", "")
        identity = tenants.identity(self.headers.get("Authorization", "").removeprefix("Bearer ").strip())
        if not re.fullmatch(r"[0-9]{1,18}", length):
            self._say(411, "give a Content-Length")
        elif int(length) > MAX_BODY_BYTES:
            self._say(413, f"a body of {length} bytes is past the limit of {MAX_BODY_BYTES}")
        elif self.path not in _POSTS:
            self._refuse(404, _ROUTES, int(length))
        elif (tenants.required or self._node.tls.required) and not self._encrypted:
            why = "this route needs https here: a credential must not travel in the clear"
            self._refuse(403, why, int(length))
        elif identity is None:
            self._refuse(401, "give a tenant's credential as `Authorization: Bearer ...`", int(length))
        else:
            body, example, handle, status = _POSTS[self.path]
            try:
                question = msgspec.json.decode(self.rfile.read(int(length)), type=body)
                answer = handle(self._node, identity.tenant, question)
            except (msgspec.DecodeError, ValueError) as error:
                self._say(400, f"expected {example}: {error}")
            except locate.TooMany as why:
                self._say(429, str(why))
            else:
                self._answer(status, json.dumps(answer).encode(), "application/json")

    def _refuse(self, status: int, text: str, unread: int) -> None:
        self._say(status, text)
        while piece := self.rfile.read(min(unread, 1 << 16)):  # Or the client might see only a broken pipe.
            unread -= len(piece)

    def _say(self, status: int, text: str) -> None:
        self._answer(status, f"{text}\n".encode(), "text/plain; charset=utf-8")

    def _answer(self, status: int, body: bytes, content_type: str) -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass  # Probes and scrapes would drown the log.
