"""One rank's connection to the cache. Whatever goes wrong here, the engine goes on uncached."""

import contextlib
import os
import threading
from collections.abc import Callable
from typing import Any

import kvcairn
from kvcairn_connectors.gates import PAGES, UNCACHED, Gate, as_gate, log
from kvcairn_connectors.sglang.counts import count
from kvcairn_connectors.sglang.internals import config, hooks
from kvcairn_connectors.sglang.sequences import HASH_WORDS, Pools, Sequences
from kvcairn_connectors.sglang.settings import SglangSettings, read_settings
from kvcairn_connectors.weights import name_weights

# The engine's start waits this long for its weights to be hashed. After that it serves uncached meanwhile.
_START_SECONDS = 10


class RankClient:
    """Has `sequences` once the weights are named, and for as long as no gate applies."""

    def __init__(self, given: dict[str, Any], find_pools: Callable[[], Pools]) -> None:
        self._cache: kvcairn.Cache | None = None
        self._sequences: Sequences | None = None
        self._gate: Gate | None = None
        self._lock, self._started, self._closed = threading.Lock(), threading.Event(), threading.Event()
        self._reports, self.timeout = False, 0.0
        try:
            settings = read_settings(given)
            self.timeout = settings.timeout
            config.check_running_engine(settings.checked_version)
            self._reports = config.place().is_first
            hooks.install(self.stop)  # Before anything that could fail on only some ranks.
            self._cache = kvcairn.connect(
                settings.address,
                engine="sglang",
                timeout=settings.timeout,
                shared_memory=settings.shared_memory,
            )
            arguments = self._cache, settings, find_pools()
        except Exception as error:  # noqa: BLE001
            if not self._cache:
                with contextlib.suppress(Exception):  # To tell the cache, if its address is known at all.
                    address = given.get("address") or os.environ["KVCAIRN_CACHE"]
                    self._cache = kvcairn.connect(address, engine="sglang", shared_memory=False)
            self.stop(as_gate(error))
            return
        threading.Thread(target=self._run, args=arguments, name="kvcairn-sglang", daemon=True).start()
        self._started.wait(_START_SECONDS)

    @property
    def sequences(self) -> Sequences | None:
        return None if self._gate else self._sequences

    def find(self, request: str, hashes: list[str], own: int) -> int:
        if sequences := self.sequences:
            return sequences.find(request, hashes, own)
        if self._reports:
            count("gated_requests", 1, self._gate.name if self._gate else "starting")
        return 0

    def stop(self, gate: Gate) -> None:
        """Serve uncached from now on."""
        with self._lock:
            if self._gate:
                return
            self._gate = gate
            log.warning("kvcairn falls back to the level uncached. %s", gate)
            if self._cache:
                self._cache.announce(None, UNCACHED, str(gate))

    def close(self) -> None:
        self._closed.set()
        if self._sequences:
            self._sequences.end_unused(0)
        if self._cache:
            self._cache.close()

    def _run(self, cache: kvcairn.Cache, settings: SglangSettings, pools: Pools) -> None:
        try:
            self._sequences = self._start(cache, settings, pools)
        except Exception as error:  # noqa: BLE001
            self.stop(as_gate(error))
        self._started.set()
        while self._sequences and not self._closed.wait(1):
            self._sequences.end_unused()

    def _start(self, cache: kvcairn.Cache, settings: SglangSettings, pools: Pools) -> Sequences:
        place, page_tokens = config.place(), pools.pages[0].shape[1]
        if page_tokens < HASH_WORDS:
            raise Gate("page_size", f"pages of {page_tokens} tokens are too small: use --page-size 64")
        shard = {
            "tensor_shard": "all" if pools.is_replicated else f"{place.rank} of {place.ranks}",
            "pipeline_stage": f"{place.stage} of {place.stages}",
            "order": pools.order,
        }
        model = name_weights(config.weights_source(), settings.revision)
        space = kvcairn.Space(
            model, pools.layout, page_tokens, settings=config.describe() | shard, strict=False
        )
        stores = not (pools.is_replicated and place.rank)
        sequences = Sequences(cache, space, pools, stores=stores, reports=self._reports)
        with self._lock:
            if not self._gate:
                cache.announce(space, PAGES)
                log.info(
                    "kvcairn caches %s in pages of %d tokens, at %s.", model, page_tokens, settings.address
                )
        return sequences
