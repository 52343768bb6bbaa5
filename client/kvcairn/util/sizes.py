"""Sizes and durations as people type them."""

import re
from decimal import Decimal

LEAST_TIER_BYTES = 64 << 10
MOST_TIER_BYTES = 15 << 40  # Extents are numbered in 32 bits.
_SIZE = re.compile(r"(\d{0,20}\.?\d{1,20}(?:e\+?\d\d?)?) ?(?:([kmgt])(i?))?b?", re.ASCII)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_NUMBER = r"[0-9]{1,12}(?:\.[0-9]+)?|\.[0-9]+"
_DURATION = f"({_NUMBER})({'|'.join(_SECONDS)})"


def parse_size(text: str, least: int = LEAST_TIER_BYTES) -> int:
    """Read a number of bytes, with Kubernetes' units: G is 1000**3 and Gi is 1024**3."""
    parts = _SIZE.fullmatch(" ".join(text.lower().split()))
    if not parts:
        raise ValueError(f"{text!r} is not a size: write a number and a unit, as in 512Mi, 8Gi or 1.5G")
    power = "kmgt".index(parts[2]) + 1 if parts[2] else 0
    number = Decimal(parts[1])
    if not power and 0 < number < LEAST_TIER_BYTES:  # Other tools take this for gigabytes, or for a share.
        raise ValueError(f"{text!r} is {number:f} bytes: add a unit, as in {number:f}Gi or {number:f}Mi")
    size = int(number * (1024 if parts[3] else 1000) ** power)
    if not least <= size <= MOST_TIER_BYTES:
        limits = f"{format_size(least)} to {format_size(MOST_TIER_BYTES)}"
        raise ValueError(f"{text!r} is {size} bytes, and a size must be from {limits}")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "Ki", "Mi", "Gi"):
        if size < 1024:
            return f"{size:.4g}{unit}"
        size /= 1024
    return f"{size:.4g}Ti"


def parse_duration(text: str, least: float = 0, most: float = 1000 * _SECONDS["d"]) -> float:
    """Read a number of seconds, or a duration as Go and Prometheus write it."""
    written = re.sub(" (?=[a-z])", "", text.strip())
    if re.fullmatch(_NUMBER, written):
        written += "s"
    if not re.fullmatch(f"(?:{_DURATION})+", written):
        raise ValueError(f"{text!r} is not a duration: write seconds, or as in 500ms, 30s or 1h30m")
    seconds = sum(float(number) * _SECONDS[unit] for number, unit in re.findall(_DURATION, written))
    if not least <= seconds <= most:
        limit = f"at least {least:g}" if seconds < least else f"at most {most:.0f}"
        raise ValueError(f"{text!r} is {seconds:g} seconds, and it must be {limit}")
    return seconds
