# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives a request with `structured_outputs` the grammar of its backend."""

import copy
import dataclasses
from functools import partial
from typing import TYPE_CHECKING, Any

from vllm.config import StructuredOutputsConfig
from vllm.constraints.compile.compiler import Source
from vllm.constraints.compile.shared_grammar import SharedGrammar
from vllm.constraints.compile.translation import TagTranslation, Translation
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.moving_matcher import MovingMatcher
from vllm.constraints.v1.core.budgeted_grammar import BudgetedGrammar
from vllm.constraints.v1.core.grammar_queue import FutureGrammar
from vllm.constraints.v1.standard_fields import constraint_of
from vllm.containment.v1.frontend.error_causes import describe
from vllm.limits.v1.core.rejected_tokens import explain_rejected_token
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger(__name__)

_DEAD_END = RequestError(
    "validation_error",
    "structured_outputs: the grammar left no token to sample. Check that each of its "
    "rules can end, and that vocab_limit and stop_token_ids leave it a way on.",
)


def start_grammar(core: "EngineCore", request: Request) -> None:
    """Begin to make the request's grammar, for which the scheduler waits."""
    own, params = request.structured_output_request, request.sampling_params
    assert own is not None and params is not None
    if own.reasoning_parser_kwargs:  # They may be wrong, and the step is unguarded.
        core.structured_output_manager._get_reasoner(request)
    # There is none under `LLM`, whose caller has the engine to itself.
    limits, queue = params._budget, core.grammar_queue
    budget = queue.budget(limits.key if limits else None, is_timed=bool(limits))
    if own.params._backend == "exact":
        source = _source(own.params, core.vllm_config.structured_outputs_config)
        grammar = queue.submit_exact({0: source}, budget, params.all_stop_token_ids)
    else:
        grammar = _submit_to_upstream(core, request, budget)
    own.grammar = grammar
    request.explain_rejection = partial(_explain_rejection, grammar, params)


def _source(given: StructuredOutputsParams, options: StructuredOutputsConfig) -> Source:
    """The form of the constraint that compiles fastest."""
    if not (data := getattr(given, "_translation", None)):
        return constraint_of(given, options)
    if given.structural_tag is None:
        return Translation(data)
    return TagTranslation(constraint_of(given, options), data)


def _submit_to_upstream(
    core: "EngineCore", request: Request, budget: MaskBudget
) -> FutureGrammar:
    own, manager = request.structured_output_request, core.structured_output_manager
    assert own is not None and own.params._backend is not None
    # A copy, since the guidance backend keeps the grammar that it is working on.
    backend = copy.copy(manager._get_backend(own.params._backend))
    option, text = own.structured_output_key
    count_steps = core.grammar_queue.exact.count_steps
    has_compiled = False  # Or another request with the same grammar does that.

    def compile_once() -> tuple[Any, SharedGrammar | None]:
        nonlocal has_compiled
        first, has_compiled = manager._create_grammar(request, backend), True
        if not isinstance(first, GuidanceGrammar):  # The other backends have a cache.
            return first, None
        eos_ids = [first.ll_tokenizer.eos_token]
        return first, SharedGrammar(new_matcher, eos_ids, first.ll_matcher)

    def new_matcher() -> Any:
        again = backend.compile_grammar(option, text)
        assert isinstance(again, GuidanceGrammar)
        return again.ll_matcher

    def make(compiled: tuple[Any, SharedGrammar | None]) -> BudgetedGrammar:
        grammar, shared = compiled
        if shared:
            grammar = dataclasses.replace(grammar, ll_matcher=MovingMatcher(shared))
        elif not has_compiled:
            grammar = manager._create_grammar(request, backend)
        return BudgetedGrammar(grammar, budget, count_steps)

    key = own.params._backend, option, text
    return core.grammar_queue.submit(key, compile_once, make)


def _explain_rejection(grammar: FutureGrammar, params: SamplingParams) -> RequestError:
    failure = getattr(grammar.result(), "failure", None)
    if failure is None:
        return explain_rejected_token(params) or _DEAD_END
    if isinstance(failure, LogitsSpecError):
        return RequestError("validation_error", f"structured_outputs: {failure}.")
    logger.error("A grammar has failed.", exc_info=failure)
    return RequestError("grammar_error", f"structured_outputs: {describe(failure)}")
