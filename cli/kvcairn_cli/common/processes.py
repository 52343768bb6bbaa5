"""Nodes and engines as child processes, for the demo, the benchmarks and the tests."""

import re
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Sequence
from typing import Self

from kvcairn_cli.common.options import Failure

START_SECONDS = 900  # An engine may have a model to download.
STOP_SECONDS = 60


class Child:
    """A running `kvcairn` command. Reading an address waits until it listens."""

    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self._name, self.process = name, process
        self.log: deque[str] = deque(maxlen=1000)
        self._listening: re.Match[str] | None = None
        self._settled = threading.Event()
        self._reader = threading.Thread(target=self._read_log, daemon=True)

    @classmethod
    def start(cls, *arguments: object, launcher: Sequence[str] = ()) -> Self:
        """Run `kvcairn ARGUMENTS`."""
        process = subprocess.Popen(
            [*launcher, sys.executable, "-m", "kvcairn_cli", *map(str, arguments)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
        )
        child = cls(f"kvcairn {arguments[0]}", process)
        child._reader.start()
        return child

    def _read_log(self) -> None:
        assert self.process.stderr
        with self.process.stderr as lines:
            for line in lines:
                self.log.append(line.rstrip())
                if found := re.search(r"listening on (\S+),(?: with metrics and probes at (\S+))?", line):
                    self._listening = found
                    self._settled.set()
        self._settled.set()

    def wait_until_listening(self) -> re.Match[str]:
        self._settled.wait(START_SECONDS)
        if self._listening is None:
            why = self.log[-1].removeprefix("kvcairn: ") if self.log else "it said nothing"
            raise Failure(f"`{self._name}` did not start: {why}")
        return self._listening

    @property
    def address(self) -> str:
        """A node's host and port, or an engine's URL."""
        return self.wait_until_listening()[1]

    @property
    def url(self) -> str:
        return self.wait_until_listening()[2] or self.address

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(STOP_SECONDS)
        finally:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self._reader.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.kill()


def start_node(*flags: object, listen: str = "127.0.0.1:0", launcher: Sequence[str] = ()) -> Child:
    return Child.start("node", "--listen", listen, "--http", "127.0.0.1:0", *flags, launcher=launcher)


def start_engine(model: object, *flags: object) -> Child:
    return Child.start("serve", model, "--port", 0, *flags)
