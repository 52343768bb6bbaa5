"""In vLLM's environment: imports it once, and forks a process for each engine that a test asks for."""

# ruff: noqa: E402
import gc
import importlib

gc.disable()  # Collections would be a quarter of the imports' time.

from tests.connectors.vllm.cpu import shim  # noqa: F401

# isort: split
from tests.connectors import forking
from tests.connectors.vllm.cpu import inspection, models
from tests.connectors.vllm.cpu.engine import Engine

_SLOW_TO_IMPORT = (
    *("entrypoints.cli.serve", "v1.worker.cpu.standalone_model_runner", "v1.worker.cpu_worker"),
    *("model_executor.models.qwen3_5", "model_executor.models.granitemoehybrid", "v1.engine.core"),
    "compilation.backends",
)


def main():
    for module in _SLOW_TO_IMPORT:
        importlib.import_module(f"vllm.{module}")
    forking.serve(Engine, inspection, models)


if __name__ == "__main__":
    main()
