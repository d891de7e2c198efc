"""An order of six short fields: the schema by which jump-forward is measured."""

import json
from typing import Any

import jsonschema


def object_of(**fields: dict[str, Any]) -> dict[str, Any]:
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields} | closed


ORDER = object_of(
    customer_first_name={"type": "string", "maxLength": 12},
    number_of_items={"type": "integer", "minimum": 1, "maximum": 9},
    shipping_method={"enum": ["standard", "express"]},
    payment_status={"enum": ["paid", "pending", "refunded"]},
    is_gift_wrapped={"type": "boolean"},
    needs_follow_up={"type": "boolean"},
)


def check_order(text: str) -> None:
    """Raises unless the text is a valid order."""
    jsonschema.validate(json.loads(text), ORDER)
