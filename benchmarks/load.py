"""Client processes that hold conversations with a cache, and verify every byte that they load."""

import itertools
import multiprocessing
import time
from typing import Any, Self

import numpy as np

import kvcairn

SPACE = kvcairn.Space("load/hybrid@1", kvcairn.Layout(2, 2, 32, "float16", recurrent=True), page_tokens=16)
TIMEOUT_SECONDS = 1.0
_PAUSE_SECONDS = 0.01
_COUNTS = ("turns", "hits", "failed_loads", "wrong", "exceptions")
_LONGEST = ("longest_match", "longest_load", "longest_store_call")


def _converse(cache: kvcairn.Cache, seed: list[int], tally: dict[str, Any]) -> None:
    def timed(name: str, call: Any, *arguments: Any, **options: Any) -> Any:
        started = time.monotonic()
        try:
            return call(*arguments, **options)
        finally:
            tally[name].value = max(tally[name].value, time.monotonic() - started)

    random = np.random.default_rng(seed)
    tokens = random.integers(0, 1 << 31, 200)
    kv = random.integers(0, 1 << 16, (2, 2, 2, 200, 32), np.uint16)
    for length in range(37, 200, 37):
        with timed("longest_match", cache.match, SPACE, tokens[:length]) as hit:
            try:
                loaded, state = timed("longest_load", hit.load)
                same = loaded.tobytes() == kv[..., : hit.length, :].tobytes()
                tally["wrong"].value += not same or (
                    hit.length and state["ssm"].tolist() != [*seed, hit.length]
                )
                tally["hits"].value += 0 < hit.length == length - 37
            except kvcairn.LoadFailed:
                tally["failed_loads"].value += 1
        state, pages = {"ssm": np.array([*seed, length])}, kv[..., :length, :].view(np.float16)
        timed("longest_store_call", cache.store, SPACE, tokens[:length], pages, state, after=hit).result()
        tally["turns"].value += length > 37
        time.sleep(_PAUSE_SECONDS)


def _work(address: str, number: int, options: dict[str, Any], tally: dict[str, Any], stop: Any) -> None:
    with kvcairn.connect(address, engine=f"load-{number}", timeout=TIMEOUT_SECONDS, **options) as cache:
        for conversation in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            try:
                _converse(cache, [number, conversation], tally)
            except Exception:
                tally["exceptions"].value += 1
                raise


class Load:
    """`turns` counts the turns that continue a conversation, and `hits` those that resumed exactly."""

    def __init__(self, address: str, clients: int = 3, **options: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._stop = context.Event()
        self._tallies = [{name: context.RawValue("d") for name in _COUNTS + _LONGEST} for _ in range(clients)]
        self._processes = [
            context.Process(
                target=_work, args=[address, n, options | {"shared_memory": n % 2 == 0}, tally, self._stop]
            )
            for n, tally in enumerate(self._tallies)
        ]
        for process in self._processes:
            process.start()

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
        self._stop.set()
        for process in self._processes:
            process.join(60)
            process.kill()
        if any(self.each("wrong") + self.each("exceptions")):
            raise AssertionError(f"wrong loads {self.each('wrong')}, exceptions {self.each('exceptions')}")
