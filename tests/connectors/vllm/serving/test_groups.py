"""Engines of several pods, each of which may have the label or not."""

import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import pytest

from benchmarks.rig import free_port
from tests.connectors import venvs
from tests.connectors.marks import long
from tests.connectors.vllm.conftest import labelled, transfer_config
from tests.connectors.vllm.serving.servers import Server, check_against_cold, go_on, opening, together
from tests.support import wait_for


def resumes(server, seed):
    """On a busy machine a lookup may miss the default deadline, and then this is tried again."""
    chats = go_on(opening(1), [{"text": "hello"}], seed)
    replies = [server.reply(chat) for chat in chats]
    server.settle()
    chats = go_on(chats, replies, seed)
    reply = server.reply(chats[0])
    check_against_cold(server, chats, [reply])
    return reply["cached"] == replies[0]["length"]


@pytest.mark.parametrize(
    ("split", "labels"),
    [
        (split, labels) if row == column else long(split, labels)
        for row, split in enumerate(["-tp", "-pp", "-dp"])
        for column, labels in enumerate(["both", "leader", "worker"])
    ],
)
def test_a_leader_and_its_worker_serve_whichever_has_the_label(labels, split, host, model, node, stack):
    port = free_port()
    if split != "-dp":
        common = "--nnodes", 2, "--master-addr", "127.0.0.1", "--master-port", port
        own = ("--node-rank", 0), ("--node-rank", 1, "--headless")
    else:
        common = "-dpl", 1, "--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", port
        own = ("--api-server-count", 1), ("--data-parallel-start-rank", 1, "--headless")
    leader, worker = (
        Server(
            *(host, model("llama"), None, split, 2, "--no-enable-prefix-caching", *common, *flags),
            variables=labelled(node) if labels in ("both", pod) else {},
        )
        for pod, flags in zip(("leader", "worker"), own, strict=True)
    )
    for server in (leader, worker):
        stack.callback(server.process.close)
    leader.wait_until_up()
    check_against_cold(leader, chats := opening(4), together(leader.reply, chats))
    if labels == "both":
        seeds = iter(range(1000))
        wait_for(lambda: resumes(leader, next(seeds)))
    if split == "-dp":
        assert leader.metric("request_success_total", engine="1")
        assert ("at the level exact" in worker.process.log) == (labels != "leader")
    elif labels == "leader":
        assert "give every pod of the group the label" in leader.process.log
    assert not worker.process.has_answered()


def test_data_parallel_engines_resume_one_another(host, model, node, stack):
    flags = "-dp", 2, "--api-server-count", 1
    server = Server(host, model("qwen3_5_text"), transfer_config(node.address), *flags)
    stack.callback(server.process.close)
    server.wait_until_up()
    chats = opening(1)
    first = server.reply(chats[0], engine=0)
    server.settle()
    second = server.reply((chats := go_on(chats, [first], 0))[0], engine=1)
    assert second["cached"] == first["length"] == server.metric("kvcairn_loaded_tokens_total", engine="1")
    check_against_cold(server, chats, [second])


@pytest.mark.long
def test_ray_s_nodes_are_asked_whether_they_have_the_package(tmp_path):
    """In namespaces of its own, since Ray asks clouds' metadata services, and leaves processes behind."""
    script = """set -e
    python -c 'import fcntl, socket; fcntl.ioctl(socket.socket(), 0x8914, b"lo".ljust(16, bytes(1)) + b"\\1")'
    start="ray start --num-cpus=0 --num-gpus=1 --node-ip-address=127.0.0.1 --object-store-memory=80000000"
    $start --head --include-dashboard=false
    python -P $PROBE 1 GPU
    python -P $PROBE 2 GPU & asking=$!
    PYTHONPATH= $start --address=127.0.0.1:6379
    wait $asking
    """  # Its first command brings loopback up.
    apart = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
    if subprocess.run([*apart, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot make namespaces")
    with tempfile.TemporaryDirectory() as short:
        environment = venvs.environment(
            PATH=f"{Path(venvs.program('vllm')).parent}:{os.environ['PATH']}",
            PROBE=str(venvs.ROOT / "connectors/kvcairn_connectors/vllm/internals/startup/ray_nodes.py"),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_TMPDIR=short,
            RAY_AUTH_TOKEN=secrets.token_hex(16),
        )
        done = subprocess.run(
            [*apart, "sh", "-xc", script], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
    assert "+ wait" in done.stderr and "lack kvcairn" in done.stderr and done.returncode == 1, done.stderr
