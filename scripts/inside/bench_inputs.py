"""What the benchmarks constrain their output to."""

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
