"""SGLang's HiCache with our back end and with its own Mooncake back end: interleaved, every byte compared.

Each back end is in a real SGLang on a CPU, whose host pool has the KV shape of Llama 3.1 8B. A load is the
lookup and the reads into that pool.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from benchmarks.peers import isolation
from benchmarks.peers.clients import others
from benchmarks.peers.clients.mooncake_client import Segment
from kvcairn_cli.bench import nodes
from kvcairn_cli.bench.client_pool import ClientPool
from kvcairn_cli.common.processes import start_node

SGLANG = others.ROOT / ".venv-sglang"
_KV = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
_MODEL = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "vocab_size": 512, **_KV}
_MODEL |= {"hidden_size": 64, "intermediate_size": 64}
_TOKEN_BYTES = 32 * 2 * 8 * 128 * 2
_POOL_TOKENS = 512
_FLAGS = {"device": "cpu", "dtype": "bfloat16", "load_format": "dummy", "attention_backend": "torch_native"}
_FLAGS |= {"grammar_backend": "none", "hicache_mem_layout": "page_first"}

Measure = Callable[[int], dict[str, Any]]


@contextlib.contextmanager
def _engine(
    folder: str, tokens: int, backend: str, config: dict[str, Any], **variables: str
) -> Iterator[Measure]:
    flags = _FLAGS | {
        "model_path": folder,
        "skip_tokenizer_init": True,
        "sleep_on_idle": True,
        "page_size": 64,
        "max_total_tokens": _POOL_TOKENS,
        "enable_hierarchical_cache": True,
        "hicache_ratio": 2 * tokens / _POOL_TOKENS,
        "hicache_storage_backend": backend,
        "hicache_storage_backend_extra_config": json.dumps(config),
    }
    (packages,) = others.MOONCAKE.glob("lib/*/site-packages")
    path = f"{SGLANG / 'bin'}{os.pathsep}{os.environ['PATH']}"
    environment = others.environment_with(
        MOONCAKE_PACKAGES=str(packages), PATH=path, OMP_NUM_THREADS="1", **others.MOONCAKE_TUNING, **variables
    )
    command = [str(SGLANG / "bin/python"), "-m", "benchmarks.peers.clients.sglang_client", json.dumps(flags)]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(command, stderr=log, env=environment, **pipes) as process,
    ):

        def measure(tokens: int) -> dict[str, Any]:
            assert process.stdin and process.stdout
            print(tokens, file=process.stdin, flush=True)
            if not (result := json.loads(process.stdout.readline() or "{}")).get("is_same"):
                log.seek(0)
                sys.exit(
                    f"benchmarks.peers.hicache: {backend} gave back other bytes or none\n{log.read()[-3000:]}"
                )
            return dict(result)

        yield measure


def _start(stack: contextlib.ExitStack, tokens: int) -> tuple[dict[str, Measure], Callable[[], None]]:
    """The engines by name, and a function that empties every cache."""
    room, folder = (
        tokens * _TOKEN_BYTES * 5 // 4 + (256 << 20),
        stack.enter_context(tempfile.TemporaryDirectory()),
    )
    Path(folder, "config.json").write_text(json.dumps(_MODEL))
    node = stack.enter_context(start_node("--host-memory", 2 * room))
    ours = {
        "backend_name": "kvcairn",
        "module_path": "kvcairn_connectors.sglang",
        "class_name": "KvcairnStorage",
    }
    ours_set = {
        "interface_v1": 1,
        "hicache_storage_pass_prefix_keys": True,
        "revision": "bench",
        "timeout": 10,
    }
    config = ours | ours_set | {"address": node.address}
    masters = [others.mooncake_master(stack) for _ in range(2)]
    python, environment = (
        str(others.MOONCAKE / "bin/python"),
        others.environment_with(**others.MOONCAKE_TUNING),
    )
    # The first holds the data of its master. The second only empties that of the engine's own segment.
    cleaners = [
        stack.enter_context(ClientPool(1, 0, python, environment)).add(Segment, master, size)
        for master, size in zip(masters, (room, 0), strict=True)
    ]

    def theirs(master: str, segment: int) -> dict[str, Any]:
        where = {
            "master_server_address": master,
            "metadata_server": "P2PHANDSHAKE",
            "local_hostname": "127.0.0.1",
        }
        return where | {"protocol": "tcp", "global_segment_size": segment}

    engines = {
        "kvcairn, shared memory": _engine(folder, tokens, "dynamic", config),
        "kvcairn, TCP": _engine(folder, tokens, "dynamic", config | {"shared_memory": False}),
        "Mooncake, TCP": _engine(folder, tokens, "mooncake", theirs(masters[0], 0)),
        "Mooncake, in the engine": _engine(
            folder, tokens, "mooncake", theirs(masters[1], room), MC_STORE_MEMCPY="1"
        ),
    }

    def empty() -> None:
        for cleaner in cleaners:
            cleaner.call("forget")

    return {name: stack.enter_context(engine) for name, engine in engines.items()}, empty


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers.hicache", description=__doc__)
    parser.add_argument("--tokens", nargs="+", type=int, default=[1024, 8192], help="multiples of 1024")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or any(tokens < 1024 or tokens % 1024 for tokens in arguments.tokens):
        parser.error("--rounds must be at least 1, and --tokens multiples of 1024")
    isolation.enter()
    nodes.ignore_environment()
    for peer in ("sglang", "mooncake"):
        if why := others.why_not(peer):
            sys.exit(f"benchmarks.peers.hicache needs {peer}: {why}")
    with contextlib.ExitStack() as stack:
        engines, empty = _start(stack, max(arguments.tokens))
        for tokens in arguments.tokens:
            results = defaultdict[str, list[dict[str, Any]]](list)
            for _ in range(2 + arguments.rounds):  # The first two touch the memory and open the connections.
                for name, measure in engines.items():
                    results[name].append(measure(tokens))
                empty()
            print(f"{tokens} tokens, {tokens * _TOKEN_BYTES >> 20} MiB; medians of {arguments.rounds} rounds")
            for name, rounds in results.items():
                figures = []
                for kind in ("load", "store"):
                    seconds = statistics.median(each[kind] for each in rounds[2:])
                    figures.append(
                        f"{kind} {seconds * 1e3:7.1f} ms {tokens * _TOKEN_BYTES / seconds / 1e9:5.1f} GB/s"
                    )
                print(f"  {name:24}", *figures, sep="   ", flush=True)


if __name__ == "__main__":
    main()
