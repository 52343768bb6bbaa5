"""What a node is told at start."""

import enum
import re
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from kvcairn._address import Address

LEAST_TIER_BYTES = 64 << 10
MOST_TIER_BYTES = 15 << 40  # Extents are numbered in 32 bits.


class StartError(Exception):
    """The node cannot start as it was told to. The message is for the person who started it."""


class WritePolicy(enum.StrEnum):
    """When a tier below the host gets its copy."""

    THROUGH = "write-through"
    SELECTIVE = "write-through-selective"
    BACK = "write-back"

    def copies(self, hits: int, hit_threshold: int) -> bool:
        """Whether it wants a conversation with this many hits before any eviction."""
        return hits >= hit_threshold if self == WritePolicy.SELECTIVE else self == WritePolicy.THROUGH


class OnStop(enum.StrEnum):
    AUTO = "auto"
    HAND_OVER = "hand-over"
    FLUSH = "flush"
    NOTHING = "nothing"


@dataclass(frozen=True)
class Config:
    listen: Address
    http: Address | None
    host_bytes: int
    disk: Path | None = None
    disk_bytes: int = 0
    write_policy: WritePolicy = WritePolicy.THROUGH
    hit_threshold: int = 2
    max_checkpoints: int = 65536
    lease_seconds: float = 30.0
    shared_memory: bool | None = None  # By default, only without tenants.
    peers: tuple[Address, ...] = ()
    zone: str = ""
    redis: str | None = None
    redis_password_file: Path | None = None
    redis_write_policy: WritePolicy | None = None  # By default, the disk's.
    redis_tier: bool = True
    tenants: Path | None = None
    tls_cert: Path | None = None
    tls_key: Path | None = None
    ca_file: Path | None = None
    allow_anonymous: bool = False


def parse_size(text: str) -> int:
    """Bytes, with Kubernetes' units: G is 1000**3 and Gi is 1024**3."""
    parts = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?\s*", text, re.IGNORECASE | re.ASCII)
    if not parts:
        raise ValueError(f"{text!r} is not a size: write a number and a unit, as in 512Mi, 8Gi or 1.5G")
    power = "kmgt".index(parts[2].lower()) + 1 if parts[2] else 0
    size = int(Decimal(parts[1]) * (1024 if parts[3] else 1000) ** power)
    if not LEAST_TIER_BYTES <= size <= MOST_TIER_BYTES:
        limits = f"{format_size(LEAST_TIER_BYTES)} to {format_size(MOST_TIER_BYTES)}"
        raise ValueError(f"{text!r} is {size} bytes, and a size must be from {limits}")
    return size


def format_size(size: float) -> str:
    for unit in ("B", "Ki", "Mi", "Gi"):
        if size < 1024:
            return f"{size:.4g}{unit}"
        size /= 1024
    return f"{size:.4g}Ti"
