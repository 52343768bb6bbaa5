"""The purge and delete rules that a node knows. It applies them to all that it admits, so nothing returns.

Each rule has an order above all that its issuer could find, and each entry has the greatest order that its
node knew when it was computed. A rule covers the matching entries with a lower order. No clock is compared.
"""

from bisect import bisect_right
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import product
from operator import attrgetter

from kvcairn.model.identity import MAX_ORDER, Origin, without_revision
from kvcairn.protocol.admin_messages import RULES_AT_ONCE, Rule
from kvcairn_node.index.quotas.shares import SCOPE_BYTES
from kvcairn_node.index.rules.retention import Retention

MAX_PURGES = 200_000
_FIRST_ORDER = 1  # Entries of format 1 have 0.
_RECENT = 1024
REMOVING = ("purge", "delete")

_Selector = tuple[str, str, str, str, bytes]


def _selector(rule: Rule) -> _Selector:
    return rule.kind, rule.tenant, rule.model, rule.origin, rule.key


def _rank(rule: Rule) -> tuple[int, float]:
    return rule.order, 0.0 if rule.order else rule.time


def _is_wide(rule: Rule) -> bool:
    return rule.kind in REMOVING and not (rule.origin or rule.model or rule.key)


def _selectors_of(tenant: str, model: str, names: Iterable[str]) -> Iterable[_Selector]:
    return product(["purge"], {"", tenant}, {"", model, without_revision(model)}, {"", *names}, [b""])


@dataclass(slots=True)
class _LoggedRule:
    """A rule, with the serial number under which the node learnt it."""

    serial: int
    rule: Rule | None  # None once it has ended.


class Purges:
    """A node's rules. Any thread may read it. No call costs more for there being more rules, on average."""

    def __init__(self, retention: Retention | None = None) -> None:
        self.retention = retention or Retention()
        self.serial = 0
        self.highest = _FIRST_ORDER
        self.counts: Counter[str] = Counter()  # By kind.
        self._rules: dict[_Selector, Rule] = {}
        self._log: list[_LoggedRule] = []
        self._items: defaultdict[str, dict[Rule, _LoggedRule]] = defaultdict(dict)  # By tenant.
        self._doubted: list[Rule] = []  # Those that a wide rule may have ended.
        self._recent: deque[tuple[float, int]] = deque(maxlen=_RECENT)  # When a purge was learnt; its order.

    def __contains__(self, rule: Rule) -> bool:
        return self._rules.get(_selector(rule)) == rule

    def all(self) -> list[Rule]:
        return list(self._rules.values())

    def after(self, serial: int) -> tuple[list[Rule], int]:
        """Some of the rules that were learnt after that one, and where to go on."""
        latest, log = self.serial, self._log
        some = log[(start := bisect_right(log, serial, key=attrgetter("serial"))) : start + RULES_AT_ONCE]
        rules = [rule for item in some if (rule := item.rule) and not self._is_within_another(rule)]
        return rules, some[-1].serial if some else max(serial, latest)

    def latest(self, kind: str, tenant: str) -> Rule | None:
        """The rule of this kind that selects the whole tenant, if there is one."""
        return self._rules.get((kind, tenant, "", "", b""))

    def cover(self, tenant: str, model: str, origin: Origin, key: bytes = b"") -> bool:
        """Whether it is purged, deleted or expired. `key` is given for an object, with its scope."""
        if self.retention.is_over(tenant, origin):
            return True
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
        """The order of what was computed at that monotonic time.

        So a purge also covers a store that was queued.
        """
        order = self.highest
        for learnt, later in reversed(self._recent):
            if learnt <= moment:
                return order
            order = min(order, later - 1)
        return order if len(self._recent) < _RECENT else _FIRST_ORDER

    def next_order(self, time: float) -> int:
        """The order for a new rule, above all that are known.

        The wall clock only says how far above, so that two caches that never met seldom interleave.
        """
        return max(self.highest + 1, int(1000 * time))

    def observe(self, order: int) -> None:
        self.highest = max(self.highest, order)

    def adopt(self, rules: Iterable[Rule], now: float) -> list[Rule]:
        """Add these rules, and return those that were new."""
        return [rule for rule in rules if self._add(rule, now)]

    def is_news(self, rule: Rule) -> bool:
        known = self._rules.get(_selector(rule))
        return not ((known and _rank(known) >= _rank(rule)) or self._is_within_another(rule))

    def _add(self, rule: Rule, now: float) -> bool:
        if not self.is_news(rule):
            return False
        known, self._rules[_selector(rule)] = self._rules.get(_selector(rule)), rule
        if known:
            self._end(known)
        if _is_wide(rule):
            for items in [self._items[rule.tenant]] if rule.tenant else self._items.values():
                self._doubted += items
        self._items[rule.tenant][rule] = item = _LoggedRule(self.serial + 1, rule)
        self._log.append(item)
        self.counts[rule.kind] += 1
        self.serial += 1
        self.observe(rule.order)
        if rule.kind == "purge" and rule.order > _FIRST_ORDER:
            self._recent.append((now, rule.order))
        return True

    def _end(self, rule: Rule) -> None:
        self._items[rule.tenant].pop(rule).rule = None
        self.counts[rule.kind] -= 1
        if len(self._log) > 2 * len(self._rules):
            self._log = [item for item in self._log if item.rule]

    def tidy(self, most: int) -> bool:
        """End some of the rules of which a later one covers all. Returns whether more are in doubt."""
        for _ in range(min(most, len(self._doubted))):
            if (rule := self._doubted.pop()) in self and self._is_within_another(rule):
                del self._rules[_selector(rule)]
                self._end(rule)
        return bool(self._doubted)

    def _is_within_another(self, rule: Rule) -> bool:
        wider = [] if rule.kind not in REMOVING else [*_selectors_of(rule.tenant, rule.model, [rule.origin])]
        if rule.key:
            wider.append(("delete", rule.tenant, "", "", b""))
        others = (self._rules.get(selector) for selector in wider if selector != _selector(rule))
        return any(_rank(other) >= _rank(rule) for other in others if other)

    def in_place_of_old_deletes(self) -> Rule:
        """One rule to replace the oldest quarter of the deletes of the tenant with the most.

        It is too slow to call under the lock.
        """
        deletes = max(map(self._deletes_of, list(self._items)), key=len)
        last = sorted(deletes, key=attrgetter("order"))[len(deletes) // 4]
        checksum = self.checksum_of_deletes(last.tenant, last.order)
        return Rule(last.time, last.tenant, order=last.order, kind="delete", replaces=checksum)

    def checksum_of_deletes(self, tenant: str, order: int) -> int:
        """A checksum of a tenant's deletes up to that order.

        It is the same on all nodes that have missed none, and too slow to call under the lock.
        """
        before = self.latest("delete", tenant) or Rule(0)
        own = (rule for rule in self._deletes_of(tenant) if before.order < rule.order <= order)
        return (before.replaces + sum(int.from_bytes(rule.key) ^ rule.order for rule in own)) % MAX_ORDER

    def _deletes_of(self, tenant: str) -> list[Rule]:
        return [rule for rule in list(self._items.get(tenant, ())) if rule.key]
