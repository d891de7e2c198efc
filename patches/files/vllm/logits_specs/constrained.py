# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The base class and the admission check of processors that enforce a constraint."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar, cast
from weakref import WeakKeyDictionary

from vllm.constraints.compile.compiler import Compiler
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.plain_data import to_json
from vllm.constraints.trials.lanes import Trials
from vllm.constraints.vocabulary import Vocabulary
from vllm.constraints.waiting import Check
from vllm.grammars.constraint import Constraint, Kind
from vllm.limits.settings import SPEC_SECONDS

from .runtime.callables import Processor

Compiled = TypeVar("Compiled")
"""What `Compiler.compile` gives for the processor's library."""

_compilers: WeakKeyDictionary[Vocabulary, Compiler] = WeakKeyDictionary()


def compiler_for(vocabulary: Vocabulary) -> Compiler:
    """The compiler for this tokenizer, with the engine's cache of constraints."""
    if vocabulary not in _compilers:
        _compilers[vocabulary] = Compiler(vocabulary.table)
    return _compilers[vocabulary]


class Constrained(ABC, Generic[Compiled]):
    """A processor that keeps one sequence's output within a constraint.

    Construction only checks the arguments; the first call compiles.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        library: str,
        kind: Kind,
        value: object,
        enable_in_reasoning: bool | None,
    ) -> None:
        if not isinstance(enable_in_reasoning, bool | None):
            raise LogitsSpecError(
                "enable_in_reasoning must be true or false, got "
                f"{enable_in_reasoning!r:.40}"
            )
        self.enable_in_reasoning = enable_in_reasoning
        self.vocabulary = vocabulary
        self.constraint = Constraint(library, kind, _constraint_text(kind, value))
        self._num_accepted: int | None = None

    def accept_new_tokens(self, output_ids: Sequence[int]) -> None:
        """Bring the library's state up to the end of the sequence's whole output."""
        if self._num_accepted is None:
            compiled = compiler_for(self.vocabulary).compile(self.constraint)
            self.start(cast(Compiled, compiled))
        for token_id in output_ids[self._num_accepted or 0 :]:
            # Under ignore_eos, generation goes on after an EOS.
            if token_id not in self.vocabulary.table.eos_ids:
                self.accept_token(token_id)
        self._num_accepted = len(output_ids)

    @abstractmethod
    def start(self, compiled: Compiled) -> None:
        """Make this sequence's state. `compiled` is shared, and must not change."""

    @abstractmethod
    def accept_token(self, token_id: int) -> None:
        """Advance the state by one allowed token, which is never an EOS."""


class ConstraintChecker:
    """Admits a constraint once it has compiled in a trial process."""

    def __init__(self, vocabulary: Vocabulary, model_name: str) -> None:
        self._trials = Trials(
            lambda: Compiler(vocabulary.table), model_name, "logits_processors"
        )

    def check(self, processor: Processor, seconds_spent: float) -> Check[float]:
        """A check that gives `seconds_spent` plus the constraint's compile time."""
        assert isinstance(processor, Constrained)
        job = processor.constraint
        answer = yield from self._trials.answer_to(job, SPEC_SECONDS)
        if answer.error is not None:
            raise LogitsSpecError(answer.error)
        # A known one is charged too, as the engine may compile it again.
        if (seconds_spent := seconds_spent + answer.seconds) > SPEC_SECONDS.value:
            raise self._trials.too_slow(job, SPEC_SECONDS)
        return seconds_spent


def _constraint_text(kind: Kind, value: object) -> str:
    """A spec's argument as text. Raises `LogitsSpecError` if its type is wrong."""
    if kind == "json_schema":
        if isinstance(value, str):
            try:
                value = json.loads(value.removeprefix("\ufeff"))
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
