"""A tenant that leaves the tenants file, and what becomes of its data when its name comes back.

Leaving removes nothing, since it may be a mistake. With one of its old credentials the name is the same
tenant, and with none it is another, who starts empty. What is known of a name is shared as a rule is.
"""

import logging
import time

from kvcairn._admin import Rule
from kvcairn_node.index.purges import Purges
from kvcairn_node.storage.purging import Purging
from kvcairn_node.tenants import Roster

log = logging.getLogger("kvcairn.node")


class Departures:
    def __init__(self, purges: Purges, purging: Purging) -> None:
        self._purges, self._purging = purges, purging
        self._listed: dict[str, tuple[int, ...]] | None = None  # By the last roster.

    def follow(self, roster: Roster) -> None:
        """Before anyone is let in by this roster, and again for departures that other nodes have seen."""
        now, rules = time.time(), []
        order = self._purges.next_order(now)
        if self._listed is None:
            listed = [rule for rule in self._purges.all() if rule.kind == "tenant" and not rule.departed]
            self._listed = {rule.tenant: rule.credentials for rule in listed}
        for name in self._listed.keys() - roster.checksums.keys():
            if (known := self._purges.tenant(name)) and not known.departed:
                rules.append(
                    Rule(now, name, order=order, kind="tenant", credentials=known.credentials, departed=True)
                )
        for name, credentials in roster.checksums.items():
            known = self._purges.tenant(name)
            is_another = known and known.departed and set(credentials).isdisjoint(known.credentials)
            if credentials and known and is_another:
                log.info("tenant %s is back with other credentials, so it starts empty", name)
                rules.append(Rule(known.time, name, order=known.order))  # The same on every node.
            # A departure that this node has yet to see in its own file must stand.
            if credentials and (is_another or credentials != self._listed.get(name)):
                rules.append(Rule(now, name, order=order, kind="tenant", credentials=credentials))
        self._listed = roster.checksums
        self._purging.drop(rules)
