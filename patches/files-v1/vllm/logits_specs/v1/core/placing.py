# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Hands a request's constraints to the engine core's structured outputs."""

import math
import threading
import weakref
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property, partial
from typing import TYPE_CHECKING, cast

import msgspec

from vllm.constraints.compile.compiler import Compiler
from vllm.constraints.compile.shared_grammar import SharedGrammar
from vllm.constraints.masks.mask_budget import MaskBudget, budget_for
from vllm.constraints.masks.matcher import Matcher
from vllm.constraints.v1.config import make_vocabulary, unsupported_feature
from vllm.grammars.constraint import Constraint
from vllm.logits_specs import LogitsSpecError, Registry
from vllm.logits_specs.constrained import compiler_for
from vllm.logits_specs.placement import (
    Placement,
    choose_for_core,
    find_constraints,
    held_after_reasoning,
)
from vllm.logits_specs.registry import BUILTINS
from vllm.logits_specs.v1.core.spec_grammar import SpecGrammar
from vllm.logits_specs.v1.reasoners import Reasoners, will_reason
from vllm.reasoning import ReasoningParser
from vllm.sampling_params import SamplingParams, StructuredOutputsParams
from vllm.v1.engine import EngineCoreRequest
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar
from vllm.v1.structured_output.request import StructuredOutputRequest

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

__all__ = ["CoreConstraints", "Placement"]

_Compiling = Future[list[SharedGrammar]]


class CoreConstraints:
    """Places each request's constraints, and compiles those that the core enforces.

    Only the thread that takes requests in may call it.
    """

    def __init__(self, core: "EngineCore") -> None:
        self._core: EngineCore = weakref.proxy(core)
        self._vllm_config = core.vllm_config
        self._reasoners = Reasoners(core.vllm_config)
        # The manager's pool may have one thread, and a slow grammar keeps it for long.
        self._threads = ThreadPoolExecutor(16, thread_name_prefix="logits_specs")
        self._tables_lock = threading.Lock()
        self._compiler: Compiler | None = None
        self._under_way: dict[tuple[bytes, ...], _Compiling] = {}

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

        constraints = {position: found[position].constraint for position in in_core}
        grammar = self._grammar(request.request_id, params, constraints)
        request.structured_output_request = StructuredOutputRequest(
            # No backend reads it, as the grammar is made here.
            StructuredOutputsParams(grammar="logits_processors"),
            cast(Future[StructuredOutputGrammar], grammar),
            reasoning_ended=in_core[0] not in after_reasoning,
            reasoner=reasoner,
        )
        request.explain_rejection = lambda: grammar.result().explain_rejection()
        request.status = RequestStatus.WAITING_FOR_STRUCTURED_OUTPUT_GRAMMAR

    @cached_property
    def _registry(self) -> Registry:
        """A registry of the built-ins alone.

        Only the front end and the workers import users' factories.
        """
        allowed = self._vllm_config.model_config.allowed_logits_processors or ()
        return Registry(make_vocabulary(self._vllm_config), BUILTINS.keys() & allowed)

    @cached_property
    def _in_lockstep(self) -> bool:
        """Whether each rank has its own scheduler, so that no clock may steer one."""
        parallel = self._vllm_config.parallel_config
        launched = parallel.distributed_executor_backend == "external_launcher"
        return launched and parallel.world_size > 1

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
        reasoner = self._reasoners.new(kwargs)
        prompt = request.prompt_token_ids or []
        return (
            reasoner if will_reason(reasoner, prompt, given.reasoning_ended) else None
        )

    def _grammar(
        self, req_id: str, params: SamplingParams, constraints: Mapping[int, Constraint]
    ) -> Future[SpecGrammar]:
        """One sequence's future grammar, done at once if the constraints are cached."""
        grammar: Future[SpecGrammar] = Future()
        key = getattr(params.logits_processors, "key", None)
        budget = MaskBudget(math.inf) if self._in_lockstep else budget_for(key)

        def finish(compiling: _Compiling) -> None:
            try:
                compiled = zip(constraints, compiling.result(), strict=True)
                table = self._registry.vocabulary.table
                matchers = {at: Matcher(each, table, budget) for at, each in compiled}
                grammar.set_result(
                    SpecGrammar(
                        req_id, params, matchers, budget, self._registry, self._core
                    )
                )
            except Exception as e:
                grammar.set_exception(e)

        self._compiling(constraints).add_done_callback(finish)
        if self._in_lockstep:
            grammar.exception()  # Waits.
        return grammar

    def _compiling(self, constraints: Mapping[int, Constraint]) -> _Compiling:
        """The one compilation that all sequences with these constraints share."""
        key = tuple(constraint.key for constraint in constraints.values())
        if compiling := self._under_way.get(key):
            return compiling
        if self._compiler and all(known := list(map(self._compiler.cache.get, key))):
            compiling = Future()
            compiling.set_result(cast(list[SharedGrammar], known))
            return compiling
        compiling = self._threads.submit(self._compile, constraints)
        self._under_way[key] = compiling
        compiling.add_done_callback(lambda _: self._under_way.pop(key))
        return compiling

    def _compile(self, constraints: Mapping[int, Constraint]) -> list[SharedGrammar]:
        """The compiled constraints. Raises `LogitsSpecError`, also for a Rust panic."""
        try:
            with self._tables_lock:
                compiler = compiler_for(self._registry.vocabulary)
                compiler.prepare("llguidance")
                self._compiler = compiler
            compiled = map(compiler.compile, constraints.values())
            return cast(list[SharedGrammar], list(compiled))
        except BaseException as e:
            raise LogitsSpecError(f"logits_processors: {e}") from None
