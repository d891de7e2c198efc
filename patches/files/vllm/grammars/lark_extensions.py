# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Takes llguidance's additions out of a Lark grammar, so that `lark` can read it."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .language.nodes import MOST_REPEATS
from .regex_classes import Dialect
from .regex_reader import stock_dialect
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
_BY_ANY_CODE = re.compile(
    r"\\x([0-9A-Fa-f]{2})|\\u([0-9A-Fa-f]{4})|" + _BY_CODE.pattern
)
_ONLY_IN_JSON = {r"\/": "/", r"\b": r"\x08"}
_HARMLESS_OPTIONS = {"no_forcing", "allow_initial_skip"}

JsonCheck = Callable[[object], object]
"""Raises `ValueError` for a JSON value that a request may not hold."""


@dataclass
class PlainLark:
    """A grammar's text with a name for each `%json` and token, and what those mean."""

    text: str = ""
    schemas: dict[str, Any] = field(default_factory=dict)
    tokens: dict[str, str] = field(default_factory=dict)
    is_standard: bool = False
    dialect: Dialect = "python"


def as_plain_lark(
    grammar: str, check_json: JsonCheck, is_standard: bool
) -> PlainLark | None:
    """The grammar as `lark` can read it, or None if only llguidance can.

    `x{2,3}` and `""` are respelled, and lines keep their numbers. With `is_standard`,
    so are escapes such as `/\\x2e/`, which Lark would read as `/./`. Raises
    `ValueError` for a `%json` that is broken, or that fails `check_json`.
    """
    plain, pieces, done = PlainLark(is_standard=is_standard), [], 0
    if is_standard:
        plain.dialect = _stock_dialect(grammar)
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
            new = (_BY_ANY_CODE if is_standard else _BY_CODE).sub(_character, new)
        elif new.startswith('"') and is_standard:
            new = re.sub(r"\\.", lambda each: _ONLY_IN_JSON.get(each[0], each[0]), new)
        pieces += [grammar[done : part.start()], new]
        done = end
    plain.text = "".join([*pieces, grammar[done:]])
    return plain


def _stock_dialect(grammar: str) -> Dialect:
    """The dialect of all the grammar's regexes, as one backend reads them on stock."""
    parts = (part for part in LARK_PART.finditer(grammar) if not part["comment"])
    return stock_dialect("".join(part[0] for part in parts if part[0][0] == "/"))


def _character(escape: re.Match[str]) -> str:
    """An escape such as `\\x{41}` in a spelling that Lark takes: without braces."""
    if escape.lastindex is None:
        return escape[0]
    code = int(escape[escape.lastindex], 16)
    is_plain = chr(code).isalnum() or not 0x20 <= code < 0x7F
    return rf"\U{code:08x}" if is_plain else f"\\{chr(code)}"
