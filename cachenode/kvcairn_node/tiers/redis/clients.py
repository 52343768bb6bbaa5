"""redis-py's clients for the servers behind a URL, and the secrets that they take."""

import ipaddress
from pathlib import Path
from typing import Any, Self

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvcairn.util.address import Address
from kvcairn.util.files import Reloading, read_secret
from kvcairn_node.tiers.redis.url import Url

MAX_CONNECTIONS = 512  # For each client. redis-py's own limit, 100, is below a burst of lookups.


class Unusable(redis.ConnectionError):
    """The server is not the Redis that the URL promises."""


class _SentinelClient(redis.Redis):
    """A client of one Sentinel."""

    def __repr__(self) -> str:
        """Only its address, since discovery quotes this in errors, and redis-py's own lists every setting."""
        return "{host}:{port}".format_map(self.connection_pool.connection_kwargs)


def _is_local(address: Address) -> bool:
    try:
        return ipaddress.ip_address(address.host).is_loopback
    except ValueError:
        return address.host == "localhost" or address.host.startswith("/")


def _secret(given: str, file: Path | None) -> Reloading[str]:
    return Reloading(lambda: read_secret(file), file) if file else Reloading(lambda: given)


class Clients:
    """Makes redis-py's clients, with the URL's TLS settings and the current passwords."""

    def __init__(self, url: Url, password_file: Path | None, ca_file: Path | None) -> None:
        self._url = url
        self._password = _secret(url.password, password_file)
        sentinel_file = Path(url.sentinel_password_file) if url.sentinel_password_file else None
        self._sentinel_password = _secret(url.sentinel_password, sentinel_file)
        self._tls = ({"ssl_ca_certs": str(ca_file)} if ca_file else {}) | url.tls if url.tls else {}

    def read_passwords(self) -> Self:
        """Read the passwords. Raises ValueError if one cannot be read, or would not be safe."""
        passwords = self._password.read().value, self._sentinel_password.read().value
        if any(passwords) and not all(map(self._is_private, self._url.addresses)):
            raise ValueError("the password would cross the network in the clear; use rediss for TLS")
        return self

    def has_new_password(self) -> bool:
        return self._password.refresh() | self._sentinel_password.refresh()

    def describe(self, error: Exception) -> str:
        """An error's text, without secrets.

        A server that does not know a command quotes its arguments, which for AUTH are secrets.
        """
        text = str(error).partition(", with args beginning with")[0] or type(error).__name__
        return text if len(text) <= 300 else f"{text[:150]} ... {text[-150:]}"

    def server(self, address: Address, seconds: float, database: int) -> redis.Redis:
        host, port = self._allowed(address)
        place: dict[str, Any] = {"host": host, "port": port} if port else {"unix_socket_path": host}
        return redis.Redis(
            **place, db=database, **self._options(seconds, self._url.username, self._password.value)
        )

    def cluster(self, address: Address, seconds: float) -> redis.RedisCluster:
        options = self._options(seconds, self._url.username, self._password.value)
        return redis.RedisCluster(*address, address_remap=self._allowed, **options)

    def sentinel(self, seconds: float) -> redis.Sentinel:
        options = self._options(seconds, self._url.sentinel_username, self._sentinel_password.value)
        sentinel = redis.Sentinel([])
        sentinel.sentinels = [_SentinelClient(*address, **options) for address in self._url.addresses]
        return sentinel

    def _is_private(self, address: Address) -> bool:
        return bool(self._tls) or _is_local(address)

    def _allowed(self, address: tuple[str, int]) -> tuple[str, int]:
        """Refuse an address that the password must not go to.

        Sentinels and Clusters name servers that the URL does not.
        """
        if self._password.value and not self._is_private(named := Address(*address)):
            raise Unusable(
                f"the password would cross the network to {named} in the clear; use rediss for TLS"
            )
        return address

    def _options(self, seconds: float, username: str, password: str) -> dict[str, Any]:
        return self._tls | {
            "username": username or None,
            "password": password or None,
            "socket_timeout": seconds,
            "socket_connect_timeout": seconds,
            "retry": Retry(NoBackoff(), 0),
            "protocol": 2,
            "max_connections": MAX_CONNECTIONS,
        }
