# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles constraints with the library that will enforce them."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from vllm.vocab.token_table import TokenTable

from ..errors import LogitsSpecError, shorten
from ..trials.children import Job
from ..vocabulary import Vocabulary
from .cache import CompiledCache
from .libraries import Library, load_library

Source = Job
"""A `Constraint`, or what stands for one, such as its `Translation`."""


class Compiler:
    """Holds one tokenizer's tables, and the most recently used constraints.

    It is thread-safe. Its methods raise `LogitsSpecError` with the cause, and its
    position where that is known.
    """

    def __init__(self, table: TokenTable) -> None:
        self.table = table
        self.cache = CompiledCache()
        self._libraries: dict[str, Library] = {}

    def __reduce__(self) -> tuple[type["Compiler"], tuple[TokenTable]]:
        """Pickle only the table, so the trial process gets a new compiler."""
        return Compiler, (self.table,)

    def prepare(self, library: str) -> None:
        """Import `library` and build what its trials share."""
        self.library(library).prepare()

    def compile(self, source: Source) -> object:
        """The constraint as its library compiles it, from the cache if it is there.

        Sequences share the result, and must not change it.
        """
        if (compiled := self.cache.get(source.key)) is None:
            with self._using_library(source) as library:
                compiled, size = library.build(source)
            self.cache.add(source.key, compiled, size)
        return compiled

    def try_out(self, job: Any) -> bytes:
        """What the job's library reports from a trial of it."""
        with self._using_library(job) as library:
            return library.try_out(job)

    @contextmanager
    def _using_library(self, job: Any) -> Iterator[Library]:
        library = self.library(job.library)
        try:
            yield library
        except MemoryError:
            raise
        except Exception as e:
            cause = library.locate_syntax_error(job) or str(e) or type(e).__name__
            raise LogitsSpecError(
                f"cannot compile the {job.kind}: {shorten(cause)}"
            ) from None

    def library(self, name: str) -> Library:
        """The library of that module, which is loaded at first use."""
        if name not in self._libraries:
            self._libraries.setdefault(name, load_library(name, self))
        return self._libraries[name]


_compilers: WeakKeyDictionary[Vocabulary, Compiler] = WeakKeyDictionary()
_reading_a_table = threading.Lock()


def compiler_for(vocabulary: Vocabulary) -> Compiler:
    """The compiler for this tokenizer, with the engine's cache of constraints."""
    with _reading_a_table:
        if vocabulary not in _compilers:
            _compilers[vocabulary] = Compiler(vocabulary.table)
        return _compilers[vocabulary]
