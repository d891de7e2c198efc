# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Writes each kind of constraint as a grammar for llguidance, and explains errors."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .constraint import Constraint, Kind
from .token_names import replace_names_with_ids

# Without it, llguidance allows only one tokenization of a fixed string, which
# leaves nothing when another processor bans that one.
_ANY_TOKENIZATION = '\n%llguidance {"no_forcing": true}\n'
# Given free whitespace, a weak model emits nothing else.
_JSON_STYLE = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
}


def to_llguidance(kind: Kind, text: str, named_ids: Mapping[str, int]) -> str:
    """A grammar in llguidance's Lark. Raises `ValueError` for what it would misread."""
    from llguidance import regex_to_lark

    if kind == "regex":
        if (len(text) - len(text.rstrip("\\"))) % 2:  # llguidance would drop it.
            raise ValueError(f"lone backslash at position {len(text) - 1}")
        text = f"start: /{regex_to_lark(text, 'd')}/"
    elif kind == "choice":
        literals = (json.dumps(c, ensure_ascii=False) for c in json.loads(text))
        text = "start: CHOICE\nCHOICE: " + " | ".join(literals)
        text = text.replace("\x7f", r"\u007f")
    elif kind == "json_schema":
        schema = json.loads(text, object_hook=_refuse_rounding)
        schema["x-guidance"] = _JSON_STYLE | schema.get("x-guidance", {})
        text = f"start: %json {json.dumps(schema)}"
    else:
        text = replace_names_with_ids(text, named_ids)
    return text + _ANY_TOKENIZATION


def explain_llguidance_error(kind: Kind, error: str) -> str:
    """llguidance's message, without the text that `to_llguidance` added."""
    error = error.replace("<non-verbose/>", "")
    if error.startswith("NoExtension"):
        return "no text matches it"
    error = re.sub(r"\n.*no_forcing.*", "", error)
    if kind != "grammar":
        error = error.split("\n   1 |")[0].removeprefix("at 1(8): ")
    return error


def locate_syntax_error(constraint: Constraint) -> str | None:
    """A syntax error with its position, where the library's message lacks that."""
    if constraint.kind == "json_schema":
        from jsonschema import Draft202012Validator, SchemaError
        from jsonschema.validators import validator_for

        schema = json.loads(constraint.text)
        try:
            validator_for(schema, default=Draft202012Validator).check_schema(schema)
        except SchemaError as e:
            return f"at {e.json_path}: {e.message}"
    elif constraint.kind == "regex" and constraint.library != "llguidance":
        try:
            re.compile(constraint.text)
        except re.error as e:
            return str(e)
    return None


def _refuse_rounding(part: dict[str, Any]) -> dict[str, Any]:
    """Numbers are float64 in llguidance, which would generate a neighbour."""
    listed = part.get("enum")
    for value in [part.get("const"), *(listed if isinstance(listed, list) else ())]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError(f"{value} is beyond 2**53. Use a string or a regex")
    return part
