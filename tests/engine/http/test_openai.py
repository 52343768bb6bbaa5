"""`kvcairn serve` as a process, through the real openai client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers

from kvcairn_cli.common.processes import start_engine
from kvcairn_cli.demo.command import SMOL
from tests.engine.rig import some_tokens
from tests.support import metric, wait_for

QUESTION = [{"role": "user", "content": "Count from one to ten in words, with commas."}]
GREEDY = {"model": SMOL, "temperature": 0, "max_tokens": 12}
TOKEN_IDS = {"ignore_eos": True, "return_token_ids": True}


def client_of(engine):
    return openai.OpenAI(base_url=f"{engine.url}/v1", api_key="unused", max_retries=0)


def cached(response):
    return response.usage.prompt_tokens_details.cached_tokens


@pytest.fixture(scope="module")
def engine():
    with start_engine(SMOL, "--host-memory", "256Mi") as engine:
        yield engine


@pytest.fixture
def client(engine):
    with client_of(engine) as client:
        yield client


def test_a_completion_and_its_logprobs_are_those_of_transformers_itself(client):
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    module = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    prompt = "The three largest cities of Europe are"
    inputs = tokenizer(prompt, return_tensors="pt")
    own = module.generate(
        **inputs, max_new_tokens=12, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    for expected_cached in (0, inputs.input_ids.shape[1]):
        response = client.completions.create(**GREEDY, prompt=prompt, logprobs=3)
        (choice,) = response.choices
        assert prompt + choice.text == tokenizer.decode(own.sequences[0])
        assert choice.logprobs.token_logprobs == pytest.approx(
            [float(x.log_softmax(-1).max()) for x in own.logits], abs=1e-3
        )
        assert [
            choice.text[at:].startswith(t)
            for at, t in zip(choice.logprobs.text_offset, choice.logprobs.tokens, strict=True)
        ] == [True] * 12
        assert {len(top) for top in choice.logprobs.top_logprobs} == {3}
        assert (choice.finish_reason, response.usage.completion_tokens, cached(response)) == (
            "length",
            12,
            expected_cached,
        )


def test_a_chat_s_next_turn_resumes_where_the_reply_ended(client):
    messages = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
    first = client.chat.completions.create(model=SMOL, messages=messages, temperature=0)
    assert "Paris" in first.choices[0].message.content
    assert first.choices[0].finish_reason == "stop"
    messages += [
        first.choices[0].message,
        {"role": "user", "content": [{"type": "text", "text": "And of Italy?"}]},
    ]
    second = client.chat.completions.create(**GREEDY, messages=messages)
    assert cached(second) == first.usage.total_tokens - 1
    cold = client.chat.completions.create(**GREEDY, messages=messages, extra_body={"cache_salt": "cold"})
    assert (cached(cold), cold.choices[0].message.content) == (0, second.choices[0].message.content)


def test_a_stream_adds_up_to_the_whole_answer(client):
    request = GREEDY | {"messages": QUESTION, "logprobs": True, "top_logprobs": 2}
    (whole,) = client.chat.completions.create(**request).choices
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert choices[0].delta.role == "assistant"
    assert "".join(choice.delta.content for choice in choices) == whole.message.content
    assert [choice.finish_reason for choice in choices] == [None] * 12 + ["length"]
    streamed = [entry for choice in choices[:-1] for entry in choice.logprobs.content]
    assert [entry.token for entry in streamed] == [entry.token for entry in whole.logprobs.content]
    assert all(
        entry.top_logprobs[0].logprob == entry.logprob > entry.top_logprobs[1].logprob for entry in streamed
    )
    assert (last.choices, cached(last)) == ([], last.usage.prompt_tokens)


def test_a_stop_string_across_tokens_is_never_shown(client):
    request = GREEDY | {"prompt": "one, two, three, four,"}
    text = client.completions.create(**request).choices[0].text
    stop = text[8:16]
    (choice,) = client.completions.create(**request, stop=["never", stop]).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(stop)], "stop")
    assert (
        "".join(c.choices[0].text for c in client.completions.create(**request, stop=stop, stream=True))
        == choice.text
    )
    # What was held back for a stop string that never came is not lost.
    assert client.completions.create(**request, stop=text[-3:] + "never").choices[0].text == text


def test_characters_that_span_tokens_arrive_whole(client):
    chunks = client.completions.create(**GREEDY, prompt="🦀🦀🦀🦀🦀🦀🦀🦀", stream=True)
    pieces = [chunk.choices[0].text for chunk in chunks]
    assert pieces[0] == ""
    assert "".join(pieces).startswith("🦀🦀")


def test_a_seed_repeats_an_answer_and_the_sampling_settings_count(client):
    def text(**options):
        request = {"model": SMOL, "prompt": "My favourite word is", "max_tokens": 8, "temperature": 1.5}
        return client.completions.create(**request | options).choices[0].text

    assert text(seed=1) == text(seed=1) != text(seed=2)
    assert text(temperature=0) == text(top_p=0.001) == text(extra_body={"top_k": 1})
    assert text(logit_bias={"33": 100}) == "1" * 8
    repeating = {"temperature": 0, "logit_bias": {"33": 100, "34": 99}}
    assert text(**repeating, frequency_penalty=-2) != text(**repeating, frequency_penalty=2)


def test_several_prompts_and_choices(client):
    response = client.completions.create(model=SMOL, prompt=["Red", "One, two"], n=2, max_tokens=3, seed=0)
    assert [choice.index for choice in response.choices] == [0, 1, 2, 3]
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (4, 12)
    assert [model.id for model in client.models.list()] == [SMOL]


def test_requests_at_once_get_the_answers_that_they_get_alone(client):
    def text(number):
        return client.completions.create(**GREEDY, prompt=f"{number} is a number that").choices[0].text

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(text, range(4))) == list(map(text, range(4)))


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_aborts_its_generation(client, engine, stream):
    aborts = metric(engine, "engine_requests_total", end="abort")
    request = GREEDY | {"prompt": "Once", "max_tokens": 8000, "extra_body": TOKEN_IDS}
    if stream:
        with client.completions.create(**request, stream=True) as chunks:
            next(chunks)
    else:
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(**request, timeout=1)
    wait_for(lambda: metric(engine, "engine_requests_total", end="abort") == aborts + 1)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompt": ""}, "the prompt is empty"),
        ({"prompt": [1, 10**6]}, "has the token 1000000"),
        ({"max_tokens": 9000}, "maximum context length is 8192"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": -1}, "temperature"),
        ({"echo": True}, "echo"),
        ({"use_beam_search": True}, "beam search"),
        ({"prompt_logprobs": 0}, "prompt logprobs"),
        ({"return_routed_experts": True}, "routed experts"),
        ({"messages": [{"role": "user", "tool_calls": 5}]}, "must be a list"),
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "x"}]}, r"messages\[0\] has no role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "must be text"),
        ({"messages": QUESTION, "response_format": {"type": "json_object"}}, "response_format"),
    ],
)
def test_a_bad_request_names_its_cause(client, change, message):
    with pytest.raises(openai.BadRequestError, match=message):
        if "messages" in change:
            client.chat.completions.create(**GREEDY | change)
        else:
            client.completions.create(**GREEDY, prompt="x", extra_body=change)


def test_a_new_engine_resumes_a_hybrid_at_12015_from_a_killed_node_s_disk(
    folder_of, node_process, disk_flags
):
    def complete(engine, prompt, **extra):
        return client_of(engine).completions.create(
            model="any", prompt=prompt, max_tokens=16, temperature=0, extra_body=TOKEN_IDS | extra
        )

    folder, prompt, node = folder_of("qwen3_5_text"), some_tokens(12_000, seed=0), node_process(*disk_flags)
    with start_engine(folder, "--cache", node.address) as first:
        prompt += complete(first, prompt).choices[0].token_ids + some_tokens(30, seed=1)
        first.stop()
    node.kill()
    with start_engine(folder, "--cache", node_process(*disk_flags).address) as second:
        resumed = complete(second, prompt)
        assert cached(resumed) == 12_015
        assert metric(second, "engine_prompt_tokens_total", source="computed") == 31
        assert (
            resumed.choices[0].token_ids == complete(second, prompt, cache_salt="cold").choices[0].token_ids
        )
