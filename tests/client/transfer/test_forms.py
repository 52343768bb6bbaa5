"""Every form of buffer, into every other, through every tier."""

import dataclasses
import itertools
import secrets

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import kvcairn
import kvcairn_kernels
from benchmarks.rig import Redis
from kvcairn import Buffer, Group, Layout, Space
from kvcairn_node.config import WritePolicy
from kvcairn_node.index.residency import states
from tests.client.transfer.reference import NVFP4, PLAIN, Rank, Sequence, Shape, resume, shapes_for, store
from tests.support import metric, wait_for


@st.composite
def groups(draw):
    kind = draw(st.sampled_from(["attention", "attention", "mla", "draft", "window", "chunk", "state"]))
    layers, heads = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 4]))
    if kind == "state":
        return Group.state(layers, draw(st.sampled_from([1, 100, 5000])))
    dtype = draw(st.sampled_from(["float16", "bfloat16", "float32", "float8_e4m3fn", "nvfp4"]))
    size = draw(st.sampled_from([64, 128] if dtype == "nvfp4" else [5, 32, 64, 128]))
    options = {"window": draw(st.sampled_from([1, 20, 500]))} if kind in ("window", "chunk") else {}
    if kind in ("attention", "mla"):
        options["tokens_per_slot"] = draw(st.sampled_from([1, 1, 4, 8]))
    if dtype != "nvfp4":
        options["value_size"] = draw(st.sampled_from([size, size, 0, 24]))
    return Group(layers, 1 if kind == "mla" else heads, size, dtype, kind=kind, **options)


def shape_of(draw, group):
    shape = draw(st.sampled_from(shapes_for(group)))
    block = 1 if group.kind == "state" else draw(st.sampled_from([4, 16, 48] + [1, 7] * (not shape.swizzled)))
    return dataclasses.replace(shape, block=block, padding=draw(st.sampled_from([0, 0, 3, 64])))


def leave_only_on_disk(node):
    def done():
        with node.storage.locked() as index:
            index.room.give_back(
                index.room.borrow(node.storage.host_bytes, index.shares.named("default")) or b""
            )
            return all(state in (states.FREE, states.ROOT, states.DISK) for state in index.residency.state)

    wait_for(done)


@pytest.fixture(params=["shm", "tcp", "disk", "redis"])
def route(request, local_node, connect, stack, tmp_path):
    """The client that stores, the one that loads, what happens in between, and the tier that must serve."""
    if request.param == "redis":
        url = stack.enter_context(Redis(tmp_path / "redis")).url
        first, second = (local_node(redis=url, redis_write_policy=WritePolicy.THROUGH) for _ in range(2))
        wait_for(lambda: metric(first, "directory_listed") and metric(second, "directory_listed"))
        return (
            connect(first),
            connect(second),
            lambda: wait_for(lambda: not metric(first, "redis_queue_sequences")),
            second,
            "redis",
        )
    if request.param == "disk":
        node = local_node(disk=tmp_path, disk_bytes=256 << 20)
        return connect(node), connect(node), lambda: leave_only_on_disk(node), node, "disk"
    node = local_node()
    return connect(node), connect(node, shared_memory=request.param == "shm"), lambda: None, node, "host"


def test_any_layout_goes_from_any_form_into_any_other(route, device):
    writer, reader, meanwhile, node, tier = route

    @settings(max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
    @given(
        st.lists(groups(), min_size=1, max_size=4),
        st.sampled_from([8, 16, 72]),
        st.integers(1, 200),
        st.data(),
    )
    def round_trip(chosen, page_tokens, length, data):
        space = Space(f"any@{secrets.token_hex()}", Layout(groups=chosen), page_tokens)
        sequence = Sequence(space.layout, length)
        source, target = (
            Rank(
                cache,
                space,
                [shape_of(data.draw, group) for group in chosen],
                length,
                device=device,
                seed=seed,
            )
            for seed, cache in enumerate((writer, reader))
        )
        assert store(writer, space, [source.compute(sequence)], sequence.tokens).stored.result() == length
        meanwhile()
        layers = data.draw(
            st.none() | st.lists(st.sampled_from(list(target.layers)), min_size=1, unique=True)
        )
        wait_for(lambda: resume(reader, space, [], sequence) == length)
        assert (
            resume(reader, space, [target], sequence, layers=layers, by_layer=data.draw(st.booleans()))
            == length
        )

    round_trip()
    assert metric(node, "hit_tokens_total", tier=tier) >= metric(node, "hit_tokens_total") / 2 > 0


@pytest.fixture(params=kvcairn_kernels.instruction_sets())
def every_kernel(request):
    kvcairn_kernels.use(request.param)
    yield
    kvcairn_kernels.use(kvcairn_kernels.instruction_sets()[-1])


@pytest.mark.parametrize(("dtype", "shapes"), [("float16", PLAIN), ("float8_e5m2", PLAIN), ("nvfp4", NVFP4)])
@pytest.mark.parametrize("heads", [1, 2, 8])
def test_each_pair_of_forms(node, connect, every_kernel, dtype, shapes, heads):
    cache = connect(node)
    for number, (source, target) in enumerate(itertools.product(shapes, repeat=2)):
        space = Space(f"pair@{number}", Layout(2, heads, 128, dtype), 32)
        sequence = Sequence(space.layout, 75, number)
        store(cache, space, [Rank(cache, space, [source], 75).compute(sequence)], sequence.tokens)
        assert resume(cache, space, [Rank(cache, space, [target], 75, seed=2)], sequence) == 75


@pytest.mark.parametrize("shape", PLAIN)
def test_blocks_may_start_anywhere_in_a_cache_line(cache, every_kernel, shape):
    space = Space("m@1", Layout(2, 4, 128, "float16"), 32)
    sequence = Sequence(space.layout, 200)
    store(cache, space, [Rank(cache, space, [shape], 200).compute(sequence)], sequence.tokens)
    for items in range(0, 33, 4):
        target = Rank(cache, space, [dataclasses.replace(shape, padding=items)], 200, seed=2)
        assert resume(cache, space, [target], sequence) == 200


def test_a_page_of_32_tokens_comes_back_whole_from_four_blocks_of_8(cache):
    space = Space("m@1", Layout(2, 2, 64, "float16"), 32)
    source, target = (Rank(cache, space, [Shape("packed", 8)], 32, seed=seed) for seed in (1, 2))
    store(cache, space, [source.compute(sequence := Sequence(space.layout, 32))], sequence.tokens)
    assert resume(cache, space, [target], sequence) == 32


MIXED = Layout(
    groups=[
        Group(2, 2, 64, "float16"),
        Group(1, 1, 72, "float16", value_size=0, kind="mla", tokens_per_slot=4),
        Group(1, 2, 64, "nvfp4"),
        Group(1, 2, 32, "float32", kind="window", window=20),
        Group(1, 2, 32, "float16", kind="draft"),
        Group.state(2, 1000),
    ]
)


def test_buffers_and_plain_arrays_store_the_same_bytes(cache):
    space, length = Space("mixed@1", MIXED, 16), 75
    sequence, shapes = Sequence(MIXED, length), [shapes_for(group)[0] for group in MIXED.groups]
    store(cache, space, [Rank(cache, space, shapes, length).compute(sequence)], sequence.tokens)
    with cache.match(space, sequence.tokens) as hit:
        kv, state = hit.load()
    for group, loaded, parts in zip(sequence.groups, kv, sequence.layers, strict=True):
        for array, part in zip(loaded, parts, strict=True):
            kept = {"window": part[:, -20:], "state": part[:, -1:], "mla": part[:, : length // 4]}.get(
                group.kind, part
            )
            if group.kind == "draft":  # One slot on, with the token that it depends on.
                kept = np.concatenate([np.zeros_like(part[:, :1]), part[:, :-1]], 1)
            assert array.tobytes() == kept.tobytes()
    other = Space("mixed@2", MIXED, 16)
    assert state == {} and cache.store(other, sequence.tokens, kv).result() == length
    assert resume(cache, other, [Rank(cache, other, shapes, length, seed=2)], sequence) == length


def test_torch_views_of_one_allocation_are_used_in_place(cache):
    space, allocation = (
        Space("torch@1", Layout(2, 2, 32, "bfloat16"), 16),
        torch.randn(7, 2, 16, 2, 64).bfloat16(),
    )
    layers = [Buffer(allocation[1:, layer].transpose(1, 2), "packed", 16) for layer in range(2)]
    buffers, tokens, before = cache.register(space, layers), list(range(32)), allocation.clone()
    write = cache.prepare(space, tokens)
    buffers.store(write.ticket.result(), torch.tensor([4, 1])).wait()
    assert write.stored.result() == 32
    with cache.match(space, tokens) as hit:
        buffers.load(hit.ticket, [0, 2]).wait()
    before[1], before[3] = before[5], before[2]
    assert torch.equal(allocation, before)


HALF = np.zeros((4, 2, 16, 128), np.float16)
READ_ONLY = np.frombuffer(HALF.tobytes(), np.float16).reshape(HALF.shape)


@pytest.mark.parametrize(
    ("buffer", "why"),
    [
        # With two heads, these two have as many values as the packed form, and the same first axes.
        (Buffer(HALF, "split", 16), r"\(blocks, 2, block, heads, head\) is \(4, 2, 16, 2, 64\)"),
        (Buffer(HALF.reshape(4, 2, 16, 2, 64), "packed", 16), r"is \(4, 2, 16, 128\) here"),
        (Buffer(HALF.transpose(0, 2, 1, 3), "packed", 16), "has the shape"),
        (Buffer(HALF, "packed", 32), "has the shape"),
        (Buffer(HALF.astype(np.float32), "packed", 16), "dtype float32"),
        (Buffer(HALF, "nvfp4", 16), "not for a.* attention group of float16"),
        (Buffer(HALF, "latent", 16), "one head"),
        (Buffer(HALF, "planar", 16), "one head"),
        (Buffer(READ_ONLY, "packed", 16), "read-only"),
        (Buffer(torch.zeros(1, 2, 16, 128).half().expand(4, -1, -1, -1), "packed", 16), "overlap"),
        (Buffer(torch.empty(4, 2, 16, 128, device="meta"), "packed", 16), "on meta"),
        (Buffer(HALF[:0], "packed", 16), "no blocks"),
    ],
)
def test_a_tensor_that_does_not_fit_its_declaration_is_refused(node, connect, buffer, why):
    with pytest.raises(ValueError, match=f"layer 1: .*{why}"):
        connect(node).register(
            Space("m@1", Layout(2, 2, 64, "float16")), [Buffer(HALF, "packed", 16), buffer]
        )


def test_a_planar_block_with_gaps_is_refused(node, connect):
    with pytest.raises(ValueError, match="must be dense"):
        connect(node).register(
            Space("m@1", Layout(1, 1, 32, "float16")), [Buffer(HALF[:, 0, :, :64], "planar", 16)]
        )


def test_other_mistakes_are_refused_at_the_call(node, connect):
    cache, space, good = (
        connect(node),
        Space("m@1", Layout(1, 2, 64, "float16"), 16),
        Buffer(HALF, "packed", 16),
    )
    hybrid = Space("m@1", Layout(groups=[Group.state(1, 256, shards=2)]))
    for arguments, options, why in [
        ((space, [HALF]), {}, "must be a kvcairn.Buffer"),
        ((space, {3: good}), {}, "layers from 0 to 0"),
        ((space, [good]), {"ranks": 3}, "cannot be shared evenly"),
        ((space, [good]), {"rank": 1}, "below ranks"),
        ((hybrid, [Buffer(np.zeros((2, 256), np.uint8), "state")]), {}, "needs shards=1"),
        ((Space("m@1", Layout(1, 2, 64, "float16", True)), [good]), {}, "cannot hold named state"),
    ]:
        with pytest.raises((TypeError, ValueError), match=why):
            cache.register(*arguments, **options)
    buffers, write = cache.register(space, [good]), cache.prepare(space, range(20))
    ticket = write.ticket.result()
    for blocks, why in [
        ([0], "needs 2 block ids"),
        ([0, 4], "blocks 0 to 3"),
        ([-1, 0], "span -1"),
        ([0.5, 1], "integers"),
    ]:
        with pytest.raises(ValueError, match=why):
            buffers.store(ticket, blocks)
    with pytest.raises(ValueError, match="for loads"):
        buffers.load(ticket, [0, 1])
    with pytest.raises(ValueError, match=r"layers \[1\]"):
        buffers.store(ticket, [0, 1], [1])
    write.cancel()
    assert write.stored.result() == 0
    with pytest.raises(ValueError, match="form must be"):
        kvcairn.Buffer(HALF, Shape)
