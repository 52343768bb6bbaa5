"""KV events, as a router gets them from vLLM's own publisher."""

import tempfile

import pytest

from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.turns import first_turn
from tests.support import ATTENTION, Run, wait_for


@pytest.fixture
def publishing(engine, stack):
    def start(model, node, **options):
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # Short enough for a socket's name.
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv@pod@model"}
        events |= {"endpoint": f"ipc://{folder}/events", "replay_endpoint": f"ipc://{folder}/replay"}
        return engine(model, transfer_config(node.address), kv_events_config=events, **options)

    return start


def prefixes(engine, medium):
    """Each announced block's hash, by its tokens from the start. No block may be stored or removed twice."""
    blocks = {}
    for event in engine.published():
        if event["type"] == "AllBlocksCleared":
            blocks.clear()
        elif event["medium"] == medium and event["type"] == "BlockRemoved":
            for name in event["block_hashes"]:
                del blocks[name]
        elif event["medium"] == medium:
            tokens = blocks[parent] if (parent := event["parent_block_hash"]) else ()
            for number, name in enumerate(event["block_hashes"], 1):
                assert name not in blocks or medium == "GPU"
                blocks[name] = (*tokens, *event["token_ids"][: number * event["block_size"]])
    return {tokens: name for name, tokens in blocks.items()}


def starts(tokens, *lengths):
    return {tuple(tokens[:length]) for length in lengths}


def test_routers_hear_of_saves_and_of_evictions_while_the_engine_is_idle(
    model, publishing, local_node, connect
):
    node = local_node(8 << 20, policy="lru")
    one = publishing(model("llama"), node)
    tokens = first_turn(one, 390)
    wait_for(lambda: prefixes(one, "CPU").keys() == starts(tokens, 128, 256, 384))
    assert prefixes(one, "CPU") == prefixes(one, "GPU")
    assert one.published()[0]["type"] == "AllBlocksCleared"  # Whatever the pod said before it restarted.

    branch = tokens[:256] + tokens[:140]
    one.generate([branch], 2)
    both = starts(tokens, 128, 256, 384) | starts(branch, 384)
    wait_for(lambda: prefixes(one, "CPU").keys() == both)

    one.forget()  # At which a router forgets all of the pod.
    one.generate([tokens[:10]], 2)
    wait_for(lambda: sum(event["type"] == "AllBlocksCleared" for event in one.published()) > 1)
    assert (prefixes(one, "CPU").keys(), prefixes(one, "GPU")) == (both, {})

    cache = connect(node)
    for seed in range(12):
        Run(512, seed).store(cache, ATTENTION)
    wait_for(lambda: not prefixes(one, "CPU"))


def test_a_hybrid_on_another_host_is_shared_storage_until_the_weights_change(model, publishing, node):
    elsewhere = "import kvcairn.cluster.peer; kvcairn.cluster.peer.connect_on_host = lambda *_: None"
    one = publishing(model("qwen3_5_text"), node, before=elsewhere)
    tokens = first_turn(one, one.block() + 30)
    wait_for(lambda: prefixes(one, "SHARED_STORAGE").keys() == starts(tokens, one.block()))
    assert not prefixes(one, "CPU")
    one.reload_weights(model("qwen3_5_text", seed=1))
    wait_for(lambda: not prefixes(one, "SHARED_STORAGE"))
