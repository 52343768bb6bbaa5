"""A node's connection to Redis, with a circuit breaker."""

import contextlib
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import redis
from redis.exceptions import AskError, ClusterDownError, MaxConnectionsError

from kvcairn.util.address import Address
from kvcairn_node.config import StartError
from kvcairn_node.observe.metrics import NodeMetrics
from kvcairn_node.tiers.redis import persistence
from kvcairn_node.tiers.redis.clients import Clients
from kvcairn_node.tiers.redis.primary import Command, Primary, Term, raising
from kvcairn_node.tiers.redis.topology import ERRORS, Topology, discover
from kvcairn_node.tiers.redis.url import Url, parse_url
from kvcairn_node.tiers.shared import TierFailed, TierSlow

log = logging.getLogger("kvcairn.node")

FORMAT = 1
PREFIX = b"kvcairn:%d:" % FORMAT
EPOCH = PREFIX + b"epoch"
_NEWEST_FORMAT = b"kvcairn:format"  # Any later format sets it.
# An engine waits on a lookup, and must have time left to go on without Redis.
LOOKUP_SECONDS = 0.2
BULK_SECONDS = 2.0
PERSIST_SECONDS = 50
# Faults that are less far apart than this are one, with one line in the log.
OUTAGE_SECONDS, REFUSAL_SECONDS = 5, 60
_SCAN_KEYS = 512


class RedisLink:
    """A node's connections to Redis. While that is down, calls fail at once, until `keep_connected` works."""

    def __init__(self, url: Url, clients: Clients, metrics: NodeMetrics) -> None:
        self._url, self._clients = url, clients
        self.url = self._url.shown
        self.up = False
        self.error = ""
        self._metrics = metrics
        self._topology = Topology([])
        self._logged = logging.NOTSET  # The level at which the present fault is in the log.
        self._over_at = 0.0

    @classmethod
    def open(cls, text: str, password_file: Path | None, ca_file: Path | None, metrics: NodeMetrics) -> Self:
        """Check the URL and read the passwords. It does not connect yet."""
        try:
            return cls(url := parse_url(text), Clients(url, password_file, ca_file).read_passwords(), metrics)
        except ValueError as error:
            raise StartError(f"--redis: {error}") from None

    def keep_connected(self) -> None:
        """Check that Redis takes writes, follow a failover, and take up a new password."""
        is_stale = self._clients.has_new_password() or not self.up or self._topology.has_moved()
        try:
            if is_stale or not self._is_in_place():
                self._reconnect()
        except ERRORS as error:
            self._note_failure(error, is_outage=True)
        if self.up and self._logged and time.monotonic() > self._over_at:
            log.info("Redis at %s works again", self.url)
            self._logged, self.error = logging.NOTSET, ""

    def _is_in_place(self) -> bool:
        with contextlib.suppress(AskError):  # A Cluster has moved slots, or has failed over in good order.
            self._check(self._topology)
            return True
        return False

    def _reconnect(self) -> None:
        topology = discover(self._url, self._clients, self._topology.members, self._primary, BULK_SECONDS)
        self._check(topology)
        (newest,) = topology.exchange([("GET", _NEWEST_FORMAT)], BULK_SECONDS)
        if isinstance(newest, bytes) and newest != b"%d" % FORMAT:
            message = "Redis at %s also holds format %.16r, which this release leaves alone: it uses only %d"
            log.warning(message, self.url, newest.decode(errors="replace"), FORMAT)
        before, after = ({str(p.address) for p in each.primaries} for each in (self._topology, topology))
        if self.up and before != after:
            log.info("Redis at %s has moved to %s", self.url, ", ".join(sorted(after)))
        self._topology, self.up, self.error = topology, True, ""  # Old clients close with their last user.

    def _primary(self, address: Address, tag: str, part: float) -> Primary:
        clients = {seconds: self._connect(address, seconds) for seconds in (LOOKUP_SECONDS, BULK_SECONDS)}
        return Primary(address, clients, PREFIX + tag.encode(), part)

    def _connect(self, address: Address, seconds: float) -> redis.Redis:
        return self._clients.server(address, seconds, self._url.database)

    def _check(self, topology: Topology) -> None:
        may_be_first = not any(self.terms)
        for primary in topology.primaries:
            primary.check()
            try:
                if (
                    primary.renew_term(may_be_first)
                    and topology.exchange([("EXISTS", EPOCH)], BULK_SECONDS)[0]
                ):
                    # It has objects without stamps. In a snapshot from before now, they would be valid again.
                    with contextlib.suppress(persistence.NotPersisted, redis.ResponseError):
                        persistence.persist(primary, 0, time.monotonic() + BULK_SECONDS)
            except redis.exceptions.OutOfMemoryError as error:
                self._note_failure(error, is_outage=False)

    @property
    def terms(self) -> list[bytes]:
        return [primary.term.marker for primary in self._topology.primaries]

    @property
    def is_sharded(self) -> bool:
        return len(self._topology.members) > 0

    @property
    def eviction_policy(self) -> str:
        """Redis's `maxmemory-policy`, or "" if it is not known."""
        return next((p.memory.get("maxmemory_policy", "") for p in self._topology.primaries), "")

    @property
    def max_bytes(self) -> int | None:
        """What it holds when its first primary is full: 0 without a limit, and None if that is not known."""
        limits = [
            (self._url.max_bytes or p.memory.get("maxmemory"), p.part) for p in self._topology.primaries
        ]
        if not limits or any(limit is None for limit, _ in limits):
            return None
        return min((int(limit / part) for limit, part in limits if limit), default=0)

    def term_of(self, key: bytes) -> Term:
        return self._topology.primary_of(key).term

    def run(self, commands: Iterable[Command], seconds: float = BULK_SECONDS) -> list[Any]:
        """Run commands in one pipeline for each primary.

        A command starts with its keys, which must share a hash tag.
        """
        with self._guarded(seconds) as topology:
            return raising(topology.exchange(list(commands), seconds))

    def run_in_terms(self, commands: Sequence[Command], seconds: float) -> list[tuple[Any, Term]]:
        """Each reply, with the term that its primary was in when it gave it."""
        answers: list[tuple[Any, Term]] = [(None, Term())] * len(commands)
        with self._guarded(seconds) as topology:
            for primary, positions in topology.split(commands).items():
                own, term = [commands[position] for position in positions], primary.term
                replies, lasts = primary.in_term(own, term, seconds)
                if (term.marker and not lasts) or any(isinstance(reply, AskError) for reply in replies):
                    topology.is_stale = True
                    raise TierFailed("Redis has just restarted, failed over or moved keys")
                for position, reply in zip(positions, raising(replies), strict=True):
                    answers[position] = reply, term
        return answers

    def scan(self, pattern: bytes) -> Iterator[list[bytes]]:
        """The matching names, in batches that take a bounded time each, and may be empty."""
        with self._guarded(BULK_SECONDS) as topology:
            primaries = topology.primaries
        for primary in primaries:
            cursor = None
            while cursor != 0:
                with self._guarded(BULK_SECONDS) as topology:
                    if primary.address not in (now.address for now in topology.primaries):
                        raise TierFailed("Redis has failed over")
                    command = ("SCAN", cursor or 0, "MATCH", pattern, "COUNT", _SCAN_KEYS)
                    ((cursor, names),) = raising(primary.exchange([command]))
                yield names

    def persist(self) -> None:
        """Make all that was written so far outlast a restart or a failover of Redis, or raise TierFailed."""
        deadline = time.monotonic() + PERSIST_SECONDS
        with self._guarded(BULK_SECONDS) as topology:
            for primary in topology.primaries:
                try:
                    persistence.persist(primary, topology.replicas(primary), deadline)
                except (persistence.NotPersisted, *ERRORS) as error:
                    why = self._clients.describe(error)
                    raise TierFailed(f"Redis at {self.url} may lose what was written: {why}") from None

    @contextlib.contextmanager
    def _guarded(self, seconds: float) -> Iterator[Topology]:
        if not self.up:
            raise TierFailed(self.error)
        try:
            yield self._topology
        except ERRORS as error:
            # Whether Redis as a whole has stalled is for `keep_connected` to find out.
            if isinstance(error, redis.TimeoutError | MaxConnectionsError) and seconds == LOOKUP_SECONDS:
                self._metrics.errors.labels("redis").inc()
                raise TierSlow("Redis gave no answer in time") from None
            # A Redis that is full still answers reads, and a pool that is used up says nothing about Redis.
            is_refusal = isinstance(error, redis.ResponseError | MaxConnectionsError)
            self._note_failure(
                error, not is_refusal or isinstance(error, redis.ReadOnlyError | ClusterDownError)
            )
            raise TierFailed(self._clients.describe(error)) from None

    def _note_failure(self, error: Exception, is_outage: bool) -> None:
        self._metrics.errors.labels("redis").inc()
        self.error = self._clients.describe(error)
        self.up &= not is_outage
        self._over_at = time.monotonic() + (OUTAGE_SECONDS if is_outage else REFUSAL_SECONDS)
        if (level := logging.ERROR if is_outage else logging.WARNING) > self._logged:
            self._logged = level
            what = "fails, going on without it" if is_outage else "refuses some commands"
            log.log(level, "Redis at %s %s: %s", self.url, what, self.error)

    def close(self) -> None:
        self.up = False
        for primary in self._topology.primaries:
            with contextlib.suppress(*ERRORS):
                primary.close()
