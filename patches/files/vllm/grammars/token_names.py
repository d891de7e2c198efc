# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Tokens that a constraint names, such as `</think>`."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from .constraint import Constraint

# The parts of a Lark grammar in which a `<` can stand.
LARK_PART = re.compile(
    r"""
      (?P<comment> (?://|\#) .* )
    | " (?:\\.|[^"\\\n])*+ "
    | / (?:\\.|[^/\\])++ /
    | <\[ (?P<ids> [^<>\s\]]* ) \]>
    | (?P<name> < [^<>\s]+ > )
    """,
    re.VERBOSE,
)
_ANNOTATIONS = {"title", "description", "$comment", "default", "examples"}


def replace_names_with_ids(grammar: str, named_ids: Mapping[str, int]) -> str:
    """The Lark grammar with each `<name>` as `<[id]>`.

    llguidance finds a token by name only if it is never text, but any token by id.
    Raises `ValueError` for a name that the tokenizer lacks.
    """

    def replace(part: re.Match[str]) -> str:
        if (name := part["name"]) is None:
            return part[0]
        if name not in named_ids:
            line = grammar.count("\n", 0, part.start()) + 1
            raise ValueError(
                f"at line {line}: {name:.100} is not an added token of this model. "
                "To match it as text, put it in double quotes"
            )
        return f"<[{named_ids[name]}]>"

    return LARK_PART.sub(replace, grammar)


def spelled_name(grammar: str, names: Collection[str]) -> str | None:
    """One of the tokens' names that a Lark grammar has in a literal or a regex."""
    parts = (part for part in LARK_PART.finditer(grammar) if not part.lastgroup)
    spelled = "\n".join(part[0][1:-1] for part in parts).replace("\\", "")
    return next((n for n in names if len(n.strip()) > 1 and n in spelled), None)


def mentions(constraint: Constraint, text: str, ids: Collection[int]) -> bool:
    """Whether the constraint spells out `text`, or a grammar names one of the ids.

    Backslashes are ignored, as in `<\\/think>`. Comments and annotations do not count.
    """
    written = constraint.text
    if constraint.kind == "grammar" and any(str(i) in written for i in ids):
        listed = " ".join(part["ids"] or "" for part in LARK_PART.finditer(written))
        if not set(map(str, ids)).isdisjoint(re.findall("[0-9]+", listed)):
            return True
    if not text or text not in written.replace("\\", ""):
        return False
    if constraint.kind == "grammar":
        written = LARK_PART.sub(lambda p: "" if p["comment"] else p[0], written)
    elif constraint.kind == "json_schema":
        schema = json.loads(written, object_hook=_without_annotations)
        written = json.dumps(schema, ensure_ascii=False)
    return text in written.replace("\\", "")


def _without_annotations(part: dict[str, Any]) -> dict[str, Any]:
    """A dict under such a key may be the schema of a property that has that name."""
    return {
        key: value
        for key, value in part.items()
        if key not in _ANNOTATIONS or isinstance(value, dict)
    }
