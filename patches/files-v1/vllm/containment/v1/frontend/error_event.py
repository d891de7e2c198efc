# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The last event of a Responses stream whose request has failed."""

from openai.types.responses import ResponseErrorEvent

from vllm.entrypoints.serve.engine.protocol import ErrorResponse


def error_event(response: ErrorResponse) -> ResponseErrorEvent:
    """The API's `error` event. It also has the `error` key that clients raise on."""
    error = response.error
    return ResponseErrorEvent.model_validate(
        {
            "type": "error",
            "sequence_number": -1,
            "code": str(error.code),
            "message": error.message,
            "param": error.param,
            "error": error.model_dump(),
        }
    )
