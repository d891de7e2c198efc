# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Ends a request whose output cannot be built, instead of the output loop."""

from vllm.containment.v1.frontend.error_causes import describe
from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, FinishReason

logger = init_logger(__name__)

_CODE = "output_error"


def failed_output(output: EngineCoreOutput, cause: Exception) -> EngineCoreOutput:
    """An output that ends the request with `cause`, to process in place of `output`.

    Raises `cause` if `output` itself came from here: the request cannot be ended.
    """
    if output.error is not None and output.error.code == _CODE:
        raise cause
    logger.error("Cannot build the output of %s.", output.request_id, exc_info=cause)
    message = f"Cannot build the output: {describe(cause)}"
    return EngineCoreOutput(
        output.request_id,
        new_token_ids=[],
        finish_reason=FinishReason.ERROR,
        error=RequestError(_CODE, message),
    )
