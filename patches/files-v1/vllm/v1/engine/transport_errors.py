# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Requests that cannot make the trip from the front end to the engine core."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import msgspec

from vllm.exceptions import RetryableRequestError, VLLMValidationError
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreRequest, FinishReason
from vllm.v1.engine.error_causes import describe

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCoreProc
    from vllm.v1.engine.output_processor import OutputProcessor


@contextmanager
def sending(request: EngineCoreRequest, outputs: "OutputProcessor") -> Iterator[None]:
    """Forget a request that cannot be encoded, as no output will come for it."""
    try:
        yield
    except (TypeError, OverflowError, UnicodeEncodeError, RecursionError) as e:
        outputs.abort_requests([request.request_id], internal=True)
        raise VLLMValidationError(
            f"A value in the request cannot be sent to the engine: {e}"
        ) from e


def refuse_undecodable(core: "EngineCoreProc", frame: bytes, error: Exception) -> None:
    """Fail a request that does not decode, such as one with a float for an int.

    Only its id and its client are read from `frame`.
    """
    values = msgspec.msgpack.decode(frame, type=list[msgspec.Raw])
    fields = dict(zip(EngineCoreRequest.__struct_fields__, values, strict=False))
    client = fields.get("client_index")
    core._send_finish_outputs_to_client(
        [msgspec.msgpack.decode(fields["request_id"])],
        msgspec.msgpack.decode(client) if client else 0,
        FinishReason.ERROR,
        RequestError("validation_error", f"The request has a wrong value: {error}"),
    )


def fail_preprocessing(core: "EngineCoreProc", request: EngineCoreRequest) -> None:
    """Fail the request with the exception that is being handled."""
    cause = sys.exc_info()[1]
    error = RequestError(
        "preprocessing_error",
        f"The engine cannot take this request in: {describe(cause)}",
        retryable=isinstance(cause, MemoryError | RetryableRequestError),
    )
    core._send_finish_outputs_to_client(
        [request.request_id], request.client_index, FinishReason.ERROR, error
    )
