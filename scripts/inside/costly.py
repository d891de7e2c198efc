"""Values that are small to send, and costly to serve."""

import random
from typing import Any

AMBIGUOUS = "start: s\ns: s s | /[a-z ]/"
AMBIGUOUS_EBNF = "root ::= s\ns ::= s s | s s s | [a-z ]"


def nested(depth: int) -> Any:
    value: Any = 1
    for _ in range(depth):
        value = {"a": value}
    return value


def words(count: int, seed: int = 0) -> list[str]:
    rng = random.Random(seed)
    return [f"{rng.getrandbits(40):x}" for _ in range(count)]


def ref_chain(length: int) -> dict[str, Any]:
    """Each definition is an object that holds the next."""
    links = {
        f"d{n}": {"type": "object", "properties": {"a": {"$ref": f"#/$defs/d{n + 1}"}}}
        for n in range(length)
    }
    return {"$defs": links | {f"d{length}": {"type": "null"}}, "$ref": "#/$defs/d0"}


def endless_for_llguidance(variant: int = 0) -> dict[str, Any]:
    return slow_for_llguidance(10**8 + variant)


def slow_for_llguidance(length: int) -> dict[str, Any]:
    """The option leaves it to llguidance, which writes a rule for each item."""
    return {"type": "array", "minItems": length, "x-guidance": {"lenient": False}}


def endless_for_xgrammar(variant: int = 0) -> dict[str, Any]:
    names: dict[str, Any] = {f"p{variant}_{n}": {} for n in range(300)}
    counts = {"minProperties": 100, "maxProperties": 200}
    return {"type": "object", "properties": names} | counts
