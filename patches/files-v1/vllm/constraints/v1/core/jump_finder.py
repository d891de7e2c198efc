# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Which requests may jump, and what their grammars force."""

import weakref
from itertools import takewhile
from typing import TYPE_CHECKING

from vllm.config import ModelConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks.forced import ForcedTokens
from vllm.constraints.v1.config import make_vocabulary, recipe_of
from vllm.constraints.v1.core.budgeted_grammar import BudgetedGrammar
from vllm.constraints.v1.core.exact_grammar import ExactGrammar
from vllm.constraints.v1.options import can_ban, logprobs_allow_jumps
from vllm.constraints.vocabulary import Vocabulary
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
        self._config = config = core.vllm_config
        self._masked_ids = frozenset(config.model_config.masked_token_ids or ())
        self._tables = weakref.WeakKeyDictionary[Vocabulary, ForcedTokens]()
        self._of_requests = weakref.WeakKeyDictionary[Request, ForcedTokens | None]()
        """None for those that do not jump."""
        self.tables_for(core.grammar_queue.exact.vocabulary)

    def tables_for(self, vocabulary: Vocabulary) -> ForcedTokens:
        """The first call for a vocabulary is slow, so make it outside of a step."""
        if (known := self._tables.get(vocabulary)) is None:
            known = self._tables.setdefault(vocabulary, ForcedTokens(vocabulary))
        return known

    def find(self, request: Request, room: int) -> list[int]:
        """Up to `room` ids that must follow the request's last one. It never raises."""
        own, params = request.structured_output_request, request.sampling_params
        if own is None or params is None or not own.reasoning_ended:
            return []
        grammar = own.grammar
        if not isinstance(grammar, ExactGrammar | BudgetedGrammar):
            return []
        if grammar.failure or grammar.is_terminated():
            return []
        if num_logprobs := params.num_logprobs:
            room = min(room, _MOST_LOGPROBS // num_logprobs)
        try:
            if request not in self._of_requests:
                self._of_requests[request] = self._tables_if_it_jumps(request, grammar)
            if (tables := self._of_requests[request]) is None:
                return []
            grammar.budget.optional.add_token(self._core.num_executed_steps)
            return grammar.budget.optional.run(
                self._ask, grammar, tables, request, room
            )
        except KeyboardInterrupt:
            raise
        except BaseException as e:  # A panic in Rust is no `Exception`.
            if not isinstance(e, LogitsSpecError):
                logger.exception("Request %s jumps no more.", request.request_id)
            self._of_requests[request] = None
            return []

    def _tables_if_it_jumps(
        self, request: Request, grammar: ExactGrammar | BudgetedGrammar
    ) -> ForcedTokens | None:
        if not _options_allow_jumps(request, self._config.model_config):
            return None
        is_exact = isinstance(grammar, ExactGrammar)  # Only that reads them.
        recipe = recipe_of(request.sampling_params) if is_exact else None
        return self.tables_for(make_vocabulary(self._config, recipe))

    def _ask(
        self,
        grammar: ExactGrammar | BudgetedGrammar,
        tables: ForcedTokens,
        request: Request,
        room: int,
    ) -> list[int]:
        params = request.sampling_params
        assert params is not None
        if isinstance(grammar, ExactGrammar):
            matchers, last_id = grammar.matchers.values(), request.all_token_ids[-1]
            ids = tables.find(matchers, last_id, params.eos_token_id, room)
        elif isinstance(grammar.grammar, GuidanceGrammar):
            ids = grammar.grammar.ll_matcher.compute_ff_tokens()[:room]
        else:
            return []  # xgrammar can look ahead too, but nothing bounds how long.
        masked, own_ids = self._masked_ids, params._adapter_token_ids or ()
        return list(takewhile(lambda i: i not in masked or i in own_ids, ids))


def _options_allow_jumps(request: Request, config: ModelConfig) -> bool:
    """Whether the request's options let it jump.

    They do if nothing but its grammar could ban a token, or needs to see each one.
    """
    params = request.sampling_params
    assert params is not None
    placement, processors = request.spec_placement, params.logits_processors or ()
    in_core = len(placement.in_core) if placement else 0
    return not (
        in_core + request.num_samplers < len(processors)
        or request.resumable
        or not logprobs_allow_jumps(params, config)
        or can_ban(params)
        or params.logit_bias
        or params.watermarking
        or params.trace_decode_token_ids
        or params.thinking_token_budget is not None
    )
