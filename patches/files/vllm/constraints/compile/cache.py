# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The most recently used compiled constraints, within a limit of bytes."""

import threading
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from vllm.limits.settings import CACHE_MIB

from .shared_grammar import SharedGrammar

MAX_COMPILED = 128


class _Entry(NamedTuple):
    compiled: object
    size: int


class CompiledCache:
    """A thread-safe cache of compiled constraints.

    A constraint that is larger than the limit is kept alone.
    """

    def __init__(self) -> None:
        self._limit = max(int(CACHE_MIB.value * 2**20), MAX_COMPILED)
        self._entries: LRUCache[bytes, _Entry] = LRUCache(
            self._limit, getsizeof=lambda entry: entry.size
        )
        self._lock = threading.Lock()

    def get(self, key: bytes) -> object | None:
        """The compiled constraint for `key`, or None if it is not cached."""
        with self._lock:
            entry = self._entries.get(key)
        return entry.compiled if entry else None

    def add(self, key: bytes, compiled: object, size: int) -> None:
        """Cache a compiled constraint, and drop the oldest ones to make room.

        A grammar's lexer counts on top of `size` as it grows.
        """
        if isinstance(compiled, SharedGrammar):
            compiled.on_change = partial(self._update, key, size)
            size += compiled.lexer_bytes
        with self._lock:
            self._store(key, compiled, size)

    def _update(self, key: bytes, size: int, grammar: SharedGrammar) -> None:
        with self._lock:
            entry = self._entries.get(key)
            if entry is None or entry.compiled is not grammar:
                return
            if grammar.lexer.is_known_full:
                del self._entries[key]
            else:
                self._store(key, grammar, size + grammar.lexer_bytes)

    def _store(self, key: bytes, compiled: object, size: int) -> None:
        size = min(max(size, self._limit // MAX_COMPILED), self._limit)
        self._entries.pop(key, None)  # Or its old size would count while room is made.
        self._entries[key] = _Entry(compiled, size)
