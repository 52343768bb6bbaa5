"""The node's HTTP routes: metrics and probes."""

import socket
from http.server import BaseHTTPRequestHandler

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from kvcairn._address import Address
from kvcairn_node import probes

_PROBES = {"/healthz": probes.check_alive, "/readyz": probes.check_ready}


class Routes(BaseHTTPRequestHandler):
    """Making one answers the request on `connection`."""

    timeout = 10

    def __init__(self, connection: socket.socket, registry: CollectorRegistry, node: Address) -> None:
        self._registry = registry
        self._node = node
        super().__init__(connection, connection.getpeername(), None)  # type: ignore[arg-type]

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._answer(200, generate_latest(self._registry), CONTENT_TYPE_LATEST)
        elif path in _PROBES:
            try:
                _PROBES[path](self._node)
            except probes.Unhealthy as error:
                self._answer(503, f"{error}\n".encode())
            else:
                self._answer(200, b"ok\n")
        else:
            self._answer(404, b"a kvcairn node serves /metrics, /healthz and /readyz\n")

    def _answer(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        pass  # Probes and scrapes would drown the log.
