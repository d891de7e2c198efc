"""Tools with awkward schemas, and how each family of models writes a call of them."""

import enum
import json
import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from parser_formats import ARGUMENTS, CALLS, NAME


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Place(BaseModel):
    city: Annotated[str, Field(max_length=9)]
    level: Level


class Booking(BaseModel):
    note: str
    code: Annotated[str, Field(pattern="^[A-Z]+$", max_length=4)]
    price: Annotated[float, Field(multiple_of=0.25, ge=0, le=20)]
    place: Place
    level: Level = Level.LOW
    unit: Literal["km", "mi"] = "km"
    late: bool | None = None


class Search(BaseModel):
    query: str | list[str]
    limit: Annotated[int, Field(ge=10, le=99)] | Annotated[str, Field(max_length=3)]
    near: Place | None = None
    title: Annotated[str, Field(min_length=2, max_length=5)] | None = None
    tags: set[Annotated[str, Field(max_length=1)]] = set()
    version: Literal[2] = 2


class Loose(BaseModel):
    model_config = ConfigDict(extra="allow")
    counts: dict[str, Annotated[int, Field(ge=0, le=9)]]
    anything: Any = None
    weights: list[float] = []


SCHEMAS = {
    each.__name__.lower(): each.model_json_schema() for each in (Booking, Search, Loose)
}
SCHEMAS["ping"] = {"type": "object", "properties": {}}
PLACE = {"city": "Old Town", "level": 2}
VALID = [
    ("booking", {"note": 'a "b" <c>\n\td', "code": "AB", "price": 2.5, "place": PLACE}),
    (
        "booking",
        {"note": "", "code": "Z", "price": 3, "place": PLACE}
        | {"level": 2, "unit": "mi", "late": True},
    ),
    ("search", {"query": ["é", "b"], "limit": 12, "near": PLACE, "title": "Hi 5"}),
    ("search", {"query": "cats.", "limit": "all", "near": None, "tags": ["a", "b"]}),
    ("search", {"query": '[WIP] "a" {b}', "limit": 10}),
    ("ping", {}),
    ("loose", {"counts": {"a": 1, "b c": 2}, "anything": "x", "more": "y"}),
]


def tools(strict=None, schemas=SCHEMAS):
    more = {} if strict is None else {"strict": strict}
    return [
        {"type": "function", "function": {"name": name, "parameters": schema} | more}
        for name, schema in schemas.items()
    ]


_KINDS = {str: "string", bool: "boolean", list: "array", dict: "object"}


def _member(sample, key, value):
    """A member of a sample call, with this key and value."""
    is_text = isinstance(value, str)
    kind = "null" if value is None else _KINDS.get(type(value), "number")
    sample = sample.replace('"true"', f'"{str(is_text).lower()}"')
    sample = sample.replace('type="string"', f'type="{kind}"').replace("city", key)
    text = value if is_text else json.dumps(value, ensure_ascii=False)
    return sample.replace(ARGUMENTS["city"], text)


def well_formed(parser, name, arguments):
    """The call as the parser's models write it."""
    sample = CALLS[parser].replace(NAME, name)
    if parser == "openai":
        sample = sample.replace("<|message|>", " <|constrain|>json<|message|>")
    if (given := json.dumps(ARGUMENTS)) in sample:
        return sample.replace(given, json.dumps(arguments, ensure_ascii=False))
    member = re.search(
        r"<(?:arg_key>|parameter|｜DSML｜ ?parameter|\|open\|>argument).*Old Town\n?"
        r"(?:</[^>]*>|<\|close\|>argument<\|sep\|>)\n?",
        sample,
        re.DOTALL,
    )[0]
    members = "".join(_member(member, *each) for each in arguments.items())
    return sample.replace(member, members)
