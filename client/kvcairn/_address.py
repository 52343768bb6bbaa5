"""Addresses as people type them."""

import ipaddress
import re
from typing import NamedTuple

DEFAULT_PORT = 7480


class Address(NamedTuple):
    host: str
    port: int

    @property
    def is_numeric(self) -> bool:
        return ":" in self.host or self.host.replace(".", "").isdigit()

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def parse_address(text: str, default_port: int = DEFAULT_PORT) -> Address:
    text = text.strip()
    if _is_ipv6(text):
        return Address(text, default_port)
    parts = re.fullmatch(
        r"(?:\[(.+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63}\.?))(?:\s*:\s*(\d{1,9}))?", text, re.ASCII
    )
    if not parts or (parts[1] and not _is_ipv6(parts[1])):
        raise ValueError(f"{text!r} is not an address: write HOST:PORT, as in 127.0.0.1:{default_port}")
    port = int(parts[3]) if parts[3] else default_port
    if port > 65535:
        raise ValueError(f"{text!r} is not an address: ports end at 65535")
    return Address(parts[1] or parts[2], port)


def parse_addresses(text: str) -> list[Address]:
    items = [item for item in text.split(",") if item.strip()] or [text]
    return list(dict.fromkeys(map(parse_address, items)))
