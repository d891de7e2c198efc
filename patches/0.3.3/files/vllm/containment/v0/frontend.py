# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Answers a failed request with a 400 or a 503, or with a stream's last event."""

import functools
import json
from collections.abc import AsyncIterator, Awaitable, Callable
from http import HTTPStatus

from vllm.containment.v0.core import BusyError, RequestError
from vllm.entrypoints.openai.serving_engine import OpenAIServing

_Handler = Callable[..., Awaitable[object]]


def answers_request_errors(create: _Handler) -> _Handler:
    """The route's handler, turning a `RequestError` into its answer."""

    @functools.wraps(create)
    async def guarded(self: OpenAIServing, *args: object, **kwargs: object) -> object:
        try:
            response = await create(self, *args, **kwargs)
        except RequestError as e:
            return self.create_error_response(str(e))
        except BusyError as e:
            return self.create_error_response(
                str(getattr(e, "cause", e)),  # Ray wraps it in a traceback.
                "ServiceUnavailableError",
                HTTPStatus.SERVICE_UNAVAILABLE,
            )
        if isinstance(response, AsyncIterator):
            return _guarded_stream(self, response)
        return response

    return guarded


async def _guarded_stream(
    serving: OpenAIServing, events: AsyncIterator[str]
) -> AsyncIterator[str]:
    try:
        async for event in events:
            yield event
    except RequestError as e:
        error = serving.create_error_response(str(e)).model_dump()
        yield f"data: {json.dumps({'error': error})}\n\n"
        yield "data: [DONE]\n\n"
