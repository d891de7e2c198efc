# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The `guided_*` fields that request bodies used to have, as specs."""

import json
from typing import Any

from vllm.constraints.errors import LogitsSpecError

GUIDED_SPECS = {
    "guided_json": ("json_schema", "schema"),
    "guided_regex": ("regex", "pattern"),
    "guided_choice": ("choice", "choices"),
    "guided_grammar": ("grammar", "grammar"),
}
"""Each field's spec, and the argument that takes its value."""
GUIDED_OPTIONS = ("guided_whitespace_pattern", "guided_decoding_backend")
CONSTRAINT_FIELDS = (
    *GUIDED_SPECS,
    "guided_json_object",
    "guided_decoding",
    "logits_processors",
    "response_format",
    "structural_tag",
    "structured_outputs",
)
"""Every field with which a route takes, or once took, a constraint or a processor. None
may be ignored where text is generated.
"""


def constraint_fields_in(body: dict[str, Any]) -> list[str]:
    """The body's fields that ask for a constraint or a processor."""
    return [name for name in CONSTRAINT_FIELDS if _asks(name, body.get(name))]


def _asks(name: str, value: object) -> bool:
    if name in GUIDED_SPECS:  # Clients send an empty text or list for "none".
        return value not in (None, "", [])
    if name == "response_format" and isinstance(value, dict):
        return value.get("type", "text") != "text"
    return bool(value)


def guided_spec(body: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """The body's `guided_*` constraint, if it has one: the field, and its spec.

    Raises `LogitsSpecError` if it has several. The value is checked at admission.
    """
    given = [name for name in constraint_fields_in(body) if name in GUIDED_SPECS]
    if len(given) > 1:
        raise LogitsSpecError(
            f"A request takes only one of {' and '.join(given)}. To have both hold, "
            "list them as specs in logits_processors."
        )
    if not given:
        return None
    name, argument = GUIDED_SPECS[given[0]]
    args = {argument: body[given[0]]}
    if name == "json_schema":
        args["declared_keys_only"] = True
        if (pattern := body.get("guided_whitespace_pattern")) is not None:
            args["whitespace_pattern"] = pattern
    return given[0], {"name": name, "args": args}


def with_spec(body: dict[str, Any], spec: dict[str, Any]) -> dict[str, Any]:
    """A copy of the body with the spec last in its `logits_processors`."""
    listed = body.get("logits_processors") or []
    if not isinstance(listed, list):  # The body's own validation says so.
        return body
    return {**body, "logits_processors": [*listed, spec]}


def as_schema(value: object) -> object:
    """A schema that may be JSON text, as data. Other text stays as it is."""
    if not isinstance(value, str):
        return value
    try:
        return json.loads(value.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return value


def schema_of(response_format: object) -> object:
    """The schema that a `response_format` stands for, or None if it has none."""
    match response_format:
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return schema
    return None


def is_implied(response_format: object, guided_json: object) -> bool:
    """Whether `response_format` only asks for an object, as `guided_json` does too."""
    schema = as_schema(guided_json)
    is_object = isinstance(schema, dict) and schema.get("type") == "object"
    return is_object and schema_of(response_format) == {"type": "object"}
