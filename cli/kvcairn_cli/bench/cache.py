"""Stores and loads through kvcairn's public API, with checksums as always."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import kvcairn
from kvcairn_cli.bench.client_pool import ClientPool, Team
from kvcairn_cli.bench.rounds import Group, load_path, store_path
from kvcairn_cli.bench.work import Bytes, Payload, Work
from kvcairn_cli.bench.worker import BenchFailed, Client

TIMEOUT_SECONDS = 60  # A busy machine is to show as slow, not as a miss.
_SMALLER = "try fewer --tokens or --clients"


@dataclass(frozen=True)
class BenchTarget:
    """A cache, and the model name under which the benchmark stores in it."""

    address: str
    model: str
    access: dict[str, Any] = field(default_factory=dict)  # `credential_file` and `ca_file`.

    def connect(self, shared_memory: bool, timeout: float = TIMEOUT_SECONDS) -> kvcairn.Cache:
        return kvcairn.connect(
            self.address,
            engine="kvcairn-bench",
            timeout=timeout,
            queue_bytes=1 << 40,
            shared_memory=shared_memory,
            **self.access,
        )


def store(cache: kvcairn.Cache, space: kvcairn.Space, tokens: Any, kv: Any, state: dict[str, Bytes]) -> None:
    if (stored := cache.store(space, tokens, kv, state or None, copy=False).result()) < len(tokens):
        why = ", ".join(name.split("_", 2)[2] for name in cache.stats() if name.startswith("stores_"))
        advice = f": it is too small, so {_SMALLER}" if "too_large" in why or "no_room" in why else ""
        raise BenchFailed(f"the cache took {stored:,} of {len(tokens):,} tokens ({why}){advice}")


def restore(cache: kvcairn.Cache, space: kvcairn.Space, tokens: Any, kv: Any) -> dict[str, Bytes]:
    """Match, load and release. Returns the state, which comes in new memory."""
    with cache.match(space, tokens) as hit:
        if hit.length < len(tokens):
            advice = "" if hit.reason == "unreachable" else f": it is too small or too busy, so {_SMALLER}"
            raise BenchFailed(
                f"the cache has {hit.length:,} of {len(tokens):,} tokens left ({hit.reason}){advice}"
            )
        try:
            return hit.load(kv)[1]
        except kvcairn.LoadFailed as error:
            raise BenchFailed(str(error)) from error


class CacheClient(Client):
    """A benchmark client that stores and loads through the cache."""

    def __init__(self, payload: Payload, work: Work, target: BenchTarget, shared_memory: bool) -> None:
        super().__init__(payload)
        self._work, self._space = work, work.shape.space(target.model)
        self._cache = target.connect(shared_memory)
        self._source = work.split(payload.source)
        self._kv, self._state = work.split(payload.target)

    def renew(self) -> None:
        self._tokens = self._work.new_tokens()

    def tokens(self) -> Any:
        return self._tokens

    def follow(self, everyones: list[Any]) -> None:
        self._tokens = everyones[self.payload.number]

    def store(self) -> None:
        store(self._cache, self._space, self._tokens, *self._source)

    def load(self) -> None:
        self._loaded = restore(self._cache, self._space, self._tokens, self._kv)

    def check(self) -> None:
        for name, place in self._state.items():
            place[:] = self._loaded.pop(name)
        super().check()

    def stats(self) -> Counter[str]:
        return self._cache.stats()


def only_shared_memory(team: Team) -> bool:
    """A client falls back to TCP without a word."""
    return all(stats["bytes_loaded_shm"] and not stats["bytes_loaded_tcp"] for stats in team.call("stats"))


def cache_paths(
    pool: ClientPool, work: Work, target: BenchTarget, forget: Callable[[], object]
) -> tuple[Group, Callable[[], bool]]:
    """The cache's paths, and a call that says whether every `shm_load` so far used shared memory."""
    tcp, shm = (pool.add(CacheClient, work, target, shared_memory) for shared_memory in (False, True))
    storing = store_path("tcp_store", tcp, forget, "raw_tcp")
    storing.after = lambda: shm.call("follow", tcp.call("tokens"))
    group = [storing, load_path("tcp_load", tcp, "raw_tcp"), load_path("shm_load", shm, "memcpy")]
    return group, lambda: only_shared_memory(shm)
