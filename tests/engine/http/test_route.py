"""Prefill, decode and combined engines as processes, behind `kvcairn route`."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from benchmarks.rig import freeze
from kvcairn.model.page_format import page_bytes
from kvcairn_cli.common.processes import Child, start_engine
from kvcairn_engine.http.router import SLACK
from kvcairn_engine.model.sampling import Sampling
from tests.engine.http.test_openai import TOKEN_IDS, cached, client_of
from tests.engine.rig import some_tokens
from tests.support import http_get, metric, wait_for


def complete(server, prompt, count=6, **options):
    settings = {"model": "m", "prompt": prompt, "max_tokens": count, "temperature": 1, "seed": 3}
    return client_of(server).completions.create(**settings, extra_body=TOKEN_IDS, **options)


def tokens_of(response):
    return response.choices[0].token_ids


def computed(engine):
    return metric(engine, "engine_prompt_tokens_total", source="computed")


@pytest.fixture
def start(folder_of, node, stack):
    def start(*roles):
        flags = ("--cache", node.address, "--page-tokens", 16, "--prefill-chunk-size", 32, "--role")
        engines = [
            stack.enter_context(start_engine(folder_of("qwen3_5_text"), *flags, role)) for role in roles
        ]
        return stack.enter_context(
            Child.start("route", "--port", 0, *(engine.url for engine in engines))
        ), *engines

    return start


def test_a_dialogue_through_prefill_and_decode_and_the_loss_of_each(start, rig, node):
    router, prefill, decode, spare = start("prefill", "decode", "decode")
    combined, prompt, reused = rig(chunk_tokens=32), [], 0

    def expected(prompt, count=6):
        return combined.generate(prompt, count, sampling=Sampling(1.0, seed=3), salt="combined").tokens[
            len(prompt) :
        ]

    for turn in range(3):
        prompt, before = prompt + some_tokens(70, turn), computed(prefill)
        response = complete(router, prompt)
        assert tokens_of(response) == expected(prompt) and cached(response) == len(prompt)
        assert computed(prefill) - before == len(prompt) - reused
        prompt += tokens_of(response)
        reused = len(prompt) - 1
        wait_for(lambda: combined.resumes_at(prompt) == reused)  # noqa: B023
    assert computed(decode) == metric(prefill, "engine_generated_tokens_total") == 0
    assert (
        metric(decode, "engine_generated_tokens_total"),
        metric(spare, "engine_generated_tokens_total"),
    ) == (18, 0)
    # Each page was sent once, by the side that computed it.
    space = combined.engine.checkpoints.space
    with combined.cache.match(space, prompt) as hit:
        sides = [f"serve:{engine.url.rpartition(':')[2]}" for engine in (prefill, decode)]
        assert (hit.origins[0][1].engine, hit.origins[-1][1].engine) == tuple(sides)
    sent = metric(decode, "client_events_total", event="bytes_sent")
    assert 0 < sent <= 3 * (page_bytes(space) + hit.ticket.checkpoint_bytes + page_bytes(space))
    with pytest.raises(openai.BadRequestError, match="kvcairn route"):
        complete(prefill, prompt)

    with ThreadPoolExecutor() as threads:
        # The decoder computes what a lost prefill has left.
        long = some_tokens(2000, 9)
        pending = threads.submit(complete, router, long)
        wait_for(lambda: metric(prefill, "engine_running"))
        prefill.kill()
        assert tokens_of(pending.result()) == expected(long) and computed(decode) + computed(spare) > 0

        # A reply that has not begun goes to another decoder.
        pending = threads.submit(complete, router, prompt, 150)
        wait_for(lambda: metric(decode, "engine_running"))
        decode.kill()
        assert tokens_of(pending.result()) == expected(prompt, 150)

    # A client that leaves frees its engine, and a stream whose engine is lost ends with an error.
    with complete(router, prompt, 10_000, stream=True) as stream:
        next(stream)
    wait_for(
        lambda: metric(spare, "engine_requests_total", end="abort") and not metric(spare, "engine_running")
    )
    assert not any(
        engine["requests"] for engine in json.loads(http_get(f"{router.url}/health"))["engines"].values()
    )
    with (
        pytest.raises(openai.APIError, match="lost in the middle"),
        complete(router, prompt, 10_000, stream=True) as stream,
    ):
        for _ in stream:
            spare.kill()
    with pytest.raises(openai.InternalServerError, match="no decode or combined engine is up"):
        complete(router, prompt)


@pytest.mark.long
def test_a_conversation_stays_with_its_replica_unless_that_is_overloaded_or_frozen(start, stack):
    router, *replicas = start("combined", "combined")

    def replica_of(messages):
        before = [metric(replica, "engine_requests_total") for replica in replicas]
        client_of(router).chat.completions.create(model="m", messages=messages, max_tokens=2)
        return [metric(r, "engine_requests_total") - n for r, n in zip(replicas, before, strict=True)].index(
            1
        )

    system = {"role": "system", "content": "Be brief."}
    chats = [[system, {"role": "user", "content": name}] for name in ("Ada", "Bo")]
    homes = [replica_of(chat) for chat in chats]
    assert sorted(homes) == [0, 1]
    for chat in chats:
        chat += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
    assert [replica_of(chat) for chat in (chats[1], chats[1], chats[0])] == [homes[1], homes[1], homes[0]]

    endless = {
        "model": "m",
        "messages": chats[0],
        "stream": True,
        "max_tokens": 16_000,
        "extra_body": TOKEN_IDS,
    }
    streams = [
        stack.enter_context(client_of(router).chat.completions.create(**endless)) for _ in range(SLACK)
    ]
    assert metric(replicas[homes[0]], "engine_running") == SLACK
    assert replica_of(chats[0]) == homes[1]

    # A frozen engine's stream ends with an error, and a reply that has not begun goes to the other.
    with complete(router, [1], 10_000, stream=True) as stream, ThreadPoolExecutor() as threads:
        next(stream)
        pending = threads.submit(complete, router, [2], 200)
        wait_for(lambda: metric(replicas[homes[1]], "engine_running") == 2)
        freeze(replicas[homes[1]].process)
        stack.callback(replicas[homes[1]].kill)
        with pytest.raises(openai.APIError, match="lost in the middle"):
            list(stream)
        for each in streams:
            each.close()
        assert len(tokens_of(pending.result())) == 200
