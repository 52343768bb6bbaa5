"""llm-d's router, configured as in the example, in front of two replicas.

It needs the router's endpoint picker, `epp`, on the PATH, and the packages grpcio and xds-protos.
The test asks it as Envoy would.
"""

import asyncio
import contextlib
import json
import shutil
import subprocess
import tempfile
import threading
import urllib.request

import pytest
import yaml

from benchmarks.rig import free_port
from tests.connectors.venvs import ROOT
from tests.connectors.vllm.conftest import transfer_config
from tests.connectors.vllm.serving.servers import Server, text
from tests.support import ATTENTION, Run, wait_for

pytestmark = [pytest.mark.long, pytest.mark.skipif(not shutil.which("epp"), reason="needs llm-d's epp")]
grpc = pytest.importorskip("grpc")
processor = pytest.importorskip("envoy.service.ext_proc.v3.external_processor_pb2")
PODS = "127.0.0.2", "127.0.0.3"
ASKED = 30


@contextlib.contextmanager
def forwarded(sockets):
    """vLLM binds its events to all addresses or to a file, and the router wants them at each pod's own."""

    async def pour(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                writer.write(data)

    async def serve():
        for (host, port), path in sockets.items():

            async def join(reader, writer, path=path):
                far_reader, far_writer = await asyncio.open_unix_connection(path)
                await asyncio.gather(pour(reader, far_writer), pour(far_reader, writer))

            servers.append(await asyncio.start_server(join, host, port))
        await asyncio.to_thread(done.wait)
        for server in servers:
            server.close()

    servers, done = [], threading.Event()
    (thread := threading.Thread(target=asyncio.run, args=[serve()])).start()
    wait_for(lambda: len(servers) == len(sockets))
    yield
    done.set()
    thread.join()


def configure(folder, servers, events_port, replay_port):
    """The example's configuration, with a file in the place of Kubernetes."""
    values = yaml.safe_load((ROOT / "examples/llm-d-router-values.yaml").read_text())
    config = yaml.safe_load(values["router"]["epp"]["pluginsCustomConfig"]["kvcairn.yaml"])
    plugins = {plugin["type"]: plugin.get("parameters") for plugin in config["plugins"]}
    plugins["token-producer"] |= {"modelName": "m", "vllm": {"url": servers[0].url, "timeout": "60s"}}
    ports = {"socketPort": events_port, "replaySocketPort": replay_port}
    plugins["precise-prefix-cache-producer"]["kvEventsConfig"]["podDiscoveryConfig"] = ports
    endpoints = [
        {"name": f"pod-{n}", "address": PODS[n], "port": server.url.rpartition(":")[2]}
        for n, server in enumerate(servers)
    ]
    (folder / "endpoints.yaml").write_text(yaml.safe_dump({"endpoints": endpoints}))
    config["plugins"].append(
        {"type": "file-discovery", "parameters": {"path": str(folder / "endpoints.yaml")}}
    )
    config["dataLayer"]["discovery"] = {"pluginRef": "file-discovery"}
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def pick(channel, chat):
    headers = {":method": "POST", ":path": "/v1/chat/completions", "content-type": "application/json"}
    head, body = processor.ProcessingRequest(), processor.ProcessingRequest()
    for name, value in headers.items():
        head.request_headers.headers.headers.add(key=name, raw_value=value.encode())
    body.request_body.body = json.dumps({"model": "m", "messages": chat}).encode()
    body.request_body.end_of_stream = True
    process = channel.stream_stream(
        "/envoy.service.ext_proc.v3.ExternalProcessor/Process",
        processor.ProcessingRequest.SerializeToString,
        processor.ProcessingResponse.FromString,
    )
    answers = list(process(iter([head, body]), wait_for_ready=True, timeout=60))
    said = {
        h.header.key: h.header.raw_value
        for h in answers[0].request_headers.response.header_mutation.set_headers
    }
    return said.get("x-gateway-destination-endpoint", b"").decode().partition(":")[0]


@pytest.mark.parametrize("kind", ["llama", "qwen3_5_text"])
def test_the_router_prefers_the_replica_that_saved_until_the_entry_is_evicted(
    host, model, local_node, connect, stack, tmp_path, kind
):
    node, folder = local_node(16 << 20, policy="lru"), stack.enter_context(tempfile.TemporaryDirectory())
    events_port, replay_port, router_port = (free_port() for _ in range(3))
    servers, sockets = [], {}
    for pod in PODS:
        sockets |= {(pod, events_port): f"{folder}/{pod}", (pod, replay_port): f"{folder}/{pod}-replay"}
        events = {"enable_kv_cache_events": True, "publisher": "zmq", "topic": "kv@pod@m"}
        events |= {"endpoint": f"ipc://{folder}/{pod}", "replay_endpoint": f"ipc://{folder}/{pod}-replay"}
        flags, variables = (
            ("--enable-scale-out", "--kv-events-config", json.dumps(events)),
            {"VLLM_SERVER_DEV_MODE": "1"},
        )
        servers.append(
            Server(host, model(kind), transfer_config(node.address), *flags, variables=variables, address=pod)
        )
        stack.callback(servers[-1].process.close)
    for server in servers:
        server.wait_until_up()
    stack.enter_context(forwarded(sockets))
    command = [
        "epp",
        "--pool-name=test",
        "--config-file",
        configure(tmp_path, servers, events_port, replay_port),
    ]
    command += ["--secure-serving=false", "--metrics-endpoint-auth=false", "--tracing=false"]
    command += [
        f"--grpc-port={router_port}",
        f"--grpc-health-port={free_port()}",
        f"--metrics-port={free_port()}",
    ]
    log = stack.enter_context((tmp_path / "epp.log").open("w"))
    stack.callback(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)).kill)
    channel = stack.enter_context(grpc.insecure_channel(f"127.0.0.1:{router_port}"))

    def picks(chat):
        return {pick(channel, chat) for _ in range(ASKED)}

    chats = [[{"role": "user", "content": text(400, seed)}] for seed in range(2)]
    wait_for(lambda: picks(chats[0]) == set(PODS))
    for server, chat in zip(servers, chats, strict=True):
        server.reply(chat)
        server.settle()
        # Only the cache has it now. vLLM says so in its next step.
        urllib.request.urlopen(f"{server.url}/reset_prefix_cache", b"").close()
        server.reply([{"role": "user", "content": "hi"}], 1)
    for pod, chat in zip(PODS, chats, strict=True):
        wait_for(lambda pod=pod, chat=chat: picks(chat) == {pod})

    cache = connect(node)
    for seed in range(24):
        Run(512, seed).store(cache, ATTENTION)
    for chat in chats:
        wait_for(lambda chat=chat: picks(chat) == set(PODS))
