"""What vLLM knows of a conversation's future reaches the node."""

from unittest import mock

from kvcairn.model.signals import Signals, session_digest, stop_after
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import prompt, resumes_at
from tests.support import wait_for


def test_saves_carry_the_finish_the_session_and_the_hints(model, engine, node):
    vllm = engine(model("qwen3_5_text"), transfer_config(node.address))

    def last_signals(seed, session, actions, **sampling):
        with mock.patch.object(node.services.recorder, "stored") as stored:
            reply = vllm.generate_with_hints(prompt(150, seed), 4, session, actions, **sampling)
        *earlier, last = (call.args[1] for call in stored.mock_calls)
        assert all(save.signals == Signals(session=last.signals.session) for save in earlier)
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
