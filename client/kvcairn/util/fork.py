"""A forked child has its parent's sockets and locks without the threads behind them, so it may use none."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

_REFUSAL = (
    "this belongs to a cache from before a fork: call kvcairn.connect in this process, "
    "and share a hit or a write by its ticket"
)
_handlers: WeakKeyDictionary[Any, Callable[[Any], object]] = WeakKeyDictionary()


def check_process(owner: int) -> None:
    if os.getpid() != owner:
        raise RuntimeError(_REFUSAL)


def after_fork(value: T, handler: Callable[[T], object]) -> None:
    """Have a forked child call `handler(value)`, if `value` is still alive. The handler must take no lock."""
    _handlers[value] = handler


def fails_after_fork(future: Future[T]) -> Future[T]:
    """Make a future fail in a forked child, which would wait for ever, unless it is done by then."""
    after_fork(future, _fail)
    return future


def _fail(future: Future[Any]) -> None:
    future._condition = threading.Condition()  # noqa: SLF001  # One of the parent's threads may have held it.
    if not future.done():
        Future.__init__(future)  # Its callbacks are the parent's to run.
        future.set_exception(RuntimeError(_REFUSAL))


def _run_handlers() -> None:
    for value, handler in list(_handlers.items()):
        handler(value)
    _handlers.clear()


os.register_at_fork(after_in_child=_run_handlers)
