"""Whatever happens to the cache, SGLang answers as it would with none."""

import json
import signal

import pytest

from kvcairn_node.index.allocation.extents import spans
from kvcairn_node.index.tree import CHECKPOINT, PAGE
from tests.connectors.marks import long
from tests.connectors.sglang.conftest import (
    BUFFER,
    CACHE,
    DIRECT,
    HYBRID,
    LLAMA,
    labelled,
    name_of,
    prompt_of,
)
from tests.support import wait_for

pytestmark = pytest.mark.xdist_group("sglang")


@pytest.mark.parametrize(
    ("kind", "flags", "settings"),
    [
        (LLAMA, BUFFER, {}),
        long(HYBRID, BUFFER, {}),
        long(LLAMA, CACHE | {"tp_size": 2}, {}),
        long(HYBRID, {}, DIRECT),
    ],
    ids=name_of,
)
def test_with_the_cache_frozen_and_then_dead_it_serves_as_if_it_had_none(
    kind, flags, settings, model, node_process, launch
):
    node = node_process("--host-memory", "64Mi")
    servers = (
        launch(model(kind), labelled(node, timeout=1, **settings), **flags),
        launch(model(kind), {}, page_size=64, tp_size=flags.get("tp_size")),
    )
    cached, plain = (each.wait_until_it_serves() for each in servers)
    seeds = iter(range(1000))

    def restores():
        cached.generate(prompt := prompt_of(340, next(seeds)))
        cached.forget()
        is_restored = cached.generate(prompt).cached == 320
        cached.forget()
        return is_restored and prompt

    for fault in (signal.SIGSTOP, signal.SIGKILL):
        # On a busy machine a lookup may miss its deadline. After the freeze, this shows that it recovers.
        stored = wait_for(restores, 60)
        node.process.send_signal(fault)
        for prompt in (stored, prompt_of(340, next(seeds)), stored):
            assert cached.generate(prompt) == plain.generate(prompt)
        cached.forget()
        node.process.send_signal(signal.SIGCONT)
    assert cached.counted("lookups", reason="timeout") + cached.counted("lookups", reason="unreachable") >= 4


@pytest.mark.parametrize(
    ("kind", "settings"), [(LLAMA, {}), long(HYBRID, {}), long(HYBRID, DIRECT)], ids=name_of
)
def test_damaged_bytes_are_computed_again(kind, settings, model, node, server):
    one = server(model(kind), labelled(node, **settings), **BUFFER)
    cold = one.generate(prompt := prompt_of(340))
    one.forget()
    with node.storage.locked() as index:
        last = [
            each
            for each in index.live(range(1000))
            if index.tree.kind[each] == (PAGE if kind == LLAMA else CHECKPOINT)
        ]
        first = min(last, key=index.tree.length.__getitem__)
        node.storage.arena.views(spans(index.residency.host_runs[first], 4096))[0][100] ^= 1
    assert one.generate(prompt) == cold
    assert (one.counted("loads", result="failed"), one.counted("loaded_tokens")) == (1, 0)


@pytest.mark.long
def test_a_load_that_meets_an_unexpected_error_leaves_the_engine_serving(model, node, server):
    one = server(model(LLAMA), labelled(node), **BUFFER)
    cold = one.generate(prompt := prompt_of(340))
    one.forget()
    assert one.generate(prompt, rid="break-loads") == cold
    assert "level uncached. error: TypeError" in one.process.log


@pytest.mark.long
def test_the_linker_drops_stores_that_would_keep_the_gpus_pages_locked(model, node, server):
    one = server(model(LLAMA), labelled(node, **DIRECT, timeout=0.25))
    for seed in range(12):
        one.generate(prompt_of(340, seed), 1, rid=None if seed else "slow-stores")
    one.forget()
    assert one.counted("saves", result="dropped") > 0


@pytest.mark.long
def test_a_back_end_that_is_named_wrongly_serves_uncached_and_says_why(model, node, server):
    named = {"backend_name": "kvcairn", "module_path": "kvcairn_connectors.sglang"}
    named |= {"class_name": "KvcairnStorage", "address": str(node.address), "timeout": 30}
    flags = CACHE | {"page_size": 64, "hicache_storage_backend": "dynamic"}
    whole = named | {"interface_v1": 1, "hicache_storage_pass_prefix_keys": True}
    for given, why in ((whole, ""), (named, '"interface_v1": 1'), (whole | {"timeuot": 1}, "`timeuot`")):
        one = server(model(LLAMA), {}, **flags, hicache_storage_backend_extra_config=json.dumps(given))
        one.generate(prompt := prompt_of(340))
        one.forget()
        assert one.generate(prompt).cached == (0 if why else 320)
        assert why in one.process.log and ("level uncached. settings" in one.process.log) == bool(why)
