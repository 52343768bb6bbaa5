"""Where `kvcairn serve` and `kvcairn route` listen."""

import socket
from typing import Annotated

import typer

from kvcairn.util.address import Address, parse_address
from kvcairn_cli.common.options import Failure, parsed
from kvcairn_engine.http.limits import drop_stalled_readers
from kvcairn_node.server.listener import bind

DEFAULT_PORT = 8000
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 picks a free one.")]


def listen(host: str, port: int) -> tuple[socket.socket, Address]:
    address = parsed("--host", lambda text: parse_address(text, port), host)
    if address.port != port:
        raise Failure(f"--host takes no port: write --host {address.host} --port {address.port}")
    listener = bind(address, "--host or --port")
    drop_stalled_readers(listener)
    return listener, address._replace(port=listener.getsockname()[1])
