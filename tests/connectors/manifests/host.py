"""In vLLM's environment, with no kvcairn: imports vLLM once, and forks for each program.py that calls.

A child takes on the caller's arguments, variables and path, and is real vLLM from there. It writes down the
connectors of the configuration that vLLM has accepted, and goes on to serve only if $TEST_PORT is set.
"""

# ruff: noqa: E402
import gc
import importlib
import json
import os
import signal
import subprocess
import sys
import threading
import traceback
from multiprocessing.connection import Listener
from pathlib import Path

gc.disable()  # Collections would be a quarter of the imports' time.

from tests.connectors.vllm.cpu import shim

# isort: split
import vllm
from vllm import plugins
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.v1.executor import ray_utils

from tests.connectors.vllm.cpu import models

_SLOW_TO_IMPORT = (
    *("entrypoints.cli.serve", "entrypoints.cli.benchmark.main", "entrypoints.cli.run_batch"),
    *("v1.worker.cpu.standalone_model_runner", "v1.worker.cpu_worker", "v1.engine.core"),
    *("model_executor.models.llama", "compilation.backends"),
)
_FOR_A_CPU = "--dtype=float32 --enforce-eager --max-model-len=256 --kv-cache-memory-bytes=8M"


def _report(connectors):
    Path("report.new").write_text(json.dumps(connectors))
    Path("report.new").rename("report.json")
    if "TEST_PORT" not in os.environ:
        threading.Event().wait()


def _create_and_report(self, *arguments, **options):
    config = super(AsyncEngineArgs, self).create_engine_config(*arguments, **options)
    transfer = config.kv_transfer_config
    if transfer and transfer.kv_connector == "MultiConnector":
        _report([each["kv_connector"] for each in transfer.kv_connector_extra_config["connectors"]])
    else:
        _report([transfer.kv_connector] if transfer else [])
    return config


def _do_without_ray():
    """No Ray runs here, so the plug-in cannot ask its nodes for our package. Each reports that below."""
    ray_utils.assert_ray_available = lambda: None
    run = subprocess.run
    subprocess.run = lambda words, **options: run(["true"] if "ray_nodes" in str(words) else words, **options)


def _ray(*arguments):
    """Ray's worker would load the plug-ins, and import the connector that it is sent."""
    if "--head" not in arguments:
        plugins.load_general_plugins()
        _report([importlib.import_module("kvcairn_connectors.vllm").KvcairnConnector.__name__])


def _run(program, *arguments):
    if program == "ray":
        return _ray(*arguments)
    module, *arguments = ("vllm.entrypoints.cli.main", *arguments) if program == "vllm" else arguments[1:]
    arguments += _FOR_A_CPU.split()
    if module.startswith("vllm."):
        arguments += ["--host=127.0.0.1", f"--port={os.environ.get('TEST_PORT', 0)}"]
        arguments += os.environ["TEST_OPTIONS"].split()
    return shim.run_module(module, *arguments)


def _end_with(caller):
    caller.poll(None)
    os.killpg(0, signal.SIGKILL)


def _become(caller, shims_variables):
    words, variables, sys.path[:], folder = caller.recv()
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(shims_variables | variables)
    with open("log", "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    if version := os.environ.get("TEST_VLLM_VERSION"):
        vllm.__version__ = vllm.version.__version__ = version
    threading.Thread(target=_end_with, args=[caller], daemon=True).start()
    _run(*words)


def main(socket, model):
    for module in _SLOW_TO_IMPORT:
        importlib.import_module(f"vllm.{module}")
    models.save_model("llama", model)
    assert not plugins.plugins_loaded and "kvcairn" not in sys.modules
    AsyncEngineArgs.create_engine_config = _create_and_report
    _do_without_ray()
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(f"{socket}.0") as listener:
        # Tests wait for this name, and a socket has its own before it listens.
        os.symlink(listener.address, socket)
        while True:
            with listener.accept() as caller:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    try:
                        _become(caller, kept)
                        caller.send(0)
                    except BaseException:  # noqa: BLE001
                        caller.send(traceback.format_exc())
                    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
