"""What the benchmarks constrain their output to."""

import uuid
from typing import Any

import regex

SCHEMA: dict[str, Any] = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer"},
        "city": {"type": "string"},
        "active": {"type": "boolean"},
    },
    "required": ["name", "age", "city", "active"],
    "additionalProperties": False,
}
INSTANCE = {"name": "Ada Lovelace", "age": 36, "city": "London", "active": True}


def spec(schema: dict[str, Any]) -> dict[str, Any]:
    return {"name": "json_schema", "args": {"schema": schema}}


def tool(name: str, parameters: Any, strict: bool | None) -> dict[str, Any]:
    """A chat request's tool. With None, it does not say whether it is strict."""
    function = {"name": name, "parameters": parameters}
    said = {} if strict is None else {"strict": strict}
    return {"type": "function", "function": function | said}


def new_tools(count: int, strict: bool | None) -> list[dict[str, Any]]:
    """Tools with five described arguments, whose names no request has had before."""
    tools = []
    for mark in (uuid.uuid4().hex[:8] for _ in range(count)):
        arguments: dict[str, dict[str, Any]] = {
            "query": {"type": "string"},
            "limit": {"type": "integer", "minimum": 1, "maximum": 100},
            "order": {"type": "string", "enum": ["newest", "oldest", "relevance"]},
            "labels": {"type": "array", "items": {"type": "string"}},
            "archived": {"type": "boolean"},
        }
        properties = {
            f"{key}_{mark}": each | {"description": f"The search's {key}, if known."}
            for key, each in arguments.items()
        }
        parameters = {"type": "object", "properties": properties}
        required = {"required": list(properties)[:2], "additionalProperties": False}
        tools.append(tool(f"search_{mark}", parameters | required, strict))
    return tools


_VALUES = {
    "string": r'"(?:[^"\\]|\\.)*"',
    "integer": r"-?[0-9]+",
    "boolean": "(?:true|false)",
}


def starts_an_instance(text: str, schema: dict[str, Any]) -> bool:
    """Whether the text is an object like `INSTANCE`, or has begun one.

    `schema` is flat, and its properties come in order.
    """
    members = (
        rf'\s*"{name}"\s*:\s*{_VALUES[field["type"]]}\s*'
        for name, field in schema["properties"].items()
    )
    pattern = r"\s*\{" + ",".join(members) + r"\}\s*"
    return bool(text.strip() and regex.fullmatch(pattern, text, partial=True))
