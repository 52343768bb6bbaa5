"""Client processes that hold conversations with a cache, and verify every byte that they load."""

import itertools
import logging
import multiprocessing
import time
from typing import Any, Self

import numpy as np

import kvcairn

SPACE = kvcairn.Space("load/hybrid@1", kvcairn.Layout(2, 2, 32, "float16", recurrent=True), page_tokens=16)
TIMEOUT_SECONDS = 1.0
_PAUSE_SECONDS = 0.01
_COUNTS = ("turns", "hits", "failed_loads", "wrong", "exceptions")
_LONGEST = tuple(f"longest_{call}" for call in ("match", "load", "store_call", "store", "close"))
_TURN_TOKENS, _LONG_TURN_TOKENS, _TURNS = 37, 1237, 5
MOST_TOKENS = _TURNS * _LONG_TURN_TOKENS
Array = np.ndarray[Any, Any]


class Arrays:
    """A client that stores and loads whole arrays."""

    space = SPACE

    def __init__(self, cache: kvcairn.Cache, tally: dict[str, Any]) -> None:
        self._cache, self._tally = cache, tally

    def converse(self, seed: list[int], step: int) -> None:
        """The first number of `seed` changes the bytes, but not the tokens."""
        tally = self._tally
        tokens = np.random.default_rng(seed[1:]).integers(0, 1 << 31, _TURNS * step)
        kv = np.random.default_rng(seed).integers(0, 1 << 16, (2, 2, 2, len(tokens), 32), np.uint16)
        for length in range(step, len(tokens) + 1, step):
            hit = self._timed("match", self._cache.match, self.space, tokens[:length])
            try:
                tally["wrong"].value += not self._loads_right(hit, kv[..., : hit.length, :], seed)
                tally["hits"].value += 0 < length - step <= hit.length
            except kvcairn.LoadFailed:
                tally["failed_loads"].value += 1
            tally["turns"].value += length > step
            self._timed("close", hit.close)
            self._store(hit, tokens[:length], kv[..., :length, :], seed)
            time.sleep(_PAUSE_SECONDS)

    def _loads_right(self, hit: kvcairn.Hit, kv: Array, seed: list[int]) -> bool:
        loaded, state = self._timed("load", hit.load)
        same = loaded.tobytes() == kv.tobytes()
        return bool(same and (not hit.length or state["ssm"].tolist() == [*seed, hit.length]))

    def _store(self, hit: kvcairn.Hit, tokens: Array, kv: Array, seed: list[int]) -> None:
        state, pages = {"ssm": np.array([*seed, len(tokens)])}, kv.view(np.float16)
        stored = self._timed("store_call", self._cache.store, self.space, tokens, pages, state, after=hit)
        self._timed("store", stored.result)

    def _timed(self, name: str, call: Any, *arguments: Any, **options: Any) -> Any:
        started, longest = time.monotonic(), self._tally[f"longest_{name}"]
        try:
            return call(*arguments, **options)
        finally:
            longest.value = max(longest.value, time.monotonic() - started)


def _work(
    address: str,
    kind: type[Arrays],
    seed: list[int],
    varied: bool,
    options: dict[str, Any],
    tally: dict[str, Any],
    stop: Any,
) -> None:
    logging.getLogger("kvcairn").setLevel(logging.ERROR)  # Outages are expected.
    chance = np.random.default_rng()
    try:
        with kvcairn.connect(address, timeout=TIMEOUT_SECONDS, **options) as cache:
            client = kind(cache, tally)
            for newest in itertools.takewhile(lambda _: not stop.value, itertools.count()):
                back = int(chance.exponential(100)) if varied and chance.random() < 0.3 else 0
                conversation = max(0, newest - back)
                step = _LONG_TURN_TOKENS if varied and conversation % 10 == 9 else _TURN_TOKENS
                client.converse([*seed, int(varied), conversation], step)
    except Exception:
        tally["exceptions"].value += 1
        raise


class Load:
    """`turns` counts the turns that continue a conversation, and `hits` those that resumed exactly.

    With `varied`, some conversations are long, and old ones come again, from wherever they are by then.
    Loads of another `seed` have other bytes for the same tokens, which shows a leak between tenants.
    """

    def __init__(
        self,
        address: str,
        clients: int = 3,
        varied: bool = False,
        kind: type[Arrays] = Arrays,
        seed: int = 0,
        **options: Any,
    ) -> None:
        def own(number: int) -> dict[str, Any]:
            return options | {"engine": f"load-{number}", "shared_memory": number % 2 == 0}

        context = multiprocessing.get_context("spawn")
        self._stop = context.RawValue("b")  # An event's lock could die with a client.
        self._tallies = [{name: context.RawValue("d") for name in _COUNTS + _LONGEST} for _ in range(clients)]
        self._processes = [
            context.Process(
                target=_work,
                args=[address, kind, [seed, n], varied, own(n), tally, self._stop],
            )
            for n, tally in enumerate(self._tallies)
        ]
        for process in self._processes:
            process.start()
        self.pids = [process.pid for process in self._processes]

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def each(self, name: str) -> list[float]:
        return [tally[name].value for tally in self._tallies]

    def take_longest(self) -> dict[str, float]:
        longest = {name: max(self.each(name)) for name in _LONGEST}
        for tally, name in itertools.product(self._tallies, _LONGEST):
            tally[name].value = 0
        return longest

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.value = True
        for process in self._processes:
            process.join(60)
            process.kill()
        if any(self.each("wrong") + self.each("exceptions")):
            raise AssertionError(f"wrong loads {self.each('wrong')}, exceptions {self.each('exceptions')}")
