"""Handing a call to a pool of threads that may have been shut down."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def submit(threads: ThreadPoolExecutor, call: Callable[..., T], *arguments: Any) -> Future[T]:
    """Run a call in the pool.

    If the threads are gone, as when the interpreter exits, the call is made here.
    """
    try:
        return threads.submit(call, *arguments)
    except RuntimeError:
        return call_now(call, *arguments)


def call_now(call: Callable[..., T], *arguments: Any) -> Future[T]:
    future: Future[T] = Future()
    try:
        future.set_result(call(*arguments))
    except OSError as error:
        future.set_exception(error)
    return future
