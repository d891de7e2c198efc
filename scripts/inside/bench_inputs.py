"""What the benchmarks constrain their output to."""

from typing import Any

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
