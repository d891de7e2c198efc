# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hands a request's constraints to the engine core's structured outputs."""

from functools import cached_property, partial

import msgspec

from vllm.constraints.v1.config import make_vocabulary, recipe_of, unsupported_feature
from vllm.constraints.v1.core.exact_grammar import ExactGrammar
from vllm.constraints.v1.core.grammar_queue import FutureGrammar, GrammarQueue
from vllm.constraints.v1.reasoners import will_reason
from vllm.logits_specs import LogitsSpecError, Registry
from vllm.logits_specs.placement import (
    Placement,
    choose_for_core,
    find_constraints,
    held_after_reasoning,
)
from vllm.logits_specs.registry import BUILTINS
from vllm.logits_specs.v1.core.rejections import explain_rejection
from vllm.logits_specs.v1.failures import report
from vllm.outputs import RequestError
from vllm.reasoning import ReasoningParser
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.request import StructuredOutputRequest

__all__ = ["CoreConstraints", "Placement"]


class CoreConstraints:
    """Places each request's constraints, and queues those that the core enforces.

    Only the thread that takes requests in may call it.
    """

    def __init__(self, queue: GrammarQueue) -> None:
        self._queue = queue
        self._vllm_config = queue.exact.vllm_config
        self._reasoners = queue.reasoners

    def place(self, request: Request, given: EngineCoreRequest) -> None:
        """Set the request's `spec_placement`, and its grammar if the core takes a part.

        The scheduler then holds the request back until the grammar is compiled.
        """
        params = request.sampling_params
        assert params is not None and params.logits_processors
        processors = params.logits_processors
        try:
            found = find_constraints(self._registry, processors)
        except LogitsSpecError:
            return  # It has bypassed admission. The worker names what is wrong.
        if not found or unsupported_feature(self._vllm_config):
            return

        after_reasoning: frozenset[int] = frozenset()
        if reasoner := self._reasoner_to_wait_for(request, given):
            mentions_its_end = partial(self._reasoners.mentions_the_end, reasoner)
            after_reasoning = held_after_reasoning(found, mentions_its_end)
        in_core: tuple[int, ...] = ()
        if not request.use_structured_output:  # A request can have only one grammar.
            in_core = choose_for_core(processors, found, after_reasoning)
        kwargs = given.reasoning_parser_kwargs if after_reasoning - {*in_core} else {}
        request.spec_placement = Placement(
            in_core, after_reasoning, msgspec.msgpack.encode(kwargs)
        )
        if not in_core:
            return

        budget = self._queue.budget(getattr(processors, "key", None))
        sources = {position: found[position].source for position in in_core}
        grammar = self._queue.submit_exact(sources, budget, recipe=recipe_of(params))
        request.structured_output_request = StructuredOutputRequest(
            # Only a grammar's maker would read it.
            StructuredOutputsParams(grammar="logits_processors"),
            grammar,
            reasoning_ended=in_core[0] not in after_reasoning,
            reasoner=reasoner,
        )
        request.explain_rejection = partial(
            self._explain, request.request_id, grammar, params
        )
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR

    def _explain(
        self, req_id: str, grammar: FutureGrammar, params: SamplingParams
    ) -> RequestError:
        own, config = grammar.result(), self._vllm_config.model_config
        assert isinstance(own, ExactGrammar)
        return report(req_id, explain_rejection(own, params, self._registry, config))

    @cached_property
    def _registry(self) -> Registry:
        """A registry of the built-ins alone.

        Only the front end and the workers import users' factories.
        """
        allowed = self._vllm_config.model_config.allowed_logits_processors or ()
        return Registry(make_vocabulary(self._vllm_config), BUILTINS.keys() & allowed)

    def _reasoner_to_wait_for(
        self, request: Request, given: EngineCoreRequest
    ) -> ReasoningParser | None:
        """The request's reasoning parser, or None if constraints need not wait.

        They wait if the route splits the output, and the model will reason.
        """
        config = self._vllm_config.structured_outputs_config
        # Only the routes that split the output pass these.
        if (kwargs := given.reasoning_parser_kwargs) is None:
            return None
        if not config.reasoning_parser or config.enable_in_reasoning:
            return None
        reasoner = self._reasoners.new(kwargs, request.sampling_params)
        prompt = request.prompt_token_ids or []
        return (
            reasoner if will_reason(reasoner, prompt, given.reasoning_ended) else None
        )
