"""An engine's paged memory in plain numpy, which knows nothing of how kvcairn addresses it."""

import math
from dataclasses import dataclass

import numpy as np

import kvcairn
from kvcairn.util.tensors import ITEM_BYTES, carrier_dtype
from kvcairn_kernels import cuda


@dataclass(frozen=True)
class Shape:
    """How an engine lays a group out. `order` lists the tensor's axes in memory, outermost first."""

    form: str
    block: int = 16
    order: tuple = ()
    padding: int = 0  # Items before the tensor, and between its blocks.
    swizzled: bool = False


PLAIN = [
    Shape("packed"),
    Shape("packed", order=(0, 2, 1, 3)),
    Shape("packed", order=(0, 1, 3, 2)),  # Not even a head's values are contiguous.
    Shape("split"),
    Shape("split", order=(0, 1, 3, 2, 4)),
    Shape("split-kv-first"),
]
NVFP4 = [
    Shape("nvfp4"),
    Shape("nvfp4", order=(0, 2, 1, 3)),
    Shape("nvfp4", swizzled=True),
    Shape("nvfp4-split"),
    Shape("nvfp4-split", order=(0, 1, 3, 2, 4)),
]


def shapes_for(group):
    if group.kind == "state":
        return [Shape("state", 1)]
    if group.dtype == "nvfp4":
        return NVFP4
    packed = [shape for shape in PLAIN if shape.form == "packed" or group.value_size == group.head_size]
    return [Shape("latent"), Shape("planar"), *packed] if group.kv_heads == 1 else packed


def part_sizes(group):
    if group.dtype == "nvfp4":
        return [group.head_size // 2, group.head_size // 16] * 2
    return [size for size in (group.head_size, group.value_size) if size]


def item_type(group):
    return np.dtype(f"uint{8 * ITEM_BYTES['uint8' if group.dtype == 'nvfp4' else group.dtype]}")


class Sequence:
    """What a model computed: for each layer and part, random [heads, slots, size]."""

    def __init__(self, layout, length, seed=0):
        random = np.random.default_rng(seed)
        self.length, self.tokens = length, random.integers(0, 1 << 31, length).tolist()
        self.groups = [group for group in layout.groups for _ in range(group.layers)]
        self.layers = [
            [
                random.integers(0, 1 << 8 * item_type(g).itemsize, (g.kv_heads, length, size), item_type(g))
                for size in part_sizes(g)
            ]
            for g in self.groups
        ]


def slots_kept(group, length):
    if group.kind == "state":
        return np.arange(1)
    if group.kind == "window":
        return np.arange(max(0, length - group.window), length)
    if group.kind == "chunk":
        return np.arange(length // group.window * group.window, length)
    return np.arange(length // group.tokens_per_slot - (group.kind == "draft"))


class _OnGpu:
    def __init__(self, address, array):
        self.shape, self.strides, self.dtype = array.shape, array.strides, array.dtype
        self.__cuda_array_interface__ = {"data": (address, False)}


class Layer:
    def __init__(self, group, shape, heads, blocks, random, device):
        self.group, self.shape, self.heads, self.device = group, shape, heads, device
        sizes, n, block = part_sizes(group), len(heads), shape.block
        dimensions = {
            "packed": (blocks, n, block, sum(sizes)),
            "split": (blocks, 2, block, n, sizes[0]),
            "split-kv-first": (2, blocks, block, n, sizes[0]),
            "latent": (blocks, block, sum(sizes)),
            "planar": (blocks, block, sum(sizes)),
            "nvfp4": (blocks, 2 * n, block, sum(sizes[:2])),
            "nvfp4-split": (blocks, 2, block, n, sum(sizes[:2])),
            "state": (blocks, sizes[0]),
        }[shape.form]
        self._order = shape.order or tuple(range(len(dimensions)))
        self._physical = [dimensions[axis] for axis in self._order]
        items = shape.padding + self._physical[0] * (math.prod(self._physical[1:]) + shape.padding)
        self.memory = np.frombuffer(random.bytes(items * item_type(group).itemsize), item_type(group)).copy()
        tensor = self._tensor(self.memory)
        tensor = tensor.view(carrier_dtype("uint8" if group.dtype == "nvfp4" else group.dtype))
        if device is not None:
            self._on_gpu = cuda.gpu(device).allocate(self.memory.nbytes)
            tensor = _OnGpu(self._on_gpu.value + tensor.ctypes.data - self.memory.ctypes.data, tensor)
            self.upload()
        self.buffer = kvcairn.Buffer(tensor, shape.form, block, swizzled_v_scales=shape.swizzled)

    def _outermost(self, memory):
        return memory[self.shape.padding :].reshape(self._physical[0], -1)[:, : math.prod(self._physical[1:])]

    def _tensor(self, memory):
        return self._outermost(memory).reshape(self._physical).transpose(np.argsort(self._order))

    def _places(self):
        """For each part, [blocks, heads, block, size]: where in `memory` each item lies."""
        numbers, form, sizes = np.arange(self.memory.size), self.shape.form, part_sizes(self.group)
        tensor, n, block = self._tensor(numbers), len(self.heads), self.shape.block
        if form.startswith("split"):
            return [side.transpose(0, 2, 1, 3) for side in np.moveaxis(tensor, form == "split", 0)]
        if not form.startswith(("nvfp4", "planar")):
            return np.split(tensor.reshape(len(tensor), n, block, -1), np.cumsum(sizes)[:-1], -1)
        parts = np.split(self._outermost(numbers), np.cumsum(sizes)[:-1] * n * block, 1)
        if self._order in ((0, 1, 2), (0, 1, 2, 3), (0, 1, 3, 2, 4)):
            parts = [part.reshape(len(part), n, block, -1) for part in parts]
        else:
            parts = [part.reshape(len(part), block, n, -1).transpose(0, 2, 1, 3) for part in parts]
        if self.shape.swizzled:  # Four tokens' scales lie scale by scale.
            parts[3] = (
                parts[3].reshape(len(tensor), n, block // 4, -1, 4).swapaxes(3, 4).reshape(parts[3].shape)
            )
        return parts

    def write(self, memory, parts, ids, length):
        slots = slots_kept(self.group, length)
        slots = slots[np.asarray(ids)[slots // self.shape.block] >= 0] if len(slots) else slots
        blocks, within = np.asarray(ids, int)[slots // self.shape.block], slots % self.shape.block
        source = [length - 1] if self.group.kind == "state" else slots
        for places, part in zip(self._places(), parts, strict=True):
            memory[places[blocks, :, within]] = part[self.heads][:, source].transpose(1, 0, 2)

    def _copy(self, to_device):
        pair = self._on_gpu.value, self.memory.ctypes.data
        cuda.gpu(self.device).call("cuMemcpy", *(pair if to_device else pair[::-1]), self.memory.nbytes)

    def upload(self):
        if self.device is not None:
            self._copy(to_device=True)

    def download(self):
        if self.device is not None:
            self._copy(to_device=False)
        return self.memory


class Rank:
    """One rank's memory, full of noise, with room for one sequence in scattered blocks."""

    def __init__(self, cache, space, shapes, length, rank=0, ranks=1, layers=None, device=None, seed=1):
        random, self.layers, self.ids, self._group_of = np.random.default_rng([seed, rank]), {}, [], {}
        for number, (group, shape) in enumerate(zip(space.layout.groups, shapes, strict=True)):
            needed = 1 if group.kind == "state" else -(-(length // group.tokens_per_slot) // shape.block)
            self.ids.append(random.permutation(needed + 3)[:needed].tolist())
            heads = list(range(group.kv_heads))
            if group.kind != "mla" and not group.replicated:
                heads = heads[rank * len(heads) // ranks :][: max(1, len(heads) // ranks)]
            for layer in range(len(self._group_of), len(self._group_of) + group.layers):
                self._group_of[layer] = number
                if layers is None or layer in layers:
                    self.layers[layer] = Layer(group, shape, heads, needed + 3, random, device)
        buffers = {number: layer.buffer for number, layer in self.layers.items()}
        self.buffers = cache.register(space, buffers, rank=rank, ranks=ranks)

    def compute(self, sequence, length=None):
        for number, layer in self.layers.items():
            layer.write(
                layer.memory,
                sequence.layers[number],
                self.ids[self._group_of[number]],
                length or sequence.length,
            )
            layer.upload()
        return self

    def expect(self, sequence, length, layers=None):
        """Returns a check that exactly this has been loaded, and no other byte has changed."""
        expected = {number: layer.download().copy() for number, layer in self.layers.items()}
        for number in self.layers if layers is None else layers:
            self.layers[number].write(
                expected[number], sequence.layers[number], self.ids[self._group_of[number]], length
            )

        def check(only=None):
            for number in self.layers if only is None else [only]:
                assert np.array_equal(self.layers[number].download(), expected[number]), f"layer {number}"

        return check

    def check_load(self, ticket, sequence, layers=None, **options):
        check = self.expect(sequence, ticket.length, layers)
        self.buffers.load(ticket, self.ids, layers, **options).wait()
        check()


def store(cache, space, ranks, tokens, **options):
    write = cache.prepare(space, tokens, **options)
    if ticket := write.ticket.result():
        for transfer in [rank.buffers.store(ticket, rank.ids) for rank in ranks]:
            transfer.wait()
    write.stored.result()
    return write


def resume(cache, space, ranks, sequence, **options):
    """How far, with every rank's every byte checked."""
    with cache.match(space, sequence.tokens) as hit:
        for rank in ranks if hit.length else ():
            rank.check_load(hit.ticket, sequence, **options)
        return hit.length
