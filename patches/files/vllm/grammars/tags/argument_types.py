# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""The JSON types that a tool's schema gives its arguments.

XML does not show a value's type, so a parser takes it from here. That runs on the
event loop: nothing is validated, and no pattern is matched.
"""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

ANY = "any"
_MOST_BRANCHES = 1024
"""For one value. The types of any further branches are not seen."""
_CHOICES = ("anyOf", "oneOf")
_TYPE_OF = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


class ArgumentTypes:
    """Reads one tool's parameters, which may be any JSON."""

    def __init__(self, parameters: Any) -> None:
        self._root = parameters
        self.named: dict[str, list[Any]] = {}
        """The schemas that each declared key has, in all cases of the parameters."""
        self.others: list[Any] = []
        """The schemas of any other keys."""
        for branch in self._branches([parameters]):
            for key, schema in _dict(branch.get("properties")).items():
                self.named.setdefault(key, []).append(schema)
            self.others += _dict(branch.get("patternProperties")).values()
            for name in ("additionalProperties", "unevaluatedProperties"):
                if isinstance(branch.get(name), dict):
                    self.others.append(branch[name])

    def of_key(self, key: str | None) -> set[str]:
        """The types under this key. None stands for any that is not declared."""
        return self.of(self.others if key is None else self.named.get(key, self.others))

    def of(self, schemas: list[Any]) -> set[str]:
        """The types that any of the schemas names or implies.

        Where one says nothing of its type, they have "string" and `ANY`.
        """
        found: set[str] = set()
        implied: set[str] = set()
        for branch in self._branches(schemas):
            given, listed = branch.get("type"), _list(branch.get("enum"))
            found.update(t for t in [given, *_list(given)] if isinstance(t, str))
            values = [*listed, branch["const"]] if "const" in branch else listed
            found.update(_TYPE_OF.get(type(value), "string") for value in values)
            if given and branch.get("nullable") is True:
                found.add("null")
            if branch.keys() & {"properties", "additionalProperties"}:
                implied.add("object")
            if branch.keys() & {"items", "prefixItems"}:
                implied.add("array")
            is_typed = given or values
            choices = (each for name in _CHOICES for each in _list(branch.get(name)))
            if not is_typed and any(each in (True, {}) for each in choices):
                found |= {"string", ANY}
        if found <= {"null"}:
            found |= implied
        return found or {"string", ANY}

    def _branches(self, schemas: list[Any]) -> Iterator[dict[str, Any]]:
        """The schemas, and all that apply to the same value by a choice or a `$ref`."""
        waiting, seen = list(schemas), set[int]()
        for schema in waiting:
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            yield schema
            waiting += [
                self._target(schema.get("$ref")),
                *map(schema.get, ("then", "else")),
            ]
            for name in ("allOf", *_CHOICES):
                waiting += _list(schema.get(name))[:_MOST_BRANCHES]
            del waiting[4 * _MOST_BRANCHES :]

    def _target(self, reference: object) -> Any:
        """What a JSON pointer into the parameters stands for, or None."""
        if not (isinstance(reference, str) and reference.startswith("#")):
            return None
        found, (anchor, *steps) = self._root, unquote(reference[1:]).split("/")
        for step in (each.replace("~1", "/").replace("~0", "~") for each in steps):
            if isinstance(found, list) and step.isdecimal() and len(step) < 9:
                found = next(iter(found[int(step) : int(step) + 1]), None)
            else:
                found = _dict(found).get(step)
        return None if anchor else found


def has_type(value: Any, types: set[str]) -> bool:
    """Whether a parsed JSON value is of one of the types."""
    own = _TYPE_OF[type(value)]
    return own in types or ANY in types or (own == "integer" and "number" in types)


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []
