"""Gather with checksums from each form of paged buffer, beside memcpy and torch's indexing.

python -m benchmarks.layouts [--rounds N]
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from kvcairn.memory.forms import Buffer, Form
from kvcairn.memory.shard import Shard
from kvcairn.model.layout import Group, Layout
from kvcairn.model.space import Space
from kvcairn.util import tensors
from kvcairn_kernels.mover import UNSTAGED, memory

HEADS, HEAD, BLOCK, PAGE, LAYERS = 8, 128, 16, 64, 32
NVFP4_ROW = HEAD // 2 + HEAD // 16
MOVED_BYTES = 256 << 20

# The form, its group, the shape of one block in memory, and the order of those axes in the tensor.
FORMS: dict[str, tuple[Form, Group, tuple[int, ...], tuple[int, ...]]] = {
    "packed, HND": ("packed", Group(LAYERS, HEADS, HEAD, "float16"), (HEADS, BLOCK, 2 * HEAD), (1, 2, 3)),
    "packed, NHD": ("packed", Group(LAYERS, HEADS, HEAD, "float16"), (BLOCK, HEADS, 2 * HEAD), (2, 1, 3)),
    "packed FP8, HND": (
        "packed",
        Group(LAYERS, HEADS, HEAD, "float8_e4m3fn"),
        (HEADS, BLOCK, 2 * HEAD),
        (1, 2, 3),
    ),
    "packed FP8, NHD": (
        "packed",
        Group(LAYERS, HEADS, HEAD, "float8_e4m3fn"),
        (BLOCK, HEADS, 2 * HEAD),
        (2, 1, 3),
    ),
    "split": ("split", Group(LAYERS, HEADS, HEAD, "float16"), (2, BLOCK, HEADS, HEAD), (1, 2, 3, 4)),
    "split, K and V first": (
        "split-kv-first",
        Group(LAYERS, HEADS, HEAD, "float16"),
        (2, BLOCK, HEADS, HEAD),
        (),
    ),
    "MLA": ("latent", Group(LAYERS, 1, 576, "float16", value_size=0, kind="mla"), (BLOCK, 576), (1, 2)),
    "NVFP4, HND": ("nvfp4", Group(LAYERS, HEADS, HEAD, "nvfp4"), (2 * HEADS, BLOCK, NVFP4_ROW), (1, 2, 3)),
    "NVFP4, NHD": ("nvfp4", Group(LAYERS, HEADS, HEAD, "nvfp4"), (BLOCK, 2 * HEADS, NVFP4_ROW), (2, 1, 3)),
    "NVFP4, 5-D": (
        "nvfp4-split",
        Group(LAYERS, HEADS, HEAD, "nvfp4"),
        (2, BLOCK, HEADS, NVFP4_ROW),
        (1, 2, 3, 4),
    ),
}


def make_layers(name: str, blocks: int) -> list[Buffer]:
    form, group, shape, order = FORMS[name]
    random, layers = np.random.default_rng(0), []
    for _ in range(group.layers):
        whole = (shape[0], blocks, *shape[1:]) if form == "split-kv-first" else (blocks, *shape)
        array = tensors.empty(tensors.carrier_dtype(group.item_dtype), whole, as_torch=False)
        array.reshape(-1).view(np.uint8)[:] = np.frombuffer(random.bytes(array.nbytes), np.uint8)
        layers.append(Buffer(array.transpose(0, *order) if order else array, form, BLOCK))
    return layers


def _parts(buffer: Buffer) -> Iterator[torch.Tensor]:
    """Each as a view of [blocks, heads, block, size]."""
    tensor = torch.from_numpy(buffer.tensor)
    if buffer.form == "packed":
        yield from tensor.split(HEAD, -1)
    elif buffer.form == "latent":
        yield tensor[:, None]
    elif buffer.form.startswith("split"):
        yield from (side.transpose(1, 2) for side in tensor.unbind(1 if buffer.form == "split" else 0))
    else:
        flat = tensor.as_strided((len(tensor), tensor.stride(0)), (tensor.stride(0), 1))
        for part in flat.split([HEADS * BLOCK * size for size in (HEAD // 2, HEAD // 16) * 2], 1):
            head_major = buffer.form == "nvfp4" and tensor.is_contiguous()
            yield (
                part.unflatten(1, (HEADS, BLOCK, -1))
                if head_major
                else part.unflatten(1, (BLOCK, HEADS, -1)).transpose(1, 2)
            )


def _with_torch(parts: list[torch.Tensor], ids: torch.Tensor, out: torch.Tensor) -> None:
    """The same stored pages, with no checksums."""
    pages, at = len(out), 0
    for part in parts:
        _, heads, _, size = part.shape
        target = out[:, at : (at := at + heads * PAGE * size)].unflatten(
            1, (heads, PAGE // BLOCK, BLOCK, size)
        )
        target.copy_(part[ids].unflatten(0, (pages, -1)).transpose(1, 2))


def measure(name: str, rounds: int) -> None:
    group = FORMS[name][1]
    pages = MOVED_BYTES // (PAGE * group.slot_bytes)
    used = pages * PAGE // BLOCK
    layers, ids = make_layers(name, 2 * used), np.random.default_rng(1).permutation(2 * used)[:used]
    shard = Shard(Space("bench@1", Layout(groups=[group]), PAGE), layers, 0, 1)
    tables = shard.tables(ids, pages * PAGE, False, 0)
    (selection,) = shard.select(tables, tuple(range(LAYERS)), pages * PAGE, to_store=True)
    ours, theirs, copy = (tensors.empty_bytes(selection.size) for _ in range(3))
    parts = [part for layer in layers for part in _parts(layer)]
    out, index = torch.from_numpy(theirs).view(parts[0].dtype).view(pages, -1), torch.from_numpy(ids)
    paths: dict[str, Callable[[], Any]] = {
        "gather": lambda: UNSTAGED.move([selection.piece], memory(ours), gather=True),
        "torch": lambda: _with_torch(parts, index, out),
        "memcpy": lambda: np.copyto(copy, ours),
        "scatter": lambda: UNSTAGED.move([selection.piece], memory(theirs), gather=False),
    }
    speeds = defaultdict(list)
    for _ in range(rounds + 1):
        for path, action in paths.items():
            started = time.perf_counter()
            action()
            speeds[path].append(selection.size / (time.perf_counter() - started) / 1e9)
        if not np.array_equal(ours, theirs):
            raise SystemExit(f"{name}: torch gathered other bytes")
    median = {path: statistics.median(values[1:]) for path, values in speeds.items()}
    shares = [ours / limit for ours, limit in zip(speeds["gather"][1:], speeds["memcpy"][1:], strict=True)]
    print(
        f"{name:22} memcpy {median['memcpy']:4.1f}  gather {median['gather']:4.1f}"
        f" ({statistics.median(shares):4.0%}, {min(shares):.0%} to {max(shares):.0%})"
        f"  torch {median['torch']:4.1f}  scatter {median['scatter']:4.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    print(
        f"GB/s on one thread; medians of {rounds} interleaved rounds, from blocks of {BLOCK} in random order."
    )
    for name in FORMS:
        measure(name, rounds)


if __name__ == "__main__":
    main()
