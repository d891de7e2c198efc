# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`regex`, `json_schema`, `grammar` and `choice`, on llguidance."""

import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..runtime.bitmask import TokenMask
from ..spec import LogitsSpecError
from ..vocabulary import Vocabulary
from .constrained import Constrained

if TYPE_CHECKING:
    from llguidance import LLMatcher

MAX_STEP_SECONDS = 0.5
"""Processor time for one mask. The whole batch waits for it."""


class Guidance(Constrained["LLMatcher"], TokenMask):
    def start(self, compiled: "LLMatcher") -> None:
        self._matcher = compiled.deep_copy()

    def accept_token(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        """Raises `LogitsSpecError` if it takes longer than `MAX_STEP_SECONDS`."""
        self.accept_new_tokens(output_ids)
        start = time.thread_time()
        bits = self._matcher.compute_bitmask()
        if time.thread_time() - start > MAX_STEP_SECONDS:
            raise LogitsSpecError(
                f"one token took over {MAX_STEP_SECONDS:g} s. Make the constraint "
                "less ambiguous"
            )
        if self._matcher.is_error():
            raise RuntimeError(self._matcher.get_error().replace("<non-verbose/>", ""))
        return bits


def regex(vocabulary: Vocabulary, /, pattern: str) -> Guidance:
    """A processor under which the whole output matches the pattern."""
    return Guidance(vocabulary, "llguidance", "regex", pattern)


def json_schema(vocabulary: Vocabulary, /, schema: dict[str, Any] | str) -> Guidance:
    """A processor under which the output is JSON that is valid for the schema."""
    return Guidance(vocabulary, "llguidance", "json_schema", schema)


def grammar(vocabulary: Vocabulary, /, grammar: str) -> Guidance:
    """A processor under which the output parses from the Lark grammar's `start`."""
    return Guidance(vocabulary, "llguidance", "grammar", grammar)


def choice(vocabulary: Vocabulary, /, choices: list[str]) -> Guidance:
    """A processor under which the output is one of the strings."""
    return Guidance(vocabulary, "llguidance", "choice", choices)
