# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Serves the body fields of samplers, on the routes that take `logits_processors`."""

from typing import Any

from pydantic import BaseModel

from vllm.exceptions import VLLMValidationError
from vllm.logits_specs import LogitsSpecError
from vllm.logits_specs.sampler_fields import with_sampler_specs


def with_sampler_fields_as_specs(request_type: type[BaseModel], body: Any) -> Any:
    """The body that a request is built from. Raises `VLLMValidationError`."""
    if not (
        isinstance(body, dict) and "logits_processors" in request_type.model_fields
    ):
        return body
    try:
        return with_sampler_specs(body)
    except LogitsSpecError as e:
        raise VLLMValidationError(str(e)) from None
