# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The front end's part when one request fails, or its output cannot be built."""

from typing import TYPE_CHECKING

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, FinishReason
from vllm.v1.engine.transport_errors import describe
from vllm.v1.metrics.stats import IterationStats

if TYPE_CHECKING:
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

logger = init_logger(__name__)

_CODE = "output_error"


def failed_output(output: EngineCoreOutput, cause: Exception) -> EngineCoreOutput:
    """An output that ends the request with `cause`, to process in place of `output`.

    Raises `cause` if `output` is such a one already: the request cannot be ended.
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


def record_error(
    outputs: "OutputProcessor",
    state: "RequestState",
    timestamp: float | None,
    stats: IterationStats | None,
) -> None:
    """Count a request that ends in an exception as one that finished by an error."""
    outputs.lora_states.request_finished(state.request_id, state.lora_name)
    if (times := state.stats) and timestamp:
        # A stage that it never reached took no time.
        times.queued_ts = times.queued_ts or timestamp
        times.scheduled_ts = times.scheduled_ts or timestamp
        times.first_token_ts = times.first_token_ts or timestamp
        times.last_token_ts = times.last_token_ts or timestamp
        outputs._update_stats_from_finished(state, FinishReason.ERROR, stats)
