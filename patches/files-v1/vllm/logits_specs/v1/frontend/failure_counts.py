# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Counts the requests that a logits processor ends, and publishes the metrics."""

from vllm.constraints.published_metrics import register_metrics
from vllm.logits_specs.metrics import count_failure

__all__ = ["count_failure", "register_metrics"]
