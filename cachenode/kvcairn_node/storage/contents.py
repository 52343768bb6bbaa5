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
from kvcairn_node.tiers.redis.entries import Entry, entries_in, keys_in
from kvcairn_node.tiers.redis.link import PREFIX, RedisLink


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
    """A purge takes with it all that was computed on what it covers."""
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


def preview_redis(link: RedisLink, rule: Rule) -> Previewed:
    """Raises RedisFailed."""
    cover, entries = functools.lru_cache(1024)(_as_only_rule(rule).cover), dict[tuple[bytes, bytes], Entry]()
    for names in link.scan(PREFIX + b"h:{*}"):  # It may give a name twice.
        hashes = link.run([("HGETALL", name) for name in names])
        for name, fields in zip(names, hashes, strict=True):
            entries |= {(e.key, e.version): e for key in keys_in([name]) for e in entries_in(key, fields)}
    doomed, amount = set[tuple[str, bytes]](), Amount()
    for entry in sorted(entries.values(), key=lambda e: (e.header.length, e.header.is_checkpoint)):
        header = entry.header
        if (
            cover(header.tenant, header.model, header.origin)
            or (header.tenant, header.parent_version) in doomed
        ):
            doomed.add((header.tenant, entry.version))
            amount.add(header.size)
    return Previewed(amount.entries, {"redis": amount}, sorted({e.header.model for e in entries.values()}))
