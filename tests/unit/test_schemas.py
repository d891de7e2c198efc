"""JSON Schema, on the cases that drawing at random would not meet."""

import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
import uuid
from datetime import date, datetime
from fractions import Fraction
from typing import Annotated, Literal

import pydantic
import pytest

from languages import Language
from vllm.grammars.schema.formats import FORMATS
from vllm.logits_specs import LogitsSpec, LogitsSpecError

INTEGER = {"type": "integer"}
ONLY_INTEGERS = {"additionalProperties": INTEGER}
CLOSED = {"properties": {"a": INTEGER}, "additionalProperties": False}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}


def language(schema, **options):
    return Language("json_schema", json.dumps(schema), **options)


def drawn(found, count=30):
    rng = random.Random(0)
    texts = [found.draw(rng, "ab019-.:/@ntf", longest=900) for _ in range(count)]
    assert any(texts)
    return [text for text in texts if text]


# Each schema, with what it must allow and what it must not.
CASES = {
    "oneOf that overlaps": (
        {"oneOf": [INTEGER, {"type": "number", "minimum": 2}]},
        [1, -4, 2.5],
        [2, 3, 1.5],
    ),
    "oneOf of formats": (
        {"type": "string", "oneOf": [{"format": "ipv4"}, {"format": "email"}]},
        ["10.0.0.1", "a@b.c"],
        ["a"],
    ),
    "many constants": ({"oneOf": [{"const": n} for n in range(3000)]}, [2999], [3000]),
    "a pattern on a named key": (
        {
            "properties": {"n": {}},
            "patternProperties": {"^n$": INTEGER},
            "additionalProperties": False,
        },
        [{"n": 1}, {}],
        [{"n": "a"}, {"n": 1, "m": 1}],
    ),
    "an unknown format": ({"type": "string", "format": "path"}, ["", "a b"], [1]),
    "a set": (
        {
            "items": {"enum": ["a", 1, 1.0, {"k": 1}]},
            "uniqueItems": True,
            "minItems": 2,
        },
        [[1, "a"], ["a", {"k": 1}, 1]],
        [["a"], ["a", "a"], [1, 1.0], [{"k": 1}, {"k": 1}]],
    ),
    "a large set": (
        {"items": {**INTEGER, "minimum": 0, "maximum": 99}, "uniqueItems": True},
        [[], [3, 70, 99], [99, 3, 70]],
        [[3, 3], [100]],
    ),
    "unevaluated keys": (
        {"allOf": [{"properties": {"a": {}}}], "unevaluatedProperties": False},
        [{"a": 1}],
        [{"a": 1, "b": 1}],
    ),
    "a lone if evaluates keys where it holds": (
        {"if": {"properties": {"a": INTEGER}}, "unevaluatedProperties": False},
        [{}, {"a": 1}],
        [{"a": None}, {"b": 1}],
    ),
    "a dynamic reference follows the way that led to it": (
        {
            "$id": "https://example.com/lists",
            "properties": {name: {"$ref": name} for name in ("integer", "null", "any")},
            "$defs": {
                "any": {
                    "$id": "any",
                    "items": {"$dynamicRef": "#item"},
                    "$defs": {"item": {"$dynamicAnchor": "item"}},
                },
                **{
                    name: {
                        "$id": name,
                        "$ref": "any",
                        "$defs": {"item": {"$dynamicAnchor": "item", "type": name}},
                    }
                    for name in ("integer", "null")
                },
            },
        },
        [{"integer": [1], "null": [None], "any": [1, None]}],
        [{"integer": [None]}, {"null": [1]}],
    ),
    "dependencies evaluates no key": (
        {"properties": {"a": {}, "c": {}}, "unevaluatedProperties": False}
        | {"dependencies": {"a": {"properties": {"b": {}}}}}
        | {"dependentSchemas": {"c": {"properties": {"d": {}}}}},
        [{"a": 1}, {"c": 1, "d": 1}],
        [{"a": 1, "b": 1}],
    ),
    "no value fails dependencies in 2020": (
        {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        | {"not": {"required": ["a"], "dependencies": {"a": ["b"]}}},
        [{"b": 1}],
        [{"a": 1}],
    ),
    "prefixItems evaluates no item in 2019": (
        {"$schema": "https://json-schema.org/draft/2019-09/schema"}
        | {"prefixItems": [INTEGER], "unevaluatedItems": False},
        [[]],
        [[1]],
    ),
    "a huge integer": ({"enum": [2**60 + 1]}, [2**60 + 1], [2**60]),
    "multiples": (
        {"type": "number", "multipleOf": 0.5, "minimum": -2, "exclusiveMaximum": 3},
        [-2, -1.5, 0, 2.5],
        [-2.5, 0.25, 3],
    ),
    "multiples within a huge bound": (
        {**INTEGER, "multipleOf": 10, "minimum": 0, "maximum": 2**63 - 1},
        [0, 10**15],
        [10**20, 5],
    ),
    "a tuple of 2019": (
        {"$schema": "https://json-schema.org/draft/2019-09/schema", "$id": 5}
        | {"items": [INTEGER], "unevaluatedItems": False},
        [[1]],
        [[1, 2]],
    ),
    "many branches under one condition": (
        {"allOf": [{"anyOf": [{"const": n} for n in range(600)]}, {"minimum": 1}]},
        [599],
        [0],
    ),
    "draft 4": (
        DRAFT_4
        | {
            "items": [{"minimum": 1, "exclusiveMinimum": True}],
            "additionalItems": False,
            "dependencies": {"b": ["a"]},
        },
        [[2], {"a": 1, "b": 1}],
        [[1], [2, 2], {"b": 1}],
    ),
    "draft 4 ignores what stands beside a reference": (
        DRAFT_4
        | {
            "not": {"$ref": "#/definitions/n", "minimum": 5},
            "definitions": {"n": INTEGER},
        },
        ["a"],
        [1, 7],
    ),
    "draft 3": (
        {
            "properties": {"a": {"type": "any", "required": True}},
            "extends": {"divisibleBy": 2},
        },
        [{"a": 1}, 4],
        [{}, 3],
    ),
    "ids and anchors": (
        {
            "$id": "urn:a",
            "items": {"$ref": "urn:b#leaf"},
            "$defs": {
                "b": {"$id": "urn:b", "$defs": {"c": {"$anchor": "leaf", **INTEGER}}}
            },
        },
        [[1]],
        [["a"]],
    ),
    "JavaScript's patterns": (
        {"pattern": r"^(?<word>\p{Lu}\w+)$"},
        ["Éa_1"],
        ["éa", "Aé", "Aa\n"],
    ),
    "a branch that can never end": (
        {"anyOf": [INTEGER, {"$ref": "#/$defs/a"}]}
        | {
            "$defs": {
                "a": {"type": "array", "minItems": 1, "items": {"$ref": "#/$defs/a"}}
            }
        },
        [1],
        [[], [[]]],
    ),
    "a constant object that is negated at every depth": (
        {"not": {"const": {"b": 1.5}}, "additionalProperties": {"$ref": "#"}},
        [{"b": 2}, {"b": {"b": {}}}],
        [{"b": 1.5}, {"b": {"b": {"b": 1.5}}}],
    ),
    "a constant array that is negated at every depth": (
        {"not": {"const": [1]}, "items": {"$ref": "#"}},
        [[2], [[[1, 1]]]],
        [[1], [[[1]]]],
    ),
    # In these, an object fails a subschema by a key that no keyword names.
    "the failing key counts": (
        {"minProperties": 2, "not": {"const": {}}},
        [{"a": 1, "b": 2}, {"a": 1, "b": 2, "ax": 3}],
        [{}, {"a": 1}],
    ),
    "the failing key counts under oneOf": (
        {"items": {"oneOf": [{"enum": [{}]}, {"minProperties": 2}]}},
        [[{}, {"cd": -0.25, "b": 2}]],
        [[{"b": 2}]],
    ),
    "the failing key counts beside named ones": (
        {"required": ["n"], "minProperties": 3, "maxProperties": 3}
        | {"not": {"additionalProperties": INTEGER}},
        [{"n": 1, "a": 1, "b": None}],
        [{"n": 1, "b": None}, {"n": 1, "a": 1, "b": 1}],
    ),
    "the failing key counts under else": (
        {"if": {"patternProperties": {"^a": INTEGER}}, "then": False}
        | {"not": {"maxProperties": 1}, "maxProperties": 2},
        [{"b": 1, "a": None}],
        [{"a": None}, {"b": None, "a": 1}],
    ),
    "the failing key counts among listed ones": (
        {"propertyNames": {"enum": ["a", "ab", "abc"]}, "minProperties": 2}
        | {"not": {"propertyNames": {"maxLength": 2}}},
        [{"a": 1, "abc": 1}],
        [{"abc": 1}, {"a": 1, "ab": 1}],
    ),
    "one key fails by its name, another by its value": (
        {"not": {"anyOf": [{"propertyNames": {"maxLength": 1}}, ONLY_INTEGERS]}},
        [{"cd": 1, "b": None}, {"cd": None}],
        [{"cd": 1}, {"b": None}],
    ),
    "two keys fail two patterns": (
        {"not": {"anyOf": [{"patternProperties": {p: INTEGER}} for p in ("^a", "^b")]}}
        | {"maxProperties": 2},
        [{"b": None, "a": None}],
        [{"a": None}, {"b": 1, "a": None}],
    ),
    "a key that another subschema names does not fail that one": (
        {
            "allOf": [
                {"not": {"properties": {"cd": {}}, "additionalProperties": False}},
                {"not": ONLY_INTEGERS},
            ]
        },
        [{"a": None}, {"a": 1, "cd": None}],
        [{"cd": None}, {"a": 1}],
    ),
    "thousands of optional keys": (
        {"properties": {f"k{n}": INTEGER for n in range(2500)}},
        [{"k1": 1, "k2499": 2, "other": None}, {"other": 1, "k2499": 2, "k1": 1}],
        [{"k7": "a"}],
    ),
}


@pytest.mark.parametrize(("schema", "valid", "invalid"), CASES.values(), ids=CASES)
def test_cases(schema, valid, invalid):
    found = language(schema)
    allowed = [v for v in valid + invalid if json.dumps(v, ensure_ascii=False) in found]
    assert allowed == valid
    assert drawn(found, 5)


def test_no_second_spelling_or_repeated_key_gets_round_a_keyword():
    found = language({"properties": {"a": INTEGER}, "minProperties": 2})
    assert '{"a": 1, "b": "x"}' in found and '{"b": 1, "c": 1}' in found
    for text in ['{"a": 1, "a": "x"}', r'{"a": 1, "\u0061": "x"}', '{"b": 1, "b": 2}']:
        assert text not in found
    assert "1.00000000000000000001" not in language({"exclusiveMinimum": 1})


def test_an_optional_key_comes_at_any_point_and_once():
    schema = {"properties": {"limit": INTEGER, "path": {}, "mode": {}}}
    schema |= {"required": ["path", "mode"]}
    in_a_grammar = Language("grammar", f"start: %json {json.dumps(schema)}")
    for found in (language(schema), in_a_grammar):
        assert '{"path": 1, "limit": 2, "mode": 3}' in found
        assert '{"path": 1, "mode": 3, "other": 4, "limit": 2}' in found
        assert '{"limit": 2, "path": 1, "mode": 3, "limit": 2}' not in found
        assert '{"mode": 3, "path": 1}' not in found
        assert '{"path": 1, "limit": 2}' not in found


@pytest.mark.parametrize("limits", [{}, {"minProperties": 2}], ids=str)
def test_many_dependencies_between_optional_keys(limits):
    keys = [f"k{n}" for n in range(48)]
    needs = {key: [other] for key, other in zip(keys[::2], keys[1::2], strict=True)}
    found = language(
        {"properties": dict.fromkeys(keys, INTEGER), "dependentRequired": needs}
        | limits
    )
    assert json.dumps(dict.fromkeys(keys[::-1], 1)) in found
    assert json.dumps(dict.fromkeys(keys[:-1], 1)) not in found


@pytest.mark.parametrize("count", [61, 62, 63, 64, 65])
@pytest.mark.parametrize("required", [[], ["k3", "k4", "k5"]])
def test_about_as_many_optional_keys_as_a_parameter_has_bits(count, required):
    keys = [f"k{n}" for n in range(count + len(required))]
    found = language(
        {"properties": dict.fromkeys(keys, INTEGER), "additionalProperties": False}
        | {"required": required, "dependentRequired": {keys[-1]: [keys[-2]]}}
    )
    backwards = [key for key in keys[::-1] if key not in required]
    text = json.dumps(dict.fromkeys(backwards + required, 1))
    assert text in found
    assert not any(f'{text[:-1]}, "{key}": 1}}' in found for key in keys)
    assert json.dumps(dict.fromkeys([keys[-1], *required], 1)) not in found


def test_a_repeated_key_neither_counts_twice_nor_hides_a_failing_value():
    assert '{"a": 1, "a": 2}' not in language(CASES["the failing key counts"][0])
    only_nulls = {"additionalProperties": {"type": "null"}}
    found = language(
        {"additionalProperties": {"type": ["integer", "null"]}}
        | {"not": {"anyOf": [only_nulls, ONLY_INTEGERS]}}
    )
    assert '{"a": null, "b": 1}' in found
    assert '{"a": null, "a": 1}' not in found and '{"a": 1, "a": null}' not in found


def test_keys_are_counted_right_where_another_case_may_need_a_repeat():
    by_a_key = {"required": ["n"], "not": {"patternProperties": {"^a$": INTEGER}}}
    found = language({"anyOf": [by_a_key, {"minProperties": 2}]})
    assert '{"b": 1, "c": 2}' in found and '{"b": 1, "b": 2}' not in found


def test_bounds():
    rng = random.Random(0)
    numbers = [0, 1, 7, 10, 99, 100, 1200, 1299, 0.001, 0.5, 0.95, 1.05, 12.5, 99.99]
    numbers += [-number for number in numbers[1:]]
    for _ in range(40):
        low, high = sorted(rng.sample(numbers, 2))
        found = language({"exclusiveMinimum": low, "maximum": high, "type": "number"})
        assert [n for n in numbers if str(n) in found] == [
            n for n in numbers if low < n <= high
        ]
        assert all(
            Fraction(str(low)) < Fraction(t) <= Fraction(str(high))
            for t in drawn(found, 4)
        )


CHECKERS = {
    "date": date.fromisoformat,
    "date-time": lambda text: datetime.fromisoformat(text.upper()),
    "ipv4": ipaddress.IPv4Address,
    "ipv6": ipaddress.IPv6Address,
    "uuid": uuid.UUID,
    "regex": re.compile,
}


@pytest.mark.parametrize("name", FORMATS)
def test_formats(name):
    for text in drawn(language({"type": "string", "format": name})):
        CHECKERS.get(name, str)(json.loads(text))
        assert re.fullmatch(FORMATS[name].pattern(is_wide=True), json.loads(text))


def test_leap_years():
    found = language({"format": "date"})
    years = [y for y in (1900, 2000, 2023, 2024) if f'"{y}-02-29"' in found]
    assert years == [2000, 2024]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (
            {"properties": {"a b": {"items": CLOSED, "uniqueItems": True}}},
            r'\$.properties\["a b"\].uniqueItems: .*cannot always grow',
        ),
        (
            {"items": {"type": "string", "pattern": "^[ab]$"}}
            | {"uniqueItems": True, "minItems": 3},
            r"\$.uniqueItems: .*fewer values than minItems",
        ),
        ({"uniqueItems": True, "contains": INTEGER}, r"\$.uniqueItems: .*contains"),
        (
            {"uniqueItems": True, "items": {"multipleOf": 0.07}},
            r"\$.uniqueItems: .*fraction",
        ),
        (
            {"anyOf": [{"uniqueItems": True}, {"const": [1, 1]}]},
            r"\$.anyOf\[0\].uniqueItems: another case",
        ),
        (
            {"uniqueItems": True, "x-guidance": {"item_separator": ";"}},
            r"\$.uniqueItems: .*Give them an enum",
        ),
        ({"items": {"pattern": r"(a)\1"}}, r"\$.items.pattern: .*back-reference"),
        ({"anyOf": [{"$ref": "other.json"}]}, r"\$.anyOf\[0\].\$ref: .*under \$defs"),
        ({"not": {"multipleOf": 2}}, r"\$.not.multipleOf: .*Use anyOf"),
        ({"required": "a"}, r"\$.required: it must be a list of strings"),
        (
            {"allOf": [{"$ref": "#"}], "minimum": 1},
            r"\$: its references go in a circle",
        ),
        (
            {"type": "object", "required": ["a"]}
            | {"properties": {"a": {**INTEGER, "minimum": 2, "maximum": 1}}},
            r"\$.properties.a: no value",
        ),
    ],
)
def test_a_refusal_has_the_path(schema, message):
    with pytest.raises(LogitsSpecError, match=message):
        language(schema)


def test_declared_keys_only():
    parts = [{"properties": {"a": {"type": "object"}}}, {"properties": {"b": {}}}]
    closed = language({"allOf": parts, "required": ["c"]}, declared_keys_only=True)
    assert '{"a": {"any": 1}, "b": 1, "c": 1}' in closed
    assert '{"c": 1, "d": 1}' not in closed
    extras = {"properties": {"a": {}}, "additionalProperties": INTEGER}
    assert '{"d": 1}' in language(extras, declared_keys_only=True)


def test_whitespace():
    schema, text = {"items": INTEGER}, "[\n1\n,\n2\n]"
    exact = language(schema, whitespace_pattern=r"\s")
    assert text in exact and "[1,2]" not in exact and "[\f1 ]" not in exact
    assert "[1,2]" in language(schema, whitespace_pattern="")
    free = language(schema | {"x-guidance": {"whitespace_flexible": True}})
    assert "[ 1\n, \t2]" in free and text not in language(schema)
    with pytest.raises(LogitsSpecError, match="must match spaces"):
        language(schema, whitespace_pattern="x")


def test_llguidances_own_options_still_reach_it():
    schema = {"oneOf": [INTEGER, {"minimum": 2}], "x-guidance": {"coerce_one_of": True}}
    assert "3" in language(schema)


class Colour(enum.Enum):
    RED, BLUE = "red", "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    colours: set[Colour]


class Dog(pydantic.BaseModel, extra="allow"):
    kind: Literal["dog"]


class Home(pydantic.BaseModel):
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    counts: dict[Colour, int]
    price: Annotated[decimal.Decimal, pydantic.Field(ge=0)] | None = None
    path: pathlib.Path = pathlib.Path()
    secret: pydantic.SecretStr | bytes = b""


def test_a_pydantic_model(registry):
    constraint = registry.build(LogitsSpec("json_schema", {"schema": Home})).constraint
    found = Language(
        "json_schema", constraint.text, declared_keys_only=constraint.declared_keys_only
    )
    cat = {"kind": "cat", "colours": ["blue", "red"]}
    home = {"pet": cat, "counts": {"blue": 1, "red": 2}, "price": "1.50", "path": "/a"}
    assert json.dumps(home) in found
    assert json.dumps(home | {"pet": {"kind": "dog", "name": "Rex"}}) in found
    for wrong in (
        {"pet": cat | {"name": "Tom"}},
        {"more": 1},
        {"counts": {"green": 1}},
    ):
        assert json.dumps(home | wrong) not in found
    own = LogitsSpec("json_schema", {"schema": Home, "declared_keys_only": False})
    assert not registry.build(own).constraint.declared_keys_only
