"""What Ctrl-C and SIGTERM do to a command."""

import contextlib
import queue
import signal
import sys
from collections.abc import Callable, Iterator

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def clean_up_on_sigterm() -> None:
    """SIGTERM then unwinds the stack, as Ctrl-C does, so that child processes and scratch data go too."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@contextlib.contextmanager
def until_stopped() -> Iterator[Callable[[float], bool]]:
    """For a command that only a signal ends. Yields a call that waits some seconds for one.

    The handler raises nothing, since Python can drop that exception: a failing `int()` replaces it with its
    own. Nor does it set an Event, whose lock the interrupted thread may hold.
    """
    received = queue.SimpleQueue[int]()

    def stopped(seconds: float) -> bool:
        try:
            received.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    before = {number: signal.signal(number, lambda got, _: received.put(got)) for number in STOP_SIGNALS}
    try:
        yield stopped
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
