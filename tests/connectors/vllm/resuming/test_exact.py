"""One process stores, and another resumes at the exact token."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.rig import free_port
from kvcairn.util.address import Address
from tests.client.transfer.test_forms import leave_only_on_disk
from tests.connectors.vllm.conftest import SMOL, transfer_config
from tests.connectors.vllm.turns import REPLY, cold, first_turn, is_same, prompt, resumes_at
from tests.support import metric, wait_for


@pytest.mark.parametrize("kind", [SMOL, "qwen3_5_text", "granitemoehybrid", "gemma3_text"])
def test_a_conversation_resumes_where_generation_ended(kind, model, engine, node):
    """Each way of running stores for the next, which differs from it."""
    ways = list(itertools.product((True, False), repeat=2))
    engines = [
        engine(
            model(kind),
            transfer_config(node.address, shared_memory=caching),
            enable_prefix_caching=caching,
            async_scheduling=overlapped,
            kv_cache_memory_bytes=64 << 20,
            variables={"SHIM_ORDER": "packed" if overlapped else "split"},
        )
        for caching, overlapped in ways
    ]
    for seed, (writer, reader) in enumerate(itertools.pairwise([*engines, engines[0]])):
        block = engines[0].block()
        assert block == 128
        for length in (block, block + 22) if kind == SMOL else (2 * block - 1, 2 * block, 2 * block + 1):
            tokens = first_turn(writer, length, seed)
            reference = cold(reader, tokens)
            reader.forget()
            assert resumes_at(reader, tokens, reference) == length

        if seed == 0 or kind != SMOL:
            tokens = first_turn(writer, 70, seed)
            reference = cold(reader, tokens)
            (control,) = reader.generate_with_zeroed_loads([tokens], REPLY)
            assert control["cached"] == 70 and control["tokens"] != reference["tokens"]
        if kind == SMOL:
            continue

        # A stop token is noticed one step late under async scheduling, and the state has then gone past it.
        opening = prompt(90, seed)
        said = cold(writer, opening)["tokens"]
        last = max(at for at, token in enumerate(said[:-2]) if token not in said[:at])
        assert writer.generate([opening], REPLY, stop_token_ids=[said[last]])[0]["tokens"] == said[: last + 1]
        late = ways[seed][1] and kind in ("qwen3_5_text", "granitemoehybrid")
        assert resumes_at(reader, opening + said[: last + 1] + prompt(9)) == 90 + last + late


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma3_text"])
def test_prompts_that_part_from_a_conversation_still_hit(kind, model, engine, node):
    one, other = (engine(model(kind), transfer_config(node.address)) for _ in range(2))
    # A template that renders the reply anew: the state at the prompt's last block serves.
    question = prompt(300)
    one.generate([question], REPLY)
    assert resumes_at(other, question + prompt(40)) == 256

    # A shared system prompt: the second finds pages but no state, and leaves one there for the third.
    system = prompt(290)
    assert resumes_at(one, system + prompt(200, 1)) == 0
    assert resumes_at(other, system + prompt(200, 2)) == 0
    assert other.counts()["lookups:no_state"] == 1
    one.forget()
    assert resumes_at(one, system + prompt(200, 3)) == 256


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text", "gemma3_text"])
def test_replicas_that_each_computed_the_system_prompt_resume_one_another(kind, model, engine, node, connect):
    """They cut it into other chunks. Each then has a hit of its own, and loads the rest."""
    replicas = [
        engine(model(kind), transfer_config(node.address), max_num_batched_tokens=chunk)
        for chunk in (128, 1024)
    ]
    system, turns = prompt(270), []
    for number, replica in enumerate(replicas):
        tokens = system + prompt(30, number)
        (reply,) = replica.generate([tokens], REPLY, prompt_logprobs=0)  # So that it loads nothing.
        assert reply["cached"] == 0
        turns.append(tokens + reply["tokens"] + prompt(10))
    for replica, tokens in zip(replicas, reversed(turns), strict=True):
        assert resumes_at(replica, tokens) == 307
        assert replica.counts()["loaded_tokens"] == 307 - 256
        assert replica.counts()["gated_requests:prompt_logprobs"] == 1


def test_a_block_of_four_kernel_pages_is_right_whether_local_external_or_half_each(model, engine, node):
    transfer, options = transfer_config(node.address), {"kernel_block": 32, "max_num_batched_tokens": 128}
    one, other = (engine(model("qwen3_5_text"), transfer, **options) for _ in range(2))
    assert (one.block(), one.kernel_blocks()) == (128, {32})
    tokens = first_turn(one, 256)
    reference = cold(other, tokens)

    def local_and_loaded(replica):
        before = replica.counts()["loaded_tokens"]
        cached = resumes_at(replica, tokens, reference)
        loaded = replica.counts()["loaded_tokens"] - before
        return cached - loaded, loaded

    other.forget()
    assert local_and_loaded(other) == (0, 256)
    assert local_and_loaded(other) == (256, 0)
    other.forget()
    other.generate([tokens[:140]], 1, prompt_logprobs=0)
    assert local_and_loaded(other) == (128, 128)


def test_strict_histories_are_never_joined_to_a_local_hit(model, engine, node):
    transfer = transfer_config(node.address, histories="strict")
    one, other = (engine(model("qwen3_5_text"), transfer, max_num_batched_tokens=128) for _ in range(2))
    tokens = first_turn(one, 300)
    other.generate([tokens[:140]], 1)
    assert resumes_at(other, tokens) == 128
    assert other.counts()["loads:another_history"] == 1

    # With no local hit, the restored run is the saved one's, bit for bit.
    tokens = prompt(200)
    (whole,) = one.generate([tokens], 2 * REPLY, salt="uninterrupted")
    one.generate([tokens], REPLY)
    (rest,) = other.generate([tokens + whole["tokens"][:REPLY]], REPLY)
    assert (rest["cached"], rest["logprobs"]) == (200 + REPLY - 1, whole["logprobs"][REPLY:])


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_prefill_hands_over_to_decode(kind, model, engine, node):
    prefill = engine(model(kind), transfer_config(node.address, "kv_producer"), async_scheduling=True)
    decode = engine(model(kind), transfer_config(node.address, "kv_consumer"))
    tokens, asked = prompt(333), {"kv_transfer_params": {"do_remote_decode": True}}
    reference = cold(decode, tokens)
    # Nothing is sent until the prefill engine settles, so the decoder has to wait.
    (first,) = prefill.generate([tokens], 1, extra_args=asked, settle=False)
    with ThreadPoolExecutor() as threads:
        handed = {"kv_transfer_params": first["handed_over"]}
        cached = threads.submit(resumes_at, decode, tokens, reference, extra_args=handed)
        wait_for(lambda: metric(node, "lookups_total") > 2)
        prefill.settle()
    assert cached.result() == 332
    assert not any(name.startswith("saves") for name in decode.counts())
    assert not any(name.startswith("lookups") for name in prefill.counts())
    assert prefill.prepares_a_save_in_its_first_step(prompt(333, 1), extra_args=asked)
    assert not prefill.prepares_a_save_in_its_first_step(prompt(333, 2))


@pytest.mark.parametrize(("prefix_caching", "copies"), [(True, 1), (False, 4)])
def test_requests_that_arrive_together_load_their_common_prefix_once(
    model, engine, node, prefix_caching, copies
):
    one = engine(model("llama"), transfer_config(node.address), enable_prefix_caching=prefix_caching)
    prompts = [prompt(384) + prompt(30, seed) for seed in range(5)]
    one.generate([prompts.pop()], 2)
    one.forget()
    replies = one.generate(prompts, REPLY)
    assert [reply["cached"] for reply in replies] == [384] * 4
    assert one.counts()["loaded_tokens"] == 384 * copies
    assert all(is_same(reply, cold(one, tokens)) for reply, tokens in zip(replies, prompts, strict=True))


def test_reports_add_up_to_one_summary(model, engine, node):
    one = engine(model("llama"), transfer_config(node.address))
    fast, slow = {"load_bytes": 9e9, "load_seconds": 1.0}, {"load_bytes": 1e9, "load_seconds": 4.0}
    summary = one.summary(fast, {"asked_tokens": 10, "loaded_tokens": 10}, slow, {"asked_tokens": 30})
    assert (summary["load_gb_per_s"], summary["hit_rate"], summary["asked_tokens"]) == (2.0, 0.25, 40)


def test_seeded_sampling_goes_on_as_if_it_had_not_stopped(model, engine, node):
    one, other = (engine(model("qwen3_5_text"), transfer_config(node.address)) for _ in range(2))
    tokens, sampling = prompt(150), {"temperature": 1.0, "seed": 7}
    whole = cold(one, tokens, 2 * REPLY, **sampling)
    assert whole["tokens"] != cold(one, tokens, 2 * REPLY, **sampling | {"seed": 8})["tokens"]
    (first,) = one.generate([tokens], REPLY, **sampling)
    (rest,) = other.generate([tokens + first["tokens"]], REPLY, **sampling)
    assert rest["cached"] == 150 + REPLY - 1
    assert is_same(rest, {name: whole[name][REPLY:] for name in ("tokens", "logprobs")})


def test_an_engine_that_has_slept_caches_again(model, engine, node):
    one = engine(model("qwen3_5_text"), transfer_config(node.address), enable_prefix_caching=False)
    tokens = first_turn(one, 100)
    one.sleep_and_wake()
    assert resumes_at(one, tokens) == 0  # Its weights may have been changed meanwhile.
    assert resumes_at(one, first_turn(one, 110)) == 110


def test_a_request_that_has_to_wait_is_fetched_from_the_disk_meanwhile(model, engine, local_node, tmp_path):
    node = local_node(64 << 20, disk=tmp_path, disk_bytes=256 << 20)
    one = engine(
        model("qwen3_5_text"), transfer_config(node.address), enable_prefix_caching=False, max_num_seqs=1
    )
    reference = cold(one, tokens := first_turn(one, 100))
    leave_only_on_disk(node)
    one.start(prompt(10), 20)
    assert not one.counts()["prefetches"]
    assert one.arrive_beside_others(tokens, REPLY) == "WAITING"
    wait_for(lambda: metric(node, "request_seconds_count", request="prefetch"))
    read = metric(node, "disk_bytes_total", direction="read")
    reply = one.finish()[-1]
    assert reply["cached"] == 100 and is_same(reply, reference) and one.counts()["prefetches"] == 1
    assert 0 < read == metric(node, "disk_bytes_total", direction="read")


def test_a_conversation_from_another_host_is_local_in_its_next_turn(model, engine, local_node):
    far_at, near_at = (Address("127.0.0.1", free_port()) for _ in range(2))
    far = local_node(64 << 20, far_at, peers=(far_at, near_at), shared_memory=False, rebalance=False)
    config = transfer_config(f"{far_at},{near_at}")
    tokens = first_turn(one := engine(model("qwen3_5_text"), config, enable_prefix_caching=False), 100)
    near = local_node(64 << 20, near_at, peers=(far_at, near_at), rebalance=False)
    wait_for(lambda: far.services.neighbours.answering() and near.services.engines.connected())
    (second,) = one.generate([tokens], REPLY)
    assert second["cached"] == 100 and not metric(near, "loaded_bytes_total")
    wait_for(lambda: metric(far, "request_seconds_count", request="prefetch"))
    from_far = metric(far, "loaded_bytes_total")
    assert resumes_at(one, tokens + second["tokens"] + prompt(20)) == len(tokens) + REPLY - 1
    assert wait_for(lambda: metric(near, "loaded_bytes_total", transport="shm"))
    assert metric(far, "loaded_bytes_total") == from_far
