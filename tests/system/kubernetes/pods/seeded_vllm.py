"""Runs in a pod: `vllm serve` on the CPU, with a hybrid whose weights are the same each time."""

# ruff: noqa: E402
import gc
import sys

gc.disable()  # Collections would be a quarter of the imports' time.

from tests.connectors.vllm.cpu import shim  # isort: split

from tests.connectors.vllm.cpu import models

models.save_model("qwen3_5_text", "/tmp/model")
shim.run_module("vllm.entrypoints.cli.main", "serve", "/tmp/model", *sys.argv[1:])
