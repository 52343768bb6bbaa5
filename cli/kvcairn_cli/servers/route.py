"""`kvcairn route`"""

import logging
import re
from typing import Annotated
from urllib.parse import urlsplit

import typer

from kvcairn.util.address import parse_address
from kvcairn_cli.common.options import Failure, parsed, require_engine
from kvcairn_cli.servers.listening import DEFAULT_PORT, Host, Port, listen

log = logging.getLogger("kvcairn.route")


def _url(given: str) -> str:
    """An engine's base URL. An address alone has the port that `kvcairn serve` has by default."""
    if "://" not in given:
        address, slash, path = given.strip().partition("/")
        given = f"http://{parse_address(address, DEFAULT_PORT)}{slash}{path}"
    parts = urlsplit(url := given.strip())
    is_http = parts.scheme in ("http", "https") and not (parts.query or parts.fragment)
    if not is_http or parse_address(parts.netloc).port == 0:
        raise ValueError(f"{given!r} is not an engine's URL, such as http://127.0.0.1:8001")
    return re.sub(r"/v1(/completions|/chat/completions|/models)?$", "", url.rstrip("/"))


def _urls(given: str) -> list[str]:
    """The URLs in a list with commas, as other routers take it."""
    if "@" in given:  # It would show in the log and in /health.
        raise ValueError("an engine's URL takes no user or password")
    return [_url(each) for each in given.strip(", ").split(",")]


def route(
    engines: Annotated[
        list[str], typer.Argument(metavar="URL...", help="Each `kvcairn serve`, of any role.")
    ],
    host: Host = "127.0.0.1",
    port: Port = DEFAULT_PORT,
) -> None:
    """Send OpenAI requests to replicas, or through prefill and decode engines."""
    urls = [url for given in engines for url in parsed("URL", _urls, given)]
    if len(set(urls)) < len(urls):
        raise Failure("an engine is given twice")
    require_engine("kvcairn route")
    from kvcairn_engine.http.router import Router

    listener, address = listen(host, port)
    with listener:
        log.info("listening on http://%s, routing to %s", address, ", ".join(urls))
        Router(urls).run(listener)
