"""Client processes that act together."""

import contextlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from multiprocessing import Pipe
from typing import Any, Self

from kvcairn_cli.bench.worker import Client, Span
from kvcairn_cli.common.options import Failure

_PROGRAM = "import sys; from kvcairn_cli.bench.worker import serve; serve(*map(int, sys.argv[1:]))"


class _Process:
    """One client process."""

    def start(self, number: int, size: int, python: str, environment: Mapping[str, str] | None) -> Self:
        self.pipe, theirs = Pipe()
        self._log = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [python, "-c", _PROGRAM, *map(str, (theirs.fileno(), number, size))],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=self._log,
                env=environment,
                pass_fds=[theirs.fileno()],
            )
        return self

    def answer(self) -> tuple[Any, str]:
        try:
            answer: tuple[Any, str] = self.pipe.recv()
        except (EOFError, ConnectionError):
            code = self._process.wait()
            self._log.seek(0)
            last = self._log.read().strip().splitlines()[-1:]
            return None, ": ".join([f"a client process ended with code {code}", *last])
        return answer

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()
        self.pipe.close()
        self._log.close()


class ClientPool:
    """Client processes that act together.

    Each process has a payload of `size` bytes, which all its clients share.
    """

    def __init__(
        self,
        count: int,
        size: int,
        python: str = sys.executable,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.count, self.size = count, size
        self._setup = size, python, environment
        self._processes: list[_Process] = []
        self._keys = itertools.count()

    def add(self, kind: type[Client], *arguments: Any) -> "Team":
        key = next(self._keys)
        self.ask(key, kind, arguments)
        return Team(self, key)

    def ask(self, key: int, action: object, arguments: tuple[Any, ...]) -> list[Any]:
        for process in self._processes:
            with contextlib.suppress(ConnectionError):  # Its answer says why.
                process.pipe.send((key, action, arguments))
        answers = [process.answer() for process in self._processes]
        if problem := next((problem for _, problem in answers if problem), ""):
            raise Failure(problem)
        return [answer for answer, _ in answers]

    def __enter__(self) -> Self:
        self._processes = [_Process().start(number, *self._setup) for number in range(self.count)]
        return self

    def __exit__(self, *exception: object) -> None:
        for process in self._processes:
            process.kill()


class Team:
    """One client in each of a pool's processes. A call returns once all have finished."""

    def __init__(self, pool: ClientPool, key: int) -> None:
        self.pool, self._key = pool, key

    def call(self, method: str, *arguments: Any) -> list[Any]:
        return self.pool.ask(self._key, method, arguments)

    def timed(self, method: str, *arguments: Any) -> list[Span]:
        return self.call("timed", method, *arguments)
