"""In SGLang's environment: imports it once, and forks a process for each server that a test asks for."""

# ruff: noqa: E402
import gc
import importlib
import os
import sys

gc.disable()  # Collections would be a quarter of the imports' time.
os.environ["PATH"] += f"{os.pathsep}{os.path.dirname(sys.executable)}"  # SGLang builds its hash with ninja.

from tests.connectors.sglang.cpu import shim  # noqa: F401

# isort: split
from sglang.srt.mem_cache.cpp_utils.native_hash import ensure_native_hash

from tests.connectors import forking
from tests.connectors.sglang.cpu import inspection
from tests.connectors.vllm.cpu import models

_SLOW_TO_IMPORT = ("entrypoints.http_server", "managers.scheduler", "models.registry")

if __name__ == "__main__":
    for module in _SLOW_TO_IMPORT:
        importlib.import_module(f"sglang.srt.{module}")
    ensure_native_hash()
    inspection.install()
    forking.serve(None, models, inspection)
