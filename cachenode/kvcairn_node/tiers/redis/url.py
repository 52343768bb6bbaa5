"""What `--redis` says. Any part of a mistyped URL may be a password, so no message repeats one."""

import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

from kvcairn.util.address import Address, parse_address
from kvcairn.util.sizes import parse_size

_SCHEME = re.compile(r"(?:redis|valkey)(?P<tls>s)?(?P<sentinel>[-+]sentinel)?|(?P<unix>unix)")
_PARTS = re.compile(r"([^:/]*)://([^/?]*)([^?]*)\??(.*)", re.DOTALL)
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password", "sentinel_password_file")
_FORMS = (
    "write redis://HOST:PORT, redis-sentinel://HOST:PORT,HOST:PORT/NAME or unix:///PATH; "
    "rediss in place of redis turns on TLS"
)
_ESCAPES = (
    "in a password, write / as %2F, # as %23, ? as %3F, @ as %40, & as %26 and % as %25, "
    "or give it in --redis-password-file"
)


@dataclass(frozen=True)
class Url:
    """A Redis URL, taken apart."""

    shown: str  # Without users, passwords and options.
    addresses: list[Address]  # A Unix socket's has its path for a host, and port 0.
    service: str  # The name by which Sentinels know the primary, if the addresses are theirs.
    database: int
    tls: dict[str, Any] | None  # As redis-py takes it.
    max_bytes: int | None  # Each primary's maxmemory.
    username: str = field(repr=False)
    password: str = field(repr=False)
    sentinel_username: str = field(repr=False)
    sentinel_password: str = field(repr=False)
    sentinel_password_file: str


def parse_url(text: str) -> Url:
    """Take a URL apart. Raises ValueError."""
    parts = _PARTS.fullmatch(text.strip())
    if not parts or not (scheme := _SCHEME.fullmatch(parts[1].lower())):
        raise ValueError(_FORMS)
    authority, path, query = parts[2], parts[3], parts[4]
    if "#" in text or "@" in path + query:
        raise ValueError(f"the URL has a # or an @ out of place: {_ESCAPES}")
    user, _, hosts = authority.rpartition("@")
    username, _, password = user.partition(":")
    allowed = ["maxmemory", "db"]
    allowed += [*_TLS_FILES, "ssl_check_hostname"] if scheme["tls"] else []
    allowed += _SENTINEL_OPTIONS if scheme["sentinel"] else []
    options = _options(query, allowed)
    if scheme["unix"]:
        if hosts or not path:
            raise ValueError(_FORMS)
        addresses, service, database = [Address(unquote(path), 0)], "", ""
    else:
        addresses = _addresses(hosts, 26379 if scheme["sentinel"] else 6379)
        service, database = _service_and_database(path, bool(scheme["sentinel"]))
    if not re.fullmatch(r"[0-9]{0,9}", database := database or options.get("db", "")):
        raise ValueError("after the port, give only a database number and options")
    return Url(
        shown=f"{parts[1]}://{hosts}{path}",
        addresses=addresses,
        service=service,
        database=int(database or 0),
        tls=_tls(options) if scheme["tls"] else None,
        max_bytes=_size(options["maxmemory"]) if "maxmemory" in options else None,
        username=unquote(username),
        password=unquote(password),
        sentinel_username=options.get("sentinel_username", ""),
        sentinel_password=options.get("sentinel_password", ""),
        sentinel_password_file=options.get("sentinel_password_file", ""),
    )


def _options(query: str, allowed: list[str]) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    if not all(name in allowed and value for name, _, value in pairs):
        raise ValueError(
            f"with this scheme, give only a database number and values for {', '.join(allowed)}; {_ESCAPES}"
        )
    return {name: unquote(value) for name, _, value in pairs}


def _addresses(hosts: str, default_port: int) -> list[Address]:
    try:
        return [parse_address(host, default_port) for host in hosts.split(",")]
    except ValueError:
        raise ValueError(f"the URL has no valid HOST:PORT: {_FORMS}") from None


def _service_and_database(path: str, has_service: bool) -> tuple[str, str]:
    if not has_service:
        return "", path.removeprefix("/")
    service, _, database = path.removeprefix("/").partition("/")
    if not service:
        raise ValueError(
            "name the primary that the Sentinels watch, as in redis-sentinel://HOST:PORT/mymaster"
        )
    return unquote(service), database


def _tls(options: dict[str, str]) -> dict[str, Any]:
    if (check := options.get("ssl_check_hostname", "true").lower()) not in ("true", "false"):
        raise ValueError("ssl_check_hostname is true or false")
    files = {name: options[name] for name in _TLS_FILES if name in options}
    return {"ssl": True, "ssl_check_hostname": check == "true", **files}


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError:
        raise ValueError("maxmemory is a size, as in 512Mi or 8Gi") from None
