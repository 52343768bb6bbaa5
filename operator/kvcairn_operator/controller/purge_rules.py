"""Keeping a cache's purge rules in the API server, where they outlast every node and Redis.

They lie in Secrets that never change and are named by their content, so two operators cannot undo each other.
One more lists those, since the operator may not.
"""

import base64
import contextlib
import hashlib
import time
import zlib
from collections.abc import Iterable

import msgspec

from kvcairn.protocol.admin_messages import Rule
from kvcairn_operator.builders.cache import DesiredCache
from kvcairn_operator.builders.secrets import encoded, files_of
from kvcairn_operator.controller.calls import Calls
from kvcairn_operator.decisions.members import Member
from kvcairn_operator.kube.api import Api, ApiError
from kvcairn_operator.resources.models import Object

_COMPONENT = "purges"
_RULES_IN_A_SECRET = 1024  # At their longest, they stay below its limit of 1 MiB.
_SPARE_SECRETS = 32


def _rules_in(secret: Object) -> list[Rule]:
    with contextlib.suppress(KeyError, ValueError, zlib.error, msgspec.DecodeError):
        packed = base64.b64decode(secret["data"]["rules.json.gz"])
        return msgspec.json.decode(zlib.decompress(packed, wbits=31), type=list[Rule])
    return []


class PurgeRuleStore:
    """One cache's purge rules in the API server.

    What it remembers only saves reading: a pass with nothing new asks nobody.
    """

    def __init__(self, api: Api, uid: str) -> None:
        self.uid = uid
        self.purged: set[str] = set()  # Deleted tenants whose purge the last pass has finished.
        self._api = api
        self._stored: set[Rule] = set()
        self._secrets: dict[str, Object] = {}  # By name, without their data.
        self._list: Object | None = None

    def keep(self, cache: DesiredCache, calls: Calls, members: list[Member], leaving: list[str]) -> None:
        states = [(member, member.state) for member in members if member.state]
        news = self._purges_of(members, leaving)
        behind = [(m, s.rules) for m, s in states if news or s.rules.kept != s.rules.serial]
        if behind and (not self._secrets or any(rules.kept is None for _, rules in behind)):
            self._read(cache)
        self._store(cache, news)
        told = 0
        for member, state in behind:
            with contextlib.suppress(OSError):  # It is still behind at the next pass.
                theirs, serial = calls.rules(member, state.kept or 0)
                self._store(cache, theirs)
                calls.keep(member, list(self._stored) if state.kept is None else news, serial)
                if len(self._secrets) > 2 * (state.purges // _RULES_IN_A_SECRET) + _SPARE_SECRETS:
                    self._merge(cache, calls, member)
                told += 1
        self.purged = {rule.tenant for rule in news if told == len(behind)}

    def _purges_of(self, members: list[Member], leaving: list[str]) -> list[Rule]:
        """Purges for the tenants that have left, once no node takes their stores."""
        states = [member.state for member in members if member.state]
        if not states or any(member.answers_probes and not member.state for member in members):
            return []
        order = max(state.rules.next_order for state in states)
        gone = [name for name in leaving if not any(name in state.tenant_names for state in states)]
        return [Rule(time.time(), name, order=order) for name in gone]

    def _read(self, cache: DesiredCache) -> None:
        self._list = self._api.get("Secret", cache.key.namespace, f"{cache.key.name}-purges")
        names = files_of(self._list).get("secrets", "").split()
        secrets = [found for name in names if (found := self._api.get("Secret", cache.key.namespace, name))]
        self._stored = {rule for secret in secrets for rule in _rules_in(secret)}
        self._secrets = {secret["metadata"]["name"]: secret | {"data": {}} for secret in secrets}

    def _store(self, cache: DesiredCache, rules: Iterable[Rule]) -> None:
        missing = [rule for rule in rules if rule not in self._stored]
        for first in range(0, len(missing), _RULES_IN_A_SECRET):
            some = missing[first : first + _RULES_IN_A_SECRET]
            packed = zlib.compress(msgspec.json.encode(some), wbits=31)
            name = f"{cache.key.name}-purges.{hashlib.sha256(packed).hexdigest()[:16]}"
            data = {"rules.json.gz": base64.b64encode(packed).decode()}
            try:
                secret = self._api.create(cache.child("Secret", name, _COMPONENT, data=data, immutable=True))
            except ApiError as error:
                if error.code != 409 or not (found := self._api.get("Secret", cache.key.namespace, name)):
                    raise
                secret = found
            self._secrets[name] = secret | {"data": {}}
        if missing:
            self._write_list(cache)
            self._stored.update(missing)

    def _write_list(self, cache: DesiredCache) -> None:
        data = encoded({"secrets": "\n".join(sorted(self._secrets))})
        wanted = cache.child("Secret", f"{cache.key.name}-purges", _COMPONENT, data=data)
        try:
            self._list = self._list or self._api.create(wanted)
            self._list = self._api.apply(wanted, self._list, only_if_unchanged=True)
        except ApiError:
            self._secrets = {}  # So the next pass reads them again.
            raise

    def _merge(self, cache: DesiredCache, calls: Calls, member: Member) -> None:
        """Store the rules afresh. A node that has been given all the rules knows which of them have ended."""
        self._read(cache)
        calls.keep(member, list(self._stored), None)
        live, _ = calls.rules(member, 0)
        old, self._secrets, self._stored = self._secrets, {}, set()
        self._store(cache, live)
        for name in old.keys() - self._secrets.keys():
            self._api.delete(old[name])
