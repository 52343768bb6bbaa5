"""What a node is told at start."""

import enum
import math
from dataclasses import dataclass, field
from pathlib import Path

from kvcairn.util.address import Address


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


class Eviction(enum.StrEnum):
    """The eviction policies."""

    LEARNED = "learned"
    LRU = "lru"


class OnStop(enum.StrEnum):
    """What a node does with its sequences when it is told to stop."""

    AUTO = "auto"
    HAND_OVER = "hand-over"
    FLUSH = "flush"
    BOTH = "both"
    NOTHING = "nothing"


@dataclass(frozen=True)
class S3Config:
    """Where the S3 tier is, and how much it may hold for all nodes together."""

    bucket: str
    prefix: str
    size: int
    endpoint: str = ""  # By default, AWS.
    region: str = ""

    @property
    def url(self) -> str:
        return f"s3://{self.bucket}/{self.prefix}".rstrip("/")


@dataclass(frozen=True)
class Config:
    """A node's settings. docs/reference/configuration.md explains the flag behind each."""

    listen: Address
    http: Address | None
    host_bytes: int
    disk: Path | None = None
    disk_bytes: int = 0
    extra_disks: tuple[Path, ...] = ()  # Each of `disk_bytes`.
    shrink_disk: bool = False
    compression: bool = True
    device_bytes: int = 0
    write_policy: WritePolicy = WritePolicy.THROUGH
    policy: Eviction = Eviction.LEARNED
    hit_threshold: int = 2
    max_checkpoints: int = 65536
    lease_seconds: float = 30.0
    shared_memory: bool | None = None  # By default the arena without tenants, and rings with them.
    shared_memory_dir: Path | None = None
    nixl: bool = False
    transfer_interface: str = ""
    peers: tuple[Address, ...] = ()
    rebalance: bool = True
    surge: bool = False  # An operator adds a node for a hand-over that finds no room.
    zone: str = ""
    zone_file: Path | None = None
    retention_seconds: float = math.inf
    redis: str | None = field(default=None, repr=False)  # It may hold passwords.
    redis_password_file: Path | None = None
    redis_write_policy: WritePolicy | None = None  # By default, the disk's.
    redis_tier: bool = True
    s3: S3Config | None = None
    kept_purges: bool = False
    tenants: Path | None = None
    viewer_credential_file: Path | None = None
    cache_wide_quotas: bool = False
    tls_cert: Path | None = None
    tls_key: Path | None = None
    allow_plain_file: Path | None = None
    ca_file: Path | None = None
    allow_anonymous: bool = False
