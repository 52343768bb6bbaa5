import functools
import json
import random
import re
import secrets
import urllib.error
import urllib.request
from typing import NamedTuple

import pytest
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.rig import free_port
from tests.connectors.hosts import once, start_host
from tests.support import http_get, wait_for
from tests.support.clusters import cli

LLAMA, HYBRID, MLA = "llama", "qwen3_5_text", "deepseek_v3"
FLAGS = {
    "device": "cpu",
    "dtype": "float32",
    "attention-backend": "torch_native",
    "grammar-backend": "none",
    "context-length": 16384,
    "max-total-tokens": 4096,
    "max-running-requests": 4,
    "random-seed": 0,
    "skip-tokenizer-init": True,
    "hicache-storage-prefetch-policy": "wait_complete",  # A busy machine would miss SGLang's deadline.
}
_OF_THE_MODEL = {HYBRID: {"mamba-radix-cache-strategy": "extra_buffer", "max-mamba-cache-size": 32}}
_YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 4096, "rope_theta": 1e4}
_IN_THE_CONFIG = {
    HYBRID: {"full_attention_interval": 4},
    MLA: {"rope_parameters": _YARN, "moe_layer_freq": 1},
}
BUFFER = {"hicache_ratio": 2}  # The label's own way, with a pool that suits a small machine.
CACHE = {"enable_hierarchical_cache": True, "hicache_ratio": 2}
DIRECT = {"direct": True}
_HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer of-the-tests"}
_SERVING = {"skip-server-warmup": True, "enable-metrics": True, "sleep-on-idle": True, "host": "127.0.0.1"}


def as_arguments(flags):
    given = {f"--{name.replace('_', '-')}": value for name, value in flags.items() if value is not None}
    return [
        word for name, value in given.items() for word in ([name] if value is True else [name, str(value)])
    ]


def labelled(node, **settings):
    """What the label gives a pod, and a deadline that a busy machine does not reach."""
    settings = json.dumps({"timeout": 30} | settings)
    return {"KVCAIRN_CACHE": str(node.address), "KVCAIRN_SGLANG": "1", "KVCAIRN_SGLANG_SETTINGS": settings}


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(5, 500), k=length)


def name_of(value):
    return "-".join(f"{name}={item}" for name, item in value.items()) if isinstance(value, dict) else None


def status(node):
    return " ".join(cli("status", "--cache", node.address).split())


class Reply(NamedTuple):
    tokens: list
    logprobs: list
    cached: int


class Server:
    """SGLang's own HTTP server, with its scheduler in another process for each rank."""

    def __init__(self, process, port):
        self.process, self.url = process, f"http://127.0.0.1:{port}"

    def wait_until_it_serves(self):
        wait_for(lambda: "ready to roll" in self.process.log or self.process.has_answered(), 300)
        assert not self.process.has_answered(), self.process.log[-6000:]
        return self

    def post(self, path, **body):
        request = urllib.request.Request(self.url + path, json.dumps(body).encode(), _HEADERS)
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
                request, timeout=120
            ) as answer:
                return answer.read().decode()
        except urllib.error.HTTPError as error:
            return error.read().decode()
        except OSError as error:
            raise AssertionError(self.process.log[-6000:]) from error

    def generate(self, prompt, count=8, **more):
        settings = {"temperature": 0, "max_new_tokens": count, "ignore_eos": True}
        reply = json.loads(
            self.post("/generate", input_ids=prompt, sampling_params=settings, return_logprob=True, **more)
        )
        assert "meta_info" in reply, f"{reply}\n{self.process.log[-6000:]}"
        logprobs = [step[0] for step in reply["meta_info"]["output_token_logprobs"]]
        return Reply(reply["output_ids"], logprobs, reply["meta_info"]["cached_tokens"])

    def bytes_of(self, prompt):
        """For each rank, how many tokens of the prompt it has on its device, and a digest of their bytes."""
        self.generate(prompt, 1, rid=(name := f"inspect-{secrets.token_hex(4)}"))
        found = re.findall(rf"{name} has (\d+) (\d+) (\w+)", self.process.log)
        return [(int(length), digest) for _, length, digest in sorted(found)]

    def forget(self):
        """Empty SGLang's own caches, which it does only once its stores have ended."""
        wait_for(lambda: "Cache flushed" in self.post("/flush_cache"), 60)

    def counted(self, name, **labels):
        samples = [
            s
            for each in text_string_to_metric_families(http_get(f"{self.url}/metrics"))
            for s in each.samples
        ]
        named = [sample for sample in samples if sample.name == f"sglang:kvcairn_{name}_total"]
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


@pytest.fixture(scope="session")
def host(tmp_path_factory):
    with start_host("sglang", tmp_path_factory.mktemp("logs")) as host:
        yield host


@pytest.fixture(scope="session")
def model(host, tmp_path_factory):
    """The flags for a real architecture with seeded weights."""

    @functools.cache
    def save(kind, seed=0):
        folder = str(tmp_path_factory.mktemp(kind))
        once(host, "save_model", kind, folder, seed, **_IN_THE_CONFIG.get(kind, {}))
        return FLAGS | {"model-path": folder} | _OF_THE_MODEL.get(kind, {})

    return save


@pytest.fixture
def launch(host, stack):
    """Starts a server, and does not wait for it."""

    def start(flags, variables, program=("sglang.launch_server",), **more):
        port = free_port()
        flags = (
            flags
            | _SERVING
            | {"admin-api-key": "of-the-tests", "port": port, "nccl-port": free_port()}
            | more
        )
        process = host("module", *program, *as_arguments(flags), variables=variables)
        stack.callback(process.close)
        return Server(process, port)

    return start


@pytest.fixture
def server(launch):
    return lambda *arguments, **more: launch(*arguments, **more).wait_until_it_serves()


@pytest.fixture
def node(local_node):
    """At the end it must hold no lease and no open write."""
    return local_node(512 << 20)
