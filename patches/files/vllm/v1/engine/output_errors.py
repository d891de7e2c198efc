# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Confines an exception in building one request's output to that request."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from vllm.logger import init_logger
from vllm.outputs import RequestError
from vllm.v1.engine import EngineCoreOutput, FinishReason

logger = init_logger(__name__)


def contain_output_errors(process_outputs: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `OutputProcessor.process_outputs`, at no cost per output.

    It resumes the loop after a failure, so the loop's two result lists live here.
    """

    @functools.wraps(process_outputs)
    def process(
        self: Any,
        engine_core_outputs: Sequence[EngineCoreOutput],
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        request_outputs: list[Any] = []
        to_abort: list[str] = []
        kwargs["results"] = (request_outputs, to_abort)
        remaining = iter(engine_core_outputs)
        while True:
            try:
                return process_outputs(self, remaining, *args, **kwargs)
            except Exception as e:
                current = engine_core_outputs[-operator.length_hint(remaining) - 1]
                logger.exception("Cannot build the output of %s.", current.request_id)
                message = f"Cannot build the output: {type(e).__name__}: {e}"
            failed = EngineCoreOutput(
                current.request_id,
                new_token_ids=[],
                finish_reason=FinishReason.ERROR,
                error=RequestError("output_error", message),
            )
            process_outputs(self, [failed], results=kwargs["results"])
            to_abort.append(current.request_id)

    return process
