"""What one SGLang stores, another restores, byte for byte."""

import pytest

from tests.connectors.marks import long
from tests.connectors.sglang.conftest import (
    BUFFER,
    CACHE,
    DIRECT,
    FLAGS,
    HYBRID,
    LLAMA,
    MLA,
    labelled,
    name_of,
    prompt_of,
    status,
)
from tests.connectors.vllm.conftest import SMOL, downloaded_commit
from tests.support import metric, wait_for
from tests.support.clusters import cli

pytestmark = pytest.mark.xdist_group("sglang")

TWO_RANKS, FP8 = {"tp_size": 2}, {"kv_cache_dtype": "fp8_e5m2"}


@pytest.mark.parametrize(
    ("kind", "flags", "settings"),
    [
        (LLAMA, BUFFER, {}),
        (HYBRID, BUFFER, {}),
        long(MLA, BUFFER, {}),
        long(LLAMA, CACHE, {}),
        long(HYBRID, CACHE, {}),
        long(LLAMA, CACHE | {"hicache_mem_layout": "layer_first", "hicache_io_backend": "direct"}, {}),
        long(LLAMA, CACHE | {"hicache_mem_layout": "page_first_direct"}, {}),
        long(LLAMA, CACHE | {"hicache_mem_layout": "page_head"}, {}),
        long(MLA, CACHE | {"hicache_mem_layout": "page_first_direct"}, {}),
        long(LLAMA, BUFFER | TWO_RANKS, {"shared_memory": False}),
        long(HYBRID, BUFFER | TWO_RANKS, {}),
        long(MLA, CACHE | TWO_RANKS, {}),
        long(LLAMA, BUFFER | FP8, {}),
        long(LLAMA, FP8, DIRECT),
        long(LLAMA, {}, DIRECT),
        long(HYBRID, {}, DIRECT),
        long(MLA, TWO_RANKS, DIRECT),
    ],
    ids=name_of,
)
def test_one_instance_restores_what_another_stored(kind, flags, settings, model, node, launch):
    servers = [launch(model(kind), labelled(node, **settings), **flags) for _ in range(2)]
    one, other = (each.wait_until_it_serves() for each in servers)
    prompt, ranks = prompt_of(340), flags.get("tp_size", 1)
    assert one.generate(prompt).cached == 0
    own, stored = one.generate(prompt), one.bytes_of(prompt)
    assert own.cached == 320 and [length for length, _ in stored] == [320] * ranks
    one.forget()

    # The control has the same last tokens after another context.
    control = other.generate(prompt_of(320, seed=1) + prompt[320:])
    assert control.cached == 0 and control.logprobs != pytest.approx(own.logprobs, abs=0.01)
    assert other.generate(prompt) == own
    assert other.bytes_of(prompt) == stored
    assert len({digest for _, digest in stored}) == (1 if kind == MLA else ranks)
    assert (other.counted("loaded_tokens"), other.counted("loads", result="loaded")) == (320, 1)
    # All ranks load MLA's pages, and one stores them.
    assert other.counted("load_bytes") == one.counted("save_bytes") * (ranks if kind == MLA else 1)

    # The next turn adds to what was loaded, and the first instance has only part of that.
    turn = prompt + prompt_of(400, seed=2)
    other.generate(turn)
    own, stored = other.generate(turn), other.bytes_of(turn)
    other.forget()
    assert one.generate(prompt).cached == 320
    assert one.generate(turn) == own and own.cached == 704
    assert one.bytes_of(turn) == stored
    wait_for(lambda: metric(node, "loaded_tokens_total") == 320 + 320 + 384)  # Once, for all ranks.
    assert "sglang" in status(node) and "pages" in status(node)


@pytest.mark.long
@pytest.mark.parametrize("kind", [LLAMA, HYBRID])
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_hit_is_loaded_in_sglangs_batches_and_no_byte_twice(kind, shared_memory, model, node, server):
    """A batch has 128 pages."""
    sizes = {"page_size": 16, "max_total_tokens": 8192, "chunked_prefill_size": 1024}
    one = server(model(kind), labelled(node, shared_memory=shared_memory), **BUFFER, **sizes)
    prompt = prompt_of(4352 + 10)
    one.generate(prompt)
    own, stored = one.generate(prompt), one.bytes_of(prompt)
    one.forget()
    one.generate(prompt_of(4400, seed=1))  # It takes the prompt's slots.
    one.forget()
    assert one.generate(prompt) == own and own.cached == 4352
    assert one.bytes_of(prompt) == stored
    assert (one.counted("loaded_tokens"), one.counted("lookups", reason="complete")) == (4352, 1)


@pytest.mark.parametrize(
    ("flags", "settings"), [long(BUFFER, {}), long(CACHE, {}), long({}, DIRECT)], ids=name_of
)
def test_a_system_prompt_that_the_cache_has_lost_is_stored_again(flags, settings, model, node, launch):
    servers = [launch(model(LLAMA), labelled(node, **settings), **flags) for _ in range(2)]
    one, other = (each.wait_until_it_serves() for each in servers)
    one.generate(system := prompt_of(320))
    wait_for(lambda: one.counted("saves", result="stored") == 1)
    assert "Purged 5 pages" in cli("purge", "--all", "--cache", node.address)
    prompt = system + prompt_of(330, seed=1)
    wait_for(lambda: one.generate(prompt) and one.counted("saves", result="stored") >= (2 if settings else 3))
    own = one.generate(prompt)
    assert other.generate(prompt) == own and own.cached == 640


@pytest.mark.long
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        (LLAMA, BUFFER | {"pp_size": 2}),
        (LLAMA, CACHE | {"pp_size": 2}),
        (LLAMA, BUFFER | {"dp_size": 2, "nccl-port": None}),
        (MLA, BUFFER | TWO_RANKS | {"attn_dp_size": 2}),
    ],
    ids=name_of,
)
def test_pipeline_stages_and_data_parallel_replicas_restore(kind, flags, model, node, server):
    one = server(model(kind), labelled(node), **flags)
    first, last = ({} if "pp_size" in flags else {"routed_dp_rank": rank} for rank in (0, 1))
    one.generate(prompt := prompt_of(340), **first)
    own = one.generate(prompt, **first)
    one.forget()
    one.generate(prompt_of(340, seed=1), **last)  # It takes the prompt's slots.
    assert one.generate(prompt, **last) == own and own.cached == 320


@pytest.mark.long
def test_a_published_model_is_known_by_its_commit(node, launch):
    flags = (
        FLAGS
        | BUFFER
        | {"model-path": SMOL, "context-length": 2048, "revision": (commit := downloaded_commit(SMOL))}
    )
    servers = [launch(flags, labelled(node)) for _ in range(2)]
    one, other = (each.wait_until_it_serves() for each in servers)
    one.generate(prompt := prompt_of(340))
    own, stored = one.generate(prompt), one.bytes_of(prompt)
    one.forget()
    assert other.generate(prompt) == own and own.cached == 320
    assert other.bytes_of(prompt) == stored and f"kvcairn caches {SMOL}@{commit}" in other.process.log
