# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The constraint that `structured_outputs` stands for, under the `exact` backend."""

import json
from typing import Any

from vllm.config import StructuredOutputsConfig
from vllm.constraints.errors import LogitsSpecError
from vllm.grammars.constraint import Constraint
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_guidance import (
    has_guidance_unsupported_json_features,
)
from vllm.v1.structured_output.backend_xgrammar import (
    has_xgrammar_unsupported_json_features,
)


def constraint_of(
    given: StructuredOutputsParams, options: StructuredOutputsConfig
) -> Constraint:
    """The request's constraint. Raises `LogitsSpecError` for a broken schema."""
    if given.regex is not None:
        return Constraint("llguidance", "regex", given.regex, is_standard=True)
    if given.grammar is not None:
        return Constraint("llguidance", "grammar", given.grammar, is_standard=True)
    if given.choice is not None:
        return Constraint("llguidance", "choice", json.dumps(given.choice))
    is_compact = options.disable_any_whitespace or given.disable_any_whitespace
    whitespace = "" if is_compact else given.whitespace_pattern
    is_closed = (
        options.disable_additional_properties or given.disable_additional_properties
    )
    if (tag := given.structural_tag) is not None:
        return Constraint("tags", "structural_tag", tag, is_closed, whitespace, True)
    if not isinstance(schema := schema_of(given), dict):
        raise LogitsSpecError("the schema must be an object, or one as JSON text")
    # Of stock's backends, only guidance allows undeclared keys.
    declared_keys_only = (
        is_closed
        or has_only_xgrammars_keywords(schema)
        or has_guidance_unsupported_json_features(schema)
    )
    return Constraint(
        "llguidance",
        "json_schema",
        json.dumps(schema),
        declared_keys_only,
        whitespace,
        is_standard=True,
    )


def schema_of(given: StructuredOutputsParams) -> Any:
    """The request's schema as data; None if it has none, or its text is no JSON."""
    if given.json_object:
        return {"type": "object"}
    if not isinstance(given.json, str):
        return given.json
    try:
        schema = json.loads(given.json)
    except ValueError:
        return None
    return {} if schema is True else schema


def has_only_xgrammars_keywords(schema: Any) -> bool:
    """Whether stock would hand the schema to xgrammar's parser."""
    try:
        return not has_xgrammar_unsupported_json_features(schema)
    except Exception:  # Such as a `format` that is no string.
        return False
