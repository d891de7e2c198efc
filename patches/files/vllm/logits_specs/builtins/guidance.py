# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""`regex`, `json_schema`, `grammar` and `choice`, on llguidance."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from vllm.constraints.compile.shared_grammar import SharedGrammar
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.mask_budget import BudgetedMask, MaskBudget
from vllm.constraints.masks.matcher import Matcher, forced_token_error
from vllm.constraints.vocabulary import Vocabulary

from ..constrained import Constrained, ConstraintChecker
from . import Builtin


class Guidance(Constrained[SharedGrammar], BudgetedMask):
    """The form that runs in a worker. An engine core uses `Matcher` itself."""

    def start(self, compiled: SharedGrammar) -> None:
        budget = self.budget or MaskBudget(math.inf)
        self._matcher = Matcher(compiled, self.vocabulary.table, budget)

    def accept_token(self, token_id: int) -> None:
        if not self._matcher.try_accept(token_id):
            raise forced_token_error(token_id)

    def next_token_bitmask(self, output_ids: Sequence[int]) -> bytes:
        self.accept_new_tokens(output_ids)
        return self._matcher.next_token_bitmask()


def regex(
    vocabulary: Vocabulary, /, pattern: str, enable_in_reasoning: bool | None = None
) -> Guidance:
    """A processor under which the whole output matches the pattern."""
    return Guidance(vocabulary, "llguidance", "regex", pattern, enable_in_reasoning)


def json_schema(
    vocabulary: Vocabulary,
    /,
    schema: dict[str, Any] | str,
    enable_in_reasoning: bool | None = None,
    declared_keys_only: bool | None = None,
    whitespace_pattern: str | None = None,
) -> Guidance:
    """A processor under which the output is JSON that is valid for the schema."""
    if not isinstance(declared_keys_only, bool | None):
        raise LogitsSpecError("declared_keys_only must be true or false")
    if not isinstance(whitespace_pattern, str | None):
        raise LogitsSpecError("whitespace_pattern must be a regex, as a string")
    made = Guidance(
        vocabulary, "llguidance", "json_schema", schema, enable_in_reasoning
    )
    made.constraint = replace(
        made.constraint,
        declared_keys_only=bool(declared_keys_only),
        whitespace_pattern=whitespace_pattern,
    )
    return made


def grammar(
    vocabulary: Vocabulary, /, grammar: str, enable_in_reasoning: bool | None = None
) -> Guidance:
    """A processor under which the output parses, by a grammar in Lark or GBNF."""
    return Guidance(vocabulary, "llguidance", "grammar", grammar, enable_in_reasoning)


def choice(
    vocabulary: Vocabulary,
    /,
    choices: list[str],
    enable_in_reasoning: bool | None = None,
) -> Guidance:
    """A processor under which the output is one of the strings."""
    return Guidance(vocabulary, "llguidance", "choice", choices, enable_in_reasoning)


BUILTINS = {
    factory.__name__: Builtin(factory, "constraint", ConstraintChecker)
    for factory in (regex, json_schema, grammar, choice)
}
