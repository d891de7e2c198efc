# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Caches that the readers keep from one constraint to the next, within a bound.

A request decides how large an entry is, and its size is hard to measure. So the bound
is on the CPU time that went into the entries: Python builds well under 100 MB in a
second.
"""

import functools
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar, cast

_Function = TypeVar("_Function", bound=Callable[..., Any])

_MOST_SECONDS = 0.5
_clearers: list[Callable[[], None]] = [re.purge]
_seconds = 0.0


def memo(function: _Function) -> _Function:
    """The function, with a cache that `bounded` empties."""
    cached = functools.lru_cache(4096)(function)
    _clearers.append(cached.cache_clear)
    return cast(_Function, cached)


@contextmanager
def bounded() -> Iterator[None]:
    """A context for reading a constraint. Empties all caches after enough CPU time."""
    global _seconds
    start = time.thread_time()
    try:
        yield
    finally:
        _seconds += time.thread_time() - start
        if _seconds > _MOST_SECONDS:
            _seconds = 0.0
            for clear in _clearers:
                clear()
