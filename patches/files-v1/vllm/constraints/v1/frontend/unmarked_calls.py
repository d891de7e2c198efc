# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Finds the calls of Llama that its tag cannot enforce under `tool_choice="auto"`.

They have no marker. The tag waits for the usual beginning, but the parser also takes a
call with other whitespace, other keys, or its keys in another order.
"""

import json
import re

_BEGINNING = '{"name": '
_TRIGGERS = f'"triggers": {json.dumps([_BEGINNING])}'
_BEFORE_A_CALL = re.compile(r"\s*;?\s*")

UNUSUAL_BEGINNING = f"the model's call did not begin with {_BEGINNING!r}"


def may_have_unmarked_calls(exact_tag: str) -> bool:
    """Whether this tag of a request's tools waits for that beginning."""
    return _TRIGGERS in exact_tag


def in_the_usual_form(text: str) -> str:
    """The text's calls that the tag has missed, as it would have had them written."""
    calls, decoder = [], json.JSONDecoder()
    _, marker, rest = text.partition("<|python_tag|>")
    rest = rest.lstrip() if marker else text
    while rest.startswith("{"):
        try:
            call, end = decoder.raw_decode(rest)
        except (ValueError, RecursionError):
            return ""
        values = [call[key] for key in ("arguments", "parameters") if key in call]
        if "name" not in call or not values:
            return ""
        if not rest.startswith(_BEGINNING):
            calls.append(json.dumps({"name": call["name"], "parameters": values[0]}))
        rest = _BEFORE_A_CALL.sub("", rest[end:], count=1)
    # The parser takes it all for text if more follows than a token that ends it.
    return "; ".join(calls) if not rest or rest.startswith("<|") else ""
