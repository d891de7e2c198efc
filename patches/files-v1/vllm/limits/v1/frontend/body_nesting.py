# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Refuses a JSON body that is nested too deeply, before anything walks it."""

from fastapi import Request

from vllm.limits.v1.frontend.body_size import is_body_shallow
from vllm.limits.v1.frontend.request_values import check_nesting

_WRAPPING = {
    "logits_processors": 2,
    "messages": 5,
    "input": 5,
    "output_config": 2,
    "response_format": 16,
    "sampling_params": 3,
    "structured_outputs": 1,
    "text": 2,
    "tools": 4,
    "chat_request": 17,
    "parse_context": 17,
}
"""The levels that the protocol itself may put around a client's value in a field."""


async def check_body_nesting(request: Request) -> None:
    """Raise `VLLMValidationError`, naming the field, if the body nests too deeply."""
    await request.body()  # It is measured as it is read.
    if is_body_shallow():
        return
    try:
        body = await request.json()
    except (ValueError, RecursionError):  # The route says what is wrong with it.
        return
    for name, value in body.items() if isinstance(body, dict) else ():
        check_nesting({name: value}, _WRAPPING.get(name, 0))
