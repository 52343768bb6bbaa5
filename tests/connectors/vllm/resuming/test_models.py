"""Other caches than Llama's, with seeded weights. test_caches.py has the models that need a GPU."""

import pytest

from tests.connectors.hosts import once
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import REPLY, cold, first_turn, prompt, resumes_at


@pytest.mark.parametrize(
    ("kind", "lengths"),
    [
        ("deepseek_v3", [64, 135]),
        ("llama4_text", [255, 256, 300]),  # Around the end of a chunk.
        ("gemma4_text", [150]),
    ],
)
def test_a_conversation_resumes_where_generation_ended(kind, lengths, model, engine, node):
    transfer = transfer_config(node.address)
    writer, reader = engine(model(kind), transfer, async_scheduling=True), engine(model(kind), transfer)
    for length in lengths:
        tokens = first_turn(writer, length)
        reference = cold(reader, tokens)
        reader.forget()
        assert resumes_at(reader, tokens, reference) == length
    reader.forget()
    (control,) = reader.generate_with_zeroed_loads([tokens[: length + 1]], REPLY)
    assert control["cached"] == length and control["tokens"] != cold(reader, tokens[: length + 1])["tokens"]


def test_a_chunk_is_joined_to_vllm_s_own_hit_and_serves_a_prompt_that_goes_on_otherwise(model, engine, node):
    """As on a newer release, whose check at the start it must pass."""
    one, other = (
        engine(model("llama4_text"), transfer_config(node.address), version="0.99.0") for _ in range(2)
    )
    tokens = first_turn(one, 470)
    other.generate([tokens[:400]], 1, prompt_logprobs=0)  # So that it loads nothing.
    assert resumes_at(other, tokens) == 470
    assert other.counts()["loaded_tokens"] == 470 - 384
    other.forget()
    assert resumes_at(other, tokens[:455] + prompt(30)) == 448


def test_a_block_that_a_window_fills_only_in_part_serves_no_other_request(model, engine, node):
    """The window of 300 tokens starts at 201. That of 256, where the second prompt parts, starts at 157."""
    one, other = (engine(model("gemma3_text"), transfer_config(node.address)) for _ in range(2))
    tokens = first_turn(one, 300)
    second = tokens[:260] + prompt(30)
    reference = cold(other, second)
    other.forget()
    assert other.generate([tokens], 2)[0]["cached"] == 300
    assert resumes_at(other, second, reference) == 256


def test_beside_other_connectors_a_window_moves_in_whole_blocks(model, engine, node):
    several = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    several["kv_connector_extra_config"] = {"connectors": [transfer_config(node.address)]}
    ours = (
        "from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector as several\n"
        "several._worker = property(lambda self: self._connectors[0]._worker)\n"
        "several._scheduler = property(lambda self: self._connectors[0]._scheduler)"
    )  # For engine.py, which looks into them.
    one, other = (engine(model("gemma3_text"), several, before=ours) for _ in range(2))
    assert "level blocks. cache_layout: another connector" in one.log
    assert resumes_at(other, first_turn(one, 300)) == 256


def test_gemma_resumes_after_an_image_and_within_one(host, engine, node, tmp_path):
    """The CPU's back end masks an image as it does text."""
    once(host, "save_gemma3_with_vision", folder := str(tmp_path))
    one, other = (engine(folder, transfer_config(node.address)) for _ in range(2))
    tokens = [*prompt(118), 1, *prompt(4)]  # The image has the places 121 to 136.
    (reply,) = one.generate([tokens], REPLY, colour="red")
    second = tokens + reply["tokens"] + prompt(10)
    assert resumes_at(other, second, colour="red") == len(tokens) + 19 + REPLY - 1
    other.forget()
    assert resumes_at(other, tokens[:119] + prompt(30), colour="red") == 128
    assert resumes_at(other, second, colour="blue") == 0
    assert cold(other, second, colour="blue")["logprobs"] != cold(other, second, colour="red")["logprobs"]


def test_a_prompt_that_attends_both_ways_is_never_resumed(model, engine, node):
    one = engine(model("hrm_text"), transfer_config(node.address))
    assert resumes_at(one, first_turn(one, 150)) == 0
    assert "uncached. layer: PrefillPrefixLMAttention" in one.log
