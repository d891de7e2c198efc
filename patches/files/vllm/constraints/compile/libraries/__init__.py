# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A module for each library that trials or engines call. Each names its `LIBRARY`."""

import importlib
from typing import TYPE_CHECKING, Any

from vllm.grammars.constraint import Constraint
from vllm.vocab.token_table import TokenTable

if TYPE_CHECKING:
    from ..compiler import Compiler


class Library:
    """One library's way to compile, for one tokenizer. Its errors pass through."""

    compiler: "Compiler"
    """The one that has loaded it."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table

    def prepare(self) -> None:
        """Import the library, and build what its trials share."""

    def build(self, constraint: Any) -> tuple[object, int]:
        """The library's object, and a rough upper bound on its bytes, less any lexer.

        A library that runs only in trials has `try_out` instead.
        """
        raise NotImplementedError

    def try_out(self, job: Any) -> bytes:
        """Do the job's work, and return what the engine needs of the result."""
        self.build(job)
        return b""

    def locate_syntax_error(self, constraint: Constraint) -> str | None:
        """A syntax error with its position, where the library's message lacks that."""
        return None


def load_library(name: str, compiler: "Compiler") -> Library:
    """The `LIBRARY` of the submodule `name`. No request chooses that name."""
    library: type[Library] = importlib.import_module(f".{name}", __name__).LIBRARY
    loaded = library(compiler.table)
    loaded.compiler = compiler
    return loaded
