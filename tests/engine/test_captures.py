"""Where checkpoints are taken, and what a later prompt then has to compute."""

import errno
import threading
from unittest import mock

import pytest
import torch

import kvcairn
from kvcairn.model.signals import Signals, session_digest
from kvcairn_engine.http.chat import chat_prompt
from kvcairn_engine.model.sampling import Sample, Sampler, Sampling
from tests.engine.models import END
from tests.engine.rig import Rig, some_tokens
from tests.support import MOVES, metric, wait_for

BOTH_KINDS = pytest.mark.parametrize("architecture", ["qwen3_5_text", "llama"])


def script(monkeypatch, tokens):
    """Make the model say these tokens, and then its own."""
    tokens, sample = list(tokens), Sampler.sample
    monkeypatch.setattr(
        Sampler, "sample", lambda *args: Sample(tokens.pop(0), 0, []) if tokens else sample(*args)
    )


@BOTH_KINDS
def test_12000_tokens_in_and_16_out_leave_a_checkpoint_at_12015(rig, architecture):
    rig = rig(architecture, page_tokens=64)
    first = rig.generate(some_tokens(12_000, seed=0), 16)
    next_turn = first.tokens + some_tokens(30, seed=1)
    assert rig.resumes_at(next_turn) == 12_015
    assert rig.generate(next_turn).cached_tokens == 12_015
    assert rig.passes == [31]


@BOTH_KINDS
def test_a_prompt_equal_to_a_checkpoint_runs_only_the_head_under_its_own_sampling(rig, architecture):
    rig, prompt = rig(architecture), some_tokens(40, seed=0)
    hot = Sampling(temperature=1.5, seed=3, logprobs=3)
    greedy = rig.generate(prompt, 5).tokens
    assert rig.generate(prompt, sampling=hot).cached_tokens == 40
    assert rig.passes == []
    head_only = rig.steps[0].sample
    assert rig.generate(prompt, sampling=hot, salt="cold").cached_tokens == 0
    assert head_only == rig.steps[0].sample
    assert head_only.token != greedy[40]
    assert rig.generate(prompt, 5).tokens == greedy


def test_whole_pages_without_a_hidden_vector_run_their_last_token_again(rig):
    rig, prompt = rig("llama"), some_tokens(40, seed=0)
    rig.generate(prompt)
    rig.resumes_at(prompt)
    assert rig.generate(prompt[:32], 4).tokens == rig.generate(prompt[:32], 4, salt="cold").tokens
    assert rig.generate(prompt[:16]).cached_tokens == 15
    assert rig.passes == [1]


@BOTH_KINDS
def test_a_template_that_drops_its_generation_prompt_resumes_just_before_it(rig, architecture):
    rig, messages = rig(architecture), [{"role": "user", "content": "Where is my order, please?"}]
    prompt, history = chat_prompt(rig.model.tokenizer, messages, {})
    assert rig.model.tokenizer.decode(prompt[history:]) == "<assistant><think>"
    rig.generate(prompt, 4, history=history)
    messages += [{"role": "assistant", "content": "In Ghent."}, {"role": "user", "content": "Thanks."}]
    assert rig.resumes_at(chat_prompt(rig.model.tokenizer, messages, {})[0]) == history
    assert [rig.captures(place, "stored") for place in ("history_end", "prompt_end", "generation_end")] == [
        1
    ] * 3
    rig.assert_resumes_truly(prompt[:history])


def test_the_third_prompt_with_a_shared_start_resumes_at_the_fork(rig, node):
    rig, shared, cached = rig(), some_tokens(40, seed=0), []
    for seed in (1, 2, 3):
        cached.append(rig.generate(shared + some_tokens(30, seed)).cached_tokens)
        wait_for(lambda: not rig.engine.checkpoints._capturing)
    wait_for(lambda: metric(node, "lookups_total", reason="no_state") == 1)
    assert cached == [0, 0, 32]
    assert rig.captures("fork", "stored") == 1
    rig.assert_resumes_truly(shared[:32])


@pytest.mark.parametrize("state_at", [32, 0])
def test_kv_beyond_the_last_state_is_no_hit_and_the_output_is_the_cold_one(rig, state_at):
    rig, prompt = rig(pool_bytes=0), some_tokens(70, seed=0)
    checkpoints = rig.engine.checkpoints
    if state_at:
        rig.generate(prompt[:state_at])
    last = rig.model.forward(prompt[:64], 0, None)
    pages = checkpoints.snapshots.take(last.cache, 64, last.hidden[-1]).kv
    assert rig.cache.store(checkpoints.space, prompt[:64], pages).result() == 64
    generation = rig.generate(prompt, 8)
    assert generation.cached_tokens == state_at
    assert generation.tokens == rig.generate(prompt, 8, salt="cold").tokens


@BOTH_KINDS
def test_an_end_token_was_never_run_and_is_not_in_the_checkpoint(rig, architecture, monkeypatch):
    rig, prompt = rig(architecture), some_tokens(20, seed=0)
    script(monkeypatch, [5, 6, END])
    generation = rig.generate(prompt, 10, ignore_eos=False)
    assert rig.steps[-1].finish_reason == "stop"
    assert rig.resumes_at([*generation.tokens, 1]) == 22
    rig.assert_resumes_truly(generation.tokens[:22])


@BOTH_KINDS
def test_tokens_that_a_stop_string_cut_are_not_in_the_checkpoint(rig, architecture, monkeypatch):
    rig, prompt = rig(architecture), some_tokens(20, seed=0)
    script(monkeypatch, rig.model.tokenizer.encode("a STOx b STOP"))
    generation = rig.generate(prompt, 30, stop=("STOP",), history=10)
    assert "".join(step.text for step in rig.steps) == "a STOx b "
    assert rig.resumes_at(generation.tokens) == 29
    rig.assert_resumes_truly(generation.tokens[:29])


@BOTH_KINDS
def test_an_abort_publishes_what_was_run(rig, architecture):
    rig = rig(architecture)
    generation = rig.start(some_tokens(20, seed=0), 100)
    for _ in range(5):
        rig.step(generation)
    rig.engine.scheduler.abort(generation)
    assert rig.resumes_at(generation.tokens) == 24
    rig.assert_resumes_truly(generation.tokens[:24])


def test_a_pass_that_fails_half_way_publishes_nothing(rig):
    rig = rig()
    generation = rig.start(some_tokens(20, seed=0), 100)
    for _ in range(3):
        rig.step(generation)
    rig.model.module.model.layers[2].register_forward_hook(lambda *_: torch.ones(2).item())
    with pytest.raises(RuntimeError):
        rig.finish(generation)
    assert rig.resumes_at(generation.tokens) == 20


def test_with_no_free_slot_a_capture_is_skipped_and_counted_and_decoding_goes_on(rig, monkeypatch):
    rig, unstuck, store = rig(capture_slots=1), threading.Event(), kvcairn.Cache.store
    monkeypatch.setattr(
        kvcairn.Cache, "store", lambda *args, **options: unstuck.wait() and store(*args, **options)
    )
    generation = rig.generate(some_tokens(20, seed=0), 10)
    unstuck.set()
    assert len(generation.tokens) == 30
    assert rig.captures("generation_end", "skipped") == 1
    assert rig.resumes_at(generation.tokens) == 20
    rig.assert_resumes_truly(generation.tokens[:20])  # Ten steps ran between its capture and its store.


def test_a_failed_load_or_a_dead_node_gives_the_cold_output(folder_of, node_process, connect, monkeypatch):
    def fail(*_, **__):
        raise kvcairn.LoadFailed("damaged")

    node, prompt = node_process(), some_tokens(40, seed=0)
    rig = Rig(folder_of("qwen3_5_text"), connect(node), pool_bytes=0)
    cold = rig.generate(prompt, 8).tokens
    monkeypatch.setattr(kvcairn.Hit, "load", fail)
    after_failure = rig.generate(prompt, 8)
    rig.resumes_at(prompt)
    node.kill()
    for generation in (after_failure, rig.generate(prompt, 8)):
        assert (generation.tokens, generation.cached_tokens) == (cold, 0)
    wait_for(lambda: rig.captures("generation_end", "dropped"))


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), ConnectionResetError()])
@pytest.mark.parametrize("shared_memory", [True, False], ids=["shm", "tcp"])
def test_an_error_in_a_store_or_load_gives_the_cold_output_and_caching_resumes(
    folder_of, node, connect, stack, error, shared_memory
):
    rig = Rig(folder_of("qwen3_5_text"), connect(node, shared_memory=shared_memory), pool_bytes=0)
    stack.callback(rig.engine.close)
    storing, loading = MOVES[shared_memory]
    cold = rig.generate(prompt := some_tokens(40, seed=0), 8, salt="cold").tokens
    rig.resumes_at(prompt)
    with mock.patch(storing, side_effect=error):
        assert rig.generate(prompt, 8).tokens == cold
        wait_for(lambda: rig.captures("generation_end", "dropped"))
    wait_for(lambda: rig.generate(prompt, 8).cached_tokens == 40)
    with mock.patch(loading, side_effect=error):
        generation = rig.generate(prompt, 8)
    assert (generation.tokens, generation.cached_tokens, rig.cache.stats()["loads_failed"]) == (cold, 0, 1)
    wait_for(lambda: rig.generate(prompt, 8).cached_tokens == 40)


def test_the_last_capture_says_how_the_request_finished_and_each_names_its_session(rig, node, monkeypatch):
    rig, recorder, finishes = rig("llama"), node.services.recorder, []
    for seed, reply in enumerate([[5, 9, END], [6, 9, END], [5, 8, END], [5, 6, 7]]):
        script(monkeypatch, reply)
        with mock.patch.object(recorder, "stored") as stored:
            rig.resumes_at(rig.generate(some_tokens(20, seed), 3, ignore_eos=False, session="chat").tokens)
        *earlier, last = (call.args[1].signals for call in stored.mock_calls)
        assert earlier == [Signals(session=session_digest("chat"))] and last.session == earlier[0].session
        finishes.append(last.finish)
    assert finishes[0] == finishes[1] != finishes[2] and finishes[3] == "length"
