# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Results that the readers keep from one constraint for the next.

They can be as large as a request makes them, and their size is not known. The time that
it took to build them is, and Python builds well under 100 MB in a second.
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
    """Around the reading of a constraint: forget all once enough has been built."""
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
