"""Chat through `vllm serve`, with its scheduler and its ranks in processes of their own."""

import contextlib
import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from benchmarks.rig import Wire
from tests.connectors.marks import long
from tests.connectors.vllm.conftest import labelled, transfer_config
from tests.connectors.vllm.serving.savings import check_savings
from tests.connectors.vllm.serving.servers import Server, check_against_cold, go_on, opening, together
from tests.connectors.vllm.turns import is_same
from tests.support import metric, wait_for
from tests.support.clusters import cli


@pytest.fixture
def serve(host, stack):
    def start(model, transfer, *flags_of_each, **options):
        servers = [Server(host, model, transfer, *flags, **options) for flags in flags_of_each]
        for server in servers:
            stack.callback(server.process.close)
        for server in servers:
            server.wait_until_up()
        return servers

    return start


class FatalWire(Wire):
    """Kills the node once it has sent so many more bytes."""

    node, left = None, float("inf")

    def _pass(self, source, sink):
        with contextlib.suppress(OSError):
            from_node = source.getpeername() == self._target
            while data := source.recv(1 << 14):
                self.left -= len(data) * from_node
                if self.left < 0:
                    self.left = float("inf")
                    self.node.kill()
                    break
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(2)


@pytest.mark.parametrize(
    ("kind", "scheduling"),
    [("qwen3_5_text", "--async-scheduling"), long("granitemoehybrid", "--no-async-scheduling")],
)
def test_chats_move_between_replicas_through_aborts_preemption_and_a_node_s_death(
    kind, scheduling, model, serve, node_process, stack
):
    node = node_process("--host-memory", "512Mi")
    wire = stack.enter_context(FatalWire(node.address))
    roomy, tight = serve(
        model(kind),
        transfer_config(wire.address, shared_memory=False),
        [scheduling],
        [
            scheduling,
            "--num-gpu-blocks-override",
            44 if kind == "qwen3_5_text" else 28,
            "--max-num-batched-tokens",
            256,
        ],
    )
    chats = opening(8)
    replies = together(roomy.reply, chats)
    roomy.settle()

    # It has the system prompt itself, and too few blocks for all of these to finish.
    tight.reply([chats[0][0], {"role": "user", "content": "Hello"}])
    chats, lengths = go_on(chats, replies, 100), [reply["length"] for reply in replies]
    with ThreadPoolExecutor() as threads:
        abandoned = [threads.submit(tight.abandon, chat) for chat in opening(11)[8:]]
        replies = together(tight.reply, chats, [140] * 8)
    assert [each.result() for each in abandoned] == [None] * 3
    tight.settle()
    assert [reply["cached"] for reply in replies] == lengths
    assert tight.metric("num_preemptions_total") > 0
    assert tight.metric("prefix_cache_hits_total") > 0 and tight.metric("kvcairn_loaded_tokens_total") > 0
    assert tight.metric("kvcairn_load_bytes_total") > 0
    earlier = chats, replies

    chats, lengths = go_on(chats, replies, 200), [reply["length"] for reply in replies]
    # Short of blocks, the other has dropped a save or two. Which ones depends on the timing.
    dropped = int(tight.metric("kvcairn_saves_total", result="busy"))
    assert any(roomy.reply(chats.pop(0))["cached"] == length for length in lengths[: dropped + 1])
    wire.node, wire.left = node, 200_000
    replies = together(roomy.reply, chats)
    roomy.settle()
    assert node.process.poll() is not None and roomy.metric("kvcairn_loads_total", result="failed") > 0
    check_against_cold(roomy, chats, replies)
    for reply, reference in zip(
        earlier[1], together(roomy.reply, earlier[0], [140] * 8, ["cold"] * 8), strict=True
    ):
        assert is_same(reply, reference)


@pytest.mark.parametrize(
    ("kind", "writer", "reader"),
    [
        ("qwen3_5_text", ["-tp", 2], ["-tp", 2]),
        long("llama", ["-tp", 2], []),
        ("llama", ["-pp", 2], ["-tp", 2]),
    ],
    ids=["hybrid", "resharded", "pipeline"],
)
def test_parallel_ranks_resume_together_or_recompute_together(
    kind, writer, reader, model, serve, node, tmp_path
):
    transfer, lagging = transfer_config(node.address), tmp_path / "lagging"
    transfer |= {
        "kv_connector": "LaggingRank",
        "kv_connector_module_path": "tests.connectors.vllm.cpu.lagging_rank",
    }
    one, other = serve(model(kind), transfer, writer, reader, variables={"LAGGING_RANK": str(lagging)})
    if writer == reader:
        check_savings(one.complete, other.complete, lambda *it: cli(*it, "--cache", node.address, "--json"))
    chats = opening(3)
    replies = together(one.reply, chats)
    for seed, (last, server) in enumerate([(one, other), (other, one)]):
        last.settle()
        chats, lengths = go_on(chats, replies, 100 * seed), [reply["length"] for reply in replies]
        replies = together(server.reply, chats)
        assert [reply["cached"] for reply in replies] == lengths
        check_against_cold(server, chats, replies)

    if reader:  # One rank loads and the other does not. Neither may wait for the other, or go on alone.
        one.settle()
        lagging.touch()
        chats = go_on(chats, replies, 200)
        check_against_cold(other, chats, together(other.reply, chats))
        assert other.metric("kvcairn_loads_total", result="failed") == len(chats)
        wait_for(lambda: metric(node, "misses_total", cause="load_failed") == len(chats))
    loaded = sum(server.metric("kvcairn_loaded_tokens_total") for server in (one, other))
    wait_for(lambda: metric(node, "loaded_tokens_total") == loaded)


def test_the_label_adds_ours_beside_a_connector_in_a_config_file(model, serve, node, tmp_path):
    theirs = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
    theirs["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path / "theirs")}
    (file := tmp_path / "vllm.yaml").write_text(json.dumps({"kv-transfer-config": json.dumps(theirs)}))
    one, other = serve(model("llama"), None, *[["--config", file]] * 2, variables=labelled(node))
    replies = [one.reply(chat) for chat in opening(1)]
    one.settle()
    (chat,) = go_on(opening(1), replies, 0)
    shutil.rmtree(tmp_path / "theirs")  # Theirs comes first, and would offer its own hit.
    reply = other.reply(chat)
    assert reply["cached"] == replies[0]["length"] == other.metric("kvcairn_loaded_tokens_total")
