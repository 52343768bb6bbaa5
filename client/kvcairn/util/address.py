"""Addresses as people type them."""

import ipaddress
import re
from typing import NamedTuple

DEFAULT_PORT = 7480


class Address(NamedTuple):
    """A host and a port."""

    host: str
    port: int

    @property
    def is_numeric(self) -> bool:
        return ":" in self.host or self.host.replace(".", "").isdigit()

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _ip_version(text: str) -> int | None:
    try:
        return ipaddress.ip_address(text).version
    except ValueError:
        return None


def _refuse_password(text: str) -> None:
    """Refuse an address with a password, without repeating it as other messages would."""
    if "@" in text:
        raise ValueError("an address takes no user or password: write HOST:PORT")


def parse_address(given: str, default_port: int = DEFAULT_PORT) -> Address:
    def mistake(advice: str) -> ValueError:
        return ValueError(f"{given.strip()!r} is not an address: {advice}")

    _refuse_password(given)
    scheme, _, text = given.strip().rpartition("://")
    if scheme.lower() not in ("", "tcp", "http"):  # Dropping https would promise TLS and not give it.
        raise mistake(f"write HOST:PORT, without {scheme}://")
    text = text.removesuffix("/")
    host, _, last = text.rpartition(":")
    # A port may pass for the last group of an IPv6 address. It is a port if nothing else is likely.
    is_port = last == str(default_port) or host in ("::", "::1") or not _ip_version(text)
    if last.isdigit() and is_port and _ip_version(host) == 6:
        raise mistake(f"an IPv6 address with a port needs brackets, as in [{host}]:{last}")
    if _ip_version(text) == 6:
        return Address(text, default_port)
    if re.fullmatch(r"\*?:\d+", text):
        raise mistake(f"it has no host; write 127.0.0.1:{last}, or 0.0.0.0:{last} to listen everywhere")
    parts = re.fullmatch(
        r"(?:\[(.+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?:\s*:\s*(\d{1,9}))?", text, re.ASCII
    )
    if not parts or (parts[1] and _ip_version(parts[1]) != 6):
        raise mistake(f"write HOST:PORT, as in 127.0.0.1:{default_port} or [::1]:{default_port}")
    address = Address(parts[1] or parts[2], int(parts[3]) if parts[3] else default_port)
    if address.is_numeric and not _ip_version(address.host):  # The resolver would read 7480 as 0.0.29.56.
        raise mistake(f"{address.host} is no IP address; write HOST:PORT, as in 127.0.0.1:{default_port}")
    if address.port > 65535:
        raise mistake("ports end at 65535")
    return address


def parse_addresses(text: str) -> list[Address]:
    _refuse_password(text)  # Before it is split, since a password may have commas.
    items = [item for item in text.split(",") if item.strip()] or [text]
    return list(dict.fromkeys(map(parse_address, items)))
