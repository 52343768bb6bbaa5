"""A sick cache, aborted requests and the gates. After each call the engine checks that it holds nothing."""

import contextlib
import errno

import pytest

from benchmarks.rig import free_port, freeze, thaw
from kvcairn_node.index.allocation.extents import spans
from kvcairn_node.index.tree import CHECKPOINT
from tests.connectors.marks import long
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import REPLY, cold, first_turn, is_same, prompt, resumes_at
from tests.support import MOVES, metric, wait_for
from tests.support.clusters import cli

HYBRID = "qwen3_5_text"


def leases(node):
    with node.storage.locked() as index:
        return len(index.leases)


def test_an_abort_after_a_lookup_gives_back_its_own_lease_and_no_other(model, engine, local_node):
    node = local_node(64 << 20, lease_seconds=3000)
    one = engine(model(HYBRID), transfer_config(node.address), enable_prefix_caching=False)
    reference = cold(one, tokens := first_turn(one, 100))
    first, _ = (one.look_up(tokens, REPLY) for _ in range(2))
    wait_for(lambda: leases(node) == 2)
    for _ in range(2):
        one.abort(first)
        wait_for(lambda: leases(node) == 1)
    (second,) = one.finish()
    assert second["cached"] == 100 and is_same(second, reference)
    wait_for(lambda: not leases(node))


def test_a_hit_that_is_deleted_before_its_load_is_tried_once_and_recomputed(model, engine, node):
    one = engine(model(HYBRID), transfer_config(node.address), enable_prefix_caching=False)
    reference = cold(one, tokens := first_turn(one, 100))
    one.look_up(tokens, REPLY)
    cli("purge", "--all", "--cache", node.address)
    (reply,) = one.finish()
    assert is_same(reply, reference) and reply["cached"] == 0
    assert resumes_at(one, tokens, reference) == 0
    assert (one.counts()["loads:failed"], one.counts()["loads:loaded"]) == (1, 0)


@pytest.mark.parametrize("shm", [True, False], ids=["shm", "tcp"])
def test_an_error_in_any_save_or_load_gives_the_cold_output_and_caching_resumes(model, engine, node, shm):
    one = engine(model(HYBRID), transfer_config(node.address, shared_memory=shm), enable_prefix_caching=False)
    storing, loading = MOVES[shm]
    full, reset = OSError(errno.ENOSPC, "No space left on device"), ConnectionResetError()
    faults = [
        (storing, full, "saves:failed"),
        (storing, reset, "saves:failed"),
        (loading, reset, "loads:failed"),
        ("kvcairn.Cache.prepare", full, "saves:failed"),
        ("kvcairn.Cache.match_async", reset, "gated_requests:error"),
        ("kvcairn.Buffers.store", MemoryError(), "saves:timeout"),
        ("kvcairn.Buffers.load", MemoryError(), "loads:failed"),
    ]
    for seed, (target, error, counter) in enumerate(faults):
        reference, before = cold(one, tokens := first_turn(one, 100, seed)), one.counts()[counter]
        (reply,) = one.generate_while_raising(target, error, [tokens], REPLY)
        assert is_same(reply, reference) and one.counts()[counter] > before, target
        assert resumes_at(one, tokens, reference) == 100, target


def test_aborts_leak_nothing_and_a_damaged_or_slow_hit_is_recomputed(model, engine, node):
    one = engine(model(HYBRID), transfer_config(node.address, always_load=False), async_scheduling=True)
    tokens = first_turn(one, 100)
    for status, replied in (("WAITING", 0), ("WAITING_FOR_REMOTE_KVS", 0), ("RUNNING", 0), ("RUNNING", 3)):
        one.abort_when(status, tokens, replied)
        wait_for(lambda: not leases(node), 10)  # Sooner than they would expire.

    with node.storage.locked() as index:
        (state,) = [entry for entry in index.live(range(1000)) if index.tree.kind[entry] == CHECKPOINT]
        node.storage.arena.views(spans(index.residency.host_runs[state], 4096))[0][100] ^= 1
    lookups = one.counts()["lookups:not_stored"]
    reference = cold(one, tokens)
    assert resumes_at(one, tokens, reference) == 0
    assert (one.counts()["loads:failed"], one.counts()["lookups:not_stored"]) == (1, lookups + 2)

    # A stop string ends a request as an abort does. The state at the last block's end is still saved.
    reply = cold(one, opening := prompt(125))["tokens"]
    one.abort_when("RUNNING", opening, 6)
    one.forget()
    assert resumes_at(one, opening + reply) == 128

    tokens = first_turn(one, 80)
    one.believe(seconds_for_each_byte=1.0)
    assert (resumes_at(one, tokens), one.counts()["loads:slower"]) == (0, 1)
    wait_for(lambda: metric(node, "misses_total", cause="slower") == 1)
    (slower,) = wait_for(lambda: [p for p in node.services.lookups.misses() if p.declined == "slower"])
    assert (slower.report.leased.length, slower.loaded_tokens) == (80, 0)
    one.believe(seconds_for_each_byte=1e-12)
    assert resumes_at(one, tokens) == 80


def test_the_engine_serves_with_no_cache_or_a_frozen_one_and_uses_one_that_comes(model, engine, node_process):
    address = f"127.0.0.1:{free_port()}"
    one = engine(model(HYBRID), transfer_config(address, timeout=1), enable_prefix_caching=False)
    assert resumes_at(one, first_turn(one, 100)) == 0
    assert one.counts()["lookups:unreachable"] == 3

    node, lengths = node_process("--host-memory", "64Mi", listen=address), iter(range(101, 1000))

    def stored_turn():
        """On a busy machine any save or load may miss so short a deadline."""
        tokens = first_turn(one, length := next(lengths))
        return resumes_at(one, tokens) == length and (tokens, length)

    tokens, length = wait_for(stored_turn)
    freeze(node.process)
    assert resumes_at(one, tokens) == 0
    thaw(node.process)
    wait_for(lambda: resumes_at(one, tokens) == length)


def test_a_quick_lookup_costs_no_step_and_a_slow_one_holds_up_no_other_request(model, engine, node_process):
    node = node_process("--host-memory", "64Mi")
    one = engine(model(HYBRID), transfer_config(node.address), enable_prefix_caching=False)
    tokens = first_turn(one, 100)
    assert one.start(tokens, 20) == 2  # One for the lookup and the load.
    assert one.start(prompt(50), 10) == 1
    freeze(node.process)
    assert one.arrive_beside_others(tokens, 1) == "WAITING"
    thaw(node.process)
    assert [reply["cached"] for reply in one.finish()] == [100]


@pytest.mark.parametrize(("kind", "length"), [("llama", 256), (HYBRID, 256), ("gemma3_text", 256)])
def test_an_unknown_order_within_blocks_falls_back_to_whole_blocks(kind, length, model, engine, node):
    one = engine(model(kind), transfer_config(node.address), variables={"SHIM_ORDER": "columns"})
    tokens = first_turn(one, 300)
    one.forget()
    assert resumes_at(one, tokens) == length
    assert one.counts()["gated_requests:cache_layout"] == 3
    assert "falls back to the level blocks" in one.log


@pytest.mark.parametrize(
    ("gate", "words", "settings", "options"),
    [
        ("vllm_version", "older than 0.35", {"checked_version": "0.34.1"}, {"version": "0.34.0"}),
        ("settings", "unknown field `adress`", {"adress": "a"}, {}),
        ("weights", "they are random", {}, {"load_format": "dummy"}),
    ],
)
def test_a_gated_engine_serves_uncached_and_says_why(gate, words, settings, options, model, engine, node):
    one = engine(
        model("llama"), transfer_config(node.address, **settings), enable_prefix_caching=False, **options
    )
    assert resumes_at(one, first_turn(one, 100)) == 0
    assert one.counts() == {f"gated_requests:{gate}": 3}
    assert f"falls back to the level uncached. {gate}" in one.log and words in one.log


def test_a_checked_version_is_let_through(model, engine, node):
    one = engine(model("llama"), transfer_config(node.address, checked_version="0.34.0"), version="0.34.0")
    assert resumes_at(one, first_turn(one, 100)) == 100


@pytest.mark.parametrize(
    ("status", "words"), [(0, "tokens were restored, exactly"), long(1, "nothing was restored")]
)
def test_the_self_check(status, words, host, model, node):
    address = node.address if status == 0 else f"127.0.0.1:{free_port()}"
    flags = ["--cache", address, "--dtype", "float32", "--enforce-eager", "--max-model-len", 2048]
    flags += ["--kv-cache-memory-bytes", 32 << 20, "--async-scheduling"]
    with contextlib.closing(
        host(
            "module",
            "kvcairn_connectors.vllm",
            model(HYBRID),
            *map(str, flags),
            variables={"HF_HUB_OFFLINE": "1"},
        )
    ) as check:
        assert check.answer() == status, check.log[-3000:]
        assert words in check.log
