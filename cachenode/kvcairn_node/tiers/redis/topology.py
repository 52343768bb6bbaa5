"""Which primary serves which key: a lone server, the one that Sentinels name, or a Cluster's."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot
from redis.exceptions import AskError, MovedError, RedisClusterException

from kvcairn.util.address import Address
from kvcairn_node.tiers.redis.clients import Clients, Unusable
from kvcairn_node.tiers.redis.primary import Command, Primary, hello
from kvcairn_node.tiers.redis.url import Url

ERRORS = (redis.RedisError, RedisClusterException, OSError)
MakePrimary = Callable[[Address, str, float], Primary]  # Of an address, a hash tag of its own, and its part.


class Topology:
    """The primaries of a Redis. This base class is for a lone server."""

    def __init__(self, primaries: list[Primary]) -> None:
        self.primaries = primaries
        self.is_stale = False
        self.members: list[Address] = []  # Others than the URL's through which it can be found again.

    def primary_of(self, key: bytes) -> Primary:
        return self.primaries[0]

    def split(self, commands: Sequence[Command]) -> dict[Primary, Sequence[int]]:
        """The positions of each primary's commands."""
        return {self.primaries[0]: range(len(commands))}

    def exchange(self, commands: Sequence[Command], seconds: float) -> list[Any]:
        return self.primaries[0].exchange(commands, seconds)

    def has_moved(self) -> bool:
        return self.is_stale

    def replicas(self, primary: Primary) -> int:
        """How many replicas could take over, even if the primary has lost touch with them."""
        return 0


class SentinelTopology(Topology):
    """The primary that some Sentinels name."""

    def __init__(self, sentinel: Any, service: str, primary: Primary) -> None:
        self._sentinel, self._service = sentinel, service
        super().__init__([primary])

    def _discover(self) -> Address:
        return Address(*self._sentinel.discover_master(self._service))

    def has_moved(self) -> bool:
        """Whether the Sentinels name another primary.

        A deposed primary takes writes for some seconds more. Without Sentinels, one that works is kept.
        """
        with contextlib.suppress(*ERRORS):
            return self._discover() != self.primaries[0].address
        return False

    def replicas(self, primary: Primary) -> int:
        if self._discover() != primary.address:
            raise Unusable("a failover is under way")
        return len(self._sentinel.discover_slaves(self._service))


class ClusterTopology(Topology):
    """The primaries of a Redis Cluster. redis-py finds the slots and follows redirections.

    Pipelines are each primary's own, as terms are.
    """

    def __init__(self, cluster: Any, make: MakePrimary) -> None:
        self._cluster = cluster
        servers = [cluster.nodes_manager.slots_cache[slot] for slot in range(REDIS_CLUSTER_HASH_SLOTS)]
        owners = [Address(primary.host, primary.port) for primary, *_ in servers]
        self._replicas = {owner: len(each) - 1 for owner, each in zip(owners, servers, strict=True)}
        primaries = {}
        for address, slots in Counter(owners).items():
            tag = next(n for n in itertools.count() if owners[key_slot(b"%d" % n)] == address)
            primaries[address] = make(address, f"{{{tag}}}:", slots / len(owners))
        super().__init__(list(primaries.values()))
        self._by_slot = [primaries[owner] for owner in owners]
        self.members = [Address(node.host, node.port) for node in cluster.get_nodes()]

    def primary_of(self, key: bytes) -> Primary:
        return self._by_slot[key_slot(key)]

    def split(self, commands: Sequence[Command]) -> dict[Primary, Sequence[int]]:
        positions: dict[Primary, list[int]] = {}
        for position, command in enumerate(commands):
            key = command[3 if command[0] == "EVAL" else 1]
            positions.setdefault(self.primary_of(key), []).append(position)
        return dict(positions)

    def exchange(self, commands: Sequence[Command], seconds: float) -> list[Any]:
        replies: list[Any] = [None] * len(commands)
        for primary, positions in self.split(commands).items():
            own = primary.exchange([commands[position] for position in positions], seconds)
            for position, reply in zip(positions, own, strict=True):
                self.is_stale |= isinstance(reply, MovedError)
                is_elsewhere = isinstance(reply, AskError)
                replies[position] = (
                    self._cluster.execute_command(*commands[position]) if is_elsewhere else reply
                )
        return replies

    def replicas(self, primary: Primary) -> int:
        return self._replicas[primary.address]


def discover(
    url: Url, clients: Clients, members: list[Address], make: MakePrimary, seconds: float
) -> Topology:
    """Find the primaries behind a URL.

    `members` are those of the Cluster that was there before. Raises one of ERRORS.
    """
    if url.service:
        sentinel = clients.sentinel(seconds)
        return SentinelTopology(
            sentinel, url.service, make(Address(*sentinel.discover_master(url.service)), "", 1.0)
        )
    failures = []
    for address in dict.fromkeys([*url.addresses, *members]):
        try:
            with clients.server(address, seconds, 0) as server:
                mode = hello(server).get(b"mode")
            if mode == b"cluster" and url.database:
                raise Unusable("it is a Cluster, where only database 0 can be used: leave the number out")
            if mode == b"cluster":
                return ClusterTopology(clients.cluster(address, seconds), make)
            if mode == b"sentinel":
                raise Unusable("it is a Sentinel: write redis-sentinel://HOST:PORT/NAME")
            if url.addresses != [address]:
                raise Unusable("it has several addresses, and is neither a Cluster nor named as Sentinels")
            return Topology([make(address, "", 1.0)])
        except ERRORS as error:
            failures.append(error)
    # An address that is down says less than one that answers and is of no use.
    raise min(failures, key=lambda error: type(error) in (redis.ConnectionError, redis.TimeoutError))
