# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Refuses a request that cannot be encoded for the engine core."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from vllm.exceptions import VLLMValidationError
from vllm.v1.engine import EngineCoreRequest

if TYPE_CHECKING:
    from vllm.v1.engine.output_processor import OutputProcessor


@contextmanager
def sending(request: EngineCoreRequest, outputs: "OutputProcessor") -> Iterator[None]:
    """Forget a request that cannot be encoded, as no output will come for it."""
    try:
        yield
    except (TypeError, OverflowError, UnicodeEncodeError, RecursionError) as e:
        outputs.abort_requests([request.request_id], internal=True)
        raise VLLMValidationError(
            f"A value in the request cannot be sent to the engine: {e}"
        ) from e
