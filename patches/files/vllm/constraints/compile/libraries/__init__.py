# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""A module for each library that enforces constraints. Each names its `LIBRARY`."""

import importlib
from abc import ABC, abstractmethod
from typing import Any

from vllm.grammars.constraint import Constraint
from vllm.vocab.token_table import TokenTable


class Library(ABC):
    """One library's way to compile, for one tokenizer."""

    def __init__(self, table: TokenTable) -> None:
        self.table = table

    @abstractmethod
    def prepare(self) -> None:
        """Import the library, and build what its constraints share."""

    @abstractmethod
    def build(self, constraint: Constraint) -> object:
        """The library's object for the constraint. Raises the library's errors."""

    @abstractmethod
    def size_of(self, compiled: Any, constraint: Constraint) -> int:
        """A rough upper bound on the bytes of `build`'s result, less any lexer."""

    def locate_syntax_error(self, constraint: Constraint) -> str | None:
        """A syntax error with its position, where the library's message lacks that."""
        return None


def load_library(name: str, table: TokenTable) -> Library:
    """The `LIBRARY` of the submodule `name`. No request chooses that name."""
    library: type[Library] = importlib.import_module(f".{name}", __name__).LIBRARY
    return library(table)
