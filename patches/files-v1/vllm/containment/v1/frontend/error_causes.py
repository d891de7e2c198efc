# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""What the front end tells of a request that has failed."""

import traceback
from typing import TYPE_CHECKING

from vllm.v1.engine import FinishReason
from vllm.v1.metrics.stats import IterationStats

if TYPE_CHECKING:
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState


def describe(cause: BaseException | None) -> str:
    """The exception's type and message, as text that any transport takes."""
    text = "".join(traceback.format_exception_only(cause)).strip()
    return text[:2000].encode(errors="replace").decode()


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
