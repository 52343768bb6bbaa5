"""Asking cache nodes, as their administrator."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

from kvcairn.interfaces.admin import rules_on
from kvcairn.protocol import admin_messages
from kvcairn.protocol import messages as wire
from kvcairn.protocol.channel import M
from kvcairn.protocol.dialer import Connection, Dialer, trusting
from kvcairn.protocol.peer_messages import Hold
from kvcairn.util.address import DEFAULT_PORT, Address
from kvcairn_operator.builders.certificates import Files
from kvcairn_operator.decisions.members import Member
from kvcairn_operator.resources.names import Key

_SECONDS = 3.0
_PURGE_SECONDS = 30.0
_AT_ONCE = 16


class Calls:
    """The operator's requests to one cache's nodes."""

    def __init__(self, key: Key, files: Files) -> None:
        self._key = key
        self._credential = files["admin"]
        self._context = trusting(files["trusted.crt"])

    def _connect(self, member: Member) -> Connection:
        dialer = Dialer("kvcairn-operator", lambda: self._credential, lambda: self._context)
        return Connection.open(
            Address(member.pod["status"]["podIP"], DEFAULT_PORT), self._key.host, dialer, _SECONDS
        )

    def _ask(self, member: Member, request: wire.Message, expected: type[M]) -> M:
        with (connection := self._connect(member)).socket:
            return connection.ask(request, expected)

    def rules(self, member: Member, after: int) -> tuple[list[admin_messages.Rule], int]:
        """The rules that a node has learnt after that serial number, without single deletes."""
        with (connection := self._connect(member)).socket:
            return rules_on(connection, _SECONDS, after, purges_only=True)

    def keep(self, member: Member, rules: list[admin_messages.Rule], serial: int | None) -> None:
        with (connection := self._connect(member)).socket:
            for first in range(0, len(rules), admin_messages.RULES_AT_ONCE):
                connection.allow(_PURGE_SECONDS)
                connection.ask(
                    admin_messages.Keep(tuple(rules[first : first + admin_messages.RULES_AT_ONCE])), wire.Done
                )
            connection.ask(admin_messages.Keep(serial=serial), wire.Done)

    def inspect(self, members: list[Member]) -> None:
        def one(member: Member) -> None:
            try:
                member.state = self._ask(member, admin_messages.Inspect(), admin_messages.NodeState)
            except OSError as error:
                member.error = str(error)

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(one, [member for member in members if member.answers_probes]))

    def hand_over(self, member: Member) -> None:
        with contextlib.suppress(OSError):  # It is asked again for as long as it says that it is serving.
            self._ask(member, admin_messages.Drain("hand-over"), admin_messages.Progress)

    def hold(self, requests: list[tuple[Member, Hold]]) -> None:
        def one(request: tuple[Member, Hold]) -> None:
            with contextlib.suppress(OSError):  # Each pass says it again.
                self._ask(*request, wire.Done)

        with ThreadPoolExecutor(_AT_ONCE) as threads:
            list(threads.map(one, requests))

    def take_writes_again(self, member: Member) -> bool:
        try:
            self._ask(member, admin_messages.Drain("cancel"), admin_messages.Progress)
        except OSError:
            return False
        return True
