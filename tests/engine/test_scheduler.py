"""Chunks, batches and the pool."""

import asyncio

import pytest
import torch

from kvcairn_engine.model.model import Model
from kvcairn_engine.model.sampling import Sampling
from kvcairn_engine.scheduling.generation import Request
from kvcairn_node.index.tree import CHECKPOINT, PAGE
from tests.engine import models
from tests.engine.rig import some_tokens
from tests.support import metric, wait_for

SEEDED = Sampling(temperature=1.0, seed=5, logprobs=0)


def logprobs(generation):
    return [step.sample.logprob for step in generation.news[:-1]]


def assert_same(generation, reference):
    assert generation.tokens == reference.tokens
    assert logprobs(generation) == pytest.approx(logprobs(reference), abs=2e-4)


@pytest.mark.parametrize(
    "architecture", ["llama", "deepseek_v3", "qwen3_5_text", "granitemoehybrid", "gemma3_text"]
)
def test_chunked_and_whole_prefill_give_the_same_tokens_and_pages(rig, node, architecture):
    whole, chunked, prompt = (
        rig(architecture, chunk_tokens=0),
        rig(architecture, chunk_tokens=32),
        some_tokens(120, 0),
    )
    positions = []
    chunked.model.module.register_forward_pre_hook(
        lambda _module, _arguments, named: positions.append(named["position_ids"][0].tolist()),
        with_kwargs=True,
    )

    def entries():
        with node.storage.locked() as index:
            return index.tree.count[PAGE], index.tree.count[CHECKPOINT]

    def run(one, sampling, salt):
        before, generation = entries(), one.generate(prompt, 6, sampling=sampling, salt=salt)
        one.resumes_at(prompt)
        return generation, [now - then for now, then in zip(entries(), before, strict=True)]

    for sampling in (Sampling(logprobs=0), SEEDED):
        positions.clear()
        (reference, of_whole), (generation, of_chunks) = (
            run(one, sampling, f"{id(one)} {sampling}") for one in (whole, chunked)
        )
        assert (whole.passes, chunked.passes) == ([120] + [1] * 5, [32, 32, 32, 24] + [1] * 5)
        assert [at for each in positions for at in each] == list(range(125))
        assert_same(generation, reference)
        assert of_whole == of_chunks == [125 // 16, 2]


def test_a_finished_chunk_is_stored_while_its_prompt_goes_on_and_samples_nothing(rig):
    one, prompt = rig("llama", chunk_tokens=32), some_tokens(120, 0)
    generation = one.start(prompt, 4, sampling=SEEDED)
    generator = generation._sampler._random.get_state()
    for length in (32, 64, 96):
        one.step(generation)
        assert (one.resumes_at(prompt), generation.cache.get_seq_length(), generation.news) == (
            length,
            length,
            [],
        )
    assert torch.equal(generator, generation._sampler._random.get_state())


def test_chunks_after_a_restore_end_on_pages(rig):
    one, prompt = rig(chunk_tokens=32), some_tokens(120, 0)
    one.generate(prompt[:21])
    assert one.generate(prompt).cached_tokens == 21
    assert one.passes == [27, 32, 32, 8]


def test_streams_gain_a_token_and_a_short_prompt_gets_its_turn_between_a_long_one_s_chunks(rig):
    one = rig(chunk_tokens=32, cached=False)
    stream, long, short = (one.start(some_tokens(length, 0), 50) for length in (5, 320, 20))
    one.step(stream)
    for step in range(2, 9):
        one.shapes.clear()
        one.step(stream, long, short)
        assert stream.replied == step and sum(tokens for tokens in one.passes if tokens > 1) <= 32
    assert (long.computed, long.replied, short.replied) == (6 * 32, 0, 6)


@pytest.mark.parametrize("architecture", models.ARCHITECTURES)
def test_a_batch_gives_each_request_its_own_tokens_and_checkpoint(rig, architecture):
    """Around a sliding window of 24, and with requests that join and leave."""
    one = rig(architecture)
    cases = [(some_tokens(length, length), count) for length, count in ((3, 9), (20, 12), (45, 4), (30, 7))]
    references = [one.generate(*case, sampling=SEEDED, salt="alone") for case in cases]
    batch = [one.start(*case, sampling=SEEDED) for case in cases]
    for _ in range(3):
        one.step(*batch[:3])
    one.shapes.clear()
    one.finish(*batch)
    assert one.shapes[:4] == [(1, 30), (3, 1), (3, 1), (3, 1)] and max(one.passes[1:]) == 1
    for generation, reference in zip(batch, references, strict=True):
        assert_same(generation, reference)
        one.assert_resumes_truly(generation.tokens[:-1])


def test_short_requests_are_not_padded_to_a_long_one(rig):
    one = rig("llama", cached=False, chunk_tokens=0)
    batch = [one.start(some_tokens(length, 0), 2) for length in (5, 1500, 300, 800)]
    one.finish(*batch)
    assert one.shapes[4:] == [(2, 1), (2, 1)]


def test_a_request_whose_client_does_not_read_gives_its_room_back(rig):
    engine = rig("llama", max_running=1).engine

    async def two():
        async with (
            engine.running(Request([1, 2], 3)),
            asyncio.timeout(60),
            engine.running(Request([3], 1)) as (_, news),
        ):
            return await news.get()

    assert asyncio.run(two()).finish_reason


def test_a_model_that_ignores_the_padding_is_not_batched(rig, monkeypatch, caplog):
    run = Model._run
    monkeypatch.setattr(
        Model, "_run", lambda *arguments: run(*arguments[:-1], {"input_ids": arguments[-1]["input_ids"]})
    )
    one = rig("llama")
    one.finish(*(one.start(some_tokens(length, 0), 3) for length in (5, 9)))
    assert "one request at a time" in caplog.text and {rows for rows, _ in one.shapes} == {1}


def test_head_only_hits_share_one_pass_and_one_failure_ends_only_its_own_request(rig):
    one, prompts = rig(), [some_tokens(20 + seed, seed) for seed in range(3)]
    references, heads = [one.generate(prompt, 3, sampling=SEEDED) for prompt in prompts], []
    one.model.module.lm_head.register_forward_hook(
        lambda _module, inputs, _output: heads.append(len(inputs[0]))
    )
    hits = [one.start(prompt, 3, sampling=SEEDED) for prompt in prompts]
    hits[1]._sampler = None
    one.shapes.clear()
    one.step(*hits)
    assert (heads, one.shapes) == ([3], []) and isinstance(hits[1].news[-1], AttributeError)
    one.finish(*hits[::2])
    for generation, reference in zip(hits[::2], references[::2], strict=True):
        assert_same(generation, reference)


@pytest.mark.parametrize("architecture", ["qwen3_5_text", "llama"])
def test_a_recent_sequence_resumes_from_the_pool_and_an_evicted_one_from_the_node(rig, node, architecture):
    one = rig(architecture, pool_bytes=150_000)
    first = one.generate(some_tokens(40, 0), 5, id="first")
    prompt, resumed = [*first.tokens, 1, 2], []
    for source in ("pool", "cache"):
        generation = one.start(prompt, 4, sampling=SEEDED, id=source)
        generation._checkpoints = None  # So that the next finds the same hit.
        one.finish(generation)
        assert (generation.cached_tokens, one.count("restores", source=source)) == (44, 1)
        if source == "pool":
            assert metric(node, "loaded_bytes_total") == 0
        resumed.append(logprobs(generation))
        for seed in range(1, 6):
            one.resumes_at(one.generate(some_tokens(40, seed), salt=source).tokens)
    assert resumed[0] == resumed[1]
    assert 0 < one.engine.checkpoints.pool.used <= 150_000


def test_only_what_comes_from_the_node_is_saved_and_at_a_measured_rate(rig, node):
    one, other = rig(pool_bytes=150_000), rig()
    prompt = [*one.generate(some_tokens(40, 0), 5).tokens, 1, 2]
    assert one.generate([*prompt, 3], 1).cached_tokens == 44
    wait_for(lambda: metric(node, "first_token_seconds_count") == 2)
    assert metric(node, "first_token_seconds_count", source="engine") == 1
    assert metric(node, "loaded_tokens_total") == metric(node, "saved_gpu_seconds_total") == 0

    other.generate(some_tokens(40, 1), 1)
    loaded = other.generate([*prompt, 4], 1).cached_tokens
    wait_for(lambda: metric(node, "first_token_seconds_count", source="cache"))
    assert metric(node, "loaded_tokens_total") == loaded >= 44
    assert metric(node, "saved_gpu_seconds_total") > 0


def test_the_pool_is_not_used_for_another_history_and_keeps_the_origins_of_its_own(rig, node):
    one, other, prompt = rig(), rig(chunk_tokens=16), some_tokens(40, 0)
    late = other.start(prompt, id="other")
    one.resumes_at(one.generate(prompt, id="one").tokens)
    other.finish(late)
    other.resumes_at(prompt)

    # The node has both histories, and offers the newer.
    continued = one.generate([*prompt, 1], id="next")
    assert (one.count("restores", source="pool"), one.count("restores", source="cache")) == (0, 1)
    last = one.generate(continued.tokens + some_tokens(40, 1), id="last")
    assert one.count("restores", source="pool") == 1
    wait_for(lambda: one.resumes_at(last.tokens) == len(last.tokens) - 1)
    with one.cache.match(one.engine.checkpoints.space, last.tokens) as hit:
        assert {origin.run for _, origin in hit.origins} == {"other", "last"}
