# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Serves the `guided_*` fields, and refuses a constraint that a route would ignore."""

from collections.abc import Collection
from functools import cache
from typing import Any

from fastapi import Request
from pydantic import BaseModel

from vllm.exceptions import VLLMValidationError
from vllm.logits_specs import LogitsSpecError
from vllm.logits_specs.guided import (
    GUIDED_OPTIONS,
    GUIDED_SPECS,
    as_schema,
    constraint_fields_in,
    guided_spec,
    is_implied,
    schema_of,
    with_spec,
)

_USE_CHAT = "Use a completions, chat or Responses route"
# Routes that generate, and whose bodies drop unknown fields: those that each takes,
# and the remedy for the others.
_ROUTES = {
    "/v1/messages": (
        ["logits_processors"],
        "Send a spec in logits_processors, or use output_config.format",
    ),
    "/cohere/v2/chat": (["response_format"], "Use response_format"),
    "/inference/v1/generate": (
        [],
        "Put logits_processors or structured_outputs into sampling_params",
    ),
    "/generative_scoring": ([], _USE_CHAT),
    "/v1/decisions": ([], _USE_CHAT),
    "/v1/systemone": ([], _USE_CHAT),
}


def with_guided_fields_as_specs(request_type: type[BaseModel], body: Any) -> Any:
    """The body that a request is built from. Raises `VLLMValidationError`."""
    if not isinstance(body, dict) or not _generates(request_type):
        return body
    fields = request_type.model_fields
    if "structured_outputs" in fields:
        body = _translated(body)
        remedy = "Use structured_outputs, or a spec in logits_processors"
        _refuse_others(body, [*fields, "logits_processors"], remedy)
    else:
        _refuse_others(body, fields, _USE_CHAT)
    return body


@cache
def _generates(model: type[BaseModel]) -> bool:
    """Whether it is a generation request. This is asked for each part of a body."""
    has_field = "structured_outputs" in model.model_fields
    return has_field or hasattr(model, "to_sampling_params")


async def refuse_ignored_constraints(request: Request) -> None:
    """Raise `VLLMValidationError` for a constraint field that the route would drop."""
    path = getattr(request.scope.get("route"), "path", "").removesuffix("/render")
    if path not in _ROUTES:
        return
    try:
        body = await request.json()
    except (ValueError, RecursionError):  # The route says what is wrong with it.
        return
    if isinstance(body, dict):
        taken, remedy = _ROUTES[path]
        _refuse_others(body, taken, remedy)
        if isinstance(options := body.get("sampling_params"), dict):
            _refuse_others(options, ["logits_processors", "structured_outputs"], remedy)


def _refuse_others(body: dict[str, Any], taken: Collection[str], remedy: str) -> None:
    for name in constraint_fields_in(body):
        if name not in taken:
            raise VLLMValidationError(
                f"{name} is not supported on this route. {remedy}.", parameter=name
            )


def _translated(body: dict[str, Any]) -> dict[str, Any]:
    if body.keys().isdisjoint([*GUIDED_SPECS, *GUIDED_OPTIONS]):
        return body
    try:
        found = guided_spec(body)
    except LogitsSpecError as e:
        raise VLLMValidationError(str(e)) from None
    rest = {k: v for k, v in body.items() if k not in (*GUIDED_SPECS, *GUIDED_OPTIONS)}
    if found is None or _is_also_in_a_newer_field(body, found[0]):
        return rest
    if is_implied(body.get("response_format"), body.get("guided_json")):
        del rest["response_format"]  # It adds nothing but a second mask.
    return with_spec(rest, found[1])


def _is_also_in_a_newer_field(body: dict[str, Any], field: str) -> bool:
    """Clients that talk to old and new servers send one constraint in both forms."""
    newer = body.get("structured_outputs")
    value = (
        newer.get(field.removeprefix("guided_")) if isinstance(newer, dict) else None
    )
    if field != "guided_json":
        return bool(value == body[field])
    schema = as_schema(body[field])
    if schema is None or body.get("guided_whitespace_pattern") is not None:
        return False
    return schema in (as_schema(value), schema_of(body.get("response_format")))
