"""The soak's client processes, which are never killed."""

import time
from collections import Counter

import numpy as np

import kvcairn
from benchmarks.rig.load import MOST_TOKENS, Arrays, Load
from tests.system.soak.servers import CREDENTIALS

LAYERS, RANKS, HEAD_SIZE, BLOCK = 2, 2, 32, 16
SPACE = kvcairn.Space("soak/ranks@1", kvcairn.Layout(LAYERS, RANKS, HEAD_SIZE, "float16"), BLOCK, strict=True)


def register(cache, rank, tokens):
    """A rank's buffers for its one head, their blocks, and their memory as [layers, 2, tokens, head]."""
    blocks = -(-tokens // BLOCK)
    memory = np.full((LAYERS, 2, blocks, BLOCK, 1, HEAD_SIZE), 1, np.float16)
    layers = [kvcairn.Buffer(layer, "split-kv-first", BLOCK) for layer in memory]
    buffers = cache.register(SPACE, layers, rank=rank, ranks=RANKS)
    return buffers, range(blocks), memory.view(np.uint16).reshape(LAYERS, 2, -1, HEAD_SIZE)


class Ranks(Arrays):
    """A coordinator, whose two ranks store and load a head each."""

    space = SPACE

    def __init__(self, cache, tally):
        super().__init__(cache, tally)
        self._ranks = [register(cache, rank, MOST_TOKENS) for rank in range(RANKS)]
        self._loaded = None

    def _loads_right(self, hit, kv, seed):
        self._loaded = None
        if not hit.ticket:
            return not hit.length
        heads = [memory[:, :, : hit.length] for _, _, memory in self._ranks]
        for head in heads:
            head[:] = 0  # The last store has left the right bytes there.
        self._timed("load", self._load, hit.ticket)
        self._loaded = hit
        return all(np.array_equal(head, kv[:, :, rank]) for rank, head in enumerate(heads))

    def _load(self, ticket):
        failures = []
        for transfer in [buffers.load(ticket, blocks) for buffers, blocks, _ in self._ranks]:
            try:
                transfer.wait()
            except kvcairn.LoadFailed as failure:  # The other rank may still be writing to its blocks.
                failures.append(failure)
        if failures:
            raise failures[0]

    def _store(self, hit, tokens, kv, seed):
        for rank, (_, _, memory) in enumerate(self._ranks):
            memory[:, :, : len(tokens)] = kv[:, :, rank]
        write = self._timed("store_call", self._cache.prepare, SPACE, tokens, after=self._loaded)
        self._timed("store", self._send, write)

    def _send(self, write):
        if ticket := write.ticket.result():
            for transfer in [buffers.store(ticket, blocks) for buffers, blocks, _ in self._ranks]:
                transfer.wait()
        write.stored.result()


def tenancies(servers):
    """By name, the options of a `Load` for each tenant, and for the node that shares its memory."""
    return {
        name: {"address": servers.address, "seed": seed, "credential": credential}
        for seed, (name, credential) in enumerate(CREDENTIALS.items(), 1)
    } | {"sharing": {"address": servers.sharing.address}}


class Clients:
    """In groups, by tenant and kind, so that the hits of the others cannot hide one that is starved."""

    def __init__(self, stack, servers):
        self._groups = {}
        for name, options in tenancies(servers).items():
            for kind, count in {Arrays: 2 if name in CREDENTIALS else 1, Ranks: 1}.items():
                load = stack.enter_context(Load(clients=count, varied=True, kind=kind, **options))
                self._groups[f"{name} {kind.__name__.lower()}"] = load
        self.pids = {
            f"{name} {n}": pid for name, load in self._groups.items() for n, pid in enumerate(load.pids)
        }

    def total(self, count):
        return sum(sum(load.each(count)) for load in self._groups.values())

    def take_longest(self):
        longest = Counter()
        for load in self._groups.values():
            longest |= Counter(load.take_longest())
        return longest

    def watch(self, seconds):
        """Each group's hits and turns in that time."""
        before = self._counts()
        time.sleep(seconds)
        return self._counts() - before

    def _counts(self):
        groups = self._groups.items()
        return Counter({(name, c): sum(load.each(c)) for name, load in groups for c in ("hits", "turns")})

    def hit_rate(self, counts):
        """Of the worst group."""
        return min(counts[name, "hits"] / max(1, counts[name, "turns"]) for name in self._groups)
