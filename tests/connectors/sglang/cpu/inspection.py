"""Lets a test see the bytes in SGLang's device pools, by a way that has nothing of the connector in it."""

import hashlib
import math
import os
import time
import types

import torch
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.mem_cache.base_prefix_cache import MatchPrefixParams
from sglang.srt.mem_cache.radix_cache import RadixKey
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_parallel

from kvcairn_connectors.sglang import adapters, sequences


def _digest(tensors):
    return hashlib.sha256(
        b"".join(t.contiguous().view(torch.uint8).numpy().tobytes() for t in tensors)
    ).hexdigest()


def _describe(scheduler, tokens):
    tree, allocator = scheduler.tree_cache, scheduler.token_to_kv_pool_allocator
    node = tree.match_prefix(MatchPrefixParams(key=RadixKey(tokens))).last_device_node
    slots, pool, states = tree.path_device_indices(node), allocator.get_kvcache(), []
    if tree.supports_mamba():
        pool, cache = pool.full_kv_pool, allocator.state.pool.mamba_cache
        slot = tree.tree_core.get_component_device_value(node, ComponentType.MAMBA)
        states = [each[:, slot] for each in (cache.temporal, *cache.conv) if slot is not None]
    layers = pool.kv_buffer if hasattr(pool, "kv_lora_rank") else [*pool.k_buffer, *pool.v_buffer]
    return f"{get_parallel().tp_rank} {len(slots)} {_digest([*(each[slots] for each in layers), *states])}"


def name_adapter(name, path):
    names = adapters.AdapterNames()
    names.note(types.SimpleNamespace(lora_id="id", lora_name=name, lora_path=path), math.inf)
    return names.with_name("id")


def install():
    """For a request whose id starts with `inspect`, each rank logs what it has of the prompt.

    From the request `break-loads` on, the connector's loads raise an error that it does not expect.
    From `slow-stores` on, each store takes three seconds.
    """
    handle = Scheduler.handle_generate_request

    def handle_generate_request(scheduler, request, *arguments, **options):
        if request.rid.startswith("inspect"):
            os.write(1, f"\n{request.rid} has {_describe(scheduler, request.input_ids)}\n".encode())
        if request.rid == "break-loads":
            sequences.Sequences.load = None
        if request.rid == "slow-stores":
            sequences.Sequences._write = lambda *_: time.sleep(3) or "stored"
        return handle(scheduler, request, *arguments, **options)

    Scheduler.handle_generate_request = handle_generate_request
