"""Requests that run beside a check's own."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from typing import Any


def in_background(function: Callable[..., Any], *args: Any, **more: Any) -> Future[Any]:
    """The call's future result. Neither a fault nor an interrupt waits for it."""
    pool = ThreadPoolExecutor(1)
    future = pool.submit(function, *args, **more)
    pool.shutdown(wait=False)
    return future


@contextmanager
def meanwhile(
    function: Callable[..., Any], *args: Any, **more: Any
) -> Iterator[list[Any]]:
    """Repeat the call until the block ends, which then raises if a call has.

    Yields the list of results, at least one by then. On a fast device, a single request
    would be over before the block's own have begun.
    """
    results: list[Any] = []
    is_over = Event()

    def repeat() -> None:
        while not (results and is_over.is_set()):
            results.append(function(*args, **more))

    calls = in_background(repeat)
    try:
        yield results
    finally:
        is_over.set()
    calls.result()
