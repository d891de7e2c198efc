# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Gives a request with `structured_outputs` the grammar of its backend."""

import copy
import dataclasses
import json
from collections.abc import Container
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer
from transformers import TokenizersBackend

from vllm.config import StructuredOutputsConfig
from vllm.constraints.compile.compiler import Source
from vllm.constraints.compile.shared_grammar import SharedGrammar
from vllm.constraints.compile.translation import TagTranslation, Translation
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.moving_matcher import MovingMatcher
from vllm.constraints.v1.config import Recipe, recipe_of
from vllm.constraints.v1.core.budgeted_grammar import BudgetedGrammar
from vllm.constraints.v1.core.grammar_queue import FutureGrammar
from vllm.constraints.v1.standard_fields import constraint_of
from vllm.containment.v1.frontend.error_causes import describe
from vllm.limits.v1.core.rejected_tokens import explain_rejected_token
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceBackend, GuidanceGrammar
from vllm.v1.structured_output.backend_types import StructuredOutputBackend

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
    manager, queue = core.structured_output_manager, core.grammar_queue
    if (recipe := recipe_of(params)) and manager.reasoner_cls:
        kwargs = own.reasoning_parser_kwargs or {}
        tokenizer = queue.reasoners.tokenizer_for(params)
        own.reasoner = manager.reasoner_cls(tokenizer=tokenizer, **kwargs)
    elif own.reasoning_parser_kwargs:  # They may be wrong, and the step is unguarded.
        manager._get_reasoner(request)
    # There is none under `LLM`, whose caller has the engine to itself.
    limits = params._budget
    budget = queue.budget(limits.key if limits else None, is_timed=bool(limits))
    if own.params._backend == "exact":
        source = _source(own.params, core.vllm_config.structured_outputs_config)
        stop_ids = params.all_stop_token_ids
        grammar = queue.submit_exact({0: source}, budget, stop_ids, recipe)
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
    name, queue = own.params._backend, core.grammar_queue
    engines, recipe = manager._get_backend(name), recipe_of(request.sampling_params)
    option, text = own.structured_output_key
    count_steps = queue.exact.count_steps
    has_compiled = False  # Or another request with the same grammar does that.

    @cache
    def backend() -> StructuredOutputBackend:
        """A copy, as the guidance backend keeps the grammar that it is working on."""
        if recipe is None:
            return copy.copy(engines)
        if name not in (made := queue.backends_for[recipe]):
            made[name] = _for_adapter(engines, recipe)
        return copy.copy(made[name])

    def compile_once() -> tuple[Any, SharedGrammar | None]:
        nonlocal has_compiled
        first, has_compiled = manager._create_grammar(request, backend()), True
        if not isinstance(first, GuidanceGrammar):  # The other backends have a cache.
            return first, None
        eos_ids = [first.ll_tokenizer.eos_token]
        return first, SharedGrammar(new_matcher, eos_ids, first.ll_matcher)

    def new_matcher() -> Any:
        again = backend().compile_grammar(option, text)
        assert isinstance(again, GuidanceGrammar)
        return again.ll_matcher

    def make(compiled: tuple[Any, SharedGrammar | None]) -> BudgetedGrammar:
        grammar, shared = compiled
        if shared:
            grammar = dataclasses.replace(grammar, ll_matcher=MovingMatcher(shared))
        elif not has_compiled:
            grammar = manager._create_grammar(request, backend())
        return BudgetedGrammar(grammar, budget, count_steps)

    return queue.submit((name, option, text, recipe), compile_once, make)


def _for_adapter(
    backend: StructuredOutputBackend, recipe: Recipe
) -> StructuredOutputBackend:
    """One of upstream's backends, for an adapter's tokenizer."""
    tokenizer: Any = recipe.build(backend.vllm_config.model_config)
    if isinstance(backend, GuidanceBackend):
        tokenizer = _without_tag_like_tokens(tokenizer, backend.tokenizer.get_vocab())
    return dataclasses.replace(backend, tokenizer=tokenizer)


def _without_tag_like_tokens(tokenizer: Any, kept: Container[str]) -> Any:
    """A copy that spells out new tokens such as <cat>, as the engine's tokenizer does.

    llguidance takes them for control tokens, and fails on forced text that has one.
    """
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    model = tokenizer.backend_tokenizer.model
    for token in spec["added_tokens"]:
        text = token["content"]
        is_new = text not in kept and model.token_to_id(text) is None
        is_control = token["special"] or text == tokenizer.eos_token
        if is_new and text.startswith("<") and not is_control:
            token["content"] = f"<unused {token['id']}>"
    made = Tokenizer.from_str(json.dumps(spec))
    return TokenizersBackend(tokenizer_object=made, eos_token=tokenizer.eos_token)


def _explain_rejection(grammar: FutureGrammar, params: SamplingParams) -> RequestError:
    failure = getattr(grammar.result(), "failure", None)
    if failure is None:
        return explain_rejected_token(params) or _DEAD_END
    if isinstance(failure, LogitsSpecError):
        return RequestError("validation_error", f"structured_outputs: {failure}.")
    logger.error("A grammar has failed.", exc_info=failure)
    return RequestError("grammar_error", f"structured_outputs: {describe(failure)}")
