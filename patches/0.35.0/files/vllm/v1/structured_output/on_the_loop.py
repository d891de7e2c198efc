# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Keeps xgrammar's parser off the event loop, where parts of upstream call it.

A few bytes of schema can keep it busy for minutes, or crash it.
"""

import asyncio
from contextvars import ContextVar

from vllm.sampling_params import StructuredOutputsParams

xgrammar_verdict: ContextVar[bool] = ContextVar("xgrammar_verdict", default=True)
"""Whether xgrammar takes the format of the request that this task is serving."""


def is_on_the_loop() -> bool:
    """Whether the caller must leave the parsing to a trial, which the route awaits."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True


def xgrammar_would_take(given: StructuredOutputsParams) -> bool:
    """The trial's verdict. Without one, as on a render route, keywords alone decide."""
    from vllm.v1.structured_output.grammar_jobs import backends_to_try

    return xgrammar_verdict.get() and bool(backends_to_try(given, "xgrammar", None))
