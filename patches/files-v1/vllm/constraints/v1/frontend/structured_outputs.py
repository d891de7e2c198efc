# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Admits a request's `structured_outputs`, before it is queued."""

import copy
from typing import TypeVar

from vllm.config import VllmConfig
from vllm.constraints.v1.frontend.grammar_checks import GrammarChecks
from vllm.limits.v1.config.request_budget import RequestBudget
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.tokenizers import TokenizerLike

_Params = TypeVar("_Params", bound=SamplingParams | PoolingParams)


class RequestChecks:
    """Checks requests' `structured_outputs` for the input processor.

    Its methods raise `VLLMValidationError`, or `RetryableRequestError` when busy.
    """

    def __init__(self, config: VllmConfig, tokenizer: TokenizerLike | None) -> None:
        self.grammars = GrammarChecks(config, tokenizer)

    def admit(self, params: _Params) -> _Params:
        """`params`, or a shallow copy whose `structured_outputs` is checked."""
        if not isinstance(params, SamplingParams) or not params.structured_outputs:
            return params
        admitted = copy.copy(params)
        admitted.structured_outputs = self.grammars.check(params.structured_outputs)
        return admitted

    async def admit_async(self, params: _Params) -> _Params:
        """The slow part of `admit`, without blocking the event loop."""
        if not isinstance(params, SamplingParams):
            return params
        admitted = params
        if given := params.structured_outputs:
            admitted = copy.copy(params)
            admitted.structured_outputs = await self.grammars.check_async(given)
            admitted._budget = params._budget or RequestBudget()
        if params._budget:
            await params._budget.take_turn()
        return admitted
