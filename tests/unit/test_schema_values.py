"""The numbers, formats, nulls and whitespace of JSON Schema: right, and with an end."""

import json
import random
import re
import uuid
from fractions import Fraction

import pydantic
import pytest

from languages import Language
from vllm.grammars.schema.formats import FORMATS, LONG_PART
from vllm.logits_specs import LogitsSpec, LogitsSpecError

NUMBER, INTEGER, STRING = {"type": "number"}, {"type": "integer"}, {"type": "string"}
NULLABLE = STRING | {"nullable": True}
URI = STRING | {"format": "uri"}
PAIR = {"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2}


def language(schema):
    return Language("json_schema", json.dumps(schema))


def allowed(schema, values):
    found = language(schema)
    return [value for value in values if json.dumps(value) in found]


@pytest.mark.parametrize("liked", ["0", "10", "01", "9", ".01", "e01", "-.9", "30"])
@pytest.mark.parametrize(
    "schema",
    [
        NUMBER,
        INTEGER,
        NUMBER | {"minimum": 0, "maximum": 1},
        NUMBER | {"exclusiveMinimum": 0},
        NUMBER | {"minimum": 2.5, "maximum": 1.7e308},
        INTEGER | {"maximum": -5},
        INTEGER | {"multipleOf": 15, "minimum": 1},
        INTEGER | {"multipleOf": 500_000},
        NUMBER | {"multipleOf": 0.01},
        NUMBER | {"multipleOf": 0.3, "minimum": 0},
    ],
    ids=json.dumps,
)
def test_a_number_ends(schema, liked):
    number = Fraction(language(schema).preferring(liked, 200))
    assert schema.get("minimum", number) <= number <= schema.get("maximum", number)
    assert "multipleOf" not in schema or not number % Fraction(
        str(schema["multipleOf"])
    )


def test_long_numbers_and_far_bounds():
    assert allowed(INTEGER, [2**256, -(2**256)]) == [2**256, -(2**256)]
    floats = [0.1 + 0.2, 5e-324, -1.7976931348623157e308]
    assert allowed(NUMBER, floats) == floats
    assert allowed(INTEGER | {"minimum": 1e200}, [10**199, 10**210]) == [10**210]
    assert allowed(INTEGER | {"maximum": -1e200}, [-(10**210), -1]) == [-(10**210)]
    assert f"0.{15:0151}" in language(NUMBER | {"minimum": 1e-150, "maximum": 2e-150})
    assert not any(text in language(NUMBER) for text in ("1e309", "2e308", "99e307"))
    assert "1e+300" in language({"const": 1e300})
    far = INTEGER | {"minimum": 1e30, "multipleOf": 15}
    assert allowed(far, [10**30, 10**30 + 5]) == [10**30 + 5]


@pytest.mark.parametrize(
    "step", [1, 2, 15, 40, 1000, 1024, 25_000, 1e9, 0.001, 0.04, 0.125, 0.3, 2.5]
)
def test_multiples(step):
    rng, exact = random.Random(0), Fraction(str(step))
    for low, high in ((0, None), (3 * exact, 700 * exact)):
        bounds = {"minimum": float(low)} | ({"maximum": float(high)} if high else {})
        found = language(NUMBER | {"multipleOf": step} | bounds)
        for _ in range(200):
            number = (
                exact * rng.randrange(rng.choice([20, 4000])) / rng.choice([1, 2, 5])
            )
            text = f"{float(number):.4f}".rstrip("0").rstrip(".")
            is_valid = not number % exact and low <= number <= (high or number)
            assert (text in found) == is_valid, text


def test_negative_multiples_of_a_round_step_beside_other_numbers():
    schema = {"anyOf": [NUMBER | {"multipleOf": 0.5}, INTEGER]}
    assert allowed(schema, [-1.5, -2, -1.25, 10**30]) == [-1.5, -2, 10**30]


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_ends(name):
    found = language(STRING | {"format": name})
    for liked in ("0", "a", "/a", ".1", "{a", "[a"):
        text = json.loads(found.preferring(liked, 2 * LONG_PART + 400))
        assert re.fullmatch(FORMATS[name].pattern(is_wide=False), text)


@pytest.mark.parametrize(
    ("schema", "liked", "longest"),
    [
        (STRING | {"format": "time"}, ".0", 40),
        (STRING | {"format": "date-time", "pattern": "Z$"}, ".01", 50),
        (STRING | {"format": "time", "minLength": 25}, ".0", 40),
        (URI | {"minLength": 1, "maxLength": 2083}, '"a', 70),
        (URI | {"pattern": "^https://"}, "a", 600),
        (URI | {"not": {"pattern": "x.*y"}}, '"a', 70),
        (URI | {"minLength": 3000}, "a", LONG_PART + 3100),
    ],
)
def test_a_format_ends_beside_other_keywords(schema, liked, longest):
    text = json.loads(language(schema).preferring(liked, longest))
    assert len(text) >= schema.get("minLength", 0)
    assert re.search(schema.get("pattern", ""), text)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (URI, "https://example.com/" + "a/" * 1000 + "?q=" + "b" * 2000),
        (URI, "data:image/png;base64," + "iVBORw0K" * 8000),
        (URI | {"minLength": 4500}, "data:" + "a" * 68_000),
        (URI | {"maxLength": 70_000}, "data:" + "a" * 68_000),
        (URI | {"minLength": 100, "maxLength": 70_000}, "data:" + "a" * 68_000),
        (URI | {"pattern": "^a{100}:"}, "a" * 100 + ":b"),
        (URI | {"const": "data:" + "a" * 68_000}, "data:" + "a" * 68_000),
        (STRING | {"format": "time", "minLength": 50}, f"10:00:00.{1:050}Z"),
    ],
    ids=[
        "a long one",
        "an image",
        "minLength",
        "maxLength",
        "both lengths",
        "pattern",
        "const",
        "minLength of a time",
    ],
)
def test_the_bounds_of_a_format_leave_what_the_schema_asks_for(schema, value):
    assert allowed(schema, [value, " " + value]) == [value]


def test_a_long_format_beside_a_look_ahead():
    schema = STRING | {"format": "iri-reference", "pattern": r"^(?!.*\.\.).*$"}
    assert allowed(schema, ["/a.b", "/a..b"]) == ["/a.b"]


@pytest.mark.parametrize("liked", [" ", "\n", "\t", "\r", " \n", "\n "])
def test_free_whitespace_ends(liked):
    free = language(PAIR | {"x-guidance": {"whitespace_flexible": True}})
    embedded = Language("grammar", f"start: %json {json.dumps(PAIR)}")
    for found in (free, embedded):
        assert json.loads(found.preferring(liked, 620)) == [1, 1]


def test_free_whitespace_has_room_for_deep_indents():
    value = {"a": 1}
    for _ in range(15):
        value = {"a": [value, 2]}
    found = Language("grammar", 'start: %json {"type": "object"}')
    for indent in (4, "\t"):
        text = json.dumps(value, indent=indent)
        assert text in found and text.replace("\n", "\r\n\r\n") in found


@pytest.mark.parametrize("version", [1, 3, 4, 5, 6, 7, 8])
def test_pydantics_uuids(version):
    adapter = pydantic.TypeAdapter(getattr(pydantic, f"UUID{version}"))
    found, rng = language(adapter.json_schema()), random.Random(0)
    for _ in range(10):
        adapter.validate_json(found.draw(rng, "0123456789abcdefAF"))
    for _ in range(400):
        drawn = uuid.UUID(int=rng.getrandbits(128))
        assert (f'"{drawn}"' in found) == (drawn.version == version)
    assert '"12345"' not in found


def test_uuids_differ_by_version():
    ids = [str(uuid.UUID(int=7, version=version)) for version in range(1, 6)]
    either = STRING | {"oneOf": [{"format": "uuid2"}, {"format": "uuid4"}]}
    assert allowed(either, ids) == [ids[1], ids[3]]
    assert allowed({"format": "uuid5", "enum": ids}, ids) == [ids[4]]


def test_listed_values_of_many_branches_under_a_second_choice():
    names = {"anyOf": [{"const": f"n{n}"} for n in range(700)]}
    ends = {"anyOf": [{"pattern": "7$"}, {"pattern": "^n69"}]}
    values = ["n17", "n699", "n18", "n707"]
    assert allowed({"allOf": [names, ends]}, values) == values[:2]


DEFS = {"$defs": {"plain": STRING, "nullable": NULLABLE}}


@pytest.mark.parametrize(
    ("schema", "values"),
    [
        (NULLABLE, [None, "a"]),
        (STRING | {"nullable": False}, ["a"]),
        (STRING | {"nullable": "yes"}, ["a"]),
        (NULLABLE | {"$schema": "http://json-schema.org/draft-07/schema#"}, ["a"]),
        (NULLABLE | {"enum": ["a", None]}, [None, "a"]),
        (NULLABLE | {"enum": ["a"]}, ["a"]),
        ({"type": ["string", "integer"], "nullable": True}, [None, "a", 1]),
        ({"type": "object", "required": ["a"], "nullable": True}, [None]),
        ({"not": NULLABLE}, [1]),
        ({"oneOf": [NULLABLE, INTEGER]}, [None, "a", 1]),
        ({"oneOf": [NULLABLE, INTEGER | {"nullable": True}]}, ["a", 1]),
        (DEFS | {"$ref": "#/$defs/nullable"}, [None, "a"]),
        (DEFS | {"$ref": "#/$defs/plain", "nullable": True}, ["a"]),
        (NULLABLE | {"allOf": [STRING]}, ["a"]),
        (NULLABLE | {"allOf": [{"minLength": 2}]}, [None]),
    ],
    ids=json.dumps,
)
def test_nullable(schema, values):
    assert allowed(schema, [None, "a", 1]) == values


def test_nullable_holds_only_where_it_stands():
    schema = {"prefixItems": [STRING, NULLABLE, STRING]}
    rows = [["a", None, "a"], [None, "a", "a"], ["a", "a", None]]
    assert allowed(schema, rows) == rows[:1]


def test_a_schema_with_a_byte_order_mark(registry):
    def key(text):
        return registry.build(
            LogitsSpec("json_schema", {"schema": text})
        ).constraint.key

    text = json.dumps(INTEGER)
    assert key("\ufeff" + text) == key(text)
    assert "12" in Language("json_schema", "\ufeff" + text)
    with pytest.raises(LogitsSpecError, match="not JSON"):
        key("\ufeff{")
