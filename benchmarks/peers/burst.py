"""A replica that has just started restores many conversations at once. Here `work.clients` counts those."""

import contextlib
import time

import numpy as np

import kvcairn
from benchmarks.peers import own_node
from kvcairn_cli.bench import limits, nodes
from kvcairn_cli.bench.cache import BenchTarget, restore, store
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.bench.rounds import Group, Path, load_path, measure
from kvcairn_cli.bench.work import Payload, Work
from kvcairn_cli.bench.worker import BenchFailed, Client, Span


class Replica(Client):
    def __init__(self, payload: Payload, work: Work, target: BenchTarget) -> None:
        super().__init__(payload)
        self._target, self._space = target, work.shape.space(target.model)
        self._tokens = [work.new_tokens() for _ in range(work.clients)]
        self._places = [work.split(part) for part in np.split(payload.target, work.clients)]
        self._cache: kvcairn.Cache | None = None
        with target.connect(shared_memory=False) as earlier:
            for tokens, part in zip(self._tokens, np.split(payload.source, work.clients), strict=True):
                store(earlier, self._space, tokens, *work.split(part))

    def burst(self, shared_memory: bool) -> list[Span]:
        """It connects first, in the timed part, unless it is connected still."""
        started = time.monotonic()
        cache = self._cache = self._cache or self._target.connect(shared_memory)

        def resume(number: int) -> tuple[dict[str, np.ndarray], float]:
            return restore(
                cache, self._space, self._tokens[number], self._places[number][0]
            ), time.monotonic()

        self._states, ends = zip(*self.in_threads(resume, range(len(self._tokens))), strict=True)
        if cache.stats()["bytes_loaded_tcp" if shared_memory else "bytes_loaded_shm"]:
            raise BenchFailed("some bytes came another way")
        return [(started, end) for end in ends]

    def check(self) -> None:
        for (_, places), state in zip(self._places, self._states, strict=True):
            for name, place in places.items():
                place[:] = state.pop(name)
        super().check()

    def disconnect(self) -> None:
        if self._cache:
            self._cache.close()
        self._cache = None


def _paths(pool: ClientPool, work: Work, target: BenchTarget, ways: dict[str, str]) -> list[Group]:
    """For each way, with its limit: a new client, and then the same one again."""
    team = pool.add(Replica, work, target)

    def both(way: str, limit: str) -> Group:
        cold, warm = (load_path(f"{state}_{way}_load", team, limit) for state in ("cold", "warm"))
        cold.run = warm.run = lambda: team.call("burst", way == "shm")[0]
        warm.after = lambda: (team.call("check"), team.call("disconnect"))
        return [cold, warm]

    return [both(way, limit) for way, limit in ways.items()]


def memory(work: Work) -> int:
    return 8 * work.total


def run(work: Work, rounds: int) -> dict[str, Path]:
    with contextlib.ExitStack() as stack:
        pool, room = stack.enter_context(ClientPool(1, work.total)), nodes.host_bytes(work.total)
        plain, (tenant, _, tls) = own_node.plain(stack, room), own_node.secured(stack, room)
        groups = [
            limits.memcpy(pool),
            *limits.raw_streams(stack, pool),
            *limits.raw_streams(stack, pool, tls),
            *_paths(pool, work, plain, {"shm": "memcpy", "tcp": "raw_tcp"}),
            *_paths(pool, work, tenant, {"tls": "raw_tls"}),
        ]
        return measure(groups, rounds)
