# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Shows a tool parser the types that it would miss in a tool's schema.

The parsers give each argument the type that its schema names. They follow no `$ref` and
read no `const`, so they would return a nested model or a number as a string.
"""

from typing import Any

from cachetools import LRUCache

from vllm.grammars.tags.argument_types import ANY, ArgumentTypes, has_type

_CHOICES = ("allOf", "anyOf", "oneOf")
_DEEPEST = 64
_WITHOUT_A_ROOT = ArgumentTypes(None)
_recent: LRUCache[int, tuple[Any, dict[str, Any]]] = LRUCache(64)
"""By the `id` of a tool's parameters, as a stream asks again for each token."""


class _WithOthers(dict[str, Any]):
    """The schemas by key, where undeclared keys have one too."""

    others: Any = None

    def get(self, key: str, default: Any = None) -> Any:
        return super().get(key, self.others)

    def __bool__(self) -> bool:
        return True


def typed_properties(parameters: Any) -> dict[str, Any]:
    """The schema of each argument, with its types named. Do not change the result."""
    if (known := _recent.get(id(parameters))) is None:
        types = ArgumentTypes(parameters)
        found = {key: _typed(types, each, 0) for key, each in types.named.items()}
        if types.of_key(None) - {"string", ANY}:
            found = _WithOthers(found)
            found.others = _typed(types, types.others, 0)
        known = _recent[id(parameters)] = parameters, found
    return known[1]


def for_mistyped(
    properties: dict[str, Any], arguments: dict[str, Any]
) -> dict[str, Any]:
    """The properties of those arguments in JSON that hold a value of a wrong type.

    To convert any other could make it invalid, or contradict what a stream has sent.
    """
    return {
        key: properties.get(key)
        for key, value in arguments.items()
        if _is_mistyped(value, properties.get(key))
    }


def _is_mistyped(value: Any, schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    if isinstance(value, dict) and isinstance(schema.get("properties"), dict):
        return bool(for_mistyped(schema["properties"], value))
    if isinstance(value, list):
        return any(_is_mistyped(each, schema.get("items")) for each in value)
    types = _WITHOUT_A_ROOT.of([schema])
    means_null = isinstance(value, str) and value.lower() == "null" and "null" in types
    return means_null or not has_type(value, types)


def _is_union(schema: Any) -> bool:
    """Whether it has strings and more than null, so both "5" and 5 may be meant."""
    types = _WITHOUT_A_ROOT.of([schema])
    return "string" in types and bool(types - {"string", "null"})


def _typed(types: ArgumentTypes, schemas: list[Any], depth: int) -> Any:
    schema, wanted = schemas[0], types.of(schemas)
    if len(schemas) > 1:
        schema = {}
    if not isinstance(schema, dict) or depth > _DEEPEST:
        return schema
    if _needs_help(schema) or len(schemas) > 1:
        schema = {name: v for name, v in schema.items() if name not in _CHOICES}
        schema["type"] = sorted(wanted)

    def inner(given: Any) -> Any:
        typed = _typed(types, [given], depth + 1)
        return True if _is_union(typed) else typed

    if isinstance(named := schema.get("properties"), dict):
        schema = schema | {"properties": {k: inner(v) for k, v in named.items()}}
    if isinstance(schema.get("items"), dict):
        schema = schema | {"items": inner(schema["items"])}
    return schema


def _needs_help(schema: Any) -> bool:
    """Whether a parser might not find the schema's types by itself."""
    if not isinstance(schema, dict):
        return False
    lists = [schema[name] for name in _CHOICES if isinstance(schema.get(name), list)]
    branches = [each for listed in lists for each in listed]
    if "type" in schema or "enum" in schema:
        return bool(branches) or "nullable" in schema
    if schema.keys() & {"$ref", "const", "properties", "additionalProperties"}:
        return True
    is_list = bool(schema.keys() & {"items", "prefixItems"})
    return is_list or not all(
        isinstance(each, dict) and "type" in each and not _needs_help(each)
        for each in branches
    )
