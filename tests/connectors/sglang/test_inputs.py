"""Requests whose KV depends on more than their tokens."""

import base64
import json
import random

import pytest

from tests.connectors.hosts import once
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

pytestmark = pytest.mark.xdist_group("sglang")


@pytest.mark.parametrize(
    ("flags", "settings"), [(BUFFER, {}), long(CACHE, {}), long({}, DIRECT)], ids=name_of
)
def test_embeddings_in_the_place_of_tokens_neither_hit_nor_are_stored(flags, settings, model, node, server):
    one = server(model(LLAMA), labelled(node, **settings), **flags, **{"skip-tokenizer-init": None})
    query = [4] * 100 + prompt_of(240)

    def score(**more):
        answer = one.post("/v1/score", query=query, items=[[7]], label_token_ids=[8, 9], **more)
        one.forget()
        assert "scores" in answer, answer + one.process.log[-3000:]
        return json.loads(answer)["scores"][0]

    overrides = {"embed_override_token_id": 4, "query_embed_overrides": [[1.0, -1.0] * 64] * 100}
    cold = score(**overrides)
    assert one.generate(query).cached == 0
    one.forget()
    assert score() != pytest.approx(cold, rel=0.01)
    assert score(**overrides) == cold


def image(seed):
    pixels = b"P6 256 256 255 " + random.Random(seed).randbytes(256 * 256 * 3)
    return "data:image/x-portable-pixmap;base64," + base64.b64encode(pixels).decode()


@pytest.mark.long
@pytest.mark.parametrize(("flags", "settings"), [(BUFFER, {}), (CACHE, {}), ({}, DIRECT)], ids=name_of)
# SGLang names the first one's images by the tokens in their place, and the second one's beside the tokens.
@pytest.mark.parametrize("kind", ["qwen3_5", "qwen2_5_vl"])
def test_an_image_hits_in_another_engine_and_another_image_misses(
    kind, flags, settings, host, model, node, launch, tmp_path
):
    once(host, "save_qwen_with_vision", kind, str(tmp_path))
    seeing = model(HYBRID if kind == "qwen3_5" else LLAMA) | {
        "model-path": str(tmp_path),
        "skip-tokenizer-init": None,
    }
    servers = [launch(seeing, labelled(node, **settings), **flags) for _ in range(2)]
    one, other = (each.wait_until_it_serves() for each in servers)
    text = "Look: <|vision_start|><|image_pad|><|vision_end|>" + "What is it? " * 30

    def ask(server, seed):
        return server.generate(None, text=text, image_data=image(seed))

    assert ask(one, 0).cached == 0
    own = ask(one, 0)
    one.forget()
    control = ask(other, 1)
    assert control.cached == 0 and control.logprobs != pytest.approx(own.logprobs, abs=0.01)
    assert ask(other, 0) == own and own.cached >= 320


@pytest.mark.long
def test_an_engine_whose_prefix_cache_sglang_turns_off_for_media_says_so(host, model, node, server, tmp_path):
    once(host, "save_qwen_with_vision", "qwen2_5_vl", str(tmp_path))
    seeing = model(LLAMA) | {"model-path": str(tmp_path), "skip-tokenizer-init": None}
    one = server(seeing, labelled(node), **BUFFER, model_impl="transformers")
    assert len(one.generate(prompt_of(340)).tokens) == 8
    assert "level uncached. prefix_cache: " in one.process.log
