"""What is moved: real models' shapes, and each client's bytes."""

import mmap
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

import kvcairn

Bytes = NDArray[np.uint8]
_STEP = 1 << 20


@dataclass(frozen=True)
class Shape:
    """The shape of a model's KV."""

    name: str
    layers: int
    kv_heads: int
    head_size: int
    state_bytes: int = 0

    @property
    def token_bytes(self) -> int:
        return self.layers * 2 * self.kv_heads * self.head_size * 2

    def space(self, model: str) -> kvcairn.Space:
        recurrent = bool(self.state_bytes)
        layout = kvcairn.Layout(self.layers, self.kv_heads, self.head_size, "float16", recurrent=recurrent)
        return kvcairn.Space(model, layout)


SHAPES = {
    "llama": Shape("Llama-3-8B", 32, 8, 128),
    "qwen": Shape("Qwen3.5-0.8B", 6, 2, 256, state_bytes=19 << 20),
}


@dataclass(frozen=True)
class Work:
    """Each client moves a sequence of its own."""

    shape: Shape
    tokens: int
    clients: int = 1

    @property
    def size(self) -> int:
        return self.tokens * self.shape.token_bytes + self.shape.state_bytes

    @property
    def total(self) -> int:
        return self.clients * self.size

    def split(self, memory: Bytes) -> tuple[Any, dict[str, Bytes]]:
        """One sequence's bytes as its KV and its state."""
        shape, end = self.shape, self.tokens * self.shape.token_bytes
        kv = memory[:end].view(np.float16).reshape(shape.layers, 2, shape.kv_heads, self.tokens, -1)
        return kv, {"state": memory[end:]} if shape.state_bytes else {}

    def new_tokens(self) -> NDArray[np.int64]:
        return np.random.default_rng().integers(0, 1 << 31, self.tokens)

    def __str__(self) -> str:
        clients = f"{self.clients} client{'s' * (self.clients > 1)}"
        return f"{self.shape.name}, {self.tokens:,} tokens ({self.size / 2**20:,.0f} MiB), {clients}"


def _page_aligned(size: int) -> Bytes:
    memory = np.empty(size + mmap.PAGESIZE, np.uint8)
    return memory[-memory.ctypes.data % mmap.PAGESIZE :][:size]


class Payload:
    """Random bytes to store, the same for the same client number, and a buffer to load them into."""

    def __init__(self, number: int, size: int) -> None:
        self.number = number
        self.source, self.target = _page_aligned(size), _page_aligned(size)
        random, words = np.random.SFC64(number), self.source.view(np.uint64)
        for at in range(0, len(words), _STEP):
            words[at : at + _STEP] = random.random_raw(min(_STEP, len(words) - at))

    def first_difference(self, size: int) -> int | None:
        for at in range(0, size, _STEP):
            source, target = (memory[:size][at : at + _STEP] for memory in (self.source, self.target))
            if not np.array_equal(source.view(np.uint64), target.view(np.uint64)):
                return at + int(np.argmax(source != target))
        return None
