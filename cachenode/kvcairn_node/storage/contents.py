"""What a node holds: of each model, and of what a purge would remove."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from kvcairn.model.identity import MAX_ORDER
from kvcairn.protocol.admin_messages import Amount, ModelUsage, Previewed, Rule
from kvcairn_node.index.index import PROBE_MODEL
from kvcairn_node.index.residency import states
from kvcairn_node.index.rules.purges import Purges
from kvcairn_node.storage.storage import Storage
from kvcairn_node.tiers.shared import SharedTier


def models_in(storage: Storage) -> list[ModelUsage]:
    with storage.locked() as index:  # Only the copies are made under the lock.
        roots, sizes, state = map(np.array, (index.tree.root, index.tree.size, index.residency.state))
        spaces = dict(index.spaces)
    live = np.flatnonzero(np.isin(state, list(states.LIVE)))
    by_root, sums = np.bincount(roots[live], sizes[live]), Counter[tuple[str, str]]()
    for root, home in spaces.items():
        if root < len(by_root) and home.space.model != PROBE_MODEL:
            sums[home.tenant, home.space.model] += int(by_root[root])
    return [ModelUsage(*names, size) for names, size in sums.most_common()]


def _as_only_rule(rule: Rule) -> Purges:
    purges = Purges()
    purges.adopt([replace(rule, kind="purge", key=b"", order=MAX_ORDER)], 0.0)
    return purges


def preview_node(storage: Storage, rule: Rule) -> Previewed:
    """What a purge would remove from the node: what it covers, and all that was computed on that."""
    cover, seen = functools.lru_cache(1024)(_as_only_rule(rule).cover), set[int]()
    tiers = defaultdict[str, Amount](Amount)
    for ids in storage.id_ranges():
        with storage.locked() as index:
            tree, residency = index.tree, index.residency
            places: dict[str, Sequence[object]] = {
                "device": residency.on_device,
                "host": residency.host_runs,
                "disk": residency.disk_runs,
            }
            for first in (entry for entry in index.live(ids) if entry not in seen):
                home = index.space_of(first)
                if cover(home.tenant, home.space.model, tree.origin[first]):
                    below = [first]
                    for entry in below:
                        below += (child for child in tree.children(entry) if child not in seen)
                        for tier in (tier for tier, column in places.items() if column[entry]):
                            tiers[tier].add(tree.size[entry])
                    seen.update(below)
    return Previewed(len(seen), dict(tiers))


def preview_shared(tier: SharedTier, rule: Rule) -> Previewed:
    """What a purge would remove from the shared tier. Raises TierFailed."""
    amount, models = Amount(), set[str]()
    for entry, is_covered in tier.sifted(_as_only_rule(rule)):
        models.add(entry.header.model)
        if is_covered:
            amount.add(entry.header.size)
    return Previewed(amount.entries, {tier.name: amount}, sorted(models))
