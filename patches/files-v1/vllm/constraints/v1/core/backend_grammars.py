# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles the backends' grammars so that a slow one holds up only its request."""

import copy
import dataclasses
import threading
import weakref
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

from vllm.constraints.compile.shared_grammar import SharedGrammar
from vllm.constraints.masks.mask_budget import budget_for
from vllm.constraints.masks.moving_matcher import MovingMatcher
from vllm.constraints.v1.core.budgeted_grammar import BudgetedGrammar
from vllm.containment.v1.frontend.error_causes import describe
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar
from vllm.v1.structured_output.backend_types import (
    StructuredOutputBackend,
    StructuredOutputGrammar,
)

if TYPE_CHECKING:
    from llguidance import LLMatcher

    from vllm.v1.engine.core import EngineCore

_Waiting = deque[tuple[Request, Future[StructuredOutputGrammar]]]


class CoreGrammars:
    """Compiles requests' `structured_outputs` in threads of the engine core.

    All sequences with the same grammar take one thread, however many there are. In the
    manager's small pool, each would take a place to wait for one compile.
    """

    def __init__(self, core: "EngineCore") -> None:
        self._core: EngineCore = weakref.proxy(core)
        self._manager = core.structured_output_manager
        self._threads = ThreadPoolExecutor(32, thread_name_prefix="grammars")
        self._waiting: dict[object, _Waiting] = {}
        self._lock = threading.Lock()

    def start(self, request: Request) -> None:
        """Begin to make the request's grammar, for which the scheduler waits."""
        manager, own = self._manager, request.structured_output_request
        assert own is not None and own.params._backend is not None
        if own.reasoning_parser_kwargs:  # They may be wrong, and the step is unguarded.
            manager._get_reasoner(request)
        if not manager._use_async_grammar_compilation:
            return manager.grammar_init(request)
        # A copy, since the guidance backend keeps the grammar that it is working on.
        backend = copy.copy(manager._get_backend(own.params._backend))
        grammar: Future[StructuredOutputGrammar] = Future()
        own.grammar = grammar
        key = (own.params._backend, own.structured_output_key)
        with self._lock:
            if key not in self._waiting:
                self._threads.submit(self._serve, key, backend)
            self._waiting.setdefault(key, deque()).append((request, grammar))

    def _serve(self, key: object, backend: StructuredOutputBackend) -> None:
        """Make a grammar for each request under `key`. Only the first is slow."""
        first: StructuredOutputGrammar | Exception | None = None
        shared: SharedGrammar | None = None
        while True:
            with self._lock:
                if not self._waiting[key]:
                    del self._waiting[key]
                    return
                request, grammar = self._waiting[key].popleft()
            if request.is_finished():
                continue
            try:
                if isinstance(first, Exception):
                    grammar.set_exception(first)
                    continue
                if shared is None:  # The other backends have a cache.
                    first = self._manager._create_grammar(request, backend)
                assert first is not None
                made = first
                if isinstance(first, GuidanceGrammar):
                    shared = shared or _to_share(first, request, backend)
                    matcher: Any = MovingMatcher(shared)
                    made = dataclasses.replace(first, ll_matcher=matcher)
                grammar.set_result(self._for_request(made, request))
            except BaseException as e:  # A panic in Rust is no `Exception`.
                first = e if isinstance(e, Exception) else RuntimeError(describe(e))
                grammar.set_exception(first)

    def _for_request(
        self, made: StructuredOutputGrammar, request: Request
    ) -> StructuredOutputGrammar:
        assert request.sampling_params is not None
        given = request.sampling_params._budget
        budget = budget_for(given.key) if given else None
        return BudgetedGrammar(made, request, budget, self._core)


def _to_share(
    first: GuidanceGrammar, request: Request, backend: StructuredOutputBackend
) -> SharedGrammar:
    assert request.structured_output_request is not None
    option, text = request.structured_output_request.structured_output_key

    def build() -> "LLMatcher":
        again = backend.compile_grammar(option, text)
        assert isinstance(again, GuidanceGrammar)
        return again.ll_matcher

    return SharedGrammar(build, [first.ll_tokenizer.eos_token], first.ll_matcher)
