"""A host's own side, in its engine's environment. See hosts.py."""

import gc
import logging
import os
import runpy
import signal
import sys
import traceback
from multiprocessing.connection import Listener


def _answer(connection, engine_class, modules):
    log, variables, (kind, arguments, options) = connection.recv()
    os.setsid()
    os.environ.update(variables)
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    connection.send(os.getpid())
    if kind == "module":
        try:
            sys.argv = list(map(str, arguments))
            runpy.run_module(sys.argv[0], run_name="__main__")
        except SystemExit as end:
            return connection.send((end.code or 0, None))
        return connection.send((0, None))
    target = next((module for module in modules if hasattr(module, kind)), None)
    while True:
        try:
            if kind == "engine":
                target, result = engine_class(*arguments, **options), None
            else:
                result = getattr(target, kind)(*arguments, **options)
            connection.send((result, None))
        except Exception:  # noqa: BLE001
            connection.send((None, traceback.format_exc()))
        kind, arguments, options = connection.recv()


def serve(engine_class, *modules):
    """A child runs a module, is an engine, or calls a function of one of `modules`."""
    gc.freeze()
    gc.enable()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with Listener(f"{sys.argv[1]}.0") as listener:
        # Tests wait for this name, and a socket has its own before it listens.
        os.symlink(listener.address, sys.argv[1])
        while True:
            with listener.accept() as connection:
                if not os.fork():
                    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
                    try:
                        _answer(connection, engine_class, modules)
                    except EOFError:
                        pass
                    except BaseException:
                        logging.exception("the engine ended")
                    os._exit(0)
