# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes llguidance's additions out of a Lark grammar, so that `lark` can read it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .language.nodes import MOST_REPEATS
from .token_names import LARK_PART

_PART = re.compile(
    r"""
      (?P<empty> "" (?!i) )
    | (?P<json> %json \s* )
    | (?P<options> %llguidance \s* )
    | \{ \s* (?P<count> \d+ | \d*\s*,\s*\d* ) \s* \}
    | (?P<foreign>
          %(?:regex|lark|if)\b | :: | & | @ | ~(?!\s*\d) | \w-\w
        | (?m:^) [ \t]* [\w?!]+ \[ [^\n]*? \] [ \t]* :
      )
    |
    """
    + LARK_PART.pattern,
    re.VERBOSE,
)
_BY_CODE = re.compile(r"\\[ux]\{([0-9A-Fa-f]{1,5})\}|\\.")
_HARMLESS_OPTIONS = {"no_forcing", "allow_initial_skip"}

JsonCheck = Callable[[object], object]
"""Raises `ValueError` for a JSON value that a request may not hold."""


@dataclass
class PlainLark:
    """A grammar's text with a name for each `%json` and token, and what those mean."""

    text: str = ""
    schemas: dict[str, Any] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict)


def as_plain_lark(grammar: str, check_json: JsonCheck) -> PlainLark | None:
    """The grammar as `lark` can read it, or None if only llguidance can.

    `x{2,3}` and `""` are respelled, and lines keep their numbers. Raises `ValueError`
    for a `%json` that is broken, or that fails `check_json`.
    """
    plain, pieces, done = PlainLark(), [], 0
    while part := _PART.search(grammar, done):
        new, end = part[0], part.end()
        name = f"embedded__{len(plain.schemas) + len(plain.tokens)}"
        if part["foreign"]:
            return None
        if part["json"] or part["options"]:
            value, end = json.JSONDecoder().raw_decode(grammar, end)
            lines = grammar.count("\n", part.start(), end)
            if part["json"]:
                check_json(value)
                plain.schemas[name] = value
                new = f" {name} " + "\\\n" * lines
            elif isinstance(value, dict) and value.keys() <= _HARMLESS_OPTIONS:
                new = "\n" * lines
            else:
                return None
        elif part["ids"] is not None:
            plain.tokens[name], new = part[0], f" {name} "
        elif part["count"]:
            least, comma, most = map(str.strip, part["count"].partition(","))
            new = f"~{least or 0}..{most or MOST_REPEATS}" if comma else f"~{least}"
        elif part["empty"]:
            new = "()"
        elif new.startswith("/") and not part["comment"]:
            new = _BY_CODE.sub(_character, new)
        pieces += [grammar[done : part.start()], new]
        done = end
    plain.text = "".join([*pieces, grammar[done:]])
    return plain


def _character(escape: re.Match[str]) -> str:
    """An escape such as `\\x{41}` in a spelling that Lark takes: without braces."""
    if escape[1] is None:
        return escape[0]
    code = int(escape[1], 16)
    is_plain = chr(code).isalnum() or not 0x20 <= code < 0x7F
    return rf"\U{code:08x}" if is_plain else f"\\{chr(code)}"
