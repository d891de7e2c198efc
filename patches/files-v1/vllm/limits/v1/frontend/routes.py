# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Admits a request before its response begins, while a refusal can be a status."""

from typing import TYPE_CHECKING, TypeVar

from vllm.limits.v1.config.request_budget import RequestBudget
from vllm.limits.v1.frontend.body_size import is_body_shallow
from vllm.limits.v1.frontend.request_values import check_copied_options, check_values
from vllm.sampling_params import BeamSearchParams, SamplingParams
from vllm.v1.engine.input_processor import InputProcessor

if TYPE_CHECKING:
    from vllm.engine.protocol import EngineClient
    from vllm.lora.request import LoRARequest

_Params = TypeVar("_Params", bound=SamplingParams | BeamSearchParams)


class AdmissionMixin:
    """Gives a serving class the checks that come before its response begins.

    Its methods raise `VLLMValidationError`, or `RetryableRequestError` when busy. An
    engine client without an `InputProcessor` is left to its own checks.
    """

    engine_client: "EngineClient"
    _adapter: "LoRARequest | None" = None
    """The request's adapter, if its own tokenizer is to check the request."""

    def _new_budget(self, num_prompts: int) -> RequestBudget:
        """A budget for a request with that many prompts."""
        return RequestBudget(num_prompts)

    async def _admit(
        self, params: _Params, budget: RequestBudget | None = None
    ) -> _Params:
        """One prompt's `params`, checked. Several prompts must share a `budget`."""
        processor = self.engine_client.input_processor
        if not isinstance(processor, InputProcessor):
            return params
        if isinstance(params, BeamSearchParams):
            (budget or RequestBudget()).check_copies(params.beam_width)
            return params

        assert isinstance(params, SamplingParams)
        if self._adapter:
            params = await processor.adapter_tokens.admit_async(params, self._adapter)
        budget = params._budget = budget or RequestBudget()
        budget.is_shallow_json = is_body_shallow()
        check_values(params, processor.tokenizer)
        check_copied_options(params, budget)
        params.logits_processors = budget.used.processors or params.logits_processors
        admitted = await processor.logits_specs.admit_async(params)
        budget.used.processors = admitted.logits_processors
        return await processor.checks.admit_async(admitted)
