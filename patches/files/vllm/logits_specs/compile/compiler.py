# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles constraints with the library that will enforce them."""

from cachetools import LRUCache

from ..spec import LogitsSpecError, shorten
from ..token_table import TokenTable
from .constraint import Constraint
from .libraries import Library, load_library

MAX_COMPILED = 128


class Compiler:
    """Holds one tokenizer's tables, and the most recently used constraints."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table
        self.compiled: LRUCache[bytes, object] = LRUCache(MAX_COMPILED)
        self._libraries: dict[str, Library] = {}

    def prepare(self, library: str) -> None:
        """Import `library` and build what its constraints share."""
        self._library(library).prepare()

    def compile(self, constraint: Constraint) -> object:
        """`compile_anew`'s result, from the cache if it is there. For one thread."""
        key = constraint.key
        if key not in self.compiled:
            self.compiled[key] = self.compile_anew(constraint)
        return self.compiled[key]

    def compile_anew(self, constraint: Constraint) -> object:
        """The library's own object, which sequences share and must not change.

        Raises `LogitsSpecError` with the cause, and its position where that is known.
        After `prepare`, several threads may call it.
        """
        library = self._library(constraint.library)
        try:
            return library.build(constraint)
        except MemoryError:
            raise
        except Exception as e:
            cause = library.locate_syntax_error(constraint) or str(e)
            raise LogitsSpecError(
                f"cannot compile the {constraint.kind}: "
                + shorten(cause or type(e).__name__)
            ) from None

    def _library(self, name: str) -> Library:
        if name not in self._libraries:
            self._libraries[name] = load_library(name, self.table)
        return self._libraries[name]
