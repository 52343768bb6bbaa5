"""What the label does that a CPU cannot show."""

import os
import random
from contextlib import closing

import pytest

from benchmarks.gpu.vllm.engine import COMPILATION, Engine
from kvcairn_cli.common.processes import start_node
from tests.system.gpu.self_check import save_models

pytestmark = pytest.mark.skipif(os.environ["KVCAIRN_TEST_GPU"] == "rehearsal", reason="only CUDA has these")


@pytest.fixture
def start(tmp_path, monkeypatch, stack):
    node = stack.enter_context(start_node("--host-memory", "256Mi"))
    monkeypatch.setenv("KVCAIRN_CACHE", str(node.address))
    monkeypatch.setenv("KVCAIRN_VLLM", "1")
    save_models(tmp_path, ["llama"], rehearsal=False)

    def engine(**options):
        options |= {"model": str(tmp_path / "llama"), "dtype": "bfloat16", "max_model_len": 2048}
        options |= {"kv_cache_memory_bytes": 256 << 20, "gpu_memory_utilization": 0.05, "max_num_seqs": 8}
        options |= {"compilation_config": COMPILATION, "disable_log_stats": False}
        return stack.enter_context(
            closing(Engine(options, tmp_path / f"{len(options)}.log", rehearsal=False))
        )

    return engine


def resumes(writer, reader, seed):
    prompt = random.Random(seed).choices(range(10, 500), k=300)
    (whole,) = writer.generate([prompt], 16)
    writer.forget()
    (rest,) = reader.generate([prompt + whole.tokens], 4)
    writer.forget()
    return rest.cached


def test_it_caches_beside_vllm_s_offloading_and_after_a_sleep(start):
    offloading, sleeper = start(kv_offloading_size=1, seed=0), start(enable_sleep_mode=True)
    for engine in (offloading, sleeper):
        engine.wait_until_up()
    assert (resumes(offloading, sleeper, 0), resumes(sleeper, offloading, 1)) == (315, 315)
    sleeper.sleep_and_wake()
    assert (resumes(sleeper, sleeper, 2), resumes(offloading, sleeper, 3)) == (315, 0)
    assert not sleeper.counters().get("loads:failed")
