# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The list of the Prometheus metrics that the front end publishes."""

from contextlib import suppress

from prometheus_client import REGISTRY
from prometheus_client.registry import Collector

PUBLISHED: list[Collector] = []
"""Each module with metrics adds them when it is imported."""


def register_metrics() -> None:
    """Register the metrics in `PUBLISHED` with Prometheus.

    An engine's own logger first removes all of vLLM's metrics.
    """
    for metric in PUBLISHED:
        with suppress(ValueError):  # It is there already.
            REGISTRY.register(metric)
