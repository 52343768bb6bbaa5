"""A seeded LLaVA, in which an image is 16 tokens."""

import base64
import io

import PIL.Image
import pytest
import torch
import transformers

from kvcairn_engine.errors import BadRequest
from kvcairn_engine.http.bodies import ChatBody
from tests.engine import models
from tests.engine.test_scheduler import assert_same

TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}{{ '<image>' if part.type == 'image' else part.text }}"
    "{% endfor %}{% endfor %}{% if add_generation_prompt %}>{% endif %}"
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("llava"), models.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(image_size=32, patch_size=8, **sizes),
        text_config=transformers.LlamaConfig(**models.COMMON),
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    processor = transformers.LlavaProcessor(
        images, tokenizer, 8, "default", TEMPLATE, num_additional_image_tokens=1
    )
    processor.save_pretrained(folder)
    return str(folder)


def picture(colour, size=(40, 40)):
    return PIL.Image.new("RGB", size, colour)


def image(*arguments):
    picture(*arguments).save(file := io.BytesIO(), "PNG")
    return {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }


def ask(one, *parts, **fields):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    body = ChatBody(
        messages=[{"role": "user", "content": content}], max_tokens=4, temperature=0, logprobs=True, **fields
    )
    (request,) = body.requests(one.model, "id")
    generation = one.generate(**vars(request) | {"ignore_eos": True})
    one.resumes_at([1])
    return generation


@pytest.mark.parametrize(("before", "shared"), [(32, 64), (31, 48), (40, 64)])
def test_the_same_text_with_another_image_misses_from_that_image_on(rig, folder, before, shared):
    """The first image is 16 to 32, and ends where a page starts."""
    one = rig(folder=folder, chunk_tokens=16)

    def chat(first, second, **fields):
        return ask(one, "a" * 16, image(first), "b" * before, image(second), "c" * 20, **fields)

    red = chat("red", "red")
    assert chat("red", "red").cached_tokens == len(red.request.prompt)
    for colours, cached in ((("red", "blue"), shared), (("blue", "red"), 16)):
        generation = chat(*colours)
        assert generation.cached_tokens == cached
        assert_same(generation, chat(*colours, cache_salt="cold"))
        with pytest.raises(AssertionError):
            assert_same(generation, red)


def test_an_image_in_chunks_gives_the_model_s_own_logits(rig, folder):
    one = rig(folder=folder, chunk_tokens=16)
    generation = ask(one, "a" * 9, image("red"), "b", image("blue"), "c")
    inputs = one.model.processor(
        [picture("red"), picture("blue")], "a" * 9 + "<image>b<image>c>", return_tensors="pt"
    )
    assert generation.request.prompt == inputs["input_ids"][0].tolist() and one.passes[:3] == [16, 16, 12]
    with torch.inference_mode():
        expected = one.model.module(**inputs).logits[0, -1].log_softmax(-1).max()
    assert one.steps[0].sample.logprob == pytest.approx(float(expected), abs=1e-4)


@pytest.mark.parametrize(
    ("part", "words"),
    [
        ({"type": "image_url", "image_url": {"url": "picture.png"}}, "fetches nothing"),
        ({"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "cannot be read"),
        (image("red", (900, 1)), "200 times the other"),
        ("<image>", "0 images, and their text has places for 1"),
    ],
)
def test_a_bad_image_is_refused_with_its_cause(rig, folder, part, words):
    with pytest.raises(BadRequest, match=words):
        ask(rig(folder=folder), part)
