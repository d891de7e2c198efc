"""A standard field's constraint is read as on stock, where that leaves valid texts.

The cases say what xgrammar 0.2.9 allows, unless a comment says otherwise.
"""

import json

import pytest

from languages import THINK, Language
from vllm.logits_specs import LogitsSpecError

INTEGER, OBJECT = {"type": "integer"}, {"type": "object"}
HAS_A = {"properties": {"a": INTEGER}}
HAS_B = {"properties": {"b": INTEGER}}
CODE = {"type": "string", "pattern": r"[A-Z]{2}|\$"}
A, B, Z = {"a": 1}, {"b": 1}, {"z": 1}


def strict(schema):
    text = json.dumps(schema)
    return Language("json_schema", text, is_standard=True, declared_keys_only=True)


def behind_a_reference(schema):
    return {"$ref": "#/$defs/d", "$defs": {"d": schema}}


# Each schema, with what it must allow and what it must not.
SCHEMAS = {
    "a pattern without anchors": (CODE, ["AB", "$"], ["xAB", "ABx"]),
    # xgrammar would allow only "A".
    "a pattern with one anchor": (CODE | {"pattern": "^A"}, ["A", "Ax"], ["xA"]),
    "a rival's pattern matches anywhere": (
        {"oneOf": [CODE, {"enum": ["xAB", "x"]}]},
        ["AB", "x"],
        ["xAB"],
    ),
    "properties": (OBJECT | HAS_A, [{}, A], [Z, A | Z]),
    "empty properties": (OBJECT | {"properties": {}}, [{}], [Z]),
    "any value": ({"required": ["a"]}, [A | Z, {"a": Z}, "s"], [Z]),
    "a bare object": (OBJECT | {"title": "t", "default": {}}, [Z, {"z": Z}], []),
    "a bare object or null": ({"type": ["object", "null"]}, [Z, None], []),
    "a bare object in a choice": ({"anyOf": [OBJECT, INTEGER]}, [Z, 1], []),
    "an object with another keyword": (OBJECT | {"maxProperties": 2}, [{}], [Z]),
    "an object behind a reference": (behind_a_reference(OBJECT), [{}], [Z]),
    "objects that differ in an unknown keyword": (
        {"properties": {"a": OBJECT, "b": OBJECT | {"id": "b"}}},
        [{"a": Z, "b": {}}],
        [{"b": Z}],
    ),
    "a key pattern": (OBJECT | {"patternProperties": {"^a$": {}}}, [A], [Z]),
    "key patterns, which go to outlines": (
        OBJECT | {"patternProperties": {"^a$": INTEGER, "^b$": INTEGER}},
        [A | Z],
        [{"a": None}],
    ),
    "additionalProperties": (HAS_A | {"additionalProperties": True}, [A | Z], ["s"]),
    "unevaluatedProperties": (HAS_A | {"unevaluatedProperties": INTEGER}, [A | Z], []),
    "propertyNames": (OBJECT | {"propertyNames": {"maxLength": 1}}, [Z], [{"zz": 1}]),
    "inside a dict": ({"additionalProperties": HAS_A}, [{"z": A}], [{"z": Z}, 1]),
    "inside a list": ({"items": HAS_A}, [[A]], [[Z], ["s"], "s"]),
    "a tuple": ({"prefixItems": [INTEGER]}, [[1]], [[1, 2], "s"]),
    "a tuple with a rest": ({"prefixItems": [INTEGER], "items": {}}, [[1, 2]], []),
    "an object before an array": (HAS_A | {"items": INTEGER}, [A], [[1]]),
    "listed values before a type": (HAS_A | {"enum": ["s", Z]}, ["s", Z], [A]),
    "a list of types": (HAS_A | {"type": ["object", "null"]}, [A, None], [Z]),
    "one allOf": ({"allOf": [HAS_A]}, [A], [Z, "s"]),
    "branches": ({"anyOf": [HAS_A, HAS_B]}, [A, B], [Z, "s"]),
    "a reference decides": (
        behind_a_reference(HAS_A) | {"additionalProperties": True},
        [A],
        [Z, "s"],
    ),
    "a reference to an anchor": (
        {"$ref": "#d", "$defs": {"d": HAS_A | {"$anchor": "d"}}},
        [A | Z, "s"],
        [{"a": None}],
    ),
    "a choice hides the keywords beside it": (
        {"properties": {"a": HAS_B}, "anyOf": [{"required": ["a"]}]},
        [{"a": Z} | Z, {"a": "s"}, "s"],
        [Z, {"a": {"b": None}}],
    ),
    # In the cases below, xgrammar lacks a declared key or allows invalid values.
    "keys beside a choice": (HAS_A | {"anyOf": [HAS_B]}, [A | B], [Z]),
    "a key that is only required": (HAS_A | {"required": ["b"]}, [A | B], [A, B | Z]),
    "a dependency": (HAS_A | {"dependencies": {"a": ["b"]}}, [A | B], [A, Z]),
    "too few declared keys": (
        {"type": ["object", "null"], "minProperties": 2} | HAS_A,
        [A | Z],
        [A],
    ),
    "a negation that needs a key": (
        HAS_A | {"not": HAS_A | {"additionalProperties": False}},
        [Z],
        [A],
    ),
    "a type that contradicts the inferred one": (
        {"properties": {"z": {"type": "string", "anyOf": [HAS_A]}}},
        [{"z": "s"}],
        [{"z": A}],
    ),
    "a negation infers no type": (
        {"type": ["string", "object"], "not": HAS_A},
        [{"a": None}],
        ["s", A, Z],
    ),
    "a rival branch infers no type": (
        {"oneOf": [HAS_A, {"type": ["string", "object"], "required": ["b"]}]},
        [A],
        ["s", B],
    ),
    "a condition infers no type, though its target does elsewhere": (
        {
            "$defs": {"d": HAS_A},
            "properties": {
                "a": {"$ref": "#/$defs/d"},
                "b": {"if": {"$ref": "#/$defs/d"}, "then": {"const": "s"}},
            },
        },
        [{"a": A, "b": "s"}],
        [{"a": "s"}, {"b": "t"}],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), SCHEMAS.values(), ids=SCHEMAS)
def test_keys_and_kinds(schema, good, bad):
    found = strict(schema)
    assert [value for value in good + bad if json.dumps(value) in found] == good


def test_nothing_is_inferred_where_stock_uses_guidance():
    found = Language("json_schema", json.dumps(HAS_A), is_standard=True)
    assert json.dumps(A | Z) in found and '"s"' in found


def test_x_guidance_has_flexible_whitespace_unless_it_says_otherwise():
    for options, is_free in (({}, True), ({"whitespace_flexible": False}, False)):
        found = strict(HAS_A | {"x-guidance": options})
        assert '{"a":1}' in found and ('{ "a" :\n1 }' in found) == is_free


# Each has a text that only a standard field allows, and one that only a spec does.
@pytest.mark.parametrize(
    ("kind", "text", "standard", "spec"),
    [
        ("regex", r"\w+", None, "é"),
        ("regex", r"[^\W\d]", None, "é"),
        ("regex", "a.*b", "a\nb", None),
        ("regex", r"\s", None, "\x1c"),
        ("grammar", r"start: /\w+/", None, "é"),
        ("grammar", "start: /<|<=/", "<=", None),
        ("grammar", r"start: /\d+|\d+\.\d+/", "1.5", None),
        ("grammar", "start: /a+?/", "aa", None),
        ("grammar", r"start: /\x2e|1\u002a/", "1*", "a"),
        ("grammar", r'start: "\/\b"', "/\b", r"\/\b"),
        ("grammar", f"start: %json {json.dumps(HAS_A)}", None, json.dumps(Z)),
    ],
)
def test_differences_from_a_spec(kind, text, standard, spec):
    if standard:
        assert standard in Language(kind, text, is_standard=True)
    if spec:
        assert spec not in Language(kind, text, is_standard=True)
    as_spec = Language(kind, text)
    assert (not spec or spec in as_spec) and (not standard or standard not in as_spec)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("regex", r"[\w\W]"),
        ("regex", r"(?i)\w"),
        ("regex", r"\w|\p{N}"),
        ("grammar", r"start: /\w/ | /\p{N}/"),
        ("grammar", r'root ::= "\xe9" | "\\x4e00" | "a"."b"'),
    ],
)
def test_letters_of_all_scripts_remain_where_stock_has_them(kind, text):
    assert "é" in Language(kind, text, is_standard=True)


def test_an_ignored_comment_ends_at_its_first_delimiter():
    grammar = 'start: "a" "b"\n%import common.C_COMMENT\n%ignore C_COMMENT'
    found = Language("grammar", grammar, is_standard=True)
    assert "a/* */b" in found and "a/* */c*/b" not in found


@pytest.mark.parametrize(
    ("kind", "text", "cause"),
    [
        ("json_schema", '{"x-guidance": {"lenient": true}}', "llguidance's own"),
        ("grammar", "start: x\nx[lazy]: /.*b/", "llguidance's own"),
        ("grammar", 'start: "<think>a"', "text or a token"),
        ("grammar", r"start: /\<think\>/", "text or a token"),
        ("grammar", r"root ::= [\x4e00-\x9fff]", "ambiguous"),
        ("grammar", 'root ::= a.b\na ::= "1" | "2"\na.b ::= "3"', "ambiguous"),
    ],
)
def test_what_stock_reads_otherwise_is_left_to_it(kind, text, cause):
    Language(kind, text)
    with pytest.raises(LogitsSpecError, match=cause):
        Language(kind, text, is_standard=True)


def test_a_token_may_be_named_outside_quotes():
    grammar = '// "<think>"\nstart: <think> "a"'
    assert [THINK, ord("a")] in Language("grammar", grammar, is_standard=True)
