"""What Ctrl-C and SIGTERM do to a command."""

import contextlib
import queue
import signal
import sys
from collections.abc import Callable, Iterator

STOP_SIGNALS: tuple[int, ...] = (signal.SIGINT, signal.SIGTERM)


def clean_up_on_sigterm() -> None:
    """Make SIGTERM unwind the stack, as Ctrl-C does, so that child processes and scratch data go too."""
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))


@contextlib.contextmanager
def until_stopped(interrupts: bool = False) -> Iterator[Callable[[float], bool]]:
    """Catch the signals that end a command. Yields a call that waits some seconds for one.

    With `interrupts` a signal also has its usual effect, and so ends a call that blocks. That alone would not
    do, since Python can drop a handler's exception: a failing `int()` replaces it with its own.
    """
    received = queue.SimpleQueue[int]()  # An Event has a lock, which the interrupted thread may hold.

    def handle(number: int, _frame: object) -> None:
        received.put(number)
        if interrupts:
            signal.signal(number, before[number])
            signal.raise_signal(number)

    def stopped(seconds: float) -> bool:
        try:
            received.get(timeout=seconds)
        except queue.Empty:
            return False
        return True

    before = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        for number in STOP_SIGNALS:
            signal.signal(number, handle)
        with contextlib.suppress(KeyboardInterrupt):
            yield stopped
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
