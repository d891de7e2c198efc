# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Reports a processor's failure as the error of its request."""

from vllm.logger import init_logger
from vllm.logits_specs.runtime.chain import ProcessorFailure
from vllm.outputs import RequestError

logger = init_logger(__name__)


def report(req_id: str, failure: ProcessorFailure) -> RequestError:
    """The error for the client, after logging the failure with its traceback."""
    logger.warning(
        "Request %s failed: %s", req_id, f"{failure}\n{failure.trace}".strip()
    )
    return RequestError(
        "worker_error" if failure.out_of_memory else "validation_error",
        str(failure),
        retryable=failure.out_of_memory,
        processor_position=failure.position,
    )
