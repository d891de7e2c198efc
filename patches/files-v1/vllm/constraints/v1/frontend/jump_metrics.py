# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The Prometheus counter of jumped tokens."""

from prometheus_client import Counter

from vllm.v1.metrics.utils import PromMetric, create_metric_per_engine


def jump_counters(
    counter_cls: type[Counter], labels_by_engine: dict[int, list[object]]
) -> dict[int, PromMetric]:
    """A counter for each engine."""
    counter = counter_cls(
        name="vllm:jump_forward_tokens",
        documentation="Output tokens that jump-forward appended without sampling.",
        labelnames=["model_name", "engine"],
    )
    return create_metric_per_engine(counter, labels_by_engine)
