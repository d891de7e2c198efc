# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prometheus metrics of processors, kept by the front end."""

from collections.abc import Iterable

from prometheus_client import Counter

from vllm.constraints.published_metrics import PUBLISHED

from .admitted import Admitted

CALLABLE, UNKNOWN = "(callable)", "(unknown)"
"""Labels in place of names that a client or a caller makes up."""

REQUESTS = Counter(
    "vllm:logits_processor_requests",
    "Requests that list a logits processor, served or not.",
    ["model_name", "name"],
    registry=None,
)
FAILURES = Counter(
    "vllm:logits_processor_failures",
    "Requests that a logits processor ended: refused, overloaded or failed.",
    ["model_name", "name", "outcome"],
    registry=None,
)


PUBLISHED.extend([REQUESTS, FAILURES])


def start_at_zero(model_name: str, names: Iterable[str]) -> None:
    """Make the series of these names, since an alert cannot see a series' birth."""
    for name in names:
        REQUESTS.labels(model_name, name)
        for outcome in ("refused", "overloaded", "failed"):
            FAILURES.labels(model_name, name, outcome)


def count_failure(processors: object, position: int | None) -> None:
    """Count a running request's failure, once, under the processor at `position`."""
    if not isinstance(processors, Admitted) or processors.has_failed:
        return
    if position is not None and position < len(processors):
        processors.has_failed = True
        entry = processors[position]
        name = entry["name"] if isinstance(entry, dict) else CALLABLE
        FAILURES.labels(processors.model_name, name, "failed").inc()
