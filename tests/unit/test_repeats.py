"""No key comes twice, nor a unique item, with tokens that span several elements."""

import itertools
import json
import math
import random
from types import SimpleNamespace

import jsonschema
import pytest

from vllm.constraints.compile.compiler import Compiler
from vllm.constraints.errors import LogitsSpecError
from vllm.constraints.masks import mask_budget
from vllm.constraints.masks.forced import ForcedTokens
from vllm.constraints.masks.mask_budget import MaskBudget
from vllm.constraints.masks.matcher import Matcher
from vllm.constraints.masks.moving_matcher import MovingMatcher
from vllm.grammars.constraint import Constraint
from vllm.vocab.token_table import TokenTable

EOS = 256
BYTES = [*(bytes([byte]) for byte in range(256)), b""]
NULL = {"type": "null"}
STRING = {"type": "string"}


def strings(pattern):
    return {"type": "string", "pattern": f"^(?:{pattern})$"}


def set_of(items, **limits):
    return {"type": "array", "items": items, "uniqueItems": True} | limits


def dict_of(pattern, value=NULL, **limits):
    keys = {"patternProperties": {f"^(?:{pattern})$": value}}
    return {"type": "object", **keys, "additionalProperties": False} | limits


def compile_for(texts, schema, whitespace=None):
    """The grammar, and a function that makes a matcher for it."""
    table = TokenTable(texts, [EOS], {})
    constraint = Constraint(
        "llguidance", "json_schema", json.dumps(schema), False, whitespace
    )
    grammar = Compiler(table).compile(constraint)
    return grammar, lambda: Matcher(grammar, table, MaskBudget(math.inf))


def allowed_ids(bits):
    number = int.from_bytes(bits, "little")
    return [i for i in range(number.bit_length()) if number >> i & 1]


def texts_of_the_rules(schema, whitespace):
    """All texts that the grammar alone allows, with their repeats."""
    found = []
    waiting = [(compile_for(BYTES, schema, whitespace)[0].lexer.start.deep_copy(), b"")]
    while waiting:
        matcher, text = waiting.pop()
        assert len(text) < 200 and len(found) < 10_000
        for byte in allowed_ids(matcher.compute_bitmask()):
            if byte == EOS:
                found.append(text)
            else:
                (then := matcher.deep_copy()).consume_token(byte)
                waiting.append((then, text + BYTES[byte]))
    return found


def is_valid(schema, text):
    objects = []
    value = json.loads(text, object_pairs_hook=lambda m: objects.append(m) or dict(m))
    has_repeat = any(len(dict(members)) < len(members) for members in objects)
    return not has_repeat and jsonschema.Draft202012Validator(schema).is_valid(value)


def with_pieces_of(rng, texts):
    """A vocabulary of the bytes, and pieces that are cut anywhere, some twice."""
    pieces = []
    for text in rng.choices(texts, k=400):
        start = rng.randrange(len(text))
        pieces.append(text[start : start + rng.choice([1, 2, 2, 3, 4, 6, 12])])
    return BYTES + pieces


FINITE = {
    "used up": set_of(strings("a|ab|abb"), maxItems=4),
    "all are demanded": set_of(strings("a|b|bb"), minItems=3, maxItems=4),
    "escapes": set_of(strings(r'|"|\\|\n|é|è'), maxItems=3),
    "punctuation": set_of(strings(r',|\]|","'), maxItems=4),
    "multiples": set_of(
        {"type": "integer", "minimum": 0, "maximum": 100, "multipleOf": 50},
        prefixItems=[{"enum": [0, 100]}],
        maxItems=4,
    ),
    "a range": set_of(
        {"type": "integer", "minimum": -1, "maximum": 11, "not": {"const": 10}},
        prefixItems=[{"type": "integer", "minimum": 0, "maximum": 1}],
        maxItems=3,
    ),
    "spellings of a number": set_of(
        {"anyOf": [{"enum": [1.0, 10, 1.5, -0.0, 0.05]}, strings("1|1[.]0")]},
        maxItems=3,
    ),
    "literals": set_of({"type": ["boolean", "null"]}, prefixItems=[NULL], maxItems=4),
    "sets side by side": {
        "type": "array",
        "items": set_of(strings("a|ab"), maxItems=3),
        "maxItems": 2,
    },
    "keys": dict_of("a|ab|b", maxProperties=4),
    "one key": dict_of("[a]", maxProperties=3),
    "counted keys": dict_of("a|ab|b", minProperties=2, maxProperties=4),
    "named keys": dict_of(
        "[a-c]", properties={"b": {}, "n": NULL}, required=["n"], maxProperties=4
    ),
    "nested keys": dict_of("[ab]", dict_of("[ab]", maxProperties=2), maxProperties=2),
    "a set in a dict": dict_of(
        "[ab]", set_of(strings("[ab]"), maxItems=2), maxProperties=2
    ),
    "a choice": {
        "anyOf": [set_of(strings(each), maxItems=3) for each in ("a|ab", "ab|b|bb")]
    },
}


@pytest.mark.parametrize("whitespace", [None, ""])
@pytest.mark.parametrize("schema", FINITE.values(), ids=FINITE)
def test_a_mask_has_just_the_tokens_that_lead_to_a_valid_text(schema, whitespace):
    rng, every = random.Random(0), texts_of_the_rules(schema, whitespace)
    valid = {text for text in every if is_valid(schema, text)}
    assert 0 < len(valid) < len(every)
    beginnings = {text[:size] for text in valid for size in range(len(text) + 1)}
    texts = with_pieces_of(rng, every)
    matcher, ids = compile_for(texts, schema, whitespace)[1](), []
    for _ in range(150):
        output = b"".join(texts[i] for i in ids)
        right = [
            i for i, text in enumerate(texts) if text and output + text in beginnings
        ]
        allowed = allowed_ids(matcher.next_token_bitmask())
        assert allowed == ([EOS] if output in valid else right), output
        drafts = rng.sample(range(EOS + 1, len(texts)), 30)
        assert not any(matcher.try_accept(i) for i in drafts if i not in right), output
        if not right or rng.random() < 0.05:
            matcher.rollback(count := rng.randint(0, len(ids)))
            del ids[len(ids) - count :]
        else:
            ids.append(rng.choice(right))
            assert matcher.try_accept(ids[-1])


def accepted_part(matcher, texts, rng, text):
    """How much of the text can be generated, in random tokens."""
    done = 0
    while done < len(text):
        bits = allowed_ids(matcher.next_token_bitmask())
        fitting = [i for i, t in enumerate(texts) if t and text.startswith(t, done)]
        assert [i for i in fitting if i in bits] == [
            i for i in fitting if matcher.try_accept(i) and not matcher.rollback(1)
        ]
        if not (fitting := [i for i in fitting if i in bits]):
            break
        assert matcher.try_accept(token_id := rng.choice(fitting))
        done += len(texts[token_id])
    return text[:done]


LARGE = {
    "properties": {f"k{n}": NULL for n in [*range(1, 66), 98, 99]},
    "required": ["k50"],
}
CLOSED = {"additionalProperties": False}
# Each text can be generated up to its bar, and no further.
CUT = [
    ({}, '{"a": 1, "b": {"a": 2, "": 3}, "": [{"b": 4}], "ab": 5, "b|": 6}'),
    ({}, r'{"\"": "\"", "\\": "\\", "\\\"": ",", "\"|": 1}'),
    ({}, '{"": "", "|": ""}'),
    ({"properties": {"n": NULL}}, '{"a": 1, "n": null, "a|": 2}'),
    (LARGE, '{"k99": null, "k2": null, "k50": null, "k98": null, "k99|": null}'),
    (LARGE | CLOSED, '{"k99": null, "k9|9": null}'),
    (LARGE | CLOSED, '{"k1": null, "k10": null, "k50": null, "k1|": null}'),
    (LARGE | CLOSED, json.dumps(dict.fromkeys(LARGE["properties"]))[:-1] + "|, "),
    (set_of({"enum": [*LARGE["properties"]]}), '["k9", "k1", "k19", "k1|9"]'),
    ({"minProperties": 2}, '{"option1": 1, "option2": 2, "option1|": 3}'),
    (set_of(STRING), '["", ",", "a", "ab", "é", "a|"]'),
    (set_of(STRING), r'["a", "\u00|61"]'),
    (set_of({"type": "number"}), "[1, 10, 1.5, 1.0|]"),
    (set_of({"type": "number"}), "[0.50, 0, -0.0|, 2]"),
    (set_of({"type": "number"}), "[10, 1|e1]"),
    (set_of({"type": "number"}), "[1, 1.0000000000000|0]"),
    (set_of({"type": "integer"}), "[0, 7, |0]"),
    (set_of({"type": "integer", "minimum": -1, "maximum": 99}), "[-1, -0, |0]"),
    (set_of({"type": "integer", "minimum": 0, "maximum": 99}), "[70, 7, 3, 7|0]"),
    (set_of({"format": "date", **STRING}), '["2024-02-29", "2024-02-2|9"]'),
    (set_of({}), '[1, "1", [1], true, {"a": 1, "b": [0]}, {"b": [-0.0], "a": 1e0|}]'),
    (set_of({}), "[[], {}, [[]], [{}], [[]|]]"),
    (
        {"items": STRING, "properties": {"s": set_of(STRING)}},
        '{"t": [1, 1], "s": ["a", "a|"]}',
    ),
]


@pytest.mark.parametrize(("schema", "marked"), CUT, ids=[text[:40] for _, text in CUT])
def test_a_text_is_cut_at_its_first_repeat(schema, marked):
    rng, text = random.Random(0), marked.replace("|", "").encode()
    texts = with_pieces_of(rng, [text])
    _, new_matcher = compile_for(texts, schema)
    for _ in range(3):  # Like the sequences of one request, they share the grammar.
        done = accepted_part(new_matcher(), texts, rng, text)
        assert done.decode() == marked.partition("|")[0]


@pytest.mark.parametrize("whitespace", [r"\s*", r" *\n", r"[ \t]{40}", r"( \t)*\n"])
def test_no_comma_comes_after_the_last_value_whatever_the_whitespace(whitespace):
    gap = {r"\s*": " ", r"[ \t]{40}": " " * 40}.get(whitespace, "\n")
    text = gap.join(["[", '"a"', ",", '"b"', ""]).encode()
    rng = random.Random(0)
    texts = with_pieces_of(rng, [text, b'  \t\n "a"'])
    matcher = compile_for(texts, set_of(strings("[ab]")), whitespace)[1]()
    assert accepted_part(matcher, texts, rng, text + b",") == text
    assert matcher.try_accept(ord("]"))


def test_a_long_set_is_used_up_and_taken_back():
    numbers = list(range(400))
    random.Random(0).shuffle(numbers)
    schema = set_of({"type": "integer", "minimum": 0, "maximum": 399})
    matcher, text = compile_for(BYTES, schema)[1](), json.dumps(numbers).encode()
    assert all(map(matcher.try_accept, text[:-1]))
    assert allowed_ids(matcher.next_token_bitmask()) == [ord("]")]
    matcher.rollback(len(text[:-1]) - len(f"[{numbers[0]}, "))
    assert not all(map(matcher.try_accept, f"{numbers[0]},".encode()))


def count_masks(monkeypatch, grammar):
    """A list that grows with each mask that llguidance computes for the grammar."""
    masks = []
    monkeypatch.setattr(grammar, "note_mask", lambda *_: masks.append(1))
    return masks


def test_a_range_of_integers_is_used_up_without_a_search(monkeypatch):
    schema = set_of({"type": "integer", "minimum": -20, "maximum": 199})
    grammar, new_matcher = compile_for(BYTES, schema, r"\s*")
    matcher, masks = new_matcher(), count_masks(monkeypatch, grammar)
    assert all(map(matcher.try_accept, json.dumps([*range(-20, 200)]).encode()[:-1]))
    assert bytes(allowed_ids(matcher.next_token_bitmask())) == b"\t\n\r ]"
    assert len(masks) == 1


@pytest.mark.parametrize("pattern", ["[a-z]+", "[a-z][a-z0-9_]*", "a.*|b.+"])
def test_strings_that_can_always_grow_need_no_search(monkeypatch, pattern):
    for schema, text in (
        (set_of(strings(pattern)), b'["ab", "abc", "ab'),
        (dict_of(pattern), b'{"ab": null, "abc": null, "ab'),
    ):
        grammar, new_matcher = compile_for(BYTES, schema)
        matcher, masks = new_matcher(), count_masks(monkeypatch, grammar)
        assert all(map(matcher.try_accept, text))
        allowed = allowed_ids(matcher.next_token_bitmask())
        assert ord("c") in allowed and ord('"') not in allowed and len(masks) == 1


@pytest.mark.parametrize(
    "items",
    [
        *map(strings, ["a[b-c]+|d", "[a-c]*d", "[a-d]{0,1}", "(?!d.)[a-d]+"]),
        strings("[a-d]+") | {"maxLength": 1},
        strings("[a-d]+") | {"not": {"pattern": "^d."}},
    ],
    ids=str,
)
def test_a_string_that_cannot_grow_is_not_begun_twice(items):
    keys = {"type": "object", "propertyNames": items}
    for schema, text in ((set_of(items), b'["d", "'), (keys, b'{"d": 1, "')):
        matcher = compile_for(BYTES, schema)[1]()
        assert all(map(matcher.try_accept, text))
        assert ord("d") not in allowed_ids(matcher.next_token_bitmask())


@pytest.mark.parametrize(
    ("schema", "text"),
    [(set_of(strings("[aé]")), b'["a"'), (dict_of("[aé]"), b'{"a": null')],
)
def test_a_value_that_no_token_spells_is_not_waited_for(schema, text):
    matcher = compile_for([t if t < b"\x80" else b"" for t in BYTES], schema)[1]()
    assert all(map(matcher.try_accept, text))
    assert bytes(allowed_ids(matcher.next_token_bitmask())) in (b"]", b"}")


def test_a_search_stops_once_the_budget_is_spent(monkeypatch):
    grammar, _ = compile_for(BYTES, set_of(strings("a{2000}|b")))
    matcher = Matcher(grammar, TokenTable(BYTES, [EOS], {}), MaskBudget(100))
    assert all(map(matcher.try_accept, b'["%s", "' % (b"a" * 2000)))
    seconds, masks = itertools.count(), count_masks(monkeypatch, grammar)
    monkeypatch.setattr(mask_budget, "charged_seconds", lambda: next(seconds) + 1e9)
    with pytest.raises(LogitsSpecError, match="masks took over 100 s"):
        matcher.next_token_bitmask()
    assert len(masks) < 200


def test_a_jump_ends_where_a_repeat_could_begin():
    schema = set_of(strings("left (one|two)"), minItems=2)
    _, new_matcher = compile_for(BYTES, schema)
    tokenizer = SimpleNamespace(encode=lambda text, **_: list(text.encode()))
    table = TokenTable(BYTES, [EOS], {})
    forced = ForcedTokens(SimpleNamespace(table=table, tokenizer=tokenizer))
    matcher = new_matcher()
    assert all(map(matcher.try_accept, b'["left o'))
    jump = bytes(forced.find([matcher], ord("o"), EOS, 99))
    assert jump == b'ne", "left ' and all(map(matcher.try_accept, jump))
    assert allowed_ids(matcher.next_token_bitmask()) == [ord("t")]


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "items": STRING},
        set_of({"enum": ["a", "b"]}),
        {"type": "object", "properties": {"a": NULL}, "additionalProperties": False},
        {
            "type": "object",
            "propertyNames": {"enum": ["a"]},
            "additionalProperties": NULL,
        },
    ],
    ids=str,
)
def test_a_schema_that_cannot_repeat_gets_a_plain_matcher(schema):
    assert type(compile_for(BYTES, schema)[1]()._matcher) is MovingMatcher
