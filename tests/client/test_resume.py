import dataclasses
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch

import kvcairn
from kvcairn.model import hashing
from kvcairn.model.keys import Keys
from kvcairn.protocol.channel import Channel
from tests.support import ATTENTION, HYBRID, Run, metric, same, wait_for

STORED_PAGE_BYTES = 16 * 2048 + 16 * 4


@pytest.mark.parametrize("space", [ATTENTION, HYBRID], ids=["attention", "hybrid"])
@pytest.mark.parametrize("length", [1, 15, 16, 17, 47, 48, 49])
def test_a_sequence_resumes_at_its_exact_token(cache, space, length):
    run = Run(80)
    assert run.store(cache, space, length) == length
    assert run.resumes_at(cache, space) == length


def test_the_arena_is_mapped_unless_either_side_says_no(local_node, connect):
    for node_shares, client_maps, path in [(True, True, "shm"), (True, False, "tcp"), (False, True, "tcp")]:
        node = local_node(shared_memory=node_shares)
        cache, run = connect(node, shared_memory=client_maps), Run(32)
        run.store(cache, ATTENTION)
        assert run.resumes_at(cache, ATTENTION) == 32
        assert wait_for(partial(metric, node, "loaded_bytes_total", transport=path)) == 2 * STORED_PAGE_BYTES
        assert cache.stats()[f"bytes_loaded_{path}"] == 2 * STORED_PAGE_BYTES


def test_attention_falls_back_to_whole_pages(cache):
    run = Run(58)
    run.store(cache, ATTENTION)
    assert run.branch(55, 80, seed=1).resumes_at(cache, ATTENTION) == 48
    assert run.branch(20, 80, seed=1).resumes_at(cache, ATTENTION) == 16
    assert run.branch(3, 80, seed=1).resumes_at(cache, ATTENTION) == 0


def test_pages_without_a_state_are_no_hit(cache, node):
    run = Run(70)
    cache.store(HYBRID, run.tokens[:64], run.kv[..., :64, :]).result()
    with cache.match(HYBRID, run.tokens) as hit:
        assert (hit.length, hit.reason, hit.fork) == (0, "no_state", 64)
    run.store(cache, HYBRID, 32)
    assert run.resumes_at(cache, HYBRID) == 32
    assert metric(node, "lookups_total", reason="no_state") == 2


def test_a_hit_says_why_it_goes_no_further(cache):
    run = Run(40)
    run.store(cache, HYBRID)
    for tokens, expected in [(run.tokens, "complete"), ([*run.tokens, 1], "not_stored"), ([1], "not_stored")]:
        with cache.match_async(HYBRID, tokens).result() as hit:
            assert hit.reason == expected


def test_two_branches_from_one_checkpoint_do_not_disturb_each_other(cache, node):
    trunk = Run(41)
    trunk.store(cache, HYBRID)
    short, long = trunk.branch(41, 45, seed=1), trunk.branch(41, 70, seed=2)
    with cache.match(HYBRID, trunk.tokens) as hit:
        hit.load()
        assert [branch.store(cache, HYBRID, after=hit) for branch in (short, long)] == [45, 70]
    assert [run.resumes_at(cache, HYBRID) for run in (trunk, short, long)] == [41, 45, 70]
    assert metric(node, "pages") == 4  # The trunk's two are shared.


def test_two_runs_over_the_same_tokens_are_never_spliced_in_a_strict_space(cache):
    first = Run(100, seed=1)
    second = Run(100, seed=2, tokens=first.tokens)
    first.store(cache, HYBRID, 40)
    second.store(cache, HYBRID, 70)
    assert second.resumes_at(cache, HYBRID) == 70
    with cache.match(HYBRID, first.tokens[:50]) as hit:
        first.check(hit, HYBRID)
        first.store(cache, HYBRID, 90, after=hit)
    assert first.resumes_at(cache, HYBRID) == 90
    with cache.match(HYBRID, first.tokens[:80]) as hit:
        assert hit.length == 70
        second.check(hit, HYBRID)


def test_a_hit_that_was_not_loaded_does_not_vouch_for_recomputed_pages(cache):
    first = Run(70, seed=1)
    recomputed = Run(70, seed=2, tokens=first.tokens)
    first.store(cache, HYBRID, 40)
    with cache.match(HYBRID, first.tokens) as hit:
        recomputed.store(cache, HYBRID, after=hit)
    assert recomputed.resumes_at(cache, HYBRID) == 70


def test_in_a_mixed_space_the_first_version_of_a_page_serves_all(cache):
    space = dataclasses.replace(HYBRID, strict=False)
    first = Run(70, seed=1)
    second = Run(70, seed=2, tokens=first.tokens)
    first.store(cache, space, 40)
    second.store(cache, space)
    second.kv[..., :32, :] = first.kv[..., :32, :]
    assert second.resumes_at(cache, space) == 70


@pytest.mark.parametrize("space", [ATTENTION, HYBRID], ids=["mixed", "strict"])
@pytest.mark.parametrize("copy", [True, False])
def test_what_the_node_has_is_not_sent(node, connect, space, copy):
    cache, run = connect(node), Run(100)
    run.store(cache, space, 52, copy=copy)
    before = metric(node, "received_bytes_total")
    assert run.store(connect(node), space, 52, copy=copy) == 52
    assert metric(node, "received_bytes_total") == before
    run.store(cache, space, 84, copy=copy)  # The same tail length, two pages on.
    assert metric(node, "received_bytes_total") - before == before - STORED_PAGE_BYTES
    assert run.resumes_at(cache, space) == 84


def test_origins_say_who_computed_each_part(node, connect):
    run = Run(100)
    run.store(connect(node, engine="prefill"), HYBRID, 40, run="turn 1")
    decode = connect(node, engine="decode")
    with decode.match(HYBRID, run.tokens) as hit:
        hit.load()
        run.store(decode, HYBRID, after=hit, run="turn 2")
    with decode.match(HYBRID, run.tokens) as hit:
        assert [(end, o.engine, o.run) for end, o in hit.origins] == [
            (32, "prefill", "turn 1"),
            (100, "decode", "turn 2"),
        ]
        assert hit.origins[0][1].time < hit.origins[1][1].time


def test_a_continuation_is_stored_whole_where_its_hit_is_gone(local_node, connect):
    old, new, run = connect(local_node(), engine="old"), connect(local_node(), engine="new"), Run(100)
    run.store(old, HYBRID, 40)
    with old.match(HYBRID, run.tokens) as hit:
        hit.load()
    changed = run.kv.copy()
    changed[0, 0, 0, 0] = 0
    assert new.store(HYBRID, run.tokens, changed, run.state(100), after=hit).result() == 0
    assert run.store(new, HYBRID, after=hit) == 100
    with new.match(HYBRID, run.tokens) as moved:
        run.check(moved, HYBRID)
        assert moved.origins[0] == (32, hit.origins[0][1])


def test_a_crowd_of_checkpoints_on_one_page_hides_none(node, connect):
    cache, prompt = connect(node), Run(16)
    runs = [prompt.branch(16, 18, seed) for seed in range(1, 600)]
    for run in runs:
        run.store(cache, HYBRID)
    assert {run.resumes_at(cache, HYBRID) for run in runs} == {18}


def test_another_process_loads_with_a_ticket(node, connect):
    cache, run = connect(node), Run(40)
    run.store(cache, HYBRID)
    rank = (
        "import sys, kvcairn; from tests.support import HYBRID;"
        "ticket = kvcairn.Ticket.from_bytes(sys.stdin.buffer.read());"
        "kv, state = kvcairn.connect(ticket.node, timeout=30).load(HYBRID, ticket);"
        "sys.stdout.buffer.write(kv.tobytes() + state['ssm.0'].tobytes())"
    )
    with cache.match(HYBRID, run.tokens) as hit:
        loaded = subprocess.check_output([sys.executable, "-c", rank], input=hit.ticket.to_bytes())
        assert pickle.loads(pickle.dumps(hit.ticket)) == hit.ticket
        with pytest.raises(ValueError, match="another space"):
            cache.load(ATTENTION, hit.ticket)
    assert loaded == run.kv.tobytes() + run.state(40)["ssm.0"].tobytes()
    with pytest.raises(kvcairn.LoadFailed, match="given back"):
        cache.load(HYBRID, hit.ticket)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.float32])
def test_torch_tensors_keep_their_bits(cache, dtype):
    space = kvcairn.Space("m@1", kvcairn.Layout(2, 2, 8, dtype, recurrent=True), 16)
    kv = torch.randn(2, 2, 21, 2, 8).to(dtype).transpose(2, 3)  # Token-major in memory.
    state = {"a": torch.randn(3, 5).to(dtype).T, "count": torch.tensor(21), "none": torch.empty(0, 4)}
    cache.store(space, torch.arange(21), kv, state).result()
    with cache.match(space, range(21)) as hit:
        loaded, loaded_state = hit.load(as_torch=True)
    for ours, theirs in [(kv, loaded), *((state[name], loaded_state[name]) for name in state)]:
        assert ours.dtype == theirs.dtype
        assert same(ours.double().numpy(), theirs.double().numpy())


def test_groups_of_different_shapes_lie_side_by_side(cache):
    groups = [
        kvcairn.Group(1, 2, 8, "float32", value_size=4),
        kvcairn.Group(2, 1, 24, "uint8", value_size=0, kind="mla"),
    ]
    space, random = kvcairn.Space("m@1", kvcairn.Layout(groups=groups), 16), np.random.default_rng(0)
    kv = [
        (random.random((2, 37, 8), np.float32), random.random((2, 4, 37), np.float32).transpose(0, 2, 1)),
        *((random.integers(0, 256, (1, 37, 24), np.uint8),) for _ in range(2)),
    ]
    assert cache.store(space, range(37), kv).result() == 37
    with cache.match(space, range(37)) as hit:
        loaded, _ = hit.load()
    assert all(same(a, b) for pair in zip(kv, loaded, strict=True) for a, b in zip(*pair, strict=True))


def test_a_load_into_a_view_touches_nothing_else(cache):
    run = Run(37)
    run.store(cache, ATTENTION)
    buffer = np.zeros((4, 2, 50, 2, 64), np.float16).transpose(0, 1, 3, 2, 4)
    with cache.match(ATTENTION, run.tokens) as hit:
        hit.load(buffer[..., :37, :])
    assert same(buffer[..., :37, :], run.kv)
    assert not buffer[..., 37:, :].view(np.uint16).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda kv: kv[..., :39, :], r"shape \(4, 2, 2, 39, 64\), but .*tokens.* is \(4, 2, 2, 40, 64\)"),
        (lambda kv: kv.transpose(0, 1, 3, 2, 4), r"shape \(4, 2, 40, 2, 64\)"),
        (lambda kv: kv.view(np.int16), "dtype int16, but the layout says float16"),
        (lambda kv: kv.view(">f2"), "dtype >f2"),
        (lambda kv: list(kv[:3]), "a list of 4 layers"),
        (lambda kv: None, "not NoneType"),
    ],
)
def test_a_wrong_array_gets_one_clear_error_and_costs_nothing(node, connect, change, message):
    cache, run = connect(node), Run(40)
    run.store(cache, HYBRID)
    with pytest.raises(ValueError, match=message):
        cache.store(HYBRID, run.tokens, change(run.kv), run.state(40))
    assert run.resumes_at(cache, HYBRID) == 40


def test_other_wrong_arguments_are_refused_too(node, connect):
    cache, run = connect(node), Run(40)
    run.store(cache, HYBRID)
    with pytest.raises(TypeError, match="'ssm' is a list"):
        cache.store(HYBRID, run.tokens, run.kv, {"ssm": [1.0]})
    with cache.match(HYBRID, run.tokens) as hit:
        with pytest.raises(ValueError, match="do not continue the hit"):
            run.branch(39, 50, seed=1).store(cache, HYBRID, after=hit)
        with pytest.raises(ValueError, match="writable"):
            hit.load(np.broadcast_to(run.kv, run.kv.shape))


def test_the_longest_hit_of_several_nodes_wins(local_node, connect, stack):
    nodes, run = [local_node() for _ in range(3)], Run(100)
    for node, length in zip(nodes, (20, 75), strict=False):
        run.store(connect(node), HYBRID, length)
    cache = stack.enter_context(kvcairn.connect(", ".join(str(node.address) for node in nodes), timeout=30))
    run.turn(cache, HYBRID, 100, expect=75)
    assert run.resumes_at(connect(nodes[1]), HYBRID) == 100


def test_many_threads_in_a_small_node_get_exact_bytes_or_a_miss(local_node, connect, tmp_path):
    node = local_node(1 << 20, disk=tmp_path, disk_bytes=4 << 20)
    caches, prompt = [connect(node), connect(node, shared_memory=False)], Run(32)

    def converse(seed):
        cache, run, resumed = caches[seed % 2], prompt.branch(32, 200, seed), 0
        for length in range(40, 200, 23):
            with cache.match(HYBRID, run.tokens[:length]) as hit:
                run.check(hit, HYBRID)
                resumed += hit.length
                run.store(cache, HYBRID, length, after=hit)
        return resumed

    with ThreadPoolExecutor(6) as pool:
        assert sum(pool.map(converse, range(1, 61))) > 0
    assert metric(node, "evictions_total", budget="disk") > 0
    assert metric(node, "errors_total") == 0


@pytest.mark.parametrize(("start", "end", "shared"), [(32, 40, 32), (31, 40, 16), (66, 69, 64), (0, 70, 0)])
def test_the_same_text_with_another_image_misses_from_that_image_on(cache, start, end, shared):
    run, cat = Run(70), [(start, end, "cat")]
    assert run.store(cache, ATTENTION, media=cat) == 70
    for media, length in ((cat, 70), ([(start, end, "dog")], shared), ([], shared)):
        with cache.match(ATTENTION, run.tokens, media=media) as hit:
            assert hit.length == length
            run.check(hit, ATTENTION)


def test_an_image_that_ends_where_a_page_starts_is_not_in_that_page():
    keys = Keys(ATTENTION.info, range(48), [(10, 16, "cat")])
    assert keys.chain[2] == hashing.page_key(keys.chain[1], np.arange(16, 32, dtype="<u4").tobytes())
    with pytest.raises(ValueError, match="start, end, content hash"):
        Keys(ATTENTION.info, range(48), [(10, 10, "cat")])


@pytest.mark.parametrize("has_tenants", [False, True])
def test_only_a_node_without_tenants_sends_from_its_own_memory(
    has_tenants, local_node, connect, tmp_path, monkeypatch
):
    sends, send_file, credential = [], Channel.send_file, "c" * 32
    monkeypatch.setattr(Channel, "send_file", lambda *args: sends.append(send_file(*args)))
    (tmp_path / "tenants.toml").write_text(f'[tenants.a]\ncredentials = ["{credential}"]\n')
    node = local_node(tenants=tmp_path / "tenants.toml" if has_tenants else None)
    cache = connect(node, shared_memory=False, credential=credential)
    space, run = kvcairn.Space("test/large@1", ATTENTION.layout, 256), Run(2100)
    run.store(cache, space)
    assert run.resumes_at(cache, space) == 2100
    assert bool(sends) != has_tenants
