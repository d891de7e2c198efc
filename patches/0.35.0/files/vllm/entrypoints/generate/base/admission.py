# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Admits a request before its response begins, while a refusal can be a status."""

from typing import TYPE_CHECKING, Any, TypeVar

from vllm.exceptions import VLLMValidationError
from vllm.request_budget import RequestBudget
from vllm.sampling_params import BeamSearchParams, SamplingParams
from vllm.v1.engine.input_processor import InputProcessor
from vllm.v1.engine.request_checks import copied_options
from vllm.v1.structured_output.on_the_loop import xgrammar_verdict

if TYPE_CHECKING:
    from vllm.engine.protocol import EngineClient

_Params = TypeVar("_Params", bound=SamplingParams | BeamSearchParams)


class AdmissionMixin:
    """Its methods raise `VLLMValidationError`, or `RetryableRequestError` when busy.

    An engine client without upstream's input processor is left to its own checks.
    """

    engine_client: "EngineClient"

    async def _ask_xgrammar(self, request: Any) -> None:
        """Before rendering: what upstream would ask xgrammar on the event loop.

        That is whether a structural tag is valid, and whether a format can be offered
        beside tools.
        """
        processor = self.engine_client.input_processor
        if not isinstance(processor, InputProcessor):
            return
        given = request.extract_structured_outputs()
        has_tools = bool(getattr(request, "tools", None))
        if not given or (given.structural_tag is None and not has_tools):
            return
        xgrammar_verdict.set(await processor.checks.grammars.xgrammar_takes(given))
        if given.structural_tag is not None and not xgrammar_verdict.get():
            is_own = given is request.structured_outputs
            name = "structured_outputs" if is_own else "response_format"
            raise VLLMValidationError(
                f"Invalid {name} structural_tag specification.", parameter=name
            )

    def _new_budget(self, num_prompts: int) -> RequestBudget:
        """For a request with that many prompts."""
        return RequestBudget(num_prompts)

    async def _admit(
        self, request: Any, params: _Params, budget: RequestBudget | None = None
    ) -> _Params:
        """One prompt's `params`, checked. Several prompts must share a `budget`."""
        processor = self.engine_client.input_processor
        if not isinstance(processor, InputProcessor):
            return params
        if isinstance(params, BeamSearchParams):
            if request.extract_structured_outputs():
                raise VLLMValidationError(
                    "Beam search would ignore structured_outputs, response_format and "
                    "a required tool call. Remove them, or use_beam_search.",
                    parameter="use_beam_search",
                )
            (budget or RequestBudget()).check_copies(params.beam_width)
            return params

        assert isinstance(params, SamplingParams)
        budget = params._budget = budget or RequestBudget()
        processor.checks.check_values(params)
        budget.check_copies(params.n, copied_options(params))
        params.logits_processors = budget.used.processors or params.logits_processors
        admitted = await processor.logits_specs.admit_async(params)
        budget.used.processors = admitted.logits_processors
        return await processor.checks.admit_async(admitted)
