# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Makes a request's sequences within its budget, while other requests go on."""

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError
from vllm.limits.v1.config.request_budget import TOKEN_BYTES, RequestBudget
from vllm.limits.v1.frontend.request_values import check_copied_options, check_nesting
from vllm.pooling_params import PoolingParams
from vllm.sampling_params import SamplingParams
from vllm.v1.engine import EngineCoreRequest

if TYPE_CHECKING:
    from vllm.v1.engine.async_llm import AsyncLLM


class FanOut:
    """Paces the making of one prompt's `n` sequences, its children.

    Raises `VLLMValidationError` if the prompt's request is past a limit.
    """

    def __init__(
        self,
        engine: "AsyncLLM",
        request: EngineCoreRequest,
        params: SamplingParams | PoolingParams,
    ) -> None:
        self._engine = engine
        self._parent_id = request.request_id
        self._budget = getattr(params, "_budget", None) or RequestBudget()
        try:
            request.request_id.encode()
        except UnicodeEncodeError:
            raise VLLMValidationError(
                "request_id must be valid Unicode.", parameter="request_id"
            ) from None
        if (own := request.sampling_params) is None:
            return
        if not self._budget.is_shallow_json:
            check_nesting(request.reasoning_parser_kwargs, wrapping=1)
        embeds = request.prompt_embeds
        prompt_bytes = TOKEN_BYTES * len(request.prompt_token_ids or ())
        prompt_bytes += 0 if embeds is None else embeds.nbytes
        self._budget.used.prompt_bytes += own.n * prompt_bytes
        check_copied_options(
            own,
            self._budget,
            request.reasoning_parser_kwargs,
            request.request_id,
            request.session_id,
        )

    async def to_register(
        self, children: list[EngineCoreRequest]
    ) -> AsyncIterator[tuple[int, EngineCoreRequest]]:
        """Each child with its index. An abort between two of them reaches them all."""
        async for pair in self._budget.in_turns(enumerate(children)):
            yield pair
        if not self._engine.output_processor.has_request(children[0].request_id):
            await self._engine.abort(self._parent_id, internal=True)

    async def to_send(
        self, children: list[EngineCoreRequest]
    ) -> AsyncIterator[EngineCoreRequest]:
        """The children that have not been aborted by the time of their turn."""
        outputs = self._engine.output_processor
        alive = (child for child in children if outputs.has_request(child.request_id))
        async for child in self._budget.in_turns(alive):
            yield child
