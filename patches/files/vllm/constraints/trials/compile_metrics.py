# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Prometheus metrics of compiling constraints, kept by the front end."""

from prometheus_client import Counter, Histogram

from ..published_metrics import PUBLISHED

COMPILE_SECONDS = Histogram(
    "vllm:constraint_compile_seconds",
    "Processor time of a new constraint's trial.",
    ["model_name", "source"],
    buckets=(0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30),
    registry=None,
)
CACHE_QUERIES = Counter(
    "vllm:constraint_cache_queries",
    "Constraints that requests brought.",
    ["model_name", "source"],
    registry=None,
)
CACHE_HITS = Counter(
    "vllm:constraint_cache_hits",
    "Constraints that needed no trial of their own.",
    ["model_name", "source"],
    registry=None,
)
PUBLISHED.extend([COMPILE_SECONDS, CACHE_QUERIES, CACHE_HITS])
