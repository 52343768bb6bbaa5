"""Speculative decoding, in the model runner that GPUs use. An engine without it is the reference."""

import pytest

from tests.connectors.hosts import start_host
from tests.connectors.marks import long
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import cold, is_same, prompt
from tests.support import MOVES

pytestmark = pytest.mark.xdist_group("drafts")


@pytest.fixture(scope="module")
def interpreted(tmp_path_factory):
    with start_host("vllm", tmp_path_factory.mktemp("logs"), TRITON_INTERPRET="1") as host:
        yield host


@pytest.mark.parametrize(("caching", "overlapped"), [(True, True), long(True, False), (False, True)])
def test_the_last_accepted_token_s_state_is_saved(caching, overlapped, interpreted, model, engine, node):
    hybrid, transfer = model("qwen3_5_text"), transfer_config(node.address)
    options = {"enable_prefix_caching": caching, "async_scheduling": overlapped, "max_num_seqs": 2}
    options |= {
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 2},
        "max_num_batched_tokens": 256,
    }
    plain, writer, reader = (
        engine(hybrid, transfer),
        *(engine(hybrid, transfer, interpreted, **options) for _ in range(2)),
    )
    seeds = iter(range(100))

    def resume(length, count, wrong=(), stops=False, write=writer.generate_with_drafts):
        """How far past the prompt the next turn resumes, and whether it is right."""
        while True:
            tokens = prompt(length, next(seeds))
            reply = cold(plain, tokens, count + 6)["tokens"]
            if reply[count - 1] not in reply[: count - 1]:
                break
        ending = {"stop_token_ids": [reply[count - 1]]} if stops else {}
        (first,) = write(tokens, reply, wrong, count + 6 * stops, **ending)
        assert first["tokens"] == reply[:count]
        tokens += reply[:count] + prompt(5)
        (second,) = reader.generate([tokens], 2)
        return second["cached"] - length, is_same(second, cold(plain, tokens, 2))

    # The prompt's step gives one token, and each later one up to three. Under async scheduling a further step
    # takes the state past the last token, and so out of reach if drafts beyond that were accepted.
    assert resume(20, 4) == (3 + overlapped, True)
    assert resume(20, 4, wrong=[1, 3]) == (3 + overlapped, True)
    assert resume(20, 3, wrong=[2], stops=True) == (2 + overlapped, True)
    assert resume(20, 3, stops=True) == (-20 if overlapped else 2, True)
    assert all(writer.drafts())
    if not overlapped:
        assert resume(20, 4, write=writer.generate_without_rollback) == (3, False)
    if caching:
        assert writer.block() == 128
        assert resume(124, 10) == (9 + overlapped, True)
        # Where the last step crosses a block's end, or the state is out of reach, that end's state serves.
        assert resume(126, 4, stops=True) == (4 if overlapped else 2, True)
        assert resume(124, 9, stops=True) == (4 if overlapped else 8, True)


def test_attention_alone_and_a_gated_hybrid(interpreted, model, engine, node):
    options = {
        "speculative_config": {
            "method": "draft_model",
            "model": model("llama", seed=1),
            "num_speculative_tokens": 2,
        }
    }
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 256, "async_scheduling": False}
    transfer, tokens = transfer_config(node.address), prompt(150)
    plain, one = engine(model("llama"), transfer), engine(model("llama"), transfer, interpreted, **options)
    reply = cold(plain, tokens, 12)["tokens"]
    assert one.generate_with_drafts(tokens, reply, [2], 7)[0]["tokens"] == reply[:7]
    assert all(one.drafts())
    one.forget()
    (second,) = one.generate([tokens := tokens + reply[:7] + prompt(5)], 2)
    assert second["cached"] == 156 and is_same(second, cold(plain, tokens, 2))

    one.forget()
    (failed,) = one.generate_while_raising(MOVES[True][1], ConnectionResetError(), [tokens], 2)
    assert (failed["cached"], one.counts()["loads:failed"]) == (0, 1) and is_same(failed, second)

    options["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2}
    gated = engine(model("granitemoehybrid"), transfer, interpreted, **options)
    assert "falls back to the level blocks. speculative_decoding" in gated.log
