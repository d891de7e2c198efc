# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Compiles the core's grammars so that a slow one holds up only its requests."""

import dataclasses
import math
import weakref
from collections.abc import Callable, Collection, Hashable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, Any, TypeVar

from vllm.constraints.compile.compiler import Source
from vllm.constraints.masks.mask_budget import MaskBudget, budget_for
from vllm.constraints.v1.config import PerTokenizer, Recipe, make_vocabulary
from vllm.constraints.v1.core.exact_backend import Compiled, ExactBackend
from vllm.constraints.v1.reasoners import Reasoners
from vllm.constraints.vocabulary import Vocabulary
from vllm.containment.v1.frontend.error_causes import describe
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.structured_output.backend_types import StructuredOutputGrammar

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

_Compiled = TypeVar("_Compiled")
FutureGrammar = Future[StructuredOutputGrammar]


class GrammarQueue:
    """Gives each sequence a future grammar, for which the scheduler waits.

    All sequences with the same grammar take one thread, however many there are. In the
    manager's small pool, each would take a place to wait for one compile. Only the
    thread that takes requests in may call it.
    """

    def __init__(self, core: "EngineCore") -> None:
        config, proxy = core.vllm_config, weakref.proxy(core)
        self.exact = exact = ExactBackend(
            config,
            cached_tokenizer_from_config(config.model_config),
            config.model_config.get_vocab_size(),
            lambda: proxy.num_executed_steps,
            make_vocabulary(config),
        )
        self.reasoners = Reasoners(config)
        self._exact_for = PerTokenizer(
            lambda own: dataclasses.replace(exact, shared=make_vocabulary(config, own))
        )
        self.backends_for = PerTokenizer[dict[str, Any]](lambda _: {})
        """Upstream's backends for an adapter's tokenizer, by name."""
        self.prepare: Callable[[Vocabulary], object] = lambda _: None
        """Builds what else a step will need of a vocabulary, as a part of compiling."""
        # Each rank then has its own scheduler, so no clock may steer one.
        launched = not core.structured_output_manager._use_async_grammar_compilation
        self._in_lockstep = launched and config.parallel_config.world_size > 1
        self._threads = ThreadPoolExecutor(32, thread_name_prefix="grammars")
        self._under_way: dict[Hashable, Future[Any]] = {}

    def budget(self, request_key: bytes | None, is_timed: bool = True) -> MaskBudget:
        """The time for masks that the request's sequences share."""
        if is_timed and not self._in_lockstep:
            return budget_for(request_key)
        return MaskBudget(math.inf)

    def submit_exact(
        self,
        sources: Mapping[int, Source],
        budget: MaskBudget,
        stop_ids: Collection[int] | None = None,
        recipe: Recipe | None = None,
    ) -> FutureGrammar:
        """A future `ExactGrammar`, which is done at once if all sources are cached."""
        exact = self._exact_for[recipe] if recipe else self.exact
        if known := exact.look_up(sources):
            grammar = FutureGrammar()
            grammar.set_result(exact.new_grammar(known, budget, stop_ids))
            return grammar

        def compile_once() -> dict[int, Compiled]:
            compiled = exact.compile(sources)
            self.prepare(exact.vocabulary)
            return compiled

        return self.submit(
            (recipe, *((key, each.key) for key, each in sources.items())),
            compile_once,
            lambda compiled: exact.new_grammar(compiled, budget, stop_ids),
        )

    def submit(
        self,
        key: Hashable,
        compile_once: Callable[[], _Compiled],
        make: Callable[[_Compiled], StructuredOutputGrammar],
    ) -> FutureGrammar:
        """A future of what `make` returns. Calls with one key share the compiling."""
        grammar = FutureGrammar()

        def finish(compiling: Future[_Compiled]) -> None:
            try:
                grammar.set_result(make(compiling.result()))
            except BaseException as e:  # A panic in Rust is no `Exception`.
                is_plain = isinstance(e, Exception)
                grammar.set_exception(e if is_plain else RuntimeError(describe(e)))

        if (compiling := self._under_way.get(key)) is None:
            compiling = self._under_way[key] = self._threads.submit(compile_once)
            compiling.add_done_callback(lambda _: self._under_way.pop(key))
        compiling.add_done_callback(finish)
        if self._in_lockstep:
            grammar.exception()  # Waits.
        return grammar
