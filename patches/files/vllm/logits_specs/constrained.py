# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The built-in processors that keep the output in a language, on llguidance."""

import json
import time
from collections.abc import Sequence
from typing import Any

from .bitmask import TokenMask
from .compiler import Constraint
from .spec import LogitsSpecError, to_json
from .vocabulary import Vocabulary

MAX_STEP_SECONDS = 0.5
"""Processor time for one mask. The whole batch waits for it."""


class Constrained:
    """Construction only checks the arguments; the first call compiles."""

    def __init__(
        self, vocabulary: Vocabulary, library: str, kind: str, value: Any
    ) -> None:
        self.vocabulary = vocabulary
        self.constraint = Constraint(library, kind, _text(kind, value))
        self._consumed: int | None = None

    def follow(self, output_ids: Sequence[int]) -> None:
        if self._consumed is None:
            self.start(self.vocabulary.compiler.compile(self.constraint))
        for token_id in output_ids[self._consumed or 0 :]:
            # Under ignore_eos, generation goes on after an EOS.
            if token_id not in self.vocabulary.table.eos_ids:
                self.advance(token_id)
        self._consumed = len(output_ids)

    def start(self, compiled: Any) -> None:
        raise NotImplementedError

    def advance(self, token_id: int) -> None:
        raise NotImplementedError


def _text(kind: str, value: Any) -> str:
    if kind == "json_schema":
        if isinstance(value, str):
            try:
                value = json.loads(value)
            except (ValueError, RecursionError) as e:
                raise LogitsSpecError(f"the schema is not JSON: {e}") from None
        if value is not True and not isinstance(value, dict):
            raise LogitsSpecError("the schema must be an object, or one as JSON text")
        return to_json({} if value is True else value)
    if kind == "choice":
        strings = isinstance(value, list) and all(isinstance(c, str) for c in value)
        if not strings or not value:
            raise LogitsSpecError("choices must be a list of one or more strings")
        return to_json(value)
    if not isinstance(value, str):
        raise LogitsSpecError(
            f"the {kind} must be a string, got {type(value).__name__}"
        )
    return value


class Guidance(Constrained, TokenMask):
    def start(self, compiled: Any) -> None:
        self._matcher = compiled.deep_copy()

    def advance(self, token_id: int) -> None:
        self._matcher.consume_token(token_id)

    def allowed(self, output_ids: Sequence[int]) -> bytes:
        self.follow(output_ids)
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
    return Guidance(vocabulary, "llguidance", "regex", pattern)


def json_schema(vocabulary: Vocabulary, /, schema: dict[str, Any] | str) -> Guidance:
    return Guidance(vocabulary, "llguidance", "json_schema", schema)


def grammar(vocabulary: Vocabulary, /, grammar: str) -> Guidance:
    return Guidance(vocabulary, "llguidance", "grammar", grammar)


def choice(vocabulary: Vocabulary, /, choices: list[str]) -> Guidance:
    return Guidance(vocabulary, "llguidance", "choice", choices)
