# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Answers a failed request with a 400, or with a last event if it is a stream."""

import functools
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

from vllm.core.request_errors import RequestError


def answers_request_errors(create: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(create)
    async def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            response = await create(self, *args, **kwargs)
        except RequestError as e:
            return self.create_error_response(str(e))
        is_stream = isinstance(response, AsyncIterator)
        return _guarded_stream(self, response) if is_stream else response

    return guarded


async def _guarded_stream(
    serving: Any, events: AsyncIterator[str]
) -> AsyncIterator[str]:
    try:
        async for event in events:
            yield event
    except RequestError as e:
        error = serving.create_error_response(str(e)).model_dump()
        yield f"data: {json.dumps({'error': error})}\n\n"
        yield "data: [DONE]\n\n"
