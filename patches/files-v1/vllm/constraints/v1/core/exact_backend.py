# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The backend `exact`: our compiler, behind upstream's interface for backends."""

import json
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, cast

import torch

from vllm.constraints.compile.compiler import Compiler, Source, compiler_for
from vllm.constraints.compile.shared_grammar import SharedGrammar
from vllm.constraints.masks.bitmask import cdiv
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Follower, Matcher
from vllm.constraints.v1.core.exact_grammar import ExactGrammar
from vllm.constraints.v1.standard_fields import constraint_of
from vllm.constraints.vocabulary import Vocabulary
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_types import (
    StructuredOutputBackend,
    StructuredOutputOptions,
)


class CompiledElsewhere(Protocol):
    """A constraint that is not one grammar of llguidance: a structural tag."""

    def new_matcher(self, budget: MaskBudget) -> Follower: ...


Compiled = SharedGrammar | CompiledElsewhere


@dataclass
class ExactBackend(StructuredOutputBackend):
    """It is thread-safe, and reads the tokenizer when it first compiles."""

    count_steps: Callable[[], int] = int
    shared: Vocabulary | None = None
    """The engine's vocabulary, whose tables then serve."""

    def __post_init__(self) -> None:
        tokenizer = self.tokenizer
        self.vocabulary = self.shared or Vocabulary(self.vocab_size, lambda: tokenizer)
        self._compiler: Compiler | None = None

    def compile_grammar(
        self,
        request_type: StructuredOutputOptions,
        grammar_spec: str,
        stop_token_ids: set[int] | None = None,
    ) -> ExactGrammar:
        """A grammar without a time limit. Raises `LogitsSpecError` with the cause."""
        field = request_type.name.lower()
        value: Any = json.loads(grammar_spec) if field == "choice" else grammar_spec
        fields: dict[str, Any] = {field: field == "json_object" or value}
        given = StructuredOutputsParams(**fields)
        source = constraint_of(given, self.vllm_config.structured_outputs_config)
        compiled = self.compile({0: source})
        return self.new_grammar(compiled, MaskBudget(math.inf), stop_token_ids or ())

    def compile(self, sources: Mapping[int, Source]) -> dict[int, Compiled]:
        """Each one compiled, under the same key. Raises `LogitsSpecError`."""
        self._compiler = compiler = compiler_for(self.vocabulary)
        compiled = {key: compiler.compile(each) for key, each in sources.items()}
        return cast(dict[int, Compiled], compiled)

    def look_up(self, sources: Mapping[int, Source]) -> dict[int, Compiled] | None:
        """`compile`'s result if all are cached, and else None."""
        if self._compiler is None:
            return None
        known = {k: self._compiler.cache.get(each.key) for k, each in sources.items()}
        return cast(dict[int, Compiled], known) if all(known.values()) else None

    def new_grammar(
        self,
        compiled: Mapping[int, Compiled],
        budget: MaskBudget,
        stop_ids: Collection[int] | None = None,
    ) -> ExactGrammar:
        """One sequence's grammar. Given `stop_ids`, they and EOS end it as on stock."""
        table = self.vocabulary.table
        matchers = {
            key: Matcher(each, table, budget)
            if isinstance(each, SharedGrammar)
            else each.new_matcher(budget)
            for key, each in compiled.items()
        }
        stops = () if stop_ids is None else (*stop_ids, *table.eos_ids)
        known = {i for i in stops if 0 <= i < len(table.texts)}
        return ExactGrammar(matchers, budget, self.count_steps, table.eos_ids, known)

    def allocate_token_bitmask(self, max_num_seqs: int) -> torch.Tensor:
        """Rows that allow every token. 0.34.0 asks the backend for them."""
        shape = max_num_seqs, cdiv(self.vocab_size, 32)
        return torch.full(shape, -1, dtype=torch.int32, device="cpu")

    def destroy(self) -> None:
        self._compiler = None
