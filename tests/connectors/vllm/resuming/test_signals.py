"""What vLLM knows of a conversation's future reaches the node."""

import itertools
from unittest import mock

from kvcairn.model.signals import Signals, session_digest, stop_after
from kvcairn_node.index.residency.room import HostRoom
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import prompt, resumes_at
from tests.support import ATTENTION, PAGE_BYTES, Run, wait_for


def test_saves_carry_the_finish_the_session_and_the_hints(model, engine, node):
    vllm = engine(model("qwen3_5_text"), transfer_config(node.address))

    def last_signals(seed, session, actions, **sampling):
        with mock.patch.object(node.services.recorder, "stored") as stored:
            reply = vllm.generate_with_hints(prompt(150, seed), 4, session, actions, **sampling)
        *earlier, last = (call.args[1] for call in stored.mock_calls)
        for save in earlier:  # A state is not offered again.
            assert save.signals == Signals(session=last.signals.session, running=not save.checkpoint)
        return last, reply["tokens"]

    def sessions():
        with node.storage.locked() as index:
            return {session[-16:] for session in index.sessions.by_end.values()}

    first, reply = last_signals(0, "a", [("cpu.retain", {"ttl_s": 90})])
    assert first.signals == Signals("length", session_digest("a"), 90)

    malformed = [("cpu.retain", {"ttl_s": "long"}), ("cpu.release", {"lease_id": [1]}), ("other", {})]
    second, said = last_signals(0, "b", malformed, stop_token_ids=[reply[2]], extra_args={"session_id": "b"})
    assert second.signals == Signals(stop_after(said), session_digest("b")) and said[-1] == reply[2]
    assert second.space == first.space and sessions() == {session_digest("a"), session_digest("b")}

    harmless = [("cpu.release", {}), ("cpu.release", {"lease_id": "a"}), ("cpu.invalidate", {})]
    third, _ = last_signals(1, "b", [("cpu.retain", {}), *harmless, ("cpu.invalidate", {"scope": "all"})])
    assert third.signals == Signals("length", session_digest("b"))

    aside, _ = last_signals(2, "b", [("cpu.invalidate", {"scope": "request"})])
    assert aside.signals == Signals("length", keep_seconds=0) and len(sessions()) == 2

    last, _ = last_signals(3, "b", [("cpu.invalidate", {"lease_id": name}) for name in "ab"])
    assert last.signals.keep_seconds == 0
    wait_for(lambda: not sessions())


def test_what_is_evicted_while_a_request_runs_is_sent_again_at_its_finish(model, engine, node):
    vllm, tokens = engine(model("qwen3_5_text"), transfer_config(node.address)), prompt(300)
    vllm.generate([tokens[:270]], 1)
    vllm.forget()
    vllm.start(tokens, 12)
    with node.storage.locked() as index:
        (first, *_) = index.tree.chain(index.live(range(100))[0])
        index.residency.remove(first, "evicted")
    (reply,) = vllm.finish()
    vllm.forget()
    assert reply["cached"] == 270 and resumes_at(vllm, tokens + reply["tokens"] + prompt(9)) == 311


def test_an_outranked_prompt_is_sent_at_its_finish_and_one_for_a_decoder_at_once(
    model, engine, local_node, connect, monkeypatch
):
    monkeypatch.setattr(HostRoom, "outranks", outranks := mock.Mock(return_value=False))
    node = local_node(100 * PAGE_BYTES)
    vllm = engine(model("llama"), transfer_config(node.address, hand_over=True))
    filler, tokens = connect(node), prompt(640)

    def crowded(seed):
        """After this the node is full of other pages, and has none of the conversation's."""
        vllm.forget()
        with node.storage.locked() as index:
            while live := index.live(range(1000)):
                index.residency.remove(index.tree.chain(live[0])[0], "evicted")
        assert Run(1600, seed).store(filler, ATTENTION) == 1600

    for length in (400, 500):  # The node learns how long its requests run.
        vllm.generate([tokens[:length]], 2)

    # The prompt ends with a page, so the reply adds none. The first abort comes before the node's answer.
    for replied in (2, 10):
        crowded(replied)
        outranks.side_effect = itertools.chain([True], itertools.repeat(False))
        vllm.abort_when("RUNNING", tokens, replied)
        vllm.forget()
        assert resumes_at(vllm, tokens + prompt(9)) == 640

    vllm.generate([tokens := tokens + prompt(64)], 2)
    crowded(1)
    outranks.side_effect = itertools.repeat(True)
    vllm.generate([tokens + prompt(30)], 1, extra_args={"kv_transfer_params": {"do_remote_decode": True}})
    assert (vllm.counts()["saves:outranked"], vllm.counts()["saves:failed"]) == (2, 0)
    vllm.forget()
    assert resumes_at(vllm, tokens + prompt(30) + prompt(9)) == 733  # All but the last token.
