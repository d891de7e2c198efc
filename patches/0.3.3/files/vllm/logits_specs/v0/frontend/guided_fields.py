# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Serves `guided_*`, `response_format` and samplers' fields as logits specs."""

from typing import Any

from pydantic import TypeAdapter

from vllm.logits_specs.guided import (
    GUIDED_SPECS,
    as_schema,
    constraint_fields_in,
    guided_spec,
    is_implied,
    schema_of,
    with_spec,
)
from vllm.logits_specs.sampler_fields import with_sampler_specs

_BOOLEAN = TypeAdapter(bool)
_SERVED = (*GUIDED_SPECS, "logits_processors", "response_format")


def with_guided_fields_as_specs(body: Any) -> Any:
    """The body with those fields added as logits specs.

    Raises `ValueError` for a constraint that this release cannot serve.
    """
    if not isinstance(body, dict):
        return body
    body = with_sampler_specs(body)
    given, found = constraint_fields_in(body), guided_spec(body)
    # Clients that talk to old and new servers send one constraint in both forms.
    newer = body.get("structured_outputs")
    if found and newer == {found[0].removeprefix("guided_"): body[found[0]]}:
        given.remove("structured_outputs")
    schema = schema_of(body.get("response_format"))
    for name in given:
        if name not in _SERVED or (name == "response_format" and schema is None):
            raise ValueError(
                f"This {name} is not supported by this release. Send a spec in "
                "logits_processors."
            )
    # Beam search takes no specs, so there upstream's own three fields stay with it.
    is_beam_search = _BOOLEAN.validate_python(body.get("use_beam_search") or False)
    if found and (found[0] == "guided_grammar" or not is_beam_search):
        body = with_spec(body, found[1])
    guided = as_schema(body.get("guided_json"))
    if schema in (None, guided) or is_implied(body.get("response_format"), guided):
        return body
    args = {
        "schema": schema,
        "whitespace_pattern": body.get("guided_whitespace_pattern"),
    }
    return with_spec(body, {"name": "json_schema", "args": args})
