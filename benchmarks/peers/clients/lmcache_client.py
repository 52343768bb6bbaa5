"""An engine's side of LMCache's server, through the transfer contexts that its connector and bench use."""

import os
import secrets
import time
from typing import Any

import numpy as np

from kvcairn_cli.bench.work import Bytes, Payload, Work
from kvcairn_cli.bench.worker import BenchFailed, Client

CHUNK = 256  # The server's default.
BLOCK = 128  # Large blocks, in order, make for the fewest and longest copies.
SECONDS = 120


def whole_chunks(work: Work) -> int:
    """It keeps only whole chunks. A state goes as so many more tokens, and it is credited what it moves."""
    return work.size // work.shape.token_bytes // CHUNK * CHUNK


class LmCache(Client):
    """It wants tensors of its own, which it may move to shared memory. They are filled and read untimed."""

    def __init__(self, payload: Payload, work: Work, url: str, mode: str) -> None:
        import torch
        from lmcache.utils import EngineType
        from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
        from lmcache.v1.multiprocess.group_view import EngineGroupInfo
        from lmcache.v1.multiprocess.transfer_context import create_transfer_context
        from lmcache.v1.multiprocess.transport.factory import RequestClientFactory

        super().__init__(payload)
        shape, self._length = work.shape, whole_chunks(work)
        self.size, self._key_for = self._length * shape.token_bytes, IPCCacheServerKey.from_token_ids
        self._blocks = [list(range(self._length // BLOCK))]
        # On a CPU it copies with torch's indexing. With K and V first, tokens before heads, it copies least.
        form = (2, self._length // BLOCK, BLOCK, shape.kv_heads, shape.head_size)
        self._layers = {f"layer.{n}": torch.zeros(form, dtype=torch.float16) for n in range(shape.layers)}
        self._server = RequestClientFactory.create(url)
        self._context = create_transfer_context(
            self._layers, instance_id=secrets.randbits(31), req_client=self._server, mode=mode
        )
        self._context.register(
            self._layers,
            mode,
            1,
            CHUNK // BLOCK,
            SECONDS,
            layout_hints={"kv_layout": "NHD"},
            engine_group_infos=[
                EngineGroupInfo(
                    engine_group_id=0, layer_indices=tuple(range(shape.layers)), tokens_per_block=BLOCK
                )
            ],
            engine_type=EngineType.VLLM,
        )
        self._model = mode

    def _beside(self, memory: Bytes) -> list[tuple[Bytes, Bytes]]:
        """Each layer's bytes, and their place in `memory`."""
        layers = [tensor.numpy().reshape(-1).view(np.uint8) for tensor in self._layers.values()]
        return list(zip(layers, np.split(memory[: self.size], len(layers)), strict=True))

    def forget(self) -> None:
        self._server.clear(True).result(SECONDS)

    def renew(self) -> None:
        self._tokens = np.random.default_rng().integers(0, 1 << 17, self._length).tolist()
        for layer, place in self._beside(self.payload.source):
            layer[:] = place

    def wipe(self) -> None:
        time.sleep(0.05)  # Its server answers a store at once, and publishes it from a poll every 5 ms.
        for tensor in self._layers.values():
            tensor.zero_()

    def check(self) -> None:
        for layer, place in self._beside(self.payload.target):
            place[:] = layer
        super().check()

    def store(self) -> None:
        request = secrets.token_hex(8)
        self._move(self._context.submit_store, request)
        self._server.end_session(request)

    def load(self) -> None:
        request = secrets.token_hex(8)
        self._server.lookup(self._key(request, None), 1).result(SECONDS)
        # Its own bench sleeps 50 ms between polls, which would be most of a short load.
        while (chunks := self._server.query_prefetch_status(request).result(SECONDS)) is None:
            os.sched_yield()
        if chunks * CHUNK != self._length:
            raise BenchFailed(f"LMCache has {chunks * CHUNK} of {self._length} tokens")
        self._move(self._context.submit_retrieve, request)
        self._server.end_session(request)  # An engine does not wait for this either.

    def pid(self) -> int:
        return os.getpid()

    def _key(self, request: str, worker: int | None) -> Any:
        return self._key_for(
            model_name=self._model,
            world_size=1,
            num_kv_readers=1,
            worker_id=worker,
            token_ids=self._tokens,
            start=0,
            end=self._length,
            request_id=request,
        )

    def _move(self, submit: Any, request: str) -> None:
        event = self._context.create_recorded_event()
        moving = submit(request, self._key(request, 0), self._layers, self._blocks, event, CHUNK // BLOCK)
        if not moving.result(SECONDS):
            raise BenchFailed("LMCache's transfer failed")
