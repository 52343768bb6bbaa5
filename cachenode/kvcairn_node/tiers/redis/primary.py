"""One server that takes writes: whether it does, its memory, and its term.

A term lasts from a server's start or promotion to its end or demotion. Only between terms can data go back in
time, so an object is valid only in the term that it was written in. A term's marker is the replication id,
which each start and promotion draws anew; or, where INFO is refused, a random script, which is neither saved
nor replicated. It is also kept in a key, so that all nodes use the same, and a server that returns to office
does not take up its old script again.
"""

import secrets
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import redis

from kvcairn.util.address import Address

Command = Sequence[Any]

# A write that changes nothing, which even a full server takes.
_PROBE = "return redis.call('UNLINK', KEYS[1])"
_BY_ID, _BY_SCRIPT, _FIRST = b"i", b"s", b"+"


class Term(NamedTuple):
    """One server's time as the primary."""

    marker: bytes = b""  # Empty if the server allows neither kind.
    is_first: bool = False  # No other is known to have come before it.

    @classmethod
    def decode(cls, value: Any) -> "Term":
        if not (isinstance(value, bytes) and value.startswith((_BY_ID, _BY_SCRIPT))):
            return cls()
        return cls(value.removesuffix(_FIRST), value.endswith(_FIRST))

    def encode(self) -> bytes:
        return self.marker + _FIRST * self.is_first

    def covers(self, stamp: bytes) -> bool:
        """Whether an object with this stamp is valid. Those of format 1 have none."""
        return stamp == self.marker if stamp else self.is_first


def raising(replies: list[Any]) -> list[Any]:
    for reply in replies:
        if isinstance(reply, Exception):
            raise reply
    return replies


def hello(server: Any) -> dict[bytes, Any]:
    """The answer to HELLO. No ACL can forbid that, but a proxy may not know it."""
    try:
        words = server.execute_command("HELLO", 2)
    except redis.ResponseError:
        return {}
    return dict(zip(words[::2], words[1::2], strict=True))


def _id_in(info: dict[str, Any]) -> bytes:
    return _BY_ID + str(info["master_replid"]).encode() if "master_replid" in info else b""


class Primary:
    """One server that takes writes."""

    def __init__(self, address: Address, clients: dict[float, redis.Redis], own: bytes, part: float) -> None:
        """`clients` are by their timeouts. Names that start with `own` are its, as is `part` of all."""
        self.address, self.own, self.part = address, own, part
        self.patient = clients[max(clients)]
        self.term = Term()
        self.memory: dict[str, Any] = {}
        self._clients = clients
        self._has_info = self._has_scripts = True  # Each refusal goes into the server's ACL log.
        self._probe = ("EVAL", _PROBE, 1, own + b"nothing")

    def exchange(self, commands: Iterable[Command], seconds: float | None = None) -> list[Any]:
        """Run one pipeline.

        A refusal is among the replies. redis-py would raise it with the command, and so with its data.
        """
        pipeline = (self._clients[seconds] if seconds else self.patient).pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return list(pipeline.execute(raise_on_error=False))

    def check(self) -> None:
        """Raises unless it takes writes."""
        probe, *info = self.exchange([self._probe, *[("INFO", "memory")] * self._has_info])
        raising([probe])
        self._has_info = bool(info) and isinstance(info[0], dict)
        self.memory = info[0] if self._has_info else {}

    def in_term(self, commands: list[Command], term: Term, seconds: float | None) -> tuple[list[Any], bool]:
        """The replies, and whether all were given in that term."""
        by_id = term.marker.startswith(_BY_ID)
        question = ("INFO", "replication") if by_id else ("SCRIPT EXISTS", term.marker[1:])
        *replies, probe, kept, answer = self.exchange(
            [*commands, self._probe, ("GET", self.own + b"term"), question], seconds
        )
        is_marked = _id_in(answer) == term.marker if isinstance(answer, dict) else answer == [True]
        return replies, is_marked and kept == term.encode() and not isinstance(probe, Exception)

    def renew_term(self, may_be_first: bool) -> bool:
        """Learn the present term, or begin one. Returns whether it has begun the first."""
        if not (self._has_info or self._has_scripts) or self._lasts(self.term):
            return False
        (kept,) = self.exchange([("GET", self.own + b"term")])
        if self._lasts(term := Term.decode(kept)):
            self.term = term
            return False
        self.term = Term()
        if marker := self._new_marker():
            term = Term(marker, may_be_first and kept is None)
            raising(self.exchange([("SET", self.own + b"term", term.encode())]))
            self.term = term
        return self.term.is_first

    def _lasts(self, term: Term) -> bool:
        return bool(term.marker) and self.in_term([], term, None)[1]

    def _new_marker(self) -> bytes:
        if self._has_info and (marker := _id_in(*raising(self.exchange([("INFO", "replication")])))):
            return marker
        if hello(self.patient).get(b"version", b"6.").startswith(b"6."):  # It saves and replicates scripts.
            self._has_scripts = False
            return b""
        (digest,) = self.exchange([("SCRIPT LOAD", f"return '{secrets.token_hex(16)}'")])
        self._has_scripts = isinstance(digest, str) and self.exchange([("SCRIPT EXISTS", digest)]) == [[True]]
        return _BY_SCRIPT + digest.encode() if self._has_scripts else b""

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
