# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Counts the requests that a logits processor ends, and publishes the metrics."""

from vllm.constraints.published_metrics import register_metrics
from vllm.logits_specs.metrics import count_failure
from vllm.outputs import RequestError

__all__ = ["count_error", "register_metrics"]


def count_error(processors: object, error: RequestError | None) -> None:
    """Count the request's error, if it has one that one of its processors caused."""
    if error is not None:
        count_failure(processors, error.processor_position)
