"""Look-ahead inside repeats and terminals, against `re` and `lark`."""

import itertools
import json
import random
import re

import lark
import pytest

from languages import Language
from test_differential import parses
from vllm.logits_specs import LogitsSpecError

COMMENT = r"/\/\*([^*]|\*(?!\/))*\*\//"
TEXTS = ["".join(row) for n in range(6) for row in itertools.product("abc", repeat=n)]


def draw_repeat(rng, depth=1):
    """A repeat with a look-ahead, whose rounds are never empty."""
    atoms = ["a", "b", "[ab]", "[bc]", ".", "ab", "a+", "(?:a|bc)"]
    seen = rng.choice(atoms) + rng.choice(["", "", "b", "c?", "$", ".*c"])
    if depth and rng.random() < 0.15:
        seen += draw_repeat(rng, depth - 1)
    parts = [f"(?{rng.choice('!!=')}{seen})", rng.choice(atoms)]
    rng.shuffle(parts)
    other = rng.choice(["", "", "|c", "|[^a]"])
    return f"(?:{''.join(parts)}{other}){rng.choice(['*', '+', '*?', '{2}', '{1,3}'])}"


def draw_pattern(rng):
    before = rng.choice(["", "", "a", "b?", "(?!ab)"])
    after = rng.choice(["", "c", "ab", "cc", "(?!b)..", "a|bc", draw_repeat(rng)])
    return before + draw_repeat(rng) + after


def test_in_a_repeat(request):
    for seed in range(request.config.getoption("draws")):
        pattern = draw_pattern(random.Random(seed))
        valid = [text for text in TEXTS if re.fullmatch(pattern, text)]
        try:
            language = Language("regex", pattern)
        except LogitsSpecError as e:
            assert "no text matches" in str(e) and not valid, pattern
            continue
        assert [text for text in TEXTS if text in language] == valid, pattern


def test_in_a_terminal(request):
    draws, served = request.config.getoption("draws"), 0
    for seed in range(draws):
        rng = random.Random(seed)
        rule = rng.choice(['"c" T', 'T "c"', 'T "a" T?', "T+", '"c" start "c" | T'])
        grammar = f"start: {rule}\nT: /[ab]{draw_pattern(rng)}/"
        parser = lark.Lark(grammar, lexer="dynamic_complete", ambiguity="forest")
        valid = [text for text in TEXTS if parses(parser, text)]
        try:
            language = Language("grammar", grammar)
        except LogitsSpecError as e:
            if "depends on the text after" not in str(e):
                assert "no text matches" in str(e) and not valid, grammar
            continue
        served += 1
        assert [text for text in TEXTS if text in language] == valid, grammar
    assert served > 0.3 * draws


@pytest.mark.parametrize(
    ("grammar", "valid", "invalid"),
    [
        (f"start: {COMMENT}", ["/***/", "/* a*b */"], ["/*/", "/* */ */"]),
        (
            f'start: (C | "x")+\nC: {COMMENT}',
            ["x/* * / */x", "/**//**/"],
            ["/* */ */", "x/*"],
        ),
        (
            f'start: "(" start? ")"\n%ignore {COMMENT}\n%ignore " "',
            ["(/* ) **/ ())/**/"],
            ["(/* */ */)", "(/* ) */"],
        ),
        (
            'start: NAME ("," NAME)*\nNAME: /(?!if(?![a-z]))[a-z]+/\n%ignore " "',
            ["i, iffy ,fi"],
            ["if", "a, if ,b"],
        ),
    ],
)
def test_grammars(grammar, valid, invalid):
    language = Language("grammar", grammar)
    assert [text for text in valid + invalid if text in language] == valid


def test_many_banned_words_under_a_large_count():
    words = ["select", "from", "where", "group", "order", "having", "limit", "join"]
    language = Language("regex", f"((?!{'|'.join(words)}).){{2,500}}")
    assert "selec grou" * 50 in language and "a" * 501 not in language
    assert not any(f"a {word}" in language for word in words)


def test_in_a_schemas_pattern():
    schema = {"type": "string", "pattern": r'^((?!\.\.|"x).)+$', "maxLength": 4}
    language = Language("json_schema", json.dumps(schema))
    texts = ["a.b.", '"y', "a..b", 'a"x', "", "aaaaa"]
    assert [text for text in texts if json.dumps(text) in language] == texts[:2]


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("grammar", "start: B /[c-e]/\nB: /b(?!d)/", "line 1.* in B: .*such as 'd'"),
        ("grammar", 'start: /b(?=c)/ "c"', "depends on the text after"),
        ("grammar", 'start: "a"+\n%ignore /b(?!a)/', "%ignore.*depends on the text"),
        ("grammar", r'start: "a" /\bb/', r"\\b cannot be enforced in a part"),
        ("regex", r"(?:a(?!b)\b.)+", r"inside a repeat, at position 9"),
        ("regex", "(?:(?!ab).){1,400}c", "too many cases. Use \\*"),
    ],
)
def test_a_refusal_has_the_cause(kind, text, message):
    with pytest.raises(LogitsSpecError, match=message):
        Language(kind, text)
