"""Starts vLLM in a process group of its own, on the GPU or on the tests' CPU shim, and talks to it."""

import contextlib
import multiprocessing
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

ROOT = Path(__file__).parents[3]
# Graphs for decoding, without torch.compile, which would take minutes for each engine.
COMPILATION = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}

_QUIET = dict.fromkeys(("DO_NOT_TRACK", "VLLM_NO_USAGE_STATS", "HF_HUB_DISABLE_TELEMETRY"), "1")
_LOCAL = {"HF_HUB_OFFLINE": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
_DEFAULTS = {
    "VLLM_USE_FLASHINFER_SAMPLER": "0",  # These two compile or download kernels that no model here needs.
    "VLLM_USE_DEEP_GEMM": "0",
    # Engines that tuned Triton's kernels side by side would each settle on others, and take minutes to.
    "VLLM_TRITON_FORCE_FIRST_CONFIG": "1",
    "PYTHONUNBUFFERED": "1",
}


@contextlib.contextmanager
def vllm_process(
    module: str, *arguments: object, log: Path, rehearsal: bool, **options: Any
) -> Iterator["subprocess.Popen[bytes]"]:
    """`python -m MODULE` where vLLM is. In the end its whole group is killed, as vLLM can hang at exit."""
    python, folders = [sys.executable, "-m"], (".", "kernels", "client", "connectors")
    paths = [*(str(ROOT / folder) for folder in folders), *filter(None, [os.environ.get("PYTHONPATH")])]
    variables = _DEFAULTS | dict(os.environ) | _QUIET | _LOCAL | {"PYTHONPATH": os.pathsep.join(paths)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each engine compiles all of vLLM again.
    if rehearsal:
        python = [str(ROOT / ".venv-vllm/bin/python"), "-m", "tests.connectors.vllm.cpu.shim"]
        variables["OMP_NUM_THREADS"] = "1"
    with log.open("wb") as output:
        process = subprocess.Popen(
            [*python, module, *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=ROOT,
            env=variables,
            start_new_session=True,
            **options,
        )
    # The guard's input also ends if this process is killed, so no engine is left with the GPU's memory.
    guard = ["sh", "-c", f"read _; kill -KILL -{process.pid} 2>/dev/null"]
    with process, subprocess.Popen(guard, stdin=subprocess.PIPE, start_new_session=True):
        yield process


def last_words(log: Path) -> str:
    """vLLM's last traceback says only that its core failed, so the first errors come too."""
    lines = [line[-240:] for line in log.read_text(errors="replace").splitlines()]
    errors = [line for line in lines[:-6] if re.search("Error|Exception:|kvcairn falls back", line)]
    return "\n".join([f"From {log}:", *errors[:6], "...", *lines[-6:]])


class Reply(NamedTuple):
    first: float  # Seconds until its first token, and until its last.
    last: float
    tokens: list[int]
    cached: int


class EngineFailed(Exception):
    pass


class Engine:
    """It starts in the background, and `wait_until_up` comes before any other call."""

    def __init__(self, options: dict[str, Any], log: Path, rehearsal: bool) -> None:
        self._log, self._stack = log, contextlib.ExitStack()
        self._pipe, far = multiprocessing.Pipe()
        with far:
            module, number = "benchmarks.gpu.vllm.engine_process", far.fileno()
            self._process = self._stack.enter_context(
                vllm_process(module, number, log=log, rehearsal=rehearsal, pass_fds=[number])
            )
        self._pipe.send(options)

    def wait_until_up(self) -> None:
        self._answer()

    def generate(self, prompts: list[list[int]], count: int) -> list[Reply]:
        return [Reply(**reply) for reply in self._ask("generate", prompts, count)]

    def forget(self) -> float:
        return float(self._ask("forget"))

    def sleep_and_wake(self) -> None:
        self._ask("sleep_and_wake")

    def counters(self) -> dict[str, float]:
        return dict(self._ask("counters"))

    @property
    def is_up(self) -> bool:
        return self._process.poll() is None

    def close(self) -> None:
        self._stack.close()

    def _ask(self, method: str, *arguments: object) -> Any:
        with contextlib.suppress(OSError):  # The answer says why.
            self._pipe.send((method, arguments))
        return self._answer()

    def _answer(self) -> Any:
        # vLLM's core inherits the pipe, so it may stay open after the process has died.
        while not self._pipe.poll(1) and self._process.poll() is None:
            pass
        result, error = None, "its process has ended"
        with contextlib.suppress(EOFError, OSError):
            if self._pipe.poll():
                result, error = self._pipe.recv()
        if error:
            self.close()
            raise EngineFailed(f"{error.strip().splitlines()[-1]}\n{last_words(self._log)}")
        return result
