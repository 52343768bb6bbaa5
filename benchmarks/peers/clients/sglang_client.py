"""In SGLang's environment: a real engine on a CPU, whose scheduler times its HiCache back end when asked.

It takes the engine's flags as JSON. For each number of tokens on its input, it answers with a line of JSON.
"""

import importlib
import json
import os
import secrets
import sys
import tempfile
import time
from pathlib import Path
from typing import Any


def _measure(scheduler: Any, tokens: int, answer: str) -> None:
    """Store new pages and load them into other slots, with the calls that HiCache's threads make."""
    torch, storage = map(importlib.import_module, ("torch", "sglang.srt.mem_cache.hicache_storage"))
    controller = scheduler.tree_cache.cache_controller
    backend, pool, size = controller.storage_backend, controller.storage_host_pool, storage.STORAGE_BATCH_SIZE
    keys = [secrets.token_hex(32) for _ in range(tokens // pool.page_size)]
    source, target = (torch.arange(start, start + tokens) for start in (0, tokens))
    stored, loaded = pool.kv_buffer[:, : 2 * tokens].view(torch.int64).chunk(2, 1)
    stored[:, :1024].random_()
    stored[:, 1024:] = (
        stored[:, :1024].repeat(1, tokens // 1024 - 1, 1, 1, 1) + source[1024:, None, None, None]
    )
    loaded.zero_()

    def in_batches(move: Any, slots: Any) -> bool:
        batches = zip(range(0, len(keys), size), slots.split(size * pool.page_size), strict=True)
        return all(all(move(keys[at : at + size], each, about(at))) for at, each in batches)

    def about(at: int) -> Any:
        return storage.HiCacheStorageExtraInfo(keys[:at], {"request_id": keys[0]})

    started = time.perf_counter()
    is_whole = in_batches(backend.batch_set_v1, source)
    between = time.perf_counter()
    is_whole &= backend.batch_exists(keys, about(0)) == len(keys) and in_batches(backend.batch_get_v1, target)
    seconds = {"store": between - started, "load": time.perf_counter() - between}
    Path(answer).write_text(json.dumps(seconds | {"is_same": is_whole and torch.equal(stored, loaded)}))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # SGLang and Mooncake print too.
    sys.path.append(os.environ["MOONCAKE_PACKAGES"])
    importlib.import_module("tests.connectors.sglang.cpu.shim")
    scheduler_class = importlib.import_module("sglang.srt.managers.scheduler").Scheduler
    handle = scheduler_class.handle_generate_request

    def measure_first(scheduler: Any, request: Any) -> Any:
        """The prompts are too short to be cached. Their ids say what to measure."""
        _measure(scheduler, *json.loads(request.rid))
        return handle(scheduler, request)

    scheduler_class.handle_generate_request = measure_first
    engine = importlib.import_module("sglang").Engine(**json.loads(sys.argv[1]))
    with tempfile.NamedTemporaryFile("r") as answer:
        for line in sys.stdin:
            name = json.dumps([int(line), answer.name])
            engine.generate(input_ids=[1], sampling_params={"max_new_tokens": 1}, rid=name)
            print(Path(answer.name).read_text(), file=answers, flush=True)
    engine.shutdown()


if __name__ == "__main__":
    main()
