"""How far a jump goes through the gaps of JSON in any layout. A token is a byte."""

import json
import math
import random
import re
from types import SimpleNamespace

import pytest

from vllm.constraints.compile.compiler import Compiler
from vllm.constraints.masks.forced import ForcedTokens
from vllm.constraints.masks.layout import Layout
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher
from vllm.grammars.constraint import Constraint
from vllm.vocab.token_table import TokenTable

EOS = 256
TABLE = TokenTable([*(bytes([byte]) for byte in range(256)), b""], [EOS], {})
TOKENIZER = SimpleNamespace(encode=lambda text, **_: list(text.encode()))
COMPILER = Compiler(TABLE)
FORCED = ForcedTokens(SimpleNamespace(table=TABLE, tokenizer=TOKENIZER))


def object_of(**fields):
    return {"type": "object", "properties": fields, "required": list(fields)}


def list_of(items, **counts):
    return {"type": "array", "items": items, **counts}


FLAG, TEXT, NUMBER = ({"type": kind} for kind in ("boolean", "string", "integer"))
NESTED = object_of(a=FLAG, b=object_of(c=FLAG), d=FLAG)
PAIR = object_of(a=FLAG, b=list_of(FLAG, minItems=2, maxItems=2))
ROWS = object_of(a=list_of(object_of(b=FLAG)))
OPTIONAL = object_of(a=FLAG, b=object_of(c=FLAG) | {"required": []})


def new_matcher(schema):
    text = json.dumps(schema)
    constraint = Constraint("llguidance", "json_schema", text, True, is_standard=True)
    return Matcher(COMPILER.compile(constraint), TABLE, MaskBudget(math.inf))


def jump(matcher):
    return bytes(FORCED.find([matcher], matcher.accepted[-1], None, 9999)).decode()


@pytest.mark.parametrize(
    ("schema", "shown", "jumped"),
    [
        (NESTED, '{"a":t', 'rue,"b":{"c":'),
        (NESTED, '{"a": t', 'rue, "b": {"c": '),
        (NESTED, '{ "a": t', 'rue, "b": { "c": '),
        (NESTED, '{ "a": true,"b": { "c": t', 'rue },"d": '),
        (NESTED, '{\n  "', 'a": '),
        (NESTED, '{\n  "a":t', 'rue,\n  "b":{\n    "c":'),
        (NESTED, '{\n\t"a": t', 'rue,\n\t"b": {\n\t\t"c": '),
        (NESTED, '{\n  "a": true,\n ', ' "b": {\n    "c": '),
        (NESTED, '{\n "a": true,\n "b": {\n  "c": t', 'rue\n },\n "d": '),
        (NESTED, '{\n "a": true,\n "b": {"c": t', 'rue},\n "d": '),
        (PAIR, '{"a": t', 'rue, "b": ['),
        (PAIR, '{\n "a": true,\n "b": [t', "rue, "),
        (PAIR, '{\n "a": true,\n "b": [true, t', "rue]\n}"),
        (PAIR, '{\n "a": true,\n "b": [\n  t', "rue,\n  "),
        (ROWS, '{\n "a": [\n  {', '\n   "b": '),
        (object_of(a=TEXT, b=FLAG), '{"a": "\\"{\\\\"', ', "b": '),
        # The model has a choice.
        (NESTED, "{", ""),
        (NESTED, "{\n  ", ""),
        (NESTED, '{"', 'a":'),
        (NESTED, '{\n "a": true,\n  ', ""),
        (PAIR, '{\n "a": t', 'rue,\n "b": ['),
        (ROWS, '{\n "a": [{', ""),
        (ROWS, '{\n "a": [\n  {"b": true},\n  {', ""),
        (ROWS, '{\n "a": [\n  {\n   "b": t', "rue\n  }"),
        (OPTIONAL, '{\n "a": t', 'rue,\n "b": {'),
        (object_of(a=NUMBER), '{\n "a": 1', ""),
        # The next level would be deeper than the grammar allows.
        (NESTED, "{\n" + " " * 99 + '"a": t', "rue,\n" + " " * 99 + '"b": {'),
    ],
)
def test_jumps(schema, shown, jumped):
    matcher = new_matcher(schema)
    assert all(map(matcher.try_accept, shown.encode()))
    assert jump(matcher) == jumped


def draw(rng, depth):
    """A schema, and an instance of it."""
    kind = rng.choice(["object", "array", "scalar"] if depth else ["object"])
    if kind == "scalar" or depth > 2:
        return rng.choice([(FLAG, True), (NUMBER, -12), (TEXT, 'a": {,\\')])
    if kind == "array":
        (schema, value), count = draw(rng, depth + 1), rng.randrange(3)
        counts = rng.choice([{}, {"minItems": count}, {"maxItems": count}])
        return list_of(schema, **counts), [value] * count
    fields = {key: draw(rng, depth + 1) for key in rng.sample("abcd", 3)}
    schema = object_of(**{key: each for key, (each, _) in fields.items()})
    del schema["required"][rng.randrange(6) :]
    schema["additionalProperties"] = rng.random() < 0.2
    return schema, {key: value for key, (_, value) in fields.items()}


def with_short_lists_inline(value):
    def inline(found):
        return json.dumps(json.loads(found[0]))

    return re.sub(r"\[[^\[\]{}]*\]", inline, json.dumps(value, indent=2))


@pytest.mark.parametrize(
    "write",
    [
        lambda value: json.dumps(value, separators=(",", ":")),
        json.dumps,
        lambda value: json.dumps(value, indent=2),
        lambda value: json.dumps(value, indent="\t"),
        with_short_lists_inline,
    ],
    ids=["compact", "one line", "indented", "tabs", "short lists inline"],
)
def test_a_model_that_keeps_its_layout_gets_its_own_text_and_masks(write):
    gained = 0
    for seed in range(8):
        schema, value = draw(random.Random(seed), 0)
        text, asked, plain = write(value), new_matcher(schema), new_matcher(schema)
        for count, byte in enumerate(text.encode(), 1):
            assert asked.try_accept(byte) and plain.try_accept(byte)
            assert text[count:].startswith(jumped := jump(asked)), text[:count]
            assert asked.next_token_bitmask() == plain.next_token_bitmask()
            gained += len(jumped) > len(plain.forced_bytes())
    assert gained > 50


def test_only_new_tokens_are_read(monkeypatch):
    matcher, pieces, read = new_matcher(object_of(a=TEXT)), [], Layout.read
    assert all(map(matcher.try_accept, b'{"a": "long')) and not jump(matcher)
    assert all(map(matcher.try_accept, b"er draft"))
    matcher.rollback(len(" draft"))
    monkeypatch.setattr(Layout, "read", lambda s, t: pieces.append(t) or read(s, t))
    assert not jump(matcher) and b"".join(pieces) == b"er"


def test_a_layout_that_was_taken_back_is_forgotten():
    matcher = new_matcher(NESTED)
    assert all(map(matcher.try_accept, b'{"a":t')) and " " not in jump(matcher)
    matcher.rollback(1)
    assert all(map(matcher.try_accept, b" t"))
    assert jump(matcher) == 'rue, "b": {"c": '


def test_a_long_text_is_jumped_in_parts():
    value = {"a": ["item"] * 300}
    matcher = new_matcher({"const": value})
    assert all(map(matcher.try_accept, b'{"a": '))
    assert 1000 < len(jumped := jump(matcher)) < 1100
    assert json.dumps(value).startswith('{"a": ' + jumped)
