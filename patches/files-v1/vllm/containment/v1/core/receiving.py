# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Fails a request that the engine core cannot decode or take in."""

import sys
from typing import TYPE_CHECKING

import msgspec

from vllm.containment.v1.frontend.error_causes import describe
from vllm.exceptions import RetryableRequestError
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreRequest, FinishReason

if TYPE_CHECKING:
    from vllm.v1.engine.core import EngineCoreProc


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
