"""`vllm serve` with each cache in turn, since two replicas fill the card."""

import contextlib
import json
import subprocess
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, pre_tokenizers
from tokenizers.models import WordLevel

from benchmarks.gpu.vllm import models
from benchmarks.gpu.vllm.engine import COMPILATION, EngineFailed, last_words, vllm_process
from benchmarks.gpu.vllm.serving import GIB, Settings, connector
from benchmarks.gpu.vllm.workloads import KVCAIRN, NO_CACHE, OFFLOADING
from benchmarks.rig import free_port, wait_for
from kvcairn_cli.common.processes import start_node

KV_GIB, CACHE_GIB = 16, 32  # For each replica: on the GPU, and in host memory.
NAME, CLI = "model", "vllm.entrypoints.cli.main"


def ways(settings: Settings) -> list[str]:
    peers = [NO_CACHE] if settings.rehearsal else [OFFLOADING, NO_CACHE]
    return [KVCAIRN, *(peer for peer in peers if settings.peer in (None, peer))]


def write_model(folder: Path, rehearsal: bool) -> int:
    """Llama's shape, and a tokenizer with a word for each token. Returns how many tokens there are."""
    config = (models.TINY_LLAMA if rehearsal else models.LLAMA_3_1_8B).config
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(WordLevel({f"w{number}": number for number in range(config["vocab_size"])}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    return int(config["vocab_size"])


def _flags(rehearsal: bool) -> list[object]:
    flags: list[object] = ["--load-format", "dummy", "--served-model-name", NAME, "--host", "127.0.0.1"]
    flags += ["--max-num-seqs", 32, "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    if rehearsal:
        return [
            *flags,
            "--max-model-len=2048",
            f"--kv-cache-memory-bytes={8 << 20}",
            "--dtype=float32",
            "--enforce-eager",
        ]
    flags += ["--max-model-len", 73728, "--kv-cache-memory-bytes", KV_GIB * GIB]
    return [*flags, "--gpu-memory-utilization", 0.05, "--compilation-config", json.dumps(COMPILATION)]


def post(url: str, body: dict[str, Any]) -> Any:
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return urllib.request.urlopen(request, timeout=600)


def _wait_until_up(url: str, process: "subprocess.Popen[bytes]", log: Path) -> None:
    def is_up() -> bool:
        if process.poll() is not None:
            raise EngineFailed(last_words(log))
        with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
            return True
        return False

    wait_for(is_up, 400)


@contextlib.contextmanager
def replicas(way: str, count: int, folder: Path, rehearsal: bool) -> Iterator[list[str]]:
    """Their URLs. Ours share one node, which has as much memory as the others' caches together."""
    flags = _flags(rehearsal)
    if not rehearsal:  # The last ones' memory takes a moment to come free.
        wait_for(
            lambda: (
                torch.cuda.mem_get_info()[0] > count * (models.LLAMA_3_1_8B.weights_gib + KV_GIB + 4) * GIB
            )
        )
    with contextlib.ExitStack() as stack:
        if way == OFFLOADING:
            flags += ["--kv-offloading-size", CACHE_GIB]
        if way == KVCAIRN:
            node = stack.enter_context(
                start_node("--host-memory", "256Mi" if rehearsal else count * CACHE_GIB * GIB)
            )
            flags += ["--kv-transfer-config", json.dumps(connector(node.address, shared_memory=True))]
        started = []
        for number in range(count):
            port, log = free_port(), folder / f"{way.split()[-1]}-{number}.log"
            command = "serve", folder, "--port", port, *flags
            process = stack.enter_context(vllm_process(CLI, *command, log=log, rehearsal=rehearsal))
            started.append((f"http://127.0.0.1:{port}", process, log))
        for each in started:
            _wait_until_up(*each)
        yield [url for url, _, _ in started]


def counters(urls: list[str]) -> dict[str, float]:
    """Prompt tokens by where their KV came from, and preemptions, over all replicas."""
    counted: dict[str, float] = {}
    for url in urls:
        with urllib.request.urlopen(f"{url}/metrics", timeout=30) as answer:
            families = text_string_to_metric_families(answer.read().decode())
        for sample in (sample for family in families for sample in family.samples):
            if sample.name in ("vllm:prompt_tokens_by_source_total", "vllm:num_preemptions_total"):
                name = sample.labels.get("source", "preemptions")
                counted[name] = counted.get(name, 0) + sample.value
    return counted
