# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles constraints with the library that will enforce them."""

from vllm.grammars.constraint import Constraint
from vllm.vocab.token_table import TokenTable

from ..errors import LogitsSpecError, shorten
from .cache import CompiledCache
from .libraries import Library, load_library


class Compiler:
    """Holds one tokenizer's tables, and the most recently used constraints."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table
        self.cache = CompiledCache()
        self._libraries: dict[str, Library] = {}

    def __reduce__(self) -> tuple[type["Compiler"], tuple[TokenTable]]:
        """Pickle only the table, so the trial process gets a new compiler."""
        return Compiler, (self.table,)

    def prepare(self, library: str) -> None:
        """Import `library` and build what its constraints share."""
        self._library(library).prepare()

    def compile(self, constraint: Constraint) -> object:
        """`compile_anew`'s result, from the cache if it is there."""
        if (compiled := self.cache.get(constraint.key)) is None:
            compiled = self.compile_anew(constraint)
            size = self._library(constraint.library).size_of(compiled, constraint)
            self.cache.add(constraint.key, compiled, size)
        return compiled

    def compile_anew(self, constraint: Constraint) -> object:
        """The constraint as its library compiles it, without using the cache.

        Sequences share the result, and must not change it.

        Raises `LogitsSpecError` with the cause, and its position where that is known.
        After `prepare`, several threads may call it, and `compile`.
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
