# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `logits_processors` field of request bodies."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from vllm.exceptions import VLLMValidationError
from vllm.logits_specs import LogitsSpec
from vllm.logits_specs.registry import CONSTRAINTS
from vllm.logits_specs.spec import ProcessorLabel

LogitsSpecs = Annotated[
    list[Annotated[LogitsSpec, BeforeValidator(LogitsSpec.from_value)]] | None,
    Field(
        description=(
            "Logits processors to apply in order, each as a name and its arguments. "
            "Built in: regex (pattern), json_schema (schema), grammar (grammar), "
            "choice (choices), allow_tokens (ids), ban_tokens (ids) and others, which "
            "GET /v1/logits_processors lists. The first four hold for the answer of a "
            "reasoning model, unless enable_in_reasoning is true. The server's "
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
        where = "on this route. Use a completions, chat or Responses route"
    elif getattr(request, "use_beam_search", False):
        where = "with beam search"
    else:
        return
    raise VLLMValidationError(
        f"logits_processors is not supported {where}.", parameter="logits_processors"
    )


def has_constraint(specs: list[LogitsSpec] | None) -> bool:
    """Whether one of the specs keeps the answer in a language."""
    return any(spec.name in CONSTRAINTS for spec in specs or ())


def check_tool_choice(specs: list[LogitsSpec] | None, tool_choice: object) -> None:
    """Refuse a constraint on an answer that must be a tool call."""
    if getattr(tool_choice, "mode", tool_choice) in (None, "none", "auto"):
        return
    for position, spec in enumerate(specs or ()):
        if spec.name in CONSTRAINTS:
            raise VLLMValidationError(
                f"{ProcessorLabel(position, spec.name)}: it conflicts with a "
                "tool_choice that requires a tool call, as both decide the answer. "
                'Remove the constraint, or set tool_choice to "auto" or "none".',
                parameter="logits_processors",
            )
