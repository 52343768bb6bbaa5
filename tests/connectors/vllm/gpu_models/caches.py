"""In vLLM's environment: an architecture's real cache goes through a node and back, as on an H100.

As a program it answers calls: a line of JSON for each, on the descriptor that it is given.
"""

from tests.connectors.vllm.gpu_models import architectures  # isort: split

import json
import os
import secrets
import sys
import traceback
import zlib
from unittest import mock

import torch
from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import resolve_kv_cache_block_sizes
from vllm.v1.request import Request

import kvcairn
from kvcairn_connectors.gates import Gate
from kvcairn_connectors.vllm.internals.config import modules_of
from kvcairn_connectors.vllm.internals.layout import orders
from kvcairn_connectors.vllm.internals.layout import round_trip as start
from kvcairn_connectors.vllm.internals.layout.layers import arrange, declare
from kvcairn_connectors.vllm.internals.tables import BlockTables
from tests.connectors.vllm.gpu_models.architectures import level, levels  # noqa: F401
from tests.connectors.vllm.gpu_models.writers import READERS, WRITERS

_PAST_THE_CUT = 4  # Tokens that the writer has computed, and that must not come along.


class _Rank:
    def __init__(self, architecture, rank, **options):
        built = architectures.build(architecture, memory=32 << 20, rank=rank, **options)
        (self.config, self.planned, tensors), self.rank = built, rank
        self.declared, self._modules = declare(*built), modules_of(self.config)
        self.memory = torch.empty(0, dtype=torch.uint8).set_(next(iter(tensors.values())).untyped_storage())

    def register(self, cache, space, arrangement):
        buffers = [self.declared[name][1] for name in arrangement.names]
        ranks = self.config.parallel_config.tensor_parallel_size
        self.buffers = cache.register(space, buffers, rank=self.rank, ranks=ranks)

    def spoil(self, seed):
        """With noise that is finite in any dtype."""
        noise = torch.randint(
            1, 64, (65521,), generator=torch.Generator().manual_seed(seed), dtype=torch.uint8
        )
        self.memory[:] = noise.repeat(len(self.memory) // len(noise) + 1)[: len(self.memory)]

    def _kernel_blocks(self, name, ids):
        layer, buffer = self.declared[name]
        source = self.planned.kv_cache_groups[layer.table]
        parts = len(buffer.tensor) // self.planned.num_blocks
        return source, [-1 if n < 0 else n * parts + part for n in ids[layer.table] for part in range(parts)]

    def ids(self, arrangement, blocks):
        firsts = torch.tensor([0, *(group.layers for group in arrangement.layout.groups)]).cumsum(0)[:-1]
        return [self._kernel_blocks(arrangement.names[first], blocks)[1] for first in firsts]

    def compute(self, manager, request, length, end):
        """What vLLM keeps after `length` tokens, and those that follow up to `end`."""
        for name, (layer, _) in self.declared.items():
            module = self._modules[name]
            source, ids = self._kernel_blocks(name, manager.get_block_ids(request))
            chance = torch.Generator()
            if layer.recurrence:
                chance.manual_seed(
                    zlib.crc32(f"{name} {module.is_kv_cache_tp_replicated or self.rank}".encode())
                )
                for state in module.kv_cache:
                    state[ids[(length - 1) // source.block_size]] = torch.randn(
                        state.shape[1:], generator=chance
                    )
                continue
            write, is_sharded = WRITERS[type(module).__name__]
            chance.manual_seed(zlib.crc32(f"{name} {is_sharded and self.rank}".encode()))
            first = manager.coordinator.single_type_managers[layer.table].get_num_skipped_tokens(length)
            places = torch.arange(first, end // source.kv_cache_specs[name].tokens_per_state)

            def random(*shape, places=places, chance=chance):
                return torch.randn(length + _PAST_THE_CUT, *shape, generator=chance)[places]

            block = module.kv_cache.shape[-2]
            if len(places):
                write(module, torch.tensor(ids)[places // block] * block + places % block, random)

    def read(self, manager, request, length):
        ids, modules = manager.get_block_ids(request), self._modules
        return [
            read(modules[name], self._kernel_blocks(name, ids)[1], length).tolist()
            for name in self.declared
            if (read := READERS.get(type(modules[name]).__name__))
        ]


def _allocate(config, planned, length):
    """vLLM's blocks for a request that computes, and for one that is to be loaded."""
    sizes = resolve_kv_cache_block_sizes(planned, config)
    manager = KVCacheManager(planned, config.model_config.max_model_len, *sizes)
    writer, reader = (Request(name, [5] * 440, SamplingParams(), None) for name in ("writer", "reader"))
    assert manager.allocate_slots(writer, length + _PAST_THE_CUT, delay_cache_blocks=True)
    assert manager.allocate_slots(reader, 0, num_external_computed_tokens=length, delay_cache_blocks=True)
    return manager, writer, reader


def round_trip(address, architecture, length, tensor_parallel_size=1, **options):
    """For each rank, how many bytes of its whole cache differ from what vLLM would have written there."""
    options |= {"tensor_parallel_size": tensor_parallel_size}
    ranks = [_Rank(architecture, rank, **options) for rank in range(tensor_parallel_size)]
    arrangement = arrange({name: layer for name, (layer, _) in ranks[0].declared.items()})
    manager, writer, reader = _allocate(ranks[0].config, ranks[0].planned, length)
    tables, tokens = BlockTables(manager, ranks[0].planned, arrangement), list(range(length))
    space = kvcairn.Space(secrets.token_hex(), arrangement.layout, arrangement.page_tokens)
    with kvcairn.connect(address, timeout=30) as cache:
        write, wrong = cache.prepare(space, tokens), []
        for rank in ranks:
            rank.register(cache, space, arrangement)
            rank.spoil(1)
            rank.compute(manager, "writer", length, length + _PAST_THE_CUT)
            rank.buffers.store(write.ticket.result(), rank.ids(arrangement, tables.at(writer, length))).wait()
        assert write.stored.result() == length
        with cache.match(space, [*tokens, 5]) as hit:
            assert hit.length == length
            for rank in ranks:
                seen = rank.read(manager, "writer", length)
                rank.spoil(2)
                rank.compute(manager, "reader", length, length)
                expected = rank.memory.clone()
                rank.spoil(2)
                assert not rank.memory.equal(expected)
                assert all(a != b for a, b in zip(rank.read(manager, "reader", length), seen, strict=True))
                rank.buffers.load(hit.ticket, rank.ids(arrangement, tables.at(reader, length))).wait()
                assert rank.read(manager, "reader", length) == seen
                wrong.append(int((rank.memory != expected).sum()))
    return wrong


def round_trip_as_rows(*arguments, **options):
    """The control: DeepSeek's blocks are taken for what their shape says."""
    with mock.patch.dict(orders._DATA_BYTES, {key: key[1] for key in orders._DATA_BYTES}):
        return round_trip(*arguments, **options)


def check_at_start(address, architecture, **options):
    """As a rank does on a release that is newer than we know."""
    rank = _Rank(architecture, 0, **options)
    arrangement = arrange({name: layer for name, (layer, _) in rank.declared.items()})
    with kvcairn.connect(address) as cache:
        rank.register(cache, kvcairn.Space("trial", arrangement.layout, arrangement.page_tokens), arrangement)
        try:
            start.round_trip(rank.buffers, arrangement, rank.declared, modules_of(rank.config))
        except Gate as gate:
            return str(gate)
    return None


def backends(architecture, **options):
    config, *_ = architectures.build(architecture, **options)
    modules = modules_of(config).values()
    return [module.get_attn_backend().get_name() for module in modules if hasattr(module, "get_attn_backend")]


def level_after(change, architecture):
    """`change` is code that alters its first `layer`, as a plug-in or a later release might."""
    config, *rest = architectures.build(architecture)
    exec(change, {"layer": next(iter(modules_of(config).values()))})
    return architectures.level_of(config, *rest)


def stored_layout(architecture, **options):
    declared = declare(*architectures.build(architecture, **options))
    arrangement = arrange({name: layer for name, (layer, _) in declared.items()})
    groups = [group.identity for group in arrangement.layout.groups]
    return [groups, arrangement.page_tokens, arrangement.names, arrangement.details]


def _serve(replies):
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        try:
            reply = globals()[name](*arguments, **options), None
        except Exception:  # noqa: BLE001
            reply = None, traceback.format_exc()
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    _serve(os.fdopen(int(sys.argv[1]), "w"))
    os._exit(0)  # Triton complains at length otherwise.
