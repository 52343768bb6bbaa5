"""A tenant that leaves the tenants file, and what becomes of its data when its name comes back.

Leaving removes nothing, since it may be a mistake. With one of its old credentials the name is the same
tenant, and with none it is another, who starts empty. What is known of a name is shared as a rule is.
"""

import logging
import threading
import time
from collections.abc import Iterable
from typing import Literal

from kvcairn.protocol.admin_messages import Rule
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.storage.purging import Purging

log = logging.getLogger("kvcairn.node")

Credentials = tuple[int, ...]
_UNKNOWN = (0,)


class Departures:
    """Follows which tenants leave the tenants file and come back."""

    def __init__(self, purges: Purges, purging: Purging) -> None:
        self._purges, self._purging = purges, purging
        self._listed: dict[str, Credentials] = {}
        self._since: dict[str, int] = {}  # The order at which each came into this node's file.
        self._lock = threading.RLock()
        purging.on_departure = self._settle

    def start(self, listed: dict[str, Credentials], with_data: Iterable[str]) -> None:
        """Record the tenants that have left while the node was off, and then `follow`."""
        known = {rule.tenant: rule.credentials for rule in self._purges.all() if rule.kind == "tenant"}
        rules = [
            self._rule("departure", name, own)
            for name, own in (dict.fromkeys(with_data, _UNKNOWN) | known).items()
            if name not in listed and set(own).isdisjoint(self._left_with(name))
        ]
        self._purging.drop(rules)
        self.follow(listed)

    def follow(self, listed: dict[str, Credentials]) -> None:
        """Record how a new tenants file differs from the last. Call it before that lets anyone in."""
        with self._lock:
            rules = []
            listed = {name: own or self._listed.get(name, ()) for name, own in listed.items()}
            for name, own in self._listed.items():
                # Each node says so itself: it took the tenant's stores until now, whatever the others did.
                has_left = set(own) & set(self._left_with(name))
                if name not in listed or (has_left and set(own).isdisjoint(listed[name])):
                    rules.append(self._rule("departure", name, own or _UNKNOWN))
                    del self._since[name]
            for name, own in listed.items():
                self._since.setdefault(name, self._purges.next_order(time.time()))
                if own and own != (self._purges.latest("tenant", name) or Rule(0)).credentials:
                    rules.append(self._rule("tenant", name, own))
            self._listed = listed
            self._purging.drop(rules)
            self._settle()

    def _settle(self) -> None:
        """Decide for each name that has left and is back whether it keeps its data."""
        with self._lock:
            for name, own in self._listed.items():
                left = self._purges.latest("departure", name)
                if not (own and left and left.credentials):
                    continue
                if set(own).isdisjoint(left.credentials):
                    if self._purges.is_news(purge := Rule(left.time, name, order=left.order)):
                        log.info("tenant %s is back with other credentials, so it starts empty", name)
                        self._purging.drop([purge])
                elif left.order < self._since[name]:  # Else this node has yet to see it leave.
                    self._purging.drop([self._rule("departure", name, ())])

    def _left_with(self, name: str) -> Credentials:
        return (self._purges.latest("departure", name) or Rule(0)).credentials

    def _rule(self, kind: Literal["tenant", "departure"], name: str, credentials: Credentials) -> Rule:
        now = time.time()
        return Rule(now, name, order=self._purges.next_order(now), kind=kind, credentials=credentials)
