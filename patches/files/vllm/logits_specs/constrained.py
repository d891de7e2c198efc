# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The base class and the admission check of processors that enforce a constraint."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Generic, TypeVar, cast

from vllm.constraints.admission import admission_for
from vllm.constraints.compile.compiler import Source, compiler_for
from vllm.constraints.compile.translation import Translation
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.plain_data import to_json
from vllm.constraints.trials.lanes import too_slow
from vllm.constraints.vocabulary import Vocabulary
from vllm.constraints.waiting import Check
from vllm.grammars.constraint import Constraint, Kind
from vllm.limits.settings import IN_STEP_SECONDS, SPEC_SECONDS

from .builtins import Spent

Compiled = TypeVar("Compiled")
"""What `Compiler.compile` gives for the processor's library."""


class Constrained(ABC, Generic[Compiled]):
    """A processor that keeps one sequence's output within a constraint.

    Construction only checks the arguments; the first call compiles.
    """

    prepared = b""
    """What its `ConstraintChecker` has given, which spares most of the compiling."""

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

    @property
    def source(self) -> Source:
        """The form of the constraint that compiles fastest."""
        return Translation(self.prepared) if self.prepared else self.constraint

    def accept_new_tokens(self, output_ids: Sequence[int]) -> None:
        """Bring the library's state up to the end of the sequence's whole output."""
        if self._num_accepted is None:
            compiled = compiler_for(self.vocabulary).compile(self.source)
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
    """Takes specs' constraints to the front end's admission, under one time limit."""

    def __init__(self, vocabulary: Vocabulary, model_name: str) -> None:
        self._admission = admission_for(vocabulary, model_name)

    def check(self, processor: object, spent: Spent) -> Check[bytes]:
        """A check that gives the constraint's translation, if its library has one."""
        assert isinstance(processor, Constrained)
        job = processor.constraint
        is_in_core = spent.suits_the_core and job.library == "llguidance"
        limit = SPEC_SECONDS if is_in_core else IN_STEP_SECONDS
        answer = yield from self._admission.admit(job, limit, "logits_processors")
        # A known one is charged too, as the engine may compile it again.
        spent.seconds += answer.seconds
        if spent.seconds > limit.value:
            raise too_slow(job, limit)
        return answer.result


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
