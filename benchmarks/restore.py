"""Restore and store speed against a node process, beside memcpy in the same run.

python -m benchmarks.restore [--rounds N]
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

import kvcairn
import kvcairn_kernels
from kvcairn import _arrays
from kvcairn_cli.processes import start_node

# Layout, tokens, and bytes of state.
SHAPES = {
    "Llama-3-8B": (kvcairn.Layout(32, 8, 128, "float16"), 4_015, 0),
    "Qwen3.5-0.8B": (kvcairn.Layout(6, 2, 256, "float16", recurrent=True), 40_015, 19 << 20),
    "SmolLM2-135M": (kvcairn.Layout(30, 3, 64, "float32"), 2_015, 0),
}


def measure(name: str, rounds: int) -> None:
    layout, length, state_bytes = SHAPES[name]
    (group,) = layout.groups
    space, random = kvcairn.Space(f"{name}@bench", layout), np.random.default_rng(0)
    shape = (group.layers, 2, group.kv_heads, length, group.head_size)
    kv, out = (_arrays.empty(group.dtype, shape, as_torch=False) for _ in range(2))
    kv.reshape(-1).view(np.uint8)[:] = np.frombuffer(random.bytes(kv.nbytes), np.uint8)
    state = {"state": np.frombuffer(random.bytes(state_bytes), np.uint8)} if state_bytes else {}
    size = kv.nbytes + state_bytes
    speeds: dict[str, list[float]] = defaultdict(list)

    def timed(path: str, action: Callable[[], Any]) -> Any:
        out.fill(0)
        started = time.perf_counter()
        result = action()
        speeds[path].append(size / (time.perf_counter() - started) / 1e9)
        return result

    def copy(target: Any) -> Any:
        np.copyto(target, kv)
        return target, {key: array.copy() for key, array in state.items()}

    def restore(cache: kvcairn.Cache, target: Any) -> Any:
        with cache.match(space, tokens) as hit:
            return hit.load(target)

    with (
        start_node("--host-memory", "1200Mi") as node,
        kvcairn.connect(node.address) as shm,
        kvcairn.connect(node.address, shared_memory=False) as tcp,
    ):

        def restore_as_new_client() -> Any:
            newcomers.append(kvcairn.connect(node.address))
            return restore(newcomers[-1], out)

        def store() -> int:
            return tcp.store(space, tokens, kv, state, copy=False).result()

        paths: dict[str, Callable[[], Any]] = {
            "memcpy": lambda: copy(out),
            "restore, shared memory": lambda: restore(shm, out),
            "  by a new client": restore_as_new_client,
            "restore, TCP": lambda: restore(tcp, out),
        }
        newcomers: list[kvcairn.Cache] = []
        for _ in range(rounds):
            tokens = random.integers(0, 100_000, length)
            if (stored := timed("store, TCP", store)) != length:
                raise SystemExit(f"only {stored} of {length} tokens were stored")
            for path, action in paths.items():
                loaded, loaded_state = timed(path, action)
                same_state = all(np.array_equal(loaded_state[key], state[key]) for key in state)
                if not (same_state and np.array_equal(loaded.view(np.uint64), kv.view(np.uint64))):
                    raise SystemExit(f"{path} gave other bytes")
            newcomers.pop().close()

    print(f"\n{name}: {length} tokens, {size / 2**20:.0f} MiB")
    for path, values in speeds.items():
        median, spread = statistics.median(values), f"({min(values):.1f} to {max(values):.1f})"
        print(
            f"  {path:24} {median:5.1f} GB/s {spread:16} {median / statistics.median(speeds['memcpy']):4.0%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    print(
        f"Medians of {rounds} interleaved rounds, with the {kvcairn_kernels.instruction_sets()[-1]} kernel."
    )
    print("A restore is match, load with checksums, and release. Bytes are compared outside the timed part.")
    print("Restore and memcpy write the KV into the same buffer, and the state into new memory.")
    for name in SHAPES:
        measure(name, rounds)


if __name__ == "__main__":
    main()
