"""The purge rules that a node knows. It applies them to whatever it admits, so nothing purged returns."""

from collections.abc import Iterable

import msgspec

from kvcairn import _digests
from kvcairn._admin import Rule
from kvcairn._protocol import Origin


class Purges:
    """Any thread may read it."""

    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.digest = b""
        self._latest = float("-inf")

    def adopt(self, rules: Iterable[Rule]) -> list[Rule]:
        """Returns those that are news. A later rule replaces an earlier one with the same selector."""
        by_selector = {
            (r.tenant, r.model, r.origin): r for r in sorted([*self.rules, *rules], key=lambda r: r.time)
        }
        news = [rule for rule in by_selector.values() if rule not in self.rules]
        if news:
            self.rules = [by_selector[selector] for selector in sorted(by_selector)]
            self._latest = max(rule.time for rule in self.rules)
            self.digest = _digests.digest(msgspec.msgpack.encode(self.rules))
        return news

    def cover(self, tenant: str, model: str, origin: Origin) -> bool:
        return origin.time <= self._latest and any(rule.covers(tenant, model, origin) for rule in self.rules)
