"""A real `lmcache server`, driven by LMCache's own bench."""

import contextlib
import json
import re
import subprocess

import pytest
import yaml

from benchmarks.rig import free_port
from kvcairn_operator.inject.pod import injected
from kvcairn_operator.resources.settings import Images
from tests.connectors import venvs
from tests.support import http_get, metric, wait_for
from tests.support.clusters import cli

ADAPTER = {"type": "plugin", "module_path": "kvcairn_connectors.lmcache", "class_name": "KvcairnAdapter"}
SEQUENCES, CHUNKS, RANKS = 2, 3, 2
OBJECTS = SEQUENCES * CHUNKS * RANKS
# K and V of 256 tokens in 2 layers, with 2 heads of 16 halves, and the checksum.
OBJECT_BYTES = 2 * 256 * 2 * 2 * 16 * 2 + 4


class Server:
    def __init__(self, stack, log, cache):
        self._port, http_port = free_port(), free_port()
        self._url = f"http://127.0.0.1:{http_port}"
        adapter = json.dumps(ADAPTER | {"adapter_params": {"timeout": 30}})
        # With skip_l1, LMCache drops its own copy of whatever we have stored.
        flags = (
            f"--host 127.0.0.1 --port {self._port} --http-host 127.0.0.1 --http-port {http_port} "
            "--l1-size-gb 0.06 --no-l1-use-lazy --eviction-policy LRU --l2-store-policy skip_l1"
        )
        self.process = subprocess.Popen(
            [venvs.program("lmcache", "lmcache"), "server", *flags.split(), "--l2-adapter", adapter],
            stdout=stack.enter_context(log.open("a")),
            stderr=subprocess.STDOUT,
            env=venvs.environment(KVCAIRN_CACHE=cache),
        )
        stack.enter_context(self.process)
        stack.callback(self.process.kill)

        def is_up():
            assert self.process.poll() is None, log.read_text()
            with contextlib.suppress(OSError):
                return self.status()

        wait_for(is_up, 180)

    def status(self):
        return json.loads(http_get(f"{self._url}/status"))

    def adapter(self):
        return self.status()["storage_manager"]["l2_adapters"][0]

    def bench(self, first, interval=0.0):
        """It asks for each sequence twice: cold, when it stores what is missing, and then warm."""
        flags = (
            f"--rpc-url tcp://127.0.0.1:{self._port} --url {self._url} --mode cpu --tp-size {RANKS} "
            "--transfer-mode lmcache_driven --kvcache-shape-spec (2,128,16,2,16):float16:2 "
            f"--num-tokens {CHUNKS * 256} --start {first} --end {first + SEQUENCES} --interval {interval}"
        )
        command = [venvs.program("lmcache", "lmcache"), "bench", "server", *flags.split()]
        result = subprocess.run(command, capture_output=True, text=True, timeout=180, env=venvs.environment())
        assert result.returncode == 0, result.stdout + result.stderr
        print(result.stdout)
        assert not re.search("MISMATCH|CHECKSUM FAIL", result.stdout)
        return result.stdout


def hits(output, when):
    return [int(count) for count in re.findall(rf"/{when}\] LOOKUP: (\d+)/", output)]


def checksums(output, when):
    return re.findall(rf"/{when}\] CHECKSUM: (\w+)", output)


def computes_anew(output):
    return hits(output, "cold") == [0] * SEQUENCES


def passes(output):
    """On a busy machine a warm pass can overtake LMCache's own store, and then has nothing to compare."""
    return output.count("CHECKSUM MATCH OK") == SEQUENCES


@pytest.fixture
def server(stack, tmp_path):
    return lambda node: Server(stack, tmp_path / "server.log", node.address)


@pytest.mark.long
def test_the_bench_passes_through_kvcairn_and_a_restarted_server_gets_its_data_back(server, node_process):
    node = node_process()
    lmcache = server(node)
    # A warm pass that overtakes our store is served by LMCache itself and proves nothing: take new sequences.
    for first in range(0, 10 * SEQUENCES, SEQUENCES):
        before = lmcache.adapter()["loads"]["done"]
        original = lmcache.bench(first, interval=0.3)
        assert computes_anew(original)
        if passes(original) and lmcache.adapter()["loads"]["done"] - before == OBJECTS:
            break
    else:
        pytest.fail("no warm pass was served wholly by kvcairn")
    assert len(set(checksums(original, "cold"))) == SEQUENCES
    loaded = before + OBJECTS

    lmcache.process.kill()
    lmcache = server(node)
    restored = lmcache.bench(first)
    assert hits(restored, "cold") == [CHUNKS] * SEQUENCES
    assert checksums(restored, "warm") == checksums(original, "cold")
    status = lmcache.adapter()
    assert status["stores"]["asked"] == 0
    assert status["loads"]["done"] >= OBJECTS
    wait_for(lambda: metric(node, "loaded_bytes_total") == (loaded + status["loads"]["done"]) * OBJECT_BYTES)

    # The control: the same restart, with nothing in kvcairn.
    lmcache.process.terminate()
    lmcache.process.wait(60)
    cli("purge", "--model", "lmcache", "--cache", node.address)
    lmcache = server(node)
    assert computes_anew(lmcache.bench(first, interval=0.3))
    wait_for(lambda: lmcache.adapter()["stores"]["done"] >= OBJECTS)

    node.kill()
    assert any(passes(lmcache.bench(first + SEQUENCES * attempt, interval=0.3)) for attempt in range(1, 6))
    assert lmcache.status()["is_healthy"]
    wait_for(lambda: (stores := lmcache.adapter()["stores"])["asked"] >= stores["done"] + OBJECTS)


def test_the_manuals_manifest_names_this_adapter_and_gets_the_address_and_the_package():
    manual = (venvs.ROOT / "docs/tasks/lmcache.md").read_text()
    template = yaml.safe_load(re.search("```yaml(.*?)```", manual, re.DOTALL)[1])["spec"]["template"]
    pod, _ = injected(template, "ml", None, Images(node="n", cudaNode="n", client="c", redis="r"))
    (container,) = pod["spec"]["containers"]
    assert {"KVCAIRN_CACHE", "PYTHONPATH"} <= {variable["name"] for variable in container["env"]}
    assert json.loads(container["args"][-1]) == ADAPTER
