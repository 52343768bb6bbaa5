"""A node's connection to a Redis or a Redis Cluster, with a circuit breaker."""

import contextlib
import ipaddress
import itertools
import logging
import re
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, urlsplit

import redis
from redis.backoff import NoBackoff
from redis.connection import parse_url
from redis.exceptions import RedisClusterException
from redis.retry import Retry

from kvcairn._files import Reloading, read_secret
from kvcairn_node.config import StartError
from kvcairn_node.metrics import Metrics
from kvcairn_node.redis import persistence

log = logging.getLogger("kvcairn.node")

FORMAT = 1
PREFIX = b"kvcairn:%d:" % FORMAT
_NEWEST_FORMAT = b"kvcairn:format"  # Any later format sets it.
# An engine waits on a lookup, and must have time left to go on without Redis.
LOOKUP_SECONDS = 0.2
BULK_SECONDS = 2.0
PERSIST_SECONDS = 50
MAX_CONNECTIONS = 512  # For each of those. redis-py's own limit, 100, is below a burst of lookups.

Command = Sequence[Any]
_URL_OPTIONS = {"ssl_ca_certs", "ssl_certfile", "ssl_keyfile"}
_ERRORS = (redis.RedisError, RedisClusterException, OSError)


class RedisFailed(Exception):
    pass


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


class Link:
    """After a failure, calls fail at once until `mend` succeeds."""

    def __init__(self, url: str, password_file: Path | None, ca_file: Path | None, metrics: Metrics) -> None:
        try:
            self._options: dict[str, Any] = dict(parse_url(url.strip()))
            self._password = (
                Reloading(lambda: read_secret(password_file), password_file) if password_file else None
            )
        except ValueError as error:
            raise StartError(f"--redis: {error}") from error
        parts = urlsplit(url.strip())
        if parts.scheme not in ("redis", "rediss") or not parts.hostname:
            raise StartError("--redis: write redis://HOST:PORT, or rediss://HOST:PORT for TLS")
        if not re.fullmatch(r"/?[0-9]*", parts.path) or not set(parse_qs(parts.query)) <= _URL_OPTIONS:
            raise StartError(
                f"--redis: after the port, give only a database number and {', '.join(sorted(_URL_OPTIONS))}"
            )
        if (
            (password_file or self._options.get("password"))
            and parts.scheme == "redis"
            and not _is_loopback(parts.hostname)
        ):
            raise StartError("--redis: the password would cross the network in the clear; use rediss://")
        if self._options.pop("connection_class", None):
            self._options = (
                {"ssl": True, "ssl_check_hostname": True}
                | ({"ssl_ca_certs": str(ca_file)} if ca_file else {})
                | self._options
            )
        self.url = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"
        self.up = False
        self.error = ""
        self.eviction_policy = ""
        self._metrics = metrics
        self._clients: dict[float, Any] = {}

    def mend(self) -> None:
        """Connect if need be, also to take up a new password."""
        if self.up and not (self._password and self._password.refresh()):
            return
        if self._password:
            self._password.refresh()
        try:
            with self._connect(redis.Redis, BULK_SECONDS) as probe:
                info = probe.info()
            kind = redis.RedisCluster if info.get("cluster_enabled") else redis.Redis
            clients = {seconds: self._connect(kind, seconds) for seconds in (LOOKUP_SECONDS, BULK_SECONDS)}
            newest = clients[BULK_SECONDS].get(_NEWEST_FORMAT)  # Fails until a cluster has all its slots.
        except _ERRORS as error:
            self._note_failure(error)
            return
        if newest not in (None, b"%d" % FORMAT):
            message = "Redis at %s also holds format %.16r, which this release leaves alone: it uses only %d"
            log.warning(message, self.url, newest.decode(errors="replace"), FORMAT)
        if self.error:
            log.info("Redis at %s answers again", self.url)
        self._clients, self.up, self.error = clients, True, ""  # Old ones close with their last user.
        self.eviction_policy = info.get("maxmemory_policy", "")

    def _connect(self, kind: Any, seconds: float) -> Any:
        options = (
            {"port": 6379} | self._options | ({"password": self._password.value} if self._password else {})
        )
        if kind is redis.RedisCluster:
            options.pop("db", None)
        return kind(
            **options,
            socket_timeout=seconds,
            socket_connect_timeout=seconds,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
            max_connections=MAX_CONNECTIONS,
        )

    def run(self, commands: Iterable[Command], seconds: float = BULK_SECONDS) -> list[Any]:
        """One pipeline. A command's keys must share a hash tag."""
        with self._guarded(seconds) as client:
            pipeline = client.pipeline(transaction=False)
            for command in commands:
                pipeline.execute_command(*command)
            return list(pipeline.execute())

    def scan(self, pattern: bytes) -> list[bytes]:
        with self._guarded(BULK_SECONDS) as client:
            return list(client.scan_iter(match=pattern, count=1000))

    def persist(self) -> None:
        """Make all that was written so far outlast a restart or a failover of Redis, or raise RedisFailed."""
        deadline = time.monotonic() + PERSIST_SECONDS
        with self._guarded(BULK_SECONDS) as client:
            try:
                if not isinstance(client, redis.RedisCluster):
                    persistence.persist(client, PREFIX + b"persisted", 0, deadline)
                    return
                for node in client.get_primaries():
                    keys = (b"%bpersisted:%d" % (PREFIX, n) for n in itertools.count())
                    key = next(key for key in keys if client.get_node_from_key(key) == node)
                    replicas = len(client.nodes_manager.slots_cache[client.keyslot(key)]) - 1
                    persistence.persist(client.get_redis_connection(node), key, replicas, deadline)
            except (persistence.NotPersisted, redis.ResponseError) as error:
                raise RedisFailed(f"Redis at {self.url} may lose what was written: {error}") from error

    @contextlib.contextmanager
    def _guarded(self, seconds: float) -> Any:
        if not self.up:
            raise RedisFailed(self.error)
        try:
            yield self._clients[seconds]
        except _ERRORS as error:
            self._note_failure(error)
            raise RedisFailed(str(error)) from error

    def _note_failure(self, error: Exception) -> None:
        self._metrics.errors.labels("redis").inc()
        if not self.error:
            log.error("Redis at %s fails, going on without it: %s", self.url, error)
        self.error = str(error)[-200:] or type(error).__name__
        # A Redis that is full still answers reads, and a pool that is used up says nothing about Redis.
        self.up &= isinstance(error, redis.exceptions.OutOfMemoryError | redis.exceptions.MaxConnectionsError)

    def close(self) -> None:
        self.up = False
        for client in self._clients.values():
            with contextlib.suppress(*_ERRORS):
                client.close()
