"""A host imports an engine once, in its environment, and forks a process for each that a test asks for."""

import contextlib
import itertools
import os
import signal
import subprocess
import tempfile
from multiprocessing.connection import Client
from pathlib import Path

from tests.connectors import venvs
from tests.support import wait_for


class Process:
    """A child of the host. Calling a method of it calls the same there."""

    def __init__(self, socket, log, variables, first_call):
        self._connection, self._log = Client(socket), log
        self._connection.send((str(log), variables, first_call))
        self.pid = self._connection.recv()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def has_answered(self):
        return self._connection.poll()

    def answer(self):
        try:
            result, error = self._connection.recv()
        except EOFError:
            result, error = None, "the process has ended"
        assert not error, f"{error}\n{self.log[-6000:]}"
        return result

    def __getattr__(self, name):
        def call(*arguments, **options):
            self._connection.send((name, arguments, options))
            return self.answer()

        return call

    def close(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._connection.close()


def once(host, *call, **options):
    with contextlib.closing(host(*call, **options)) as process:
        return process.answer()


@contextlib.contextmanager
def start_host(engine, logs, **variables):
    numbers = itertools.count()
    with tempfile.TemporaryDirectory() as short:
        socket = f"{short}/host"
        command = [venvs.program(engine), "-m", f"tests.connectors.{engine}.cpu.host", socket]
        environment = venvs.environment(VLLM_CACHE_ROOT=short, **variables)
        with subprocess.Popen(command, cwd=venvs.ROOT, env=environment) as process:
            try:
                wait_for(lambda: Path(socket).exists() or process.poll() is not None, 300)
                yield lambda kind, *arguments, variables=None, **options: Process(
                    socket, logs / f"{next(numbers)}.log", variables or {}, (kind, arguments, options)
                )
            finally:
                process.kill()
