# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Runs a check that must wait for other processes, with or without an event loop.

The check is a generator that yields each future that it needs. So it holds no thread
while it waits, and closing it tells those whom it waits for that it has gone.
"""

import asyncio
import os
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from typing import Any, TypeVar

_Result = TypeVar("_Result")
Check = Generator[Future[Any], None, _Result]


class Overloaded(RuntimeError):
    """The server is busy or short of resources. The request may be sent again."""


def run_check(check: Check[_Result]) -> _Result:
    """The check's result, after waiting for it."""
    with closing(check):
        while not isinstance(state := _advance(check), StopIteration):
            state.exception()
    result: _Result = state.value
    return result


async def run_check_async(
    check: Check[_Result], busy: Callable[[str], Exception]
) -> _Result:
    """The check's result, with its work done off the event loop.

    Raises what `busy` makes if no thread can start.
    """
    while True:
        try:
            advancing = _threads().submit(_advance, check)
        except RuntimeError as e:
            raise busy(f"The server cannot check it: {e}. Try again later.") from None
        try:
            state = await asyncio.wrap_future(advancing)
            if isinstance(state, StopIteration):
                result: _Result = state.value
                return result
            await _until_done(state)
        except asyncio.CancelledError:
            advancing.add_done_callback(lambda _: check.close())
            raise


@cache
def _threads() -> ThreadPoolExecutor:
    """Apart from the loop's own, so that slow checks hold up nobody's tokenization."""
    return ThreadPoolExecutor(32, thread_name_prefix="checks")


os.register_at_fork(after_in_child=_threads.cache_clear)


def _advance(check: Check[Any]) -> Future[Any] | StopIteration:
    """Run the check up to a future that is not done, and return that, or the end."""
    try:
        while (needed := next(check)).done():
            pass
    except StopIteration as end:
        return end
    return needed


async def _until_done(future: Future[Any]) -> None:
    """Wait for the future without ever cancelling it, as others may wait for it too.

    `asyncio.wrap_future` would cancel it.
    """
    loop, done = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # The loop has ended.
            loop.call_soon_threadsafe(done.set)

    future.add_done_callback(wake)
    await done.wait()
