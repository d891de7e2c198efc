# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which requests may jump, and what their grammars force."""

import weakref
from functools import lru_cache
from typing import TYPE_CHECKING

from vllm.config import ModelConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.forced import ForcedTokens
from vllm.constraints.v1.config import Recipe, make_vocabulary, recipe_of
from vllm.constraints.v1.core.budgeted_grammar import BudgetedGrammar
from vllm.constraints.v1.core.exact_grammar import ExactGrammar
from vllm.constraints.v1.options import can_ban, logprobs_allow_jumps
from vllm.logger import init_logger
from vllm.v1.request import Request
from vllm.v1.structured_output.backend_guidance import GuidanceGrammar

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCore

logger = init_logger(__name__)

_MOST_LOGPROBS = 1 << 15
"""In one jump. The front end decodes them all before it serves another request."""


class ForcedByGrammars:
    """Finds the tokens that a request's grammar forces, for jump-forward.

    Raises `LogitsSpecError` if the engine's tokenizer cannot be read.
    """

    def __init__(self, core: "EngineCore") -> None:
        self._core: EngineCore = weakref.proxy(core)
        vocabulary = make_vocabulary(core.vllm_config)
        self._masked_ids = frozenset(
            core.vllm_config.model_config.masked_token_ids or ()
        )
        self._tokens = ForcedTokens(vocabulary, self._masked_ids)
        self._may_jump = weakref.WeakKeyDictionary[Request, bool]()
        self._tokens_of_adapter = lru_cache(8)(self._new_tokens)

    def find(self, request: Request, room: int) -> list[int]:
        """Up to `room` ids that must follow the request's last one. It never raises."""
        own = request.structured_output_request
        if own is None or not own.reasoning_ended:
            return []
        if (may_jump := self._may_jump.get(request)) is None:
            config = self._core.vllm_config.model_config
            may_jump = self._may_jump[request] = _options_allow_jumps(request, config)
        grammar = own.grammar
        if not may_jump or not isinstance(grammar, ExactGrammar | BudgetedGrammar):
            return []
        if grammar.failure or grammar.is_terminated():
            return []
        assert request.sampling_params is not None
        if num_logprobs := request.sampling_params.num_logprobs:
            room = min(room, _MOST_LOGPROBS // num_logprobs)
        try:
            grammar.budget.optional.add_token(self._core.num_executed_steps)
            return grammar.budget.optional.run(self._ask, grammar, request, room)
        except KeyboardInterrupt:
            raise
        except BaseException as e:  # A panic in Rust is no `Exception`.
            if not isinstance(e, LogitsSpecError):
                logger.exception("Request %s jumps no more.", request.request_id)
            self._may_jump[request] = False
            return []

    def _new_tokens(self, recipe: Recipe, own_ids: tuple[int, ...]) -> ForcedTokens:
        vocabulary = make_vocabulary(self._core.vllm_config, recipe)
        return ForcedTokens(vocabulary, self._masked_ids.difference(own_ids))

    def _ask(
        self, grammar: ExactGrammar | BudgetedGrammar, request: Request, room: int
    ) -> list[int]:
        if isinstance(grammar, ExactGrammar):
            assert request.sampling_params is not None
            eos_id = request.sampling_params.eos_token_id
            last_id = request.all_token_ids[-1]
            tokens = self._tokens
            if recipe := recipe_of(request.sampling_params):
                own_ids = request.sampling_params._adapter_token_ids or ()
                tokens = self._tokens_of_adapter(recipe, own_ids)
            return tokens.find(grammar.matchers.values(), last_id, eos_id, room)
        if not isinstance(grammar.grammar, GuidanceGrammar):
            return []  # xgrammar can look ahead too, but nothing bounds how long.
        ids = grammar.grammar.ll_matcher.compute_ff_tokens()[:room]
        return ids if self._masked_ids.isdisjoint(ids) else []


def _options_allow_jumps(request: Request, config: ModelConfig) -> bool:
    """Whether the request's options let it jump.

    They do if nothing but its grammar could ban a token, or needs to see each one.
    """
    params = request.sampling_params
    assert params is not None
    in_core = request.spec_placement.in_core if request.spec_placement else ()
    has_processor_in_worker = len(in_core) < len(params.logits_processors or ())
    return not (
        has_processor_in_worker
        or request.resumable
        or not logprobs_allow_jumps(params, config)
        or can_ban(params)
        or params.logit_bias
        or params.watermarking
        or params.trace_decode_token_ids
        or params.thinking_token_budget is not None
    )
