# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `logits_processors` field of request bodies."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from vllm.exceptions import VLLMValidationError
from vllm.logits_specs import LogitsSpec

LogitsSpecs = Annotated[
    list[Annotated[LogitsSpec, BeforeValidator(LogitsSpec.from_value)]] | None,
    Field(
        description=(
            "Logits processors to apply in order, each as a name and its arguments. "
            "Built in: regex (pattern), json_schema (schema), grammar (grammar), "
            "choice (choices), allow_tokens (ids), ban_tokens (ids) and "
            "no_repeat_ngram (size, window). The server's "
            "--allowed-logits-processors adds more."
        ),
        examples=[[{"name": "regex", "args": {"pattern": "[0-9]+"}}]],
    ),
]


def refuse_ignored_processors(request: BaseModel, body: dict[str, Any]) -> None:
    """Refuse a generation request whose processors would have no effect."""
    if not body.get("logits_processors") or not hasattr(request, "to_sampling_params"):
        return
    if "logits_processors" not in type(request).model_fields:
        where = "on this route. Use /v1/completions or /v1/chat/completions"
    elif getattr(request, "use_beam_search", False):
        where = "with beam search"
    else:
        return
    raise VLLMValidationError(
        f"logits_processors is not supported {where}.", parameter="logits_processors"
    )
