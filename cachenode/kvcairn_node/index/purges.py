"""The purge and delete rules that a node knows. It applies them to all that it admits, so nothing returns.

Each rule has an order above all that its issuer could find, and each entry has the greatest order that its
node knew when it was computed. A rule covers the matching entries with a lower order. No clock is compared.
"""

from bisect import bisect_right
from collections import Counter, deque
from collections.abc import Iterable
from itertools import product
from operator import itemgetter

from kvcairn._admin import RULES_AT_ONCE, Rule
from kvcairn._protocol import Origin, without_revision
from kvcairn_node.index.shares import SCOPE_BYTES

MAX_PURGES = 200_000
MAX_DELETES = 200_000
_FIRST_ORDER = 1  # Entries of format 1 have 0.
_RECENT = 1024

_Selector = tuple[str, str, str, str, bytes]


def _selector(rule: Rule) -> _Selector:
    return rule.kind, rule.tenant, rule.model, rule.origin, rule.key


def _rank(item: Rule | Origin) -> tuple[int, float]:
    return item.order, 0.0 if item.order else item.time


def _is_wide(rule: Rule) -> bool:
    return rule.kind != "tenant" and not (rule.origin or rule.model or rule.key)


def _selectors_of(tenant: str, model: str, names: Iterable[str]) -> Iterable[_Selector]:
    return product(["purge"], {"", tenant}, {"", model, without_revision(model)}, {"", *names}, [b""])


class Purges:
    """Any thread may read it. No call costs more for there being more rules, on average."""

    def __init__(self) -> None:
        self.serial = 0
        self.highest = _FIRST_ORDER
        self.counts: Counter[str] = Counter()  # By kind.
        self._rules: dict[_Selector, Rule] = {}
        self._log: list[tuple[int, Rule]] = []  # By serial number. Some of them have ended.
        self._tidied = 0  # The log's length after its last tidying.
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT)  # When a purge was learnt; its order.

    def __contains__(self, rule: Rule) -> bool:
        return self._rules.get(_selector(rule)) == rule

    def all(self) -> list[Rule]:
        return list(self._rules.values())

    def after(self, serial: int) -> tuple[list[Rule], int]:
        """Some of the rules that were learnt after that one, and where to go on."""
        latest, log = self.serial, self._log
        some = log[(start := bisect_right(log, serial, key=itemgetter(0))) : start + RULES_AT_ONCE]
        return [rule for _, rule in some if self._holds(rule)], some[-1][0] if some else max(serial, latest)

    def tenant(self, name: str) -> Rule | None:
        return self._rules.get(("tenant", name, "", "", b""))

    def cover(self, tenant: str, model: str, origin: Origin, key: bytes = b"") -> bool:
        """`key` is given for an object, with its scope."""
        if origin.order >= self.highest or not self._rules:
            return False
        selectors = [*_selectors_of(tenant, model, (origin.run, origin.engine, origin.pod))]
        if key:
            selectors += [("delete", tenant, "", "", own) for own in (b"", key[SCOPE_BYTES:])]
        return any(
            origin.order < rule.order or (not origin.order and origin.time <= rule.time)
            for rule in filter(None, map(self._rules.get, selectors))
        )

    def order_at(self, moment: float) -> int:
        """For what was computed then, on the monotonic clock: a purge also covers a store that was queued."""
        order = self.highest
        for learnt, later in reversed(self._recent):
            if learnt <= moment:
                return order
            order = min(order, later - 1)
        return order if len(self._recent) < _RECENT else _FIRST_ORDER

    def next_order(self, time: float) -> int:
        """The wall clock only says how far above. So two caches that never met seldom interleave."""
        return max(self.highest + 1, int(1000 * time))

    def witness(self, order: int) -> None:
        self.highest = max(self.highest, order)

    def adopt(self, rules: Iterable[Rule], now: float) -> list[Rule]:
        """Returns those that are news."""
        news = [rule for rule in rules if self._add(rule, now)]
        if self.counts["delete"] > MAX_DELETES and self._add(wide := self._in_place_of_old_deletes(), now):
            news.append(wide)
        if len(self._log) > 2 * self._tidied or any(map(_is_wide, news)):
            self._tidy()
        return news

    def _add(self, rule: Rule, now: float) -> bool:
        known = self._rules.get(_selector(rule))
        if (known and _rank(known) >= _rank(rule)) or self._is_within_another(rule):
            return False
        self._rules[_selector(rule)] = rule
        self.counts[rule.kind] += not known
        self._log.append((self.serial + 1, rule))
        self.serial += 1
        self.witness(rule.order)
        if rule.kind == "purge" and rule.order > _FIRST_ORDER:
            self._recent.append((now, rule.order))
        return True

    def _is_within_another(self, rule: Rule) -> bool:
        wider = [] if rule.kind == "tenant" else [*_selectors_of(rule.tenant, rule.model, [rule.origin])]
        if rule.key:
            wider.append(("delete", rule.tenant, "", "", b""))
        others = (self._rules.get(selector) for selector in wider if selector != _selector(rule))
        return any(_rank(other) >= _rank(rule) for other in others if other)

    def _holds(self, rule: Rule) -> bool:
        return rule in self and not self._is_within_another(rule)

    def _tidy(self) -> None:
        """A rule ends when a later one covers all that it did."""
        self._log = [(serial, rule) for serial, rule in self._log if self._holds(rule)]
        self._rules = {_selector(rule): rule for _, rule in self._log}
        self.counts, self._tidied = Counter(rule.kind for _, rule in self._log), len(self._log)

    def _in_place_of_old_deletes(self) -> Rule:
        """The tenant with the most loses the objects that are older than a quarter of them."""
        deletes = [rule for rule in self._rules.values() if rule.key]
        ((tenant, count),) = Counter(rule.tenant for rule in deletes).most_common(1)
        last = sorted((rule for rule in deletes if rule.tenant == tenant), key=_rank)[count // 4]
        return Rule(last.time, tenant, order=last.order, kind="delete")
