"""In vLLM's environment: imports it once, and forks a process for each engine that a test asks for."""

# ruff: noqa: E402
import gc
import importlib
import logging
import os
import signal
import sys
import traceback
from multiprocessing.connection import Listener

gc.disable()  # Collections would be a quarter of the imports' time.

from tests.connectors.vllm.cpu import shim  # isort: split

from tests.connectors.vllm.cpu import inspection, models
from tests.connectors.vllm.cpu.engine import Engine

_SLOW_TO_IMPORT = (
    *("entrypoints.cli.serve", "v1.worker.cpu.standalone_model_runner", "v1.worker.cpu_worker"),
    *("model_executor.models.qwen3_5", "model_executor.models.granitemoehybrid", "v1.engine.core"),
    "compilation.backends",
)


def _serve(connection):
    log, variables, (kind, arguments, options) = connection.recv()
    os.setsid()
    os.environ.update(variables)
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    connection.send(os.getpid())
    if kind == "module":
        try:
            shim.run_module(*arguments)
        except SystemExit as end:
            return connection.send((end.code or 0, None))
        return connection.send((0, None))
    target = inspection if hasattr(inspection, kind) else models
    while True:
        try:
            if kind == "engine":
                target, result = Engine(*arguments, **options), None
            else:
                result = getattr(target, kind)(*arguments, **options)
            connection.send((result, None))
        except Exception:  # noqa: BLE001
            connection.send((None, traceback.format_exc()))
        kind, arguments, options = connection.recv()


def main():
    for module in _SLOW_TO_IMPORT:
        importlib.import_module(f"vllm.{module}")
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(sys.argv[1]) as listener:
        while True:
            with listener.accept() as connection:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    try:
                        _serve(connection)
                    except EOFError:
                        pass
                    except BaseException:
                        logging.exception("the engine ended")
                    os._exit(0)


if __name__ == "__main__":
    main()
